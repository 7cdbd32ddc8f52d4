"""Times a served reply under several ways of sampling."""

import json
import tempfile
import time
import urllib.request
from pathlib import Path

from tandem_runs import Json, serve

TOKENS = 200
CUTS = {"temperature": 1, "top_k": 40, "top_p": 0.95}
SAMPLINGS: dict[str, tuple[Json, Json]] = {
    "Greedy": ({"temperature": 0}, {}),
    "Top-k 40 and top-p 0.95": (CUTS, {}),
    "Those, a penalty and 5 log-probabilities": (
        CUTS | {"presence_penalty": 0.5},
        {"return_logprob": True, "top_logprobs_num": 5},
    ),
}


def seconds_for(url: str, tokens: int, sampling: Json, more: Json) -> float:
    body = {"input_ids": [5, 6, 7], "sampling_params": {"max_new_tokens": tokens, "ignore_eos": True, **sampling}}
    start = time.perf_counter()
    with urllib.request.urlopen(url + "/generate", json.dumps(body | more).encode()) as response:
        reply = response.read()
    seconds = time.perf_counter() - start
    if json.loads(reply)["meta_info"]["completion_tokens"] != tokens:
        raise SystemExit("a reply was cut short, so no time is reported")
    return seconds


def measure_sampling(binary: Path, config: Json, repeats: int, *flags: object) -> list[dict[str, float]]:
    """Tokens a second, for each repeat. The time for a reply of one token is taken off."""

    def speed(url: str, sampling: Json, more: Json) -> float:
        return TOKENS / (seconds_for(url, TOKENS + 1, sampling, more) - seconds_for(url, 1, sampling, more))

    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        with serve(binary, "--model", folder, *flags) as (url, _):
            rounds = [{name: speed(url, *each) for name, each in SAMPLINGS.items()} for _ in range(repeats + 1)]
    return rounds[1:]
