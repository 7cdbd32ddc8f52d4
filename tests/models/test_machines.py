"""Under the faults of containers, WSL2 and boards without peer access, a server says what happened and stays right.

tests/machines has the stand-ins for the GPU's faults.
"""

import ctypes
import json
import os
import re
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import server as server_module
from support.hardware import has_nccl
from support.server import BINARY, refused_start, run, serve
from support.setups import CPU, GPU, gpu_with
from support.subject import random_tokens
from support.workloads import DECODE, PREFILL, SHORT, check

NODES = Path("/sys/devices/system/node")
TWO_GPUS = ("--tp", 2, "--portable-kernels", "--watchdog-timeout", 4)


def without_mbind(work):
    """Runs `work` on a thread to which, as in Docker, mbind is refused. Programs that it starts inherit that."""

    def confined():
        load, jump_if, give, mbind, refuse, allow = 0x20, 0x15, 0x06, 237, 0x50001, 0x7FFF0000
        rules = [(load, 0, 0, 0), (jump_if, 0, 1, mbind), (give, 0, 0, refuse), (give, 0, 0, allow)]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
        prctl, no_new_privileges, set_seccomp = ctypes.CDLL(None).prctl, 38, 22
        program = struct.pack("HP", len(rules), ctypes.addressof(code))
        if prctl(no_new_privileges, 1, 0, 0, 0) != 0 or prctl(set_seccomp, 2, program, 0, 0) != 0:
            pytest.skip("needs seccomp")
        return work()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(confined).result()


def finding_of(check_name, env=None):
    report = json.loads(run("doctor", "--json", env=os.environ | (env or {})).stdout)
    return next(finding for finding in report["findings"] if finding["check"] == check_name)


@pytest.fixture
def one_node():
    """Every page lands on node 0 here, so those that were meant for a synthetic node are misplaced."""
    if [node.name for node in NODES.glob("node*")] != ["node0"]:
        pytest.skip("needs a machine with one NUMA node")


def test_misplaced_experts_are_reported_with_the_remedy(subjects, one_node):
    """Four slices over eight nodes: each node is meant to hold an eighth."""
    subject = subjects("minimax-wide")

    def start():
        env = {"HWLOC_SYNTHETIC": "pack:8 [numa] core:1 pu:1"}
        with serve("--model", subject.folder, *CPU.flags, env=env) as server:
            check(server, subject, CPU.rounding, SHORT)
            return server.log

    assert re.search(r"88% of the experts' RAM landed on another NUMA node.*SYS_NICE", without_mbind(start))


def test_doctor_sees_where_pages_land(one_node):
    numa = without_mbind(lambda: finding_of("numa", {"HWLOC_SYNTHETIC": "pack:2 [numa] core:1 pu:1"}))
    assert numa["verdict"] == "warning"
    assert numa["text"].startswith("50% of trial pages")
    assert "--cap-add SYS_NICE" in numa["remedy"]


def test_the_plan_gives_every_node_an_equal_share(subjects):
    machine = ("--cores", 64, "--sockets", 8, "--ram", 100, "--ram-bandwidth", 400, "--device", "cpu")
    report = json.loads(run("plan", "--model", subjects("minimax-wide").folder, "--json", *machine).stdout)
    assert report["expert_ram_bytes_by_node"] == {str(node): report["expert_bytes"] / 8 for node in range(8)}


@pytest.fixture
def inject(monkeypatch):
    """Sets faults of tests/machines/cuda_faults.cpp for every later server."""
    program = BINARY.with_name("tandem_with_faults")
    if not program.exists():
        pytest.skip("needs a build with its tests")
    monkeypatch.setattr(server_module, "BINARY", program)

    def set_faults(**faults):
        for name, value in faults.items():
            monkeypatch.setenv(f"FAULT_{name.upper()}", str(value))

    return set_faults


