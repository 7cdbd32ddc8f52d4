"""Prefixes outlive a restart, and whatever happens to their files, scores agree with transformers."""

import hashlib
import os
import random
import shutil
import signal
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPException

import pytest

from support.prefix_scores import ask
from support.server import refused_start, serve
from support.setups import CPU, GPU, gpu_with
from support.subject import random_tokens

FOLDER = "tandem-prefixes-v1"
DOCUMENT = random_tokens(300, seed=20)


def compute(server, prompt, **more):
    """Gives how many tokens were cached."""
    reply = server.post("/generate", {"input_ids": prompt, "sampling_params": {"max_new_tokens": 1}, **more})
    return reply["meta_info"]["cached_tokens"]


def cached(server, subject, setup=CPU, prompt=DOCUMENT, start=256):
    return ask(server, subject, setup, [prompt], start)[1][0]


def files(parent, pattern="*"):
    """From a prefix's start to its end."""
    return sorted((parent / FOLDER).glob(pattern), key=lambda file: -file.stat().st_mtime_ns)


def save_document(model, parent, *flags):
    with CPU.serve(model, "--prefix-cache-dir", parent, *flags) as server:
        assert compute(server, DOCUMENT) == 0


@pytest.mark.parametrize(
    ("name", "setup"),
    [
        CPU.param("llama"),
        CPU.param("v4"),
        CPU.in_ranks(2).param("qwen35"),
        GPU.param("llama"),
        gpu_with(40).param("v4"),
        gpu_with(5).in_ranks(2).param("qwen35"),
    ],
)
def test_a_conversation_resumes_after_a_restart(subjects, tmp_path, name, setup):
    subject = subjects(name)
    flags = ("--prefix-cache-dir", tmp_path / "new" / "folder", "--max-total-tokens", 512)
    with setup.serve(subject.folder, *flags) as server:
        assert cached(server, subject, setup) == 0
        # This chat passes 256 while it decodes, and pushes the document's pages out.
        [chat], _ = ask(server, subject, setup, [random_tokens(230, seed=22)], 229, new_tokens=170)
    with setup.serve(subject.folder, *flags) as server:
        assert cached(server, subject, setup, chat[:300] + random_tokens(100, seed=23)) == 256
        assert cached(server, subject, setup, start=100) == 0, "scores need those tokens computed"
        assert "256 tokens read from disk" in server.log
    with setup.serve(subject.folder, *flags) as server:
        prompts = [DOCUMENT[:260] + random_tokens(20, seed) for seed in range(3)]
        assert ask(server, subject, setup, prompts, 256)[1] == [256] * 3
        assert server.request("POST", "/flush_cache").status == 200
        assert compute(server, chat) == 0


def test_the_files_are_as_documented(subjects, tmp_path):
    with CPU.serve(subjects("v4").folder, "--prefix-cache-dir", tmp_path) as server:
        compute(server, DOCUMENT)
    assert (tmp_path / FOLDER).stat().st_mode & 0o777 == 0o700
    model = files(tmp_path)[0].name[:64]
    chain, expected = hashlib.sha256(b"salt:").hexdigest(), set()
    for page in (DOCUMENT[:128], DOCUMENT[128:256]):
        chain = hashlib.sha256(chain.encode() + struct.pack("<128i", *page)).hexdigest()
        expected.add(f"{model}-{chain}.page")
    assert {file.name for file in files(tmp_path)} == expected | {f"{model}-{chain}.snapshot"}
    for file in files(tmp_path):
        assert file.stat().st_mode & 0o777 == 0o600
        assert struct.unpack_from("<8sQ", file.read_bytes()) == (b"TANDEMKV", 1)


@pytest.mark.parametrize(
    ("name", "pattern", "index", "left"),
    [("llama", "*.page", 1, 128), ("v4", "*.page", 1, 0), ("v4", "*.snapshot", 0, 0)],
)
def test_a_damaged_file_is_computed_and_written_again(subjects, tmp_path, name, pattern, index, left):
    subject = subjects(name)
    save_document(subject.folder, tmp_path)
    victim = files(tmp_path, pattern)[index]
    victim.write_bytes(victim.read_bytes()[:24].ljust(victim.stat().st_size, b"\0"))  # as after a power cut
    for expected in (left, 256):
        with CPU.serve(subject.folder, "--prefix-cache-dir", tmp_path) as server:
            assert cached(server, subject) == expected
            assert ("is damaged" in server.log) == (expected == left)


