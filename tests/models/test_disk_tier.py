"""With experts on disk, scores agree with transformers. A read that cannot be made gives an error, and no answer."""

import json
import os
import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from support import real_models
from support import server as server_module
from support.server import BINARY, run, serve
from support.setups import CPU, gpu_with
from support.subject import random_tokens
from support.workloads import CROWD, DECODE, PREFILL, SHORT, assert_serves_as, check

NEARLY_ALL = ("--ram-experts-ratio", 0.05)
READ = "tandem:expert_disk_bytes_total"
LIMITS = ("--max-total-tokens", 2048, "--kt-cpuinfer", 3)


def generate(server, prompt, new_tokens, **more):
    sampling = {"max_new_tokens": new_tokens, "ignore_eos": True, "temperature": 0}
    return server.request("POST", "/generate", {"input_ids": prompt, "sampling_params": sampling, **more})


def bytes_read_for(server, prompt, new_tokens, salt=""):
    before = server.metrics()[READ]
    assert generate(server, prompt, new_tokens, cache_salt=salt).status == 200
    return server.metrics()[READ] - before


@pytest.mark.parametrize(
    ("name", "setup"),
    [
        CPU.param("v4"),
        CPU.in_two_slices().param("minimax-gguf"),
        CPU.in_two_slices().param("v3-amxint8"),
        CPU.in_ranks(2).param("glm-nvfp4"),
        CPU.chunked(37).param("qwen35"),
        gpu_with(5).param("v4"),
        gpu_with(0).in_two_slices().param("minimax-gguf"),
        gpu_with(2).in_ranks(2).param("glm-nvfp4"),
    ],
)
def test_nearly_every_expert_on_disk(subjects, name, setup):
    subject = subjects(name)
    with setup.serve(subject.folder, *subject.flags, *NEARLY_ALL) as server:
        check(server, subject, setup.rounding, PREFILL, SHORT, CROWD)
        assert server.metrics()[READ] > 0
        assert re.search(r"stay on disk. At [\d.]+ GB/s, they cost a token", server.log)


def test_with_none_in_ram_and_with_drafts(subjects):
    assert_serves_as(subjects("v32"), subjects("v32").folder, "--ram-experts-ratio", 0, "--speculative-always")


@contextmanager
def with_faults(model, setup, folder, status=0):
    env = {"LD_PRELOAD": str(BINARY.with_name("libdisk_faults.so")), "FAULT_DISK": str(folder)}
    with serve("--model", model, *setup.flags, *LIMITS, *NEARLY_ALL, env=env, status=status) as server:
        yield server


@pytest.mark.parametrize("setup", [CPU.param(), gpu_with(5).param()])
def test_slow_partial_and_flaky_reads(subjects, tmp_path, setup):
    subject = subjects("v4")
    with with_faults(subject.folder, setup, tmp_path) as server:
        for fault in ("slow", "flaky"):
            (tmp_path / fault).touch()
        check(server, subject, setup.rounding, PREFILL, DECODE)


@pytest.mark.parametrize("setup", [CPU.param(), gpu_with(5).param()])
@pytest.mark.parametrize(
    ("fault", "cause"), [("broken", "Input/output error"), ("short", "shrank"), ("rewritten", "changed while")]
)
def test_a_read_that_fails_twice_fails_the_request(subjects, tmp_path, setup, fault, cause):
    model = shutil.copytree(subjects("glm-air").folder, tmp_path / "model")
    with with_faults(model, setup, tmp_path, status=1) as server:
        assert generate(server, [5, 6], 2).status == 200
        (tmp_path / fault).touch()
        for file in model.glob("*.safetensors") if fault == "rewritten" else ():
            file.write_bytes(file.read_bytes())
        reply = generate(server, random_tokens(20 if fault == "short" else 200, seed=1), 20)
        assert reply.status >= 500
        assert "an expert could not be read from disk" in reply.body.decode()
        assert cause in reply.body.decode()
        server.process.wait(30)


def test_a_prompt_reads_each_expert_once_and_past_the_page_cache(subjects):
    folder = subjects("minimax").folder
    plan = json.loads(run("plan", "--model", folder, *CPU.flags, *NEARLY_ALL, "--cores", 2, "--json").stdout)
    assert plan["machine"]["disk_bytes_per_s"]["source"] == "measured"
    with CPU.serve(folder, *NEARLY_ALL) as server:

        def from_the_device():
            return int(re.search(r"^read_bytes: (\d+)", Path(f"/proc/{server.process.pid}/io").read_text(), re.M)[1])

        before = from_the_device()
        assert generate(server, random_tokens(500, seed=2), 1).status == 200
        read = from_the_device() - before
        assert 0.8 * plan["disk_expert_bytes"] < server.metrics()[READ] <= plan["disk_expert_bytes"]
    if before == 0:
        pytest.skip("needs a file system on a block device")
    assert 0.8 * plan["disk_expert_bytes"] < read < 1.5 * plan["disk_expert_bytes"]


def test_ram_keeps_what_decoding_picks_and_the_next_start_knows_it(subjects, tmp_path):
    folder = subjects("v4").folder
    flags = ("--ram-experts-ratio", 0.5, "--prefix-cache-dir", tmp_path, "--speculative-algorithm", "NONE")
    with CPU.serve(folder, *flags) as server:
        cold, _, warm = (bytes_read_for(server, [7], 16) for _ in range(3))
        assert warm < cold / 10
    with CPU.serve(folder, *flags) as server:
        assert bytes_read_for(server, [7], 16) < cold / 10
        assert server.request("POST", "/flush_cache").status == 200
    with CPU.serve(folder, *flags) as server:
        assert bytes_read_for(server, [7], 16) > cold / 2
    [file] = tmp_path.glob("*/*.experts")
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    with CPU.serve(folder, *flags) as server:
        assert "popular last time" not in server.log


def test_deterministic_mode_repeats(subjects):
    with CPU.serve(subjects("v4").folder, *NEARLY_ALL, "--enable-deterministic-inference") as server:
        replies = [generate(server, random_tokens(40, seed=3), 30, return_logprob=True).json() for _ in range(2)]
    assert replies[0]["meta_info"]["output_token_logprobs"] == replies[1]["meta_info"]["output_token_logprobs"]


@contextmanager
def memory_limit(limit):
    """A control group below this process's own. Gives the command that runs another inside it."""
    groups = dict(line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    own, name = (f"memory{groups['memory']}", "limit_in_bytes") if "memory" in groups else (f".{groups['']}", "max")
    group = Path("/sys/fs/cgroup") / own / f"tandem-test-{os.getpid()}"
    try:
        try:
            group.mkdir()
            (group / f"memory.{name}").write_text(str(limit))
        except OSError:
            pytest.skip("needs the right to make a control group")
        yield ["sh", "-c", f'echo $$ > {group}/cgroup.procs && exec "$@"', "sh"]
    finally:
        if group.exists():
            group.rmdir()


def test_the_default_model_answers_in_half_its_size(monkeypatch):
    folder = real_models.find(real_models.GRANITE)
    if folder is None:
        pytest.skip(f"needs {real_models.GRANITE}")
    chat = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
    with memory_limit((folder / "model.safetensors").stat().st_size // 2) as wrapper:
        monkeypatch.setattr(server_module, "WRAPPER", wrapper)
        with serve("--model", folder, "--device", "cpu") as server:
            reply = server.post("/v1/chat/completions", chat | {"max_tokens": 12})
            assert "Paris" in reply["choices"][0]["message"]["content"]
            assert server.metrics()[READ] > 0
