"""Times how a server shares itself between one long prompt and other requests."""

import itertools
import json
import random
import statistics
import tempfile
import time
import urllib.request
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from tandem_runs import Json, serve

LONG_TOKENS = 49152
SHORT_TOKENS = 64
ALONE_TOKENS = 100
ARRIVAL_SECONDS = 0.1  # after the long prompt, so that the newcomer waits for nearly a whole time slice


def token_times(url: str, prompt_tokens: int, new_tokens: int) -> Generator[float, None, None]:
    """Streams a reply to a fresh prompt. At this temperature, random weights fall into no loop."""
    sampling = {"max_new_tokens": new_tokens, "ignore_eos": True, "temperature": 100}
    body = {"input_ids": random.choices(range(50_000), k=prompt_tokens), "sampling_params": sampling, "stream": True}
    with urllib.request.urlopen(url + "/generate", json.dumps(body).encode()) as response:
        seen = 0
        for line in response:
            if line.startswith(b"data: {"):
                count = json.loads(line.removeprefix(b"data: "))["meta_info"]["completion_tokens"]
                yield from [time.perf_counter()] * (count - seen)
                seen = count


def first_token_seconds(url: str, prompt_tokens: int) -> float:
    start = time.perf_counter()
    (end,) = token_times(url, prompt_tokens, 1)
    return end - start


def one_round(url: str, pool: ThreadPoolExecutor) -> Json:
    prompt_alone = first_token_seconds(url, LONG_TOKENS)

    with closing(token_times(url, SHORT_TOKENS, 8000)) as stream:
        alone = list(itertools.islice(stream, ALONE_TOKENS))
        prompt = pool.submit(first_token_seconds, url, LONG_TOKENS)
        beside = [alone[-1]]
        while not prompt.done():
            beside.append(next(stream))
    alone_speed, beside_speed = ((len(times) - 1) / (times[-1] - times[0]) for times in (alone, beside))

    lone_prompt = pool.submit(first_token_seconds, url, LONG_TOKENS)
    time.sleep(ARRIVAL_SECONDS)
    newcomer = first_token_seconds(url, SHORT_TOKENS)
    lone_prompt.result()
    return {
        "stream_tokens_per_s": beside_speed,
        "stream_share": beside_speed / alone_speed,
        "longest_gap_seconds": max(later - earlier for earlier, later in itertools.pairwise(beside)),
        "prompt_slowdown": prompt.result() / prompt_alone,
        "newcomer_seconds": newcomer,
    }


def measure_sharing(binary: Path, config: Json, repeats: int, *flags: object) -> Json:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        with serve(binary, "--model", folder, *flags) as (url, _):
            first_token_seconds(url, 4096)  # the warm-up
            rounds = [one_round(url, pool) for _ in range(repeats)]
    return {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
