"""`tandem bench` does the work that it reports."""

import json
import subprocess

import pytest

from support.server import BINARY

# One layer's worth is enough: the others reuse it with shifted ids.
SAME_SIX = json.dumps({"layers": [[3, 9, 27, 81, 100, 243]]}) + "\n"


def bench(subjects, *flags):
    command = [BINARY, "bench", "--model", subjects("v4").folder, "--repeats", 1, "--kt-cpuinfer", 2, *flags]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)


def test_every_length_and_batch_gets_a_row(subjects):
    result = bench(subjects, "--device", "cpu", "--prompt-tokens", 16, 130, "--batch-sizes", 1, 3, "--json")
    assert result.returncode == 0, result.stderr
    rows = json.loads(result.stdout)["rows"]
    assert [(row["work"], row["prompt_tokens"], row["tokens"]) for row in rows] == [
        (work, prompt, tokens)
        for prompt in (16, 130)
        for work, tokens in (("prefill", prompt), ("decode", 128), ("decode", 3 * 128))
    ]
    assert all(row["tokens_per_s"] == pytest.approx(row["tokens"] / row["seconds"]) for row in rows)


def test_the_table_names_the_trace(subjects, tmp_path):
    (tmp_path / "six.jsonl").write_text(SAME_SIX * 8)
    result = bench(subjects, "--device", "cpu", "--prompt-tokens", 8, "--routing", tmp_path / "six.jsonl")
    assert "replays six.jsonl" in result.stdout, result.stderr
    assert "Decode x1 after 8" in result.stdout


@pytest.mark.parametrize(
    ("text", "complaint"),
    [(SAME_SIX + "{}\n", "line 2"), (SAME_SIX.replace("243", "256") * 2, "6 of 256"), ("", "fewer than two")],
)
def test_a_bad_trace_is_refused(subjects, tmp_path, text, complaint):
    (tmp_path / "bad.jsonl").write_text(text)
    result = bench(subjects, "--device", "cpu", "--routing", tmp_path / "bad.jsonl")
    assert result.returncode == 1
    assert complaint in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("drafts", [(), ("--acceptance-lengths", 1.9, 2.7, "--speculative-always")])
def test_an_agents_turns_resume_from_the_prefix_cache(subjects, tmp_path, drafts):
    (tmp_path / "six.jsonl").write_text(SAME_SIX * 8)
    flags = ("--agent-turns", 2, "--agent-tokens", 300, 200, 30, "--prompt-tokens", 8, "--json", *drafts)
    result = bench(subjects, "--device", "cpu", "--routing", tmp_path / "six.jsonl", *flags)
    assert result.returncode == 0, result.stderr
    run = json.loads(result.stdout)["agent"]
    # The prompts have 300, 500 and 730 tokens, and this model resumes at multiples of 256.
    assert run["computed_prompt_tokens"] == 300 + (500 - 256) + (730 - 512)
    assert run["seconds"] > run["first_prompt_seconds"] + run["first_token_seconds"] + 2 * 29 / run["tokens_per_s"]


@pytest.mark.gpu
def test_the_cache_learns_a_trace_that_repeats(subjects, tmp_path):
    (tmp_path / "six.jsonl").write_text(SAME_SIX * 100)
    result = bench(subjects, "--kt-num-gpu-experts", 6, "--routing", tmp_path / "six.jsonl", "--json")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["rows"][1]["hit_share"] == 1
