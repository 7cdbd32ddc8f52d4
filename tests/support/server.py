"""Runs the `tandem` binary and talks to it. Standard library only.

TANDEM_BUILD names the build folder. TANDEM_WRAPPER is a command to put before the binary, such as
`compute-sanitizer --error-exitcode 9`.
"""

import http.client
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("TANDEM_BUILD", REPOSITORY / "build")).resolve() / "tandem"
WRAPPER = shlex.split(os.environ.get("TANDEM_WRAPPER", ""))
SEED = os.environ.get("TANDEM_TEST_SEED", "1")  # for requests that bring none, so that a failure can be repeated
HOST = "127.0.0.1"
PATIENCE_SECONDS = 900 if WRAPPER else 120


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


def serve_command(flags: tuple[object, ...], port: int) -> list[str]:
    # The last repeat of a flag wins, so a test's own seed counts, and a launch line's own address does not.
    arguments = ("--random-seed", SEED, *flags, "--host", HOST, "--port", port)
    return [*WRAPPER, str(BINARY), "serve", *map(str, arguments)]


@dataclass(frozen=True)
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)


class Server:
    """A running `tandem serve`. Get one from `serve`. Its requests are safe from several threads."""

    def __init__(self, process: subprocess.Popen[bytes], port: int, log_path: Path) -> None:
        self.process = process
        self.port = port
        self._log_path = log_path

    @property
    def log(self) -> str:
        """Standard output and standard error so far."""
        return self._log_path.read_text(errors="replace")

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection(HOST, self.port, timeout=PATIENCE_SECONDS)

    @contextmanager
    def open(
        self, method: str, path: str, body: Any = None, headers: Mapping[str, str] | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        """Sends bytes as they are and any other body as JSON. Leaving the block drops the connection."""
        payload = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        with closing(self.connect()) as connection:
            connection.request(method, path, payload, {"Content-Type": "application/json", **(headers or {})})
            with connection.getresponse() as response:
                yield response

    def request(self, method: str, path: str, body: Any = None, headers: Mapping[str, str] | None = None) -> Reply:
        with self.open(method, path, body, headers) as response:
            return Reply(response.status, response.headers, response.read())

    def get(self, path: str) -> Any:
        """The JSON of a reply that must be 200."""
        return self._json_of_success(self.request("GET", path))

    def post(self, path: str, body: Any) -> Any:
        """The JSON of a reply that must be 200."""
        return self._json_of_success(self.request("POST", path, body))

    def hang_up_after(self, seconds: float, path: str, body: Any) -> None:
        with closing(self.connect()) as connection:
            connection.request("POST", path, json.dumps(body))
            time.sleep(seconds)

    def metrics(self) -> dict[str, float]:
        """Once no request runs. A step's counts are published after its tokens, so a reply can be ahead of them."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while (metrics := self.metrics_now())["sglang:num_running_reqs"]:
            assert time.monotonic() < deadline, f"a request still runs after {PATIENCE_SECONDS} s"
            time.sleep(0.002)
        return metrics

    def metrics_now(self) -> dict[str, float]:
        """By name, with any label but the model's: `name` or `name,le="1"`."""
        lines = self.request("GET", "/metrics").body.decode().splitlines()
        samples = [re.fullmatch(r'([\w:]+)\{model_name="[^"]*"(.*)\} (\S+)', line) for line in lines if line[0] != "#"]
        return {sample[1] + sample[2]: float(sample[3]) for sample in samples}

    def stream(self, path: str, body: Mapping[str, Any]) -> Iterator[Any]:
        """The JSON of each server-sent event. The stream must end with [DONE]."""
        with self.open("POST", path, {**body, "stream": True}) as response:
            assert response.status == 200, response.read()
            for line in response:
                if line.strip() == b"data: [DONE]":
                    return
                if line.startswith(b"data: "):
                    yield json.loads(line.removeprefix(b"data: "))
        raise AssertionError(f"the stream ended without [DONE]\n{self.log}")

    def _json_of_success(self, reply: Reply) -> Any:
        assert reply.status == 200, f"HTTP {reply.status}: {reply.body!r}\n{self.log}"
        return reply.json()

    def _wait_until_healthy(self) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            assert self.process.poll() is None, f"start-up ended with status {self.process.returncode}\n{self.log}"
            try:
                if self.request("GET", "/health").status == 200:
                    return
            except ConnectionError:
                pass
            time.sleep(0.02)
        raise AssertionError(f"not healthy after {PATIENCE_SECONDS} s\n{self.log}")

    def _stop(self, expected: int) -> None:
        if self.process.poll() is None:
            os.kill(_binary_under(self.process.pid) or self.process.pid, signal.SIGTERM)
        status = self.process.wait(PATIENCE_SECONDS)
        assert status == expected, f"exit status {status} after SIGTERM\n{self.log}"


def _binary_under(pid: int) -> int | None:
    """Finds tandem among a process and its descendants: a wrapper that got the signal would die without its verdict."""
    process = Path("/proc") / str(pid)
    if (process / "exe").resolve() == BINARY.resolve():
        return pid
    for status in Path("/proc").glob("[0-9]*/status"):
        try:
            is_child = f"\nPPid:\t{pid}\n" in status.read_text()
        except OSError:
            continue
        if is_child and (found := _binary_under(int(status.parent.name))):
            return found
    return None


@contextmanager
def serve(*flags: object, env: Mapping[str, str] | None = None, status: int = 0) -> Iterator[Server]:
    """Starts `tandem serve` on a free loopback port. On leaving, it gets SIGTERM and must end with `status`."""
    port = free_port()
    with tempfile.NamedTemporaryFile(prefix="tandem-", suffix=".log") as log:
        process = subprocess.Popen(
            serve_command(flags, port),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env={**os.environ, **(env or {})},
        )
        server = Server(process, port, Path(log.name))
        try:
            server._wait_until_healthy()
            yield server
            server._stop(status)
        except Exception as error:
            if server.log not in str(error):
                error.add_note(f"server log:\n{server.log}")
            raise
        finally:
            if process.poll() is None:
                os.kill(_binary_under(process.pid) or process.pid, signal.SIGKILL)
                process.kill()
                process.wait()


def run(*arguments: object, **options: Any) -> subprocess.CompletedProcess[str]:
    """Any command of `tandem` that ends by itself."""
    command = [*WRAPPER, str(BINARY), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS, check=False, **options)


def refused_start(*flags: object, env: Mapping[str, str] | None = None, seconds: float = 10) -> str:
    """The log of a `tandem serve` that must give up in time, with a failing status and without crashing."""
    result = subprocess.run(
        serve_command(flags, free_port()),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, **(env or {})},
        timeout=PATIENCE_SECONDS if WRAPPER else seconds,
        text=True,
        errors="replace",
        check=False,
    )
    assert result.returncode > 0, f"exit status {result.returncode}\n{result.stdout}"
    return result.stdout


def complaint(folder: Path, *flags: object) -> str:
    """The one line with which start-up ends."""
    log = refused_start("--model", folder, "--device", "cpu", *flags)
    errors = [line for line in log.splitlines() if "error: " in line]
    assert len(errors) == 1, log
    # The folder is named after the test, and must not answer for the message.
    return errors[0].replace(str(folder), "")