@pytest.fixture
def mock_nccl(monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(BINARY.with_name("mock_nccl")), prepend=os.pathsep)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("faults", "ranks"),
    [
        ({"other_pointer": 1}, 1),
        ({"registered_ranges": 0}, 1),
        ({"registered_ranges": 1, "other_pointer": 1}, 1),
        ({"registered_ranges": 3}, 2),
    ],
    ids=["other-pointer", "none-pinned", "one-layer-pinned", "ranks-pinned-unequally"],
)
def test_streaming_and_the_cache_stay_on(subjects, inject, faults, ranks):
    """The share is that of the decode step which start-up records before anything is pinned."""
    inject(**faults)
    subject, setup = subjects("v4"), gpu_with(5).fetching(0.25)
    with (setup.in_ranks(ranks) if ranks > 1 else setup).serve(subject.folder) as server:
        check(server, subject, setup.rounding, PREFILL)
        assert server.metrics()['tandem:expert_bytes_total,pipe="pcie"'] > 0
        check(server, subject, setup.rounding, DECODE)
        assert server.metrics()["tandem:expert_cache_upload_bytes_total"] > 0
        assert ("through a staging buffer" in server.log) == ("registered_ranges" in faults)


@pytest.mark.gpu
@pytest.mark.parametrize(("fault", "limit"), [("pinned_bytes", 5 * 10**8), ("pinned_call_bytes", 2 * 10**9)])
def test_the_prefix_cache_takes_what_can_be_pinned(subjects, inject, fault, limit):
    inject(**{fault: limit})
    subject, setup = subjects("v4"), gpu_with(5)
    with setup.serve(subject.folder, "--hicache-size", 3, "--chunked-prefill-size", 512) as server:
        assert ("The prefix cache gets" in server.log) == (fault == "pinned_bytes")
        assert ("and 3.00 GB of RAM" in server.log) == (fault == "pinned_call_bytes")
        check(server, subject, setup.rounding, SHORT)
        body = {"input_ids": random_tokens(400, 0), "sampling_params": {"max_new_tokens": 1}}
        assert [server.post("/generate", body)["meta_info"]["cached_tokens"] for _ in range(2)] == [0, 256]


@pytest.mark.gpu
def test_too_little_pinned_ram_is_not_blamed_on_the_gpus_memory(subjects, inject):
    inject(pinned_bytes=10**5)
    log = refused_start("--model", subjects("v4").folder, *GPU.flags, seconds=60)
    assert re.search("refuses to pin .* --chunked-prefill-size", log)
    assert "--mem-fraction-static" not in log


@pytest.mark.gpu
def test_doctor_finds_a_cap_on_pinning(inject):
    inject(pinned_bytes=3 * 10**8)
    assert finding_of("locked memory")["text"].startswith("Only 268.4 MB could be pinned")
    assert finding_of("gpu bandwidth")["text"].startswith("GPU 0 reads")


@pytest.mark.gpu
def test_a_driver_before_cuda_12_3_gets_no_dependent_launches(subjects, inject):
    inject(driver_version=12020)
    with GPU.serve(subjects("llama").folder) as server:
        assert "portable kernels" in server.log


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fault", "cause"),
    [("refused", "system error"), ("silent", "took over"), ("stuck", "took over"), ("wrong", "came out wrong")],
)
def test_sums_go_through_ram_when_nccl_fails_its_trial(subjects, inject, mock_nccl, fault, cause):
    inject(gpus=2, nccl=fault)
    subject, setup = subjects("minimax"), gpu_with(5)
    with setup.serve(subject.folder, *TWO_GPUS) as server:
        assert re.search(f"NCCL is not used.*{cause}.*--shm-size", server.log)
        assert sorted(re.findall(r"mock NCCL: (.*)", server.log)) == ["rank 0 aborted", "rank 1 aborted"]
        check(server, subject, setup.rounding, SHORT)


@pytest.mark.gpu
def test_nccl_that_was_asked_for_is_not_replaced(subjects, inject, mock_nccl):
    inject(gpus=2, nccl="refused")
    log = refused_start("--model", subjects("llama").folder, *TWO_GPUS, "--collectives", "nccl", seconds=60)
    assert re.search("--collectives nccl cannot work.*system error", log)


@pytest.mark.gpu
def test_the_real_nccl_is_aborted_when_it_cannot_start(subjects, inject):
    """It refuses two ranks on one GPU."""
    if not has_nccl():
        pytest.skip("needs libnccl.so.2")
    inject(gpus=2)
    subject = subjects("llama")
    with GPU.serve(subject.folder, *TWO_GPUS, "--watchdog-timeout", 60) as server:
        assert re.search("NCCL is not used.*failed at start-up", server.log)
        check(server, subject, GPU.rounding, SHORT)
