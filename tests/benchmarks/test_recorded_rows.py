"""Each script updates the rows that the page shows. Tandem is replaced by fixed reports, so no GPU is needed."""

import contextlib
import json
import sys
from types import SimpleNamespace

import pytest

import decode_rows
import desktop_rows
import draft_rows
import expert_kernels
import family_rows
import format_kernels
import guess_accuracy
import long_prompt_rows
import lookup_speed
import plan_accuracy
import schema_speed
import speed_runs
import speed_table
import tandem_runs
from render_tables import TABLES
from results import RESULTS, read_rows

SPEEDS = {"tokens": 8, "seconds": 0.25, "tokens_per_s": 80, "floor_tokens_per_s": 160, "hit_share": 0.25}
CPU_EXPERTS = {"cpu_expert_seconds": 0.064, "cpu_expert_bytes_per_s": 90e9}
ROUND = dict.fromkeys(["model_ms", "recording_ms", "drafting_ms", "cpu_expert_ms", "missed_mb"], 1)
DRAFTS = {"with_drafts": {"tokens_per_s": 120, "drafts_per_round": 2, "tokens_per_round": 2.5} | ROUND}
REPORT = {
    "cpu": "CPU",
    "gpu": "NVIDIA H100 80GB",
    "agent": dict.fromkeys(
        ["seconds", "first_prompt_seconds", "first_token_seconds", "tokens_per_s", "computed_prompt_tokens"], 1
    ),
    "ceilings": {"ram_bytes_per_s": 100e9, "gpu_bytes_per_s": 3000e9, "disk_bytes_per_s": 2e9},
    "ready_seconds": 1,
    "peak_ram_bytes": 2e9,
    "planned_ram_bytes": 3e9,
    "rows": [
        {"work": work, "prompt_tokens": tokens, "batch": batch, **SPEEDS, **CPU_EXPERTS, **DRAFTS}
        for work in ("prefill", "decode")
        for tokens in (*(8 << doublings for doublings in range(15)), 100_000)
        for batch in (1, *decode_rows.STREAMS)
    ],
}
CONFIG = {"num_hidden_layers": 43, "num_attention_heads": 48, "head_dim": 128}
SHARING = dict.fromkeys(
    ["stream_tokens_per_s", "stream_share", "longest_gap_seconds", "prompt_slowdown", "newcomer_seconds"], 1
)
PLAN = {
    "fits": True,
    "ram_bytes": 11e9,
    "gpu_bytes": 5e9,
    "uniform_decode_tokens_per_s": 100,
    "prefill": [{"prompt_tokens": tokens, "tokens_per_s": 60} for tokens in (512, 4096, 32768)],
}


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs a script, and gives the rows recorded so far."""
    path = tmp_path / "results.json"
    monkeypatch.setattr(tandem_runs, "output_of", lambda _: json.dumps(REPORT))
    for script in (speed_table, speed_runs, long_prompt_rows, expert_kernels, schema_speed):
        monkeypatch.setattr(script, "read_config", lambda _: CONFIG)
    for script in (family_rows, draft_rows):
        monkeypatch.setattr(script, "read_config", lambda _: {"text_config": dict(CONFIG)})
    stand_ins = {
        "HeldGpu": lambda _: SimpleNamespace(free_bytes=lambda: 0, close=lambda: None),
        "serve": lambda *_: contextlib.nullcontext(("", 0)),
        "seconds_for": lambda *_: 1,
        "cache_bytes": lambda _: 1,
        "generate": lambda _, prompt, **more: {"cached_tokens": len(prompt), "output_top_logprobs": [[[-1.0]]]},
        "write_deepseek_v4": lambda *_: None,
        "drop_from_page_cache": lambda _: None,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(desktop_rows, name, stand_in)
    monkeypatch.setattr(family_rows, "write_qwen35", lambda *_: None)
    monkeypatch.setattr(family_rows, "fill_with_noise", lambda _: None)
    monkeypatch.setattr(lookup_speed, "serve", lambda *_, algorithm: contextlib.nullcontext((algorithm, 0)))
    monkeypatch.setattr(lookup_speed, "decode_speed", lambda algorithm, _: 20 if algorithm == "NONE" else 50)
    monkeypatch.setattr(long_prompt_rows, "flash_seconds", lambda *_: {"flash": 0.2, "cudnn": 0.1})
    monkeypatch.setattr(long_prompt_rows, "measure_sharing", lambda *_: SHARING)
    speeds = dict(zip(decode_rows.SAMPLINGS, (200, 198, 190), strict=True))
    monkeypatch.setattr(decode_rows, "measure_sampling", lambda *_: [speeds])
    monkeypatch.setattr(guess_accuracy, "serve", lambda *_: contextlib.nullcontext(("", 0)))
    monkeypatch.setattr(guess_accuracy, "measure", lambda *_: {"guesses": 8, "right_share": 0.5})
    for script in (long_prompt_rows, format_kernels):
        monkeypatch.setattr(script, "write_minimax", lambda *_: None)
    monkeypatch.setattr(expert_kernels, "time_peer_at_its_best", lambda *_: [1e-3] * 3)
    monkeypatch.setattr(schema_speed, "serve", lambda *_: contextlib.nullcontext(("", 0)))
    monkeypatch.setattr(schema_speed, "seconds_for", lambda _, tokens, schema: tokens / (90 if schema else 100))
    monkeypatch.setattr(plan_accuracy, "served_memory", lambda *_: {"ram_bytes": 10e9, "gpu_bytes": 5e9})
    smaller = PLAN | {"ram_bytes": 9e9}
    monkeypatch.setattr(plan_accuracy, "output_of", lambda words: json.dumps(smaller if "--ram" in words else PLAN))

    def run_script(script, *flags):
        monkeypatch.setattr(sys, "argv", ["script", "--results", str(path), "--commit", "abcdef0", *flags])
        script.main()
        return {(row.table, row.name): row for row in read_rows(path)}

    return run_script


def test_the_scripts_can_measure_every_kept_row_again(run):
    for script in (speed_table, format_kernels, expert_kernels, plan_accuracy):
        run(script)
    run(speed_table, "--rows", "cpu_only")
    for kind in ("BF16", "Q4_K_M"):
        run(speed_table, "--rows", "cpu_long_prompt", "--gguf", f"granite-3.1-1b-a400m-{kind}.gguf")
    run(guess_accuracy, "folder", "granite-3.1-1b-a400m")
    run(lookup_speed, "folder", "granite-3.1-1b-a400m")
    rows = run(schema_speed, "tokenizer")

    kept = {(row.table, row.name): row for row in read_rows(RESULTS)}
    assert rows.keys() >= kept.keys()
    for key in kept:
        row = rows[key]
        assert kept[key].figures.keys() - row.figures.keys() <= {"times_peer"}, key  # that needs a peer
        assert (row.routing, row.commit, row.ceilings) == (kept[key].routing, "abcdef0", {"ram": 100, "gpu": 3000})
        assert any(column.cell(row) for column in TABLES[row.table] if column.key.startswith("figures")), key
    assert rows["schemas", "All on the GPU, free strings"].figures["cost"] == pytest.approx(0.1)
    assert rows["drafts", "DeepSeek-V4-Flash, none on the GPU"].figures["of_plain"] == 1.5
    assert rows["lookups", "granite-3.1-1b-a400m, prose"].figures["of_plain"] == 2.5
    assert rows["sampling", "Top-k 40 and top-p 0.95"].figures["cost"] == pytest.approx(0.01)
    assert rows["plan_memory", "Kimi-K2.5, INT4, RAM"].figures["gb_error"] == pytest.approx(0.1)
    assert rows["restart", "DeepSeek-V4-Flash"].settings["repeats"] == 1  # whatever --repeats says
    assert rows["kernels_in_decode", "DeepSeek-V4-Flash, MXFP4"].figures == {"gb_per_s": 90, "of_ram": 0.9}


def test_one_row_is_measured_alone_and_with_no_peer(run):
    (row,) = run(speed_table, "--rows", "decode_trace").values()
    assert (row.figures, row.peer) == ({"tokens_per_s": 80, "of_floor": 0.5, "hit_share": 0.25}, {})


def test_a_row_is_held_against_the_faster_peer_at_its_best(run, monkeypatch):
    def llama_bench(command, **_):
        speed = 50 if "-rtr" in command else 30
        tests = [(0, 128, speed), (32768, 128, speed - 30), (512, 0, 1000 / speed)]
        return [{"n_prompt": prompt, "n_gen": new, "samples_ts": [1, each, 999]} for prompt, new, each in tests]

    freetoken = [
        {"work": "trace", "setting": {"ratio": 0.25}, "runs": [10, 100, 999]},
        {"work": "trace", "setting": {"ratio": 0.25}, "runs": [70]},
        {"work": "uniform", "setting": {"ratio": 1}, "runs": [400]},
        {"work": "uniform", "setting": {"ratio": 0.25}, "runs": [40]},
        {"work": "prefill 512", "runs": [25]},
    ]
    monkeypatch.setattr(speed_runs, "write_deepseek_v4", lambda *_: None)
    monkeypatch.setattr(speed_runs, "run_llama_bench", llama_bench)
    monkeypatch.setattr(speed_runs, "run_freetoken", lambda *_: freetoken)
    names = ("decode_trace", "decode_uniform", "long_context", "prefill")
    rows = run(speed_table, "llama-bench", "--freetoken", "driver", "--rows", *names)

    def compared(*key):
        return list(rows[key].peer.values()), rows[key].figures["times_peer"]

    assert compared("decode", "25% on the GPU, trace") == ([50, 100], 0.8)
    assert compared("decode", "25% on the GPU, uniform") == ([50, 40], 1.6)
    assert compared("decode", "25% on the GPU, trace, after 32,768 tokens") == ([20], 4)
    assert compared("prefill", "512") == ([33.3333, 25], 2.4)


@pytest.mark.parametrize(("level", "has_bf16"), [("avx2", False), ("avx512_bf16", True), ("amx", True)])
def test_the_peer_gets_a_bf16_cache_only_where_it_has_one(run, monkeypatch, level, has_bf16):
    commands = []
    monkeypatch.setitem(REPORT, "cpu", f"CPU ({level}, 2 threads)")
    monkeypatch.setattr(speed_runs, "run_llama_bench", lambda command, **_: commands.append(command) or [])
    run(speed_table, "llama-bench", "--rows", "cpu_long_prompt", "--gguf", "model.gguf")
    assert any("bf16" in command for command in commands) == has_bf16


def test_attentions_rate_comes_from_the_quadratic_part_of_the_time(run, monkeypatch):
    # Four layers at 100 TFLOP/s, with 2 x 48 heads x 128 operations for each square token, beside a linear part.
    rows = [
        {"work": "prefill", "prompt_tokens": tokens, "seconds": 4 * 12288 * tokens**2 / 100e12 + tokens / 9000}
        for tokens in (32768, 65536)
    ]
    monkeypatch.setattr(tandem_runs, "output_of", lambda _: json.dumps(REPORT | {"rows": rows}))
    (row,) = run(speed_table, "--rows", "attention_alone").values()
    assert row.figures == pytest.approx({"tflops": 100, "of_flash": 100 / (52.78 / 0.2)}, rel=1e-3)


def test_a_plan_that_ignores_a_smaller_budget_fails(run, monkeypatch):
    monkeypatch.setattr(plan_accuracy, "output_of", lambda _: json.dumps(PLAN))
    with pytest.raises(SystemExit, match="neither fits nor refuses"):
        run(plan_accuracy)
