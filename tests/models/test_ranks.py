"""A model that is split over ranks, and over NUMA nodes, agrees with transformers."""

import ctypes
import os
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from support.hardware import gpu_count, has_nccl
from support.server import complaint, refused_start, serve
from support.setups import AVX2, CPU, GPU, gpu_with
from support.subject import random_tokens
from support.workloads import CROWD, DECODE, PREFILL, SHORT, check

# Between them they have uneven shares, replicated keys, cuts inside V4's groups, and ranks with no share.
FAMILIES = ["v4", "v32", "minimax", "glm-nvfp4", "qwen3", "granite", "olmoe"]
FORMATS = ["v4-all-heads", "v32-amxint4", "v3-amxint8", "glm", "glm-air-int4", "v32-gguf", "v4-gguf", "v32-fp8-cache"]


def serve_and_check(subject, setup, *batches):
    with setup.serve(subject.folder, *subject.flags) as server:
        check(server, subject, setup.rounding, *batches)


@pytest.mark.parametrize("setup", [s.in_ranks(n).param() for s in (AVX2, gpu_with(5)) for n in (2, 3, 4)])
@pytest.mark.parametrize("name", FAMILIES)
def test_family(subjects, name, setup):
    serve_and_check(subjects(name), setup, SHORT)


@pytest.mark.parametrize("setup", [s.in_ranks(n).param() for s in (AVX2, GPU) for n in (2, 3, 4)])
def test_dense_family(subjects, setup):
    serve_and_check(subjects("llama-tied"), setup, SHORT)


@pytest.mark.parametrize("setup", [AVX2.in_ranks(3).param(), gpu_with(5).fetching(0.5).in_ranks(3).param()])
@pytest.mark.parametrize("name", FORMATS)
def test_format(subjects, name, setup):
    serve_and_check(subjects(name), setup, SHORT)


def test_eight_ranks_cut_nvfp4_at_its_groups(subjects):
    serve_and_check(subjects("glm-nvfp4"), CPU.in_ranks(8), SHORT)


@pytest.mark.parametrize(
    "setup",
    [s.in_ranks(2).param() for s in (CPU.chunked(133), gpu_with(40), gpu_with(0).without_graphs(), GPU.chunked(133))],
)
def test_prefill_decode_a_crowd_and_a_reused_prefix(subjects, setup):
    subject = subjects("v4")
    with setup.serve(subject.folder) as server:
        check(server, subject, setup.rounding, PREFILL, DECODE, CROWD)
        body = {"input_ids": random_tokens(400, 0), "sampling_params": {"max_new_tokens": 1}, "return_logprob": True}
        warm = server.post("/generate", body | {"top_logprobs_num": 1})["meta_info"]
        server.request("POST", "/flush_cache")
        cold = server.post("/generate", body | {"top_logprobs_num": 1})["meta_info"]
        assert (warm["cached_tokens"], cold["cached_tokens"]) == (256, 0)
        assert warm["output_top_logprobs"][0][0][0] == pytest.approx(cold["output_top_logprobs"][0][0][0], abs=0.2)
        assert server.get("/get_server_info")["tp_size"] == 2


@pytest.mark.gpu
@pytest.mark.parametrize(("transport", "evidence"), [("nccl", "NCCL"), ("host", "pinned RAM")], ids=["nccl", "host"])
@pytest.mark.parametrize("name", ["v4", "minimax"])
def test_sums_of_one_rank_inside_the_graph(subjects, name, transport, evidence):
    """All that one GPU can show of NCCL, and all that a sanitizer, which runs one kernel at a time, can."""
    if transport == "nccl" and not has_nccl():
        pytest.skip("needs libnccl.so.2")
    setup = gpu_with(5)
    setup = replace(setup, flags=(*setup.flags, "--collectives", transport), evidence=(f"through {evidence}",))
    serve_and_check(subjects(name), setup, SHORT)