def test_only_the_same_weights_config_layout_and_salt_share_files(subjects, tmp_path):
    model = shutil.copytree(subjects("llama").folder, tmp_path / "model")
    save_document(model, tmp_path)
    for flags in (
        ["--json-model-override-args", '{"rms_norm_eps": 0.01}'],
        ["--kv-cache-dtype", "fp8_e4m3"],
        ["--tp", 2],
    ):
        save_document(model, tmp_path, *flags)
    with CPU.serve(model, "--prefix-cache-dir", tmp_path) as server:
        assert compute(server, DOCUMENT, cache_salt="secret") == 0
        assert compute(server, DOCUMENT) == 256

    # Another weight, in the same file, with its size and time of modification kept.
    weights = next(model.glob("*.safetensors"))
    before = weights.stat()
    with weights.open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"\0\0")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    save_document(model, tmp_path)


def test_the_limit_keeps_the_start_of_the_latest_prefix(subjects, tmp_path):
    subject = subjects("llama")
    save_document(subject.folder, tmp_path)
    limit = 3.5 * files(tmp_path)[0].stat().st_size
    flags = ("--prefix-cache-dir", tmp_path, "--prefix-cache-disk-size", f"{limit / 1e9:.9f}")
    longer = random_tokens(700, seed=30)
    with CPU.serve(subject.folder, *flags) as server:
        compute(server, longer)
    assert sum(file.stat().st_size for file in files(tmp_path)) <= limit
    with CPU.serve(subject.folder, *flags) as server:
        assert compute(server, DOCUMENT[:200]) == 0
        compute(server, longer)
    with CPU.serve(subject.folder, *flags) as server:
        assert compute(server, longer) == 3 * 128


def test_a_folder_that_vanishes_costs_only_the_saving(subjects, tmp_path):
    subject = subjects("llama")
    with CPU.serve(subject.folder, "--prefix-cache-dir", tmp_path) as server:
        (tmp_path / FOLDER).rmdir()
        assert cached(server, subject) == 0
        deadline = time.monotonic() + 30
        while "not saved" not in server.log:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert cached(server, subject) == 256


def test_two_servers_on_one_folder(subjects, tmp_path):
    subject = subjects("v4")
    flags = ("--prefix-cache-dir", tmp_path, "--kt-cpuinfer", 1)
    prompts = [random_tokens(270, seed) for seed in range(40, 44)]
    with (
        CPU.serve(subject.folder, *flags) as one,
        CPU.serve(subject.folder, *flags) as other,
        ThreadPoolExecutor() as pool,
    ):
        list(pool.map(lambda server: [compute(server, prompt) for prompt in prompts], (one, other)))
    with CPU.serve(subject.folder, *flags) as server:
        assert ask(server, subject, CPU, prompts, 256, new_tokens=20)[1] == [256] * 4


def test_kills_at_random_moments_while_it_writes(subjects, tmp_path):
    subject = subjects("llama")
    moments = random.Random(0)
    prompts = [random_tokens(450, seed) for seed in range(50, 56)]
    flags = ("--model", subject.folder, *CPU.flags, "--kt-cpuinfer", 1, "--prefix-cache-dir", tmp_path)
    for prompt in prompts:
        with serve(*flags, status=-signal.SIGKILL) as server:
            before = set((tmp_path / FOLDER).iterdir())

            def kill(server=server, before=before):
                while set((tmp_path / FOLDER).iterdir()) <= before and server.process.poll() is None:
                    pass
                time.sleep(moments.uniform(0, 0.001))
                server.process.kill()

            killer = threading.Thread(target=kill)
            killer.start()
            with suppress(ConnectionError, HTTPException):
                compute(server, prompt)
            server.process.wait(60)
            killer.join()
    with serve(*flags) as server:
        assert not files(tmp_path, "draft-*")
        assert sum(ask(server, subject, CPU, prompts, 400, new_tokens=8)[1]) > 0
        assert "damaged" not in server.log


def test_refusals(subjects, tmp_path):
    def refusal(folder, *flags):
        return refused_start("--model", subjects("llama").folder, *CPU.flags, "--prefix-cache-dir", folder, *flags)

    (tmp_path / "file").touch()
    assert "cannot make" in refusal(tmp_path / "file")
    assert "--disable-radix-cache" in refusal(tmp_path, "--disable-radix-cache")
    (tmp_path / FOLDER).symlink_to(tmp_path)
    assert "not a folder of this user's own" in refusal(tmp_path)
    tmp_path.chmod(0o777)
    assert "anyone can replace" in refusal(tmp_path)
