"""Sends the largest requests that the limits allow, and some beyond them, each to a fresh server with a capped address
space. Beside each it runs a stream and polls /health. It fails if a request takes more than 500 MB, holds up either of
those for more than 0.5 s, is refused slowly, or costs more than linearly at ten times the size.
It needs an optimised build.
"""

import json
import resource
import socket
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from support import gqa_checkpoints
from support.families import FAMILIES
from support.server import HOST, serve
from support.toy_tokenizer import toy_tokenizer

MIB = 1 << 20
MOST_MEGABYTES, MOST_STALL_SECONDS, MOST_REFUSAL_SECONDS = 500, 0.5, 20
ADDRESS_SPACE = 6 << 30
CHAT, MESSAGES, RESPONSES, COMPLETIONS = "/v1/chat/completions", "/v1/messages", "/v1/responses", "/v1/completions"


def user(content):
    return [{"role": "user", "content": content}]


def posting(path, body, copies=1):
    """The body is made beforehand, so that making it stalls no one."""
    payload = body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()

    def send(server):
        statuses = []

        def post():
            with server.open("POST", path, payload) as response:
                while response.read(MIB):
                    pass
                statuses.append(response.status)

        threads = [threading.Thread(target=post) for _ in range(copies)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return max(statuses)

    return send


def unfinished_uploads(server):
    most = b" " * (31 * MIB)
    with ExitStack() as stack:
        for _ in range(60):
            upload = stack.enter_context(socket.create_connection((HOST, server.port)))
            with suppress(ConnectionError):
                upload.sendall(b"POST /generate HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (32 * MIB))
                upload.sendall(most)
        return server.request("POST", "/tokenize", {"prompt": "a"}).status


def continuing(keys):
    first = json.dumps({"input": [user("Hi")[0] | {f"k{i}": 0 for i in range(keys)}], "max_output_tokens": 1}).encode()

    def send(server):
        stored = json.loads(server.request("POST", RESPONSES, first).body)["id"]
        return posting(RESPONSES, {"previous_response_id": stored, "input": "On", "max_output_tokens": 1}, 4)(server)

    return send


def scoring(samples, tokens=1000):
    return posting(COMPLETIONS, {"prompt": [5] * tokens, "echo": True, "logprobs": 64, "n": samples, "max_tokens": 1})


def many_tools(count):
    tools = [{"type": "function", "name": f"t{i}", "parameters": {}} for i in range(count)]
    return posting(RESPONSES, {"input": "Hi", "tools": [{"type": "namespace", "name": "n", "tools": tools}]})


def repeated_metadata(count):
    return posting(RESPONSES, {"input": "a", "max_output_tokens": 1, "metadata": [{}] * count})


def counting(messages):
    return posting(f"{MESSAGES}/count_tokens", {"messages": messages})


# Name, expected status, and what makes the request. Those with a size run at a tenth of it too.
CASES = [
    ("31 MiB of {},", 400, lambda: posting("/generate", b'{"x":[' + b"{}," * (31 * MIB // 3) + b"{}]}"), None),
    ("31 MiB of ids", 400, lambda: posting("/generate", b'{"input_ids":[' + b"5," * (31 * MIB // 2) + b"5]}"), None),
    ("ids", 400, lambda n: posting("/generate", {"input_ids": [5] * n}), 8_000_000),
    ("60 unfinished uploads", 200, lambda: unfinished_uploads, None),
    ("echo, 64 alternatives, n 128", 400, lambda: scoring(128), None),
    ("echo, 64 alternatives, n", 200, scoring, 30),
    ("keys of a stored item, 4 at once", 200, continuing, 500_000),
    ("values in metadata", 200, repeated_metadata, 1_000_000),
    ("tools in a namespace", 400, many_tools, 140_000),
    ("words of a message", 200, lambda n: counting(user("some words " * n)), 2_900_000),
    ("letters of one word", 200, lambda n: counting(user("ab" * n)), 16_000_000),
    ("markers in a message", 200, lambda n: counting(user("</s><s>" * n)), 4_000_000),
    ("messages", 200, lambda n: counting([*user("a" * 1500), {"role": "assistant", "content": "b" * 1500}] * n), 5000),
    ("words to tokenize", 200, lambda n: posting("/tokenize", {"prompt": "the json " * n}), 3_000_000),
    ("ids to detokenize", 200, lambda n: posting("/detokenize", {"tokens": [400] * n}), 2_000_000),
]  # fmt: skip


def megabytes(server, field):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) / 1000


@contextmanager
def watched(server, with_stream):
    """Yields a list whose one item is the longest wait so far for /health, a small POST or a stream's next event."""
    longest, done = [0.0], threading.Event()

    def watch(steps):
        last = time.monotonic()
        for _ in steps:
            longest[0] = max(longest[0], time.monotonic() - last)
            if done.wait(0.002):
                return
            last = time.monotonic()

    def probes():
        while True:
            yield server.request("GET", "/health")
            yield server.post("/tokenize", {"prompt": "a"})

    def tokens():
        while True:
            yield from server.stream(COMPLETIONS, {"prompt": [5], "max_tokens": 200, "ignore_eos": True})

    threads = [threading.Thread(target=watch, args=(each(),)) for each in [probes, tokens][: 1 + with_stream]]
    for thread in threads:
        thread.start()
    try:
        yield longest
    finally:
        done.set()
        for thread in threads:
            thread.join()


def measure(flags, name, send):
    with serve(*flags) as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
        before, start = megabytes(server, "VmRSS"), time.monotonic()
        # Scoring keeps the engine in long steps, for which a stream has to wait.
        with watched(server, with_stream=not name.startswith("echo")) as stall:
            status = send(server)
            seconds = time.monotonic() - start
        taken = megabytes(server, "VmHWM") - before
    print(f"{name:45} {status} {seconds:6.2f} s {taken:5.0f} MB   longest stall {stall[0]:.2f} s", flush=True)
    return status, seconds, taken, stall[0]


def main(*wanted):
    faults = []
    with tempfile.TemporaryDirectory() as scratch:
        model = gqa_checkpoints.llama().write(Path(scratch) / "model")
        text = FAMILIES["qwen3"].write_text_side(toy_tokenizer(), Path(scratch) / "text")
        flags = ("--model", model, "--tokenizer-path", text, "--device", "cpu", "--context-length", 2048)
        for name, expected, make, size in CASES:
            if wanted and not any(word in name for word in wanted):
                continue
            sizes = [(size // 10,), (size,)] if size else [()]
            runs = [measure((*flags, "--kt-cpuinfer", 1), " ".join([name, *map(str, n)]), make(*n)) for n in sizes]
            (_, small_seconds, small_taken, _), (status, seconds, taken, stall) = runs[0], runs[-1]
            checks = {
                "status": status == expected,
                "memory": taken <= MOST_MEGABYTES,
                "stall": stall <= MOST_STALL_SECONDS,
                "slow refusal": status == 200 or seconds <= MOST_REFUSAL_SECONDS,
                "growth": seconds <= 20 * small_seconds + 0.5 and taken <= 20 * small_taken + 50,
            }
            faults += [f"{name}: {check}" for check, holds in checks.items() if not holds]
    print(*faults or ["All within bounds"], sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