@pytest.mark.parametrize(
    ("machine", "flags", "workers"),
    [
        ("pack:2 [numa] core:2 pu:1", [], ["2 on node 0, 2 on node 1"]),
        ("pack:2 [numa] core:2 pu:2", ["--kt-threadpool-count", 1], ["2 on node 0, 2 on node 1"]),
        ("pack:2 [numa] core:2 pu:2", ["--tp", 2, "--kt-cpuinfer", 6], ["3 on node 0", "3 on node 1"]),
        ("pack:2 [numa] core:2 pu:1", ["--kt-numa-nodes", 1], ["2 on node 1"]),
        ("pack:4 [numa] core:1 pu:1", ["--kt-threadpool-count", 2], [", ".join(f"1 on node {n}" for n in range(4))]),
        ("pack:4 [numa] core:1 pu:2", ["--tp", 2], ["1 on node 0, 1 on node 1", "1 on node 2, 1 on node 3"]),
    ],
)
def test_synthetic_machine(subjects, machine, flags, workers):
    subject = subjects("minimax-wide")
    with serve("--model", subject.folder, *CPU.flags, *flags, env={"HWLOC_SYNTHETIC": machine}) as server:
        assert re.findall("workers: (.*)", server.log) == workers
        assert re.findall(r"in (\d) slice", server.log) == [str(rank.count("node")) for rank in workers]
        assert ("there is a pool on each" in server.log) == ("--kt-threadpool-count" in flags)
        # Three matrices of 512 by 256 bytes for each of 48 experts, and their scales: one copy in all.
        assert sum(map(float, re.findall(r"in RAM \(([\d.]+) MB", server.log))) == pytest.approx(18.9, rel=0.04)
        check(server, subject, CPU.rounding, SHORT)


@pytest.mark.parametrize("setup", [CPU.in_ranks(3).param(), gpu_with(5).in_ranks(2).param()])
def test_ranks_abandon_a_prompt_at_the_same_layer(subjects, setup):
    subject = subjects("v4")
    with setup.serve(subject.folder) as server:
        for seed in range(8):
            server.hang_up_after(0.002 * 2**seed, "/generate", {"input_ids": random_tokens(1800, seed)})
        check(server, subject, setup.rounding, SHORT)


def test_a_rank_that_fails_ends_start_up(subjects, tmp_path):
    checkpoint = subjects("llama").checkpoint
    head = checkpoint.tensors["lm_head.weight"].clone()
    head[-1, 0] = torch.nan
    replace(checkpoint, tensors=checkpoint.tensors | {"lm_head.weight": head}).write(tmp_path)
    assert re.search(r"rank 2: .*lm_head.* NaN", complaint(tmp_path, "--tp", 3))


def test_a_rank_that_stalls_ends_the_server(subjects):
    seize, interrupt, any_thread = 0x4206, 0x4207, 0x40000000
    ptrace = ctypes.CDLL(None).ptrace
    with serve("--model", subjects("llama").folder, *CPU.flags, "--tp", 3, "--watchdog-timeout", 2, status=1) as server:
        tasks = Path(f"/proc/{server.process.pid}/task").iterdir()
        [thread] = [int(task.name) for task in tasks if (task / "comm").read_text() == "rank 1\n"]
        if ptrace(seize, thread, None, None) != 0 or ptrace(interrupt, thread, None, None) != 0:
            server.process.terminate()
            pytest.skip("may not stop one of its server's threads")
        os.waitpid(thread, any_thread)
        reply = server.request("POST", "/generate", {"input_ids": [1, 2, 3]})
        os.waitpid(thread, any_thread)
        server.process.wait(30)
        assert reply.status >= 500
        assert b"rank 1 is holding up the others" in reply.body


@pytest.mark.gpu
def test_more_gpus_than_there_are(subjects):
    asked = gpu_count() + 1
    assert f"{asked} GPUs, but {gpu_count()} " in refused_start("--model", subjects("llama").folder, "--tp", asked)
