"""How the `tandem` process starts, refuses to start, and ends."""

import http.client
import json
import os
import re
import resource
import signal
import socket
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest

from support import gqa_checkpoints, v4_checkpoints
from support.checkpoint import add_to_hub_cache, write_config
from support.launch_lines import DEEPSEEK_V4
from support.server import BINARY, PATIENCE_SECONDS, refused_start, run, serve

READY = "The server is fired up and ready to roll!"
SHORT = {"input_ids": [5, 6], "sampling_params": {"max_new_tokens": 2, "ignore_eos": True}}


@pytest.fixture
def dummy(tmp_path: Path) -> list[object]:
    """Flags for a model that is only a config.json in tmp_path."""
    return ["--model", write_config(tmp_path, gqa_checkpoints.llama().config), "--load-format", "dummy"]


@contextmanager
def serve_until_ready(*command: object) -> Iterator[tuple[subprocess.Popen[str], str]]:
    """For flags that `serve` would override. Gives the process and the request that its log suggests."""
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr is not None
            assert any(READY in line for line in process.stderr)
            suggestion = process.stderr.readline()
            process.stderr.close()  # a full pipe would stall the server; a closed one must not
            yield process, suggestion
        finally:
            process.kill()


def test_help_and_version() -> None:
    assert re.fullmatch(r"tandem \d+\.\d+\.\d+\n", run("--version").stdout)
    assert "tandem bench" in run("--help").stdout
    assert "--kt-num-gpu-experts" in run("serve", "--help").stdout
    assert "--decode-tokens" in run("bench", "-h").stdout


def test_help_starts_with_the_few_flags_that_matter() -> None:
    first_group = run("serve", "--help").stdout.split("\n\n")[1]
    names = re.findall(r"^  (--[\w-]+)", first_group, re.MULTILINE)
    assert names[:3] == ["--model-path", "--host", "--port"]
    assert len(names) < 10


@pytest.mark.parametrize(("typed", "meant"), [("srve", "serve"), ("docter", "doctor"), ("--plan", "plan")])
def test_a_mistyped_command_gets_a_suggestion(typed: str, meant: str) -> None:
    assert f"Did you mean {meant}?" in run(typed).stderr


def test_a_config_file_starts_a_server(dummy: list[object], tmp_path: Path) -> None:
    (tmp_path / "a.yaml").write_text(f"model_path: {dummy[1]}\nload-format: dummy\ncontext_length: 300\nport: 1\n")
    with serve("--config", tmp_path / "a.yaml") as server:
        assert server.get("/server_info")["context_length"] == 300


@pytest.mark.parametrize("line", ["", "frobnicate", "serve --frobnicate", "serve --enable-lora", "bench --repeats 0"])
def test_a_wrong_command_line_exits_with_2_and_one_line(line: str) -> None:
    result = run(*line.split())
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)


def test_a_busy_port_ends_start_up_before_the_model_is_looked_for() -> None:
    with socket.create_server(("127.0.0.1", 0)) as holder:
        result = run("serve", "--model", "/nowhere", "--port", holder.getsockname()[1])
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "--port" in result.stderr


@pytest.mark.parametrize(
    ("file", "content"),
    [("tokenizer.json", "{"), ("chat_template.jinja", "{% if %}"), ("generation_config.json", '{"top_p": 7}')],
)
def test_a_bad_text_file_ends_start_up_before_the_engine_starts(
    dummy: list[object], tmp_path: Path, file: str, content: str
) -> None:
    write_config(tmp_path, {"architectures": ["NoEngineTakesThis"]})
    (tmp_path / file).write_text(content)
    assert file in refused_start(*dummy).splitlines()[-1]


def test_only_dummy_weights_may_lack_a_tokenizer(dummy: list[object]) -> None:
    assert "tokenizer.json" in refused_start(*dummy, "--load-format", "auto").splitlines()[-1]
    with serve(*dummy) as server:
        assert server.post("/generate", SHORT)["text"] == ""
        refusal = server.request("POST", "/generate", {"text": "Hello"})
        assert refusal.status == 400
        assert b"tokenizer" in refusal.body


