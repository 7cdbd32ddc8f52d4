"""Sends a mixed load to a small DeepSeek-V4 for some minutes, and fails if its memory grows or any page is lost."""

import argparse
import collections
import itertools
import random
import re
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import v4_checkpoints
from support.checkpoint import write_config
from support.server import serve
from support.subject import random_tokens
from support.toy_tokenizer import toy_tokenizer

CLIENTS = 8
MOST_GROWTH = 0.03


def prompt_of(rng):
    """The start of one of a few documents, and a new end."""
    return random_tokens(rng.randrange(700), seed=rng.randrange(30)) + random_tokens(rng.randint(1, 40), rng.random())


def generation(rng, **more):
    sampling = {"max_new_tokens": rng.randrange(150), "ignore_eos": True, "n": rng.choice([1, 1, 1, 3])}
    return {"input_ids": prompt_of(rng), "sampling_params": sampling, "rid": str(rng.randrange(20)), **more}


def whole(server, rng):
    server.post("/generate", generation(rng, return_logprob=True, logprob_start_len=rng.choice([-1, -1, 0])))


def streamed(server, rng):
    assert list(server.stream("/generate", generation(rng)))[-1]["meta_info"]["finish_reason"]


def dropped_stream(server, rng):
    list(itertools.islice(server.stream("/generate", generation(rng)), 3))


def early_hang_up(server, rng):
    server.hang_up_after(rng.random() / 20, "/generate", generation(rng))


def completion(server, rng):
    server.post("/v1/completions", {"prompt": "The café " * rng.randint(1, 60), "stop": ["e", "in"], "logprobs": 2})


def abort(server, rng):
    assert server.request("POST", "/abort_request", {"rid": str(rng.randrange(20))}).status == 200


def bad_request(server, rng):
    body = rng.choice([b'{"text": "\xff"}', b"[" * 500, {"input_ids": [1] * 5000}, {"input_ids": [-1]}])
    assert server.request("POST", "/generate", body).status == 400


def probes(server, _):
    server.metrics_now()
    server.get("/get_server_info")
    assert server.request("GET", "/health_generate").status == 200
    assert server.request("POST", "/flush_cache").status in (200, 400)


ACTIONS = [whole, streamed, dropped_stream, early_hang_up, completion, abort, bad_request, probes]


def client(server, seed, deadline):
    rng = random.Random(seed)
    done = collections.Counter()
    while time.monotonic() < deadline:
        action = rng.choice(ACTIONS)
        action(server, rng)
        done[action.__name__] += 1
    return done


def resident_megabytes(server):
    return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) / 1000


def soak(server, minutes):
    """Returns the resident memory, sampled 60 times."""
    deadline = time.monotonic() + 60 * minutes
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client, server, seed, deadline) for seed in range(CLIENTS)]
        memory = []
        for _ in range(60):
            time.sleep(minutes)
            memory.append(resident_megabytes(server))
        print(dict(sum((each.result() for each in clients), collections.Counter())))
    server.post("/generate", {"input_ids": [1], "sampling_params": {"max_new_tokens": 1}})
    time.sleep(2)
    metrics = server.metrics_now()
    print({name: value for name, value in metrics.items() if name.endswith("tokens_total")})
    assert [metrics[f"sglang:num_{what}"] for what in ("used_tokens", "running_reqs", "queue_reqs")] == [0, 0, 0]
    return memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--ignore-memory", action="store_true", help="for sanitizers, which hold freed memory back")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        config = v4_checkpoints.FLASH_CONFIG | {"n_routed_experts": 16}
        toy_tokenizer().save_pretrained(write_config(Path(folder), config))
        limits = ["--max-total-tokens", 1536, "--max-running-requests", 4, "--log-level", "warning"]
        with serve("--model", folder, "--load-format", "dummy", *limits) as server:
            memory = soak(server, options.minutes)
    early, late = statistics.median(memory[15:30]), statistics.median(memory[45:])
    print(f"Resident memory: {early:.1f} MB in the second quarter, and {late:.1f} MB in the last")
    assert options.ignore_memory or late <= early * (1 + MOST_GROWTH)


if __name__ == "__main__":
    main()
