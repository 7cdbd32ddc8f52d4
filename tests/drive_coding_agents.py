"""Claude Code and Codex, set up as docs/api.md says, do a task against a scripted checkpoint of each family.

Each waits out a long prefill, runs a command, edits a file, calls an MCP tool and reads a picture. It then reads a
logbook that is too long for the context, and must compact and go on. Codex does so both after the server's refusal and
in good time. Claude Code does the first in the run `claude`, and the second in `claude-told`.

The agents are installed into .deps/agents. They run in a network namespace that has only loopback, with an empty
environment, a fresh home folder, a made-up key and telemetry off.
"""

import argparse
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path

from coding_agents import server_log, slow_engine, task
from coding_agents.agents import AGENTS, INSTALLED, KEY, Agent, Launch, Manual
from coding_agents.checkpoint import DIALECTS, write_checkpoint
from support.server import REPOSITORY, Server, serve

TASK_SECONDS = 1800
SHORT_PAUSE_SECONDS = 10
LONG_PAUSE_SECONDS = 60  # well within the server's watchdog
MOST_TURNS = 60  # a step that fails is tried again for ever


def install() -> None:
    pins, stamp = REPOSITORY / "requirements/agents.txt", INSTALLED / "agents.done"
    if not stamp.exists() or stamp.read_text() != pins.read_text():
        pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--only-binary", ":all:", "--upgrade"]
        subprocess.run([*pip, "--target", INSTALLED, "--requirement", pins], check=True)
        shutil.copy(pins, stamp)


@contextmanager
def started(agent: Agent, launch: Launch, folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "an agent must have no network but loopback"
    environment = {"HOME": folder / "home", "TMPDIR": folder / "tmp", "PATH": "/usr/bin:/bin"} | launch.environment
    with (folder / "output.jsonl").open("w") as output, (folder / "errors.txt").open("w") as errors:
        process = subprocess.Popen(
            [agent.binary, *launch.arguments],
            cwd=folder / "work",
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            process_group=0,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def slow_down_prefill(process: subprocess.Popen[bytes], server: Server, engine: int, seconds: int) -> None:
    earlier, deadline = server_log.prefills(server.log), time.monotonic() + TASK_SECONDS
    while server_log.prefills(server.log) == earlier:
        if process.poll() is not None or time.monotonic() > deadline:
            return
        slow_engine.hold_back(server, engine, SHORT_PAUSE_SECONDS)
    # A burst overruns on a busy machine, so with many of them a short prompt would end too soon.
    pauses = math.ceil(seconds / LONG_PAUSE_SECONDS)
    for _ in range(pauses):
        slow_engine.hold_back(server, engine, seconds / pauses)


def await_end(process: subprocess.Popen[bytes], server: Server) -> None:
    deadline = time.monotonic() + TASK_SECONDS
    while process.poll() is None:
        assert time.monotonic() < deadline, f"the agent has not ended after {TASK_SECONDS} s"
        assert len(server_log.turns(server.log)) <= MOST_TURNS, "the agent goes round in circles"
        time.sleep(0.5)
    assert process.returncode == 0, f"the agent ended with status {process.returncode}"


def do_task(agent: Agent, family: str, folder: Path, options: argparse.Namespace) -> str:
    """Returns the run's figures, in words."""
    home, ledger = folder / "home", folder / "ledger.jsonl"
    task.write_folder(folder / "work", agent.pages)
    home.mkdir()
    (folder / "tmp").mkdir()
    flags = [*write_checkpoint(folder, family, agent.stages), *slow_engine.FLAGS]
    with serve(*flags, "--device", "cpu", "--context-length", agent.context, "--api-key", KEY) as server:
        launch = agent.set_up(Manual(options.manual.read_text(), server.port, agent.context), home, ledger)
        engine = slow_engine.find_engine_thread(server, KEY)
        os.sched_setaffinity(engine, os.sched_getaffinity(0))  # or all the servers would share the first core
        try:
            with started(agent, launch, folder) as process:
                if options.prefill_seconds:
                    slow_down_prefill(process, server, engine, options.prefill_seconds)
                await_end(process, server)
        finally:
            (folder / "server.log").write_text(log := server.log)

    record = agent.read_record(home, folder / "output.jsonl")
    assert record.answer == task.ANSWER, f"the last answer was {record.answer!r}"
    task.check_effects(folder / "work", ledger)
    assert record.sent_picture, "the picture was not read"
    assert record.compactions >= agent.compactions, f"the agent compacted {record.compactions} times"
    return f"{server_log.check_log(log, agent, options.prefill_seconds)}; compactions: {record.compactions}"


def passes(name: str, family: str, options: argparse.Namespace) -> bool:
    folder = Path(tempfile.mkdtemp(prefix=f"tandem-{name}-{family}-"))
    try:
        print(f"{name} on {family} passed: {do_task(AGENTS[name], family, folder, options)}", flush=True)
    except Exception:
        (folder / "failure.txt").write_text(traceback.format_exc())
        print(f"{name} on {family} FAILED: {sys.exception()}\n  Its logs are in {folder}", flush=True)
        return False
    shutil.rmtree(folder)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=list(AGENTS))
    parser.add_argument("--families", nargs="+", choices=DIALECTS, default=list(DIALECTS))
    parser.add_argument("--prefill-seconds", type=int, default=360, help="of the first turn; 0 for no wait")
    parser.add_argument("--manual", type=Path, default=REPOSITORY / "docs/api.md", help="where the settings are")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.inside:
        install()
        isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        os.execvp("unshare", [*isolated, sys.executable, *sys.argv, "--inside"])

    runs = list(product(options.agents, options.families))
    with ThreadPoolExecutor(len(runs)) as pool:  # so that they share the wait
        results = list(pool.map(lambda run: passes(*run, options), runs))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
