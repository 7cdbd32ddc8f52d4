"""`tandem plan` says what `tandem serve` then does."""

import json
import re
import shlex
import shutil

import pytest

from support import launch_lines
from support.checkpoint import write_config
from support.data import DATA
from support.server import run, serve
from support.setups import CPU, gpu_with
from support.v4_checkpoints import FLASH_CONFIG

GIB = 2**30
# With these nothing is measured.
SERVER = ("--cores", 64, "--sockets", 2, "--ram-bandwidth", 400, "--ram", 1000, "--gpu-memory", 32)


def plan(model, *flags):
    result = run("plan", "--model", model, "--json", *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def change_of(report, kind):
    return next((change for change in report["changes"] if change["kind"] == kind), None)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A config whose experts are those of DeepSeek-V4-Flash: 13,369,344 bytes each."""
    shape = {"hidden_size": 4096, "moe_intermediate_size": 2048, "n_routed_experts": 256, "expert_dtype": "fp4"}
    return write_config(tmp_path_factory.mktemp("wide"), FLASH_CONFIG | shape)


@pytest.mark.parametrize("setup", [CPU.param(), gpu_with(4).param()])
def test_it_plans_as_the_server_does(subjects, setup):
    subject = subjects("v32-amxint4")
    flags = [*subject.flags, *setup.flags, "--max-total-tokens", 1000, "--chunked-prefill-size", 96]
    report = plan(subject.folder, *flags)
    with serve("--model", subject.folder, *flags) as server:
        info, log = server.get("/server_info"), server.log
    assert report["fits"]
    assert report["machine"]["ram_bytes_per_s"]["source"] == "measured"
    for name in ("context_length", "max_running_requests", "chunked_prefill_size"):
        assert report[name] == info[name]
    assert f"Experts: {report['gpu_experts']} on the GPU" in log
    assert f"Dense weights {sum(report['memory']['dense_weights'].values()) / 1e6:.1f} MB" in log


def test_headers_decide_where_there_are_any(subjects, tmp_path):
    folder = subjects("minimax-gguf-experts").folder
    experts = subjects("minimax-gguf-experts").flags
    own, replaced = plan(folder, *SERVER), plan(folder, *experts, *SERVER)
    assert (own["expert_formats"], own["notes"]) == ("FP8", [])
    assert "Q4_K" in replaced["expert_formats"]

    shutil.copytree(folder, tmp_path / "partial")
    min((tmp_path / "partial").glob("*.safetensors")).unlink()
    partial = plan(tmp_path / "partial", *SERVER)
    assert "config alone" in partial["notes"][0]
    assert partial["expert_bytes"] == own["expert_bytes"]


def test_a_config_alone_is_enough(wide):
    for model in (wide, wide / "config.json"):
        assert plan(model, *SERVER)["expert_bytes"] == FLASH_CONFIG["num_hidden_layers"] * 256 * 13_369_344


@pytest.mark.parametrize(
    ("name", "line", "published_bytes"),
    [
        ("deepseek-v4-flash", launch_lines.DEEPSEEK_V4, 43 * 256 * 13_369_344),
        ("minimax-m2", launch_lines.MINIMAX, 62 * 256 * 14_159_232),
    ],
    ids=["v4", "minimax"],
)
def test_a_launch_line_is_planned_before_its_files_are_there(name, line, published_bytes):
    config = DATA / name / "config.json"
    if not config.exists():
        pytest.skip(f"needs {config}")
    report = plan(config, *shlex.split(line), "--model", config, "--kt-weight-path", "/not/there/yet", *SERVER)
    assert report["fits"]
    assert report["expert_bytes"] == pytest.approx(published_bytes, rel=0.005)
    assert report["gpu_bytes"] <= report["ranks"] * 32 * GIB


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_too_little_ram_gives_a_smaller_plan_or_numbers_and_a_way_out(wide, device):
    flags = [*SERVER, "--gpu-memory", 8, "--device", device, "--disable-radix-cache", "--context-length", 4096]
    flags += ["--load-format", "dummy"]  # which has no files to leave experts in
    roomy = plan(wide, *flags)
    budget = roomy["ram_bytes"]
    while (report := plan(wide, *flags, "--ram", (budget := 0.9 * budget) / GIB))["fits"]:
        assert report["ram_bytes"] <= budget
        assert report["memory"]["experts"]["ram_bytes"] < roomy["memory"]["experts"]["ram_bytes"]
    assert len(re.findall(r"[\d.]+ [GM]B", report["refusal"])) >= 2

    enough = int(re.match(r"Have (\d+) GiB of RAM", change_of(report, "hardware")["action"])[1])
    assert plan(wide, *flags, "--ram", enough)["fits"]
    assert not plan(wide, *flags, "--ram", enough - 1)["fits"]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_what_stays_on_disk_has_a_cost_and_a_way_out(wide, device):
    flags = [*SERVER, "--gpu-memory", 6, "--device", device, "--ram", 4]
    fast, slow = plan(wide, *flags), plan(wide, *flags, "--disk-bandwidth", 0.3)
    assert fast["machine"]["disk_bytes_per_s"] == {"value": 3e9, "source": "assumed"}
    assert fast["fits"] and fast["ram_bytes"] <= 4 * GIB
    assert fast["disk_expert_bytes"] >= fast["expert_bytes"] - 10 * GIB
    per_token = slow["disk_expert_bytes"] * FLASH_CONFIG["num_experts_per_tok"] / 256
    assert 0.6 * 0.3e9 < slow["uniform_decode_tokens_per_s"] * per_token < 0.3e9
    assert "fits, with some experts left on disk" in run("plan", "--model", wide, *flags).stdout

    enough = int(re.match(r"Have (\d+) GiB of RAM", change_of(fast, "hardware")["action"])[1])
    assert plan(wide, *flags, "--ram", enough)["disk_expert_bytes"] == 0
    assert plan(wide, *flags, "--ram", enough - 1)["disk_expert_bytes"] > 0


@pytest.mark.parametrize("gpu", [1.5, 4])
def test_every_remedy_leaves_an_agent_its_context(wide, gpu):
    longer = ("--json-model-override-args", '{"max_position_embeddings": 1048576}')
    report = plan(wide, *SERVER, *longer, "--gpu-memory", gpu, "--ram", 4, "--load-format", "dummy")
    assert not report["fits"]
    assert ("on each GPU and" in change_of(report, "hardware")["action"]) == (gpu == 1.5)
    assert min(change["then"]["context_length"] for change in report["changes"]) >= 65536


def test_speed_follows_the_bandwidth_and_stays_under_it(wide):
    slow, fast = (plan(wide, *SERVER, "--device", "cpu", "--ram-bandwidth", rate) for rate in (20, 40))
    expert_bytes = FLASH_CONFIG["num_hidden_layers"] * FLASH_CONFIG["num_experts_per_tok"] * 13_369_344
    assert 0.5 * 20e9 < slow["decode_tokens_per_s"] * expert_bytes < 20e9
    assert fast["decode_tokens_per_s"] == pytest.approx(2 * slow["decode_tokens_per_s"])


@pytest.mark.parametrize("flag", [("--kt-num-gpu-experts", 1), ("--kt-cpuinfer", 1, "--gpu-memory", 4)])
def test_it_names_the_flag_that_holds_the_speed_back(wide, flag):
    held, free = plan(wide, *SERVER, *flag), plan(wide, *SERVER, *flag[2:])
    assert change_of(held, "flags")["action"] == f"Leave out {flag[0]}"
    assert change_of(held, "flags")["then"]["decode_tokens_per_s"] == free["decode_tokens_per_s"]
    assert free["decode_tokens_per_s"] > held["decode_tokens_per_s"]


def test_the_text_has_every_part(wide):
    text = run("plan", "--model", wide, *SERVER, "--gpu-memory", 8, "--gpu-capability", 9.0).stdout
    for part in (
        " fits.",
        "overlapping kernels",
        "attention state",
        "A request may hold",
        "Decode: ",
        "Prefill of 512",
    ):
        assert part in text
    assert "What would help most" in text


def test_what_serve_would_refuse_in_the_files_is_an_error(subjects, tmp_path):
    assert "contradicts" in run("plan", "--model", subjects("v4").folder, "--kt-method", "FP8").stderr
    result = run("plan", "--model", write_config(tmp_path, {"architectures": ["Unheard"]}))
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)


def test_a_draft_head_is_planned_where_it_pays_or_is_asked_for(subjects):
    folder = subjects("v4").folder
    offloading = (*SERVER, "--kt-gpu-experts-ratio", 0.25)
    whole, without = plan(folder, *SERVER), plan(folder, *SERVER, "--speculative-algorithm", "NGRAM")
    assert (whole["draft_head"], without["draft_head"]) == (True, False)
    assert whole["gpu_experts"] == without["gpu_experts"] + 256
    assert not plan(folder, *offloading)["draft_head"]
    assert plan(folder, *offloading, "--speculative-algorithm", "NEXTN")["draft_head"]