def test_a_ktransformers_launch_line_runs_on_the_cpu_and_says_so(tmp_path: Path) -> None:
    config = write_config(tmp_path / "config", v4_checkpoints.FLASH_CONFIG | {"expert_dtype": "fp4"})
    add_to_hub_cache(config, tmp_path / "hub", "deepseek-ai/DeepSeek-V4-Flash")
    env = {"HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    with serve(*DEEPSEEK_V4.split(), "--load-format", "dummy", "--device", "cpu", env=env) as server:
        card = server.get("/v1/models")["data"][0]
        assert (card["id"], card["max_model_len"]) == ("deepseek-ai/DeepSeek-V4-Flash", 16384)
        assert len(server.post("/generate", SHORT)["output_ids"]) == 2
        lines = server.log.splitlines()
    (warning,) = (line for line in lines if "--kt-num-gpu-experts" in line)
    assert "warning" in warning
    assert "everything runs on the CPU" in warning
    (idle,) = (line for line in lines if "no effect" in line)
    assert "--attention-backend" in idle
    assert "--context-length" not in idle


@pytest.mark.parametrize("command", ["plan --cores 2 --ram 16", "verify --prompt-tokens 8"])
def test_a_revision_is_found_in_the_download_dir(tmp_path: Path, command: str) -> None:
    config = write_config(tmp_path / "config", gqa_checkpoints.llama().config)
    refs = add_to_hub_cache(config, tmp_path / "hub", "org/model") / "refs"
    (refs / "main").rename(refs / "v1")
    flags = ["--model", "org/model", "--revision", "v1", "--download-dir", tmp_path / "hub", "--load-format", "dummy"]
    result = run(*command.split(), *flags, "--device", "cpu", env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert result.returncode == 0, result.stderr


def test_a_limit_that_is_lowered_gets_a_warning(dummy: list[object]) -> None:
    flags = [*dummy, "--device", "cpu", "--context-length", 300, "--max-total-tokens", 200]
    assert "--context-length 300 is lowered to 200" in run("plan", "--cores", 2, "--ram", 16, *flags).stdout
    with serve(*flags) as server:
        assert "warning: --context-length 300 is lowered to 200" in server.log


def test_the_suggested_request_works_over_both_address_families(dummy: list[object]) -> None:
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    flags = ["--host", "::0", "--port", 0, "--api-key", "sesame"]
    with serve_until_ready(BINARY, "serve", *dummy, *flags) as (process, suggestion):
        assert "sesame" not in suggestion
        match = re.search(r"curl http://127.0.0.1:(\d+)(\S+) .* -d '(.*)'", suggestion)
        assert match, suggestion
        port, path, body = match.groups()
        for host in ("127.0.0.1", "::1"):
            with closing(http.client.HTTPConnection(host, int(port), timeout=PATIENCE_SECONDS)) as connection:
                connection.request("POST", path, body, {"Authorization": "Bearer sesame"})
                assert connection.getresponse().status == 200
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE_SECONDS) == 0


@pytest.mark.parametrize("limit", ["-Sn", "-n"], ids=["soft", "hard"])
def test_more_clients_than_the_usual_limit_on_open_files(dummy: list[object], limit: str) -> None:
    clients = 1319
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if hard_limit < 2 * clients:
        pytest.skip("the hard limit on open files is too low")
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    limited = ["sh", "-c", f'ulimit {limit} 1024 && exec "$@"', "sh", BINARY]
    with serve_until_ready(*limited, "serve", *dummy, "--port", 0) as (_, suggestion), ExitStack() as stack:
        address = suggestion.split("/")[2]
        # None closes its connection, so under a hard limit the server has to close those that it has answered.
        connections = [http.client.HTTPConnection(address, timeout=PATIENCE_SECONDS) for _ in range(clients)]
        for connection in connections:
            stack.callback(connection.close)
            connection.request("POST", "/generate", json.dumps(SHORT))
        assert [len(json.load(connection.getresponse())["output_ids"]) for connection in connections] == [2] * clients


def test_sigint_tells_an_open_stream(dummy: list[object]) -> None:
    endless = {"input_ids": [5], "sampling_params": {"max_new_tokens": 4000, "ignore_eos": True, "n": 100}}
    with serve(*dummy) as server:
        events = server.stream("/generate", endless)
        next(events)
        server.process.send_signal(signal.SIGINT)
        assert "stopping" in list(events)[-1]["error"]["message"]
        assert server.process.wait(PATIENCE_SECONDS) == 0


def test_the_watchdog_fails_the_request_and_ends_the_process(tmp_path: Path) -> None:
    write_config(tmp_path, gqa_checkpoints.llama().config | {"num_hidden_layers": 32})
    flags = ["--model", tmp_path, "--load-format", "dummy", "--device", "cpu", "--cpu-isa", "reference", "--port", 0]
    with serve_until_ready(BINARY, "serve", *flags, "--watchdog-timeout", 0.05) as (process, suggestion):
        with closing(http.client.HTTPConnection(suggestion.split("/")[2], timeout=PATIENCE_SECONDS)) as connection:
            connection.request("POST", "/generate", json.dumps({"input_ids": [7] * 4000}))
            response = connection.getresponse()
            assert response.status >= 500
            assert b"watchdog" in response.read()
        assert process.wait(PATIENCE_SECONDS) == 1
