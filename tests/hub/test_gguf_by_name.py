"""org/repo:NAME names one of a repository's GGUF models, and `tandem plan` compares them all."""

import json
from pathlib import Path

import huggingface_hub
import pytest

from mock_hub import REPO, mock_hub
from support import gqa_checkpoints
from support.gguf_checkpoints import converter_of
from support.llama_cpp import gguf
from support.server import refused_start, run, serve

SPLIT = [f"UD-Q8_K_XL/Model-UD-Q8_K_XL-0000{part}-of-00002.gguf" for part in (1, 2)]
MACHINE = ("--device", "cpu", "--cores", 16, "--ram", 64, "--ram-bandwidth", 80)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """One model as llama.cpp's converter writes it in three types, beside what else such repositories hold."""
    checkpoint = gqa_checkpoints.qwen3_moe()

    def convert(file_type, **options):
        folder = tmp_path_factory.mktemp("converted")
        model = converter_of(checkpoint, folder, options)
        model.ftype = gguf.LlamaFileType[file_type]
        model.write()
        return [file.read_bytes() for file in sorted(folder.glob("*.gguf"))]

    files = dict(zip(SPLIT, convert("MOSTLY_Q8_0", split_max_tensors=14), strict=True))
    files |= {"Model-BF16.gguf": convert("MOSTLY_BF16")[0], "Model.f32.gguf": convert("ALL_F32")[0]}
    others = ("README.md", "mmproj-Model-F16.gguf", "imatrix_unsloth.gguf", "../outside-Q2_K.gguf")
    return files | dict.fromkeys(others, b"not a model") | {"Model-TQ1_0.gguf": b"GGUF, but damaged"}


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    with mock_hub(dict(published)) as hub:
        for name in ("HF_HUB_OFFLINE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        settings = {"HF_ENDPOINT": hub.url, "HF_HOME": tmp_path, "HF_HUB_CACHE": tmp_path, "no_proxy": "*"}
        for name, value in settings.items():
            monkeypatch.setenv(name, str(value))
        yield hub


def experts_served(model, *flags):
    """Their format, by the log."""
    with serve("--model", model, "--device", "cpu", "--max-total-tokens", 256, *flags) as server:
        request = {"model": model, "prompt": [5, 6], "max_tokens": 2, "ignore_eos": True}
        assert server.post("/v1/completions", request)["model"] == model
        return server.log.split(" each, as ")[1].split()[0]


def plan(model, *flags):
    result = run("plan", "--model", model, *MACHINE, *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout) if "--json" in flags else result.stdout


def test_the_mock_lists_its_files_as_the_hubs_own_client_expects(hub):
    assert sorted(huggingface_hub.HfApi(hub.url, token=False).list_repo_files(REPO)) == sorted(hub.files)
    assert hub.requests > 2


def test_just_the_named_files_are_downloaded_once(hub, tmp_path, monkeypatch):
    assert experts_served(f"{REPO}:UD-Q8_K_XL") == "Q8_0"
    assert hub.sent == {name: len(hub.files[name]) for name in SPLIT}
    for name in SPLIT:
        assert Path(huggingface_hub.try_to_load_from_cache(REPO, name, tmp_path)).read_bytes() == hub.files[name]

    hub.requests = 0
    assert experts_served(f"{REPO}:ud-q8_k_xl") == "Q8_0"
    assert hub.requests == 0
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "HF_HUB_OFFLINE" in refused_start("--model", f"{REPO}:BF16")


def test_a_short_name_gives_way_to_a_model_that_has_just_that_name(hub):
    assert experts_served(f"{REPO}:Q8_K_XL") == "Q8_0"
    hub.commit, hub.files["Model-Q8_K_XL.gguf"] = "b" * 40, hub.files["Model-BF16.gguf"]
    assert experts_served(f"{REPO}:Q8_K_XL") == "BF16"
    hub.sent.clear()
    assert experts_served(f"{REPO}:UD-Q8_K_XL") == "Q8_0"
    assert hub.sent == {}


def test_a_download_that_stopped_between_parts_goes_on(hub, tmp_path):
    huggingface_hub.hf_hub_download(REPO, SPLIT[0], cache_dir=tmp_path, endpoint=hub.url, token=False)
    hub.sent.clear()
    assert experts_served(f"{REPO}:UD-Q8_K_XL") == "Q8_0"
    assert list(hub.sent) == SPLIT[1:]


def test_experts_can_be_named_so_too(hub):
    assert experts_served(f"{REPO}:BF16", "--kt-weight-path", f"{REPO}:UD-Q8_K_XL") == "Q8_0"


@pytest.mark.parametrize("name", ["", ":", ":Q2_K", ":F16", ":../outside-Q2_K"])
def test_without_a_fitting_name_the_choices_are_listed(hub, name):
    log = refused_start("--model", REPO + name)
    assert f"pass {REPO}:NAME with one of BF16, f32, TQ1_0, UD-Q8_K_XL." in log
    assert hub.sent == {}


def test_two_models_of_one_type_go_by_their_whole_names(hub):
    hub.files["Other-BF16.gguf"] = hub.files["Model.f32.gguf"]
    assert "Model-BF16, Other-BF16" in refused_start("--model", f"{REPO}:BF16")
    assert experts_served(f"{REPO}:Other-BF16") == "F32"


def test_a_repositorys_only_model_needs_no_name(hub):
    hub.files = {name: hub.files[name] for name in (*SPLIT, "mmproj-Model-F16.gguf")} | {"config.json": b"{}"}
    assert plan(REPO, "--json")["expert_formats"] == "Q8_0"
    assert experts_served(REPO) == "Q8_0"


def test_what_the_hub_lacks_is_named(hub):
    assert "check --revision" in refused_start("--model", f"{REPO}:BF16", "--revision", "v2")
    del hub.files[SPLIT[1]]
    assert f"lacks {SPLIT[1]}" in refused_start("--model", f"{REPO}:UD-Q8_K_XL")
    hub.lists_files = False
    assert "list of files (HTTP 403)" in refused_start("--model", f"{REPO}:BF16")
    assert hub.sent == {}


def test_plan_compares_the_models_from_their_headers(hub, tmp_path):
    report = plan(REPO, "--json")
    damaged, *sound = report["variants"]
    assert (damaged["fits"], damaged["model"]) == (False, f"{REPO}:TQ1_0")
    assert [each["model"].split(":")[1] for each in sound] == ["UD-Q8_K_XL", "BF16", "f32"]
    assert sound[0]["bytes"] == sum(len(hub.files[name]) for name in SPLIT)
    assert [each["bits_per_weight"] for each in sound] == pytest.approx([8.5, 16, 32], rel=0.02)
    assert sound[0]["decode_tokens_per_s"] > sound[1]["decode_tokens_per_s"] > sound[2]["decode_tokens_per_s"]
    # 2 layers of 24 experts with three matrices of 256 by 256, in blocks of 34 bytes for 32 weights.
    assert (report["model"], report["expert_bytes"]) == (f"{REPO}:UD-Q8_K_XL", 2 * 24 * 3 * 256 * 256 * 34 // 32)
    assert max(hub.sent.values()) < 1.1 * 2**20 < min(len(hub.files[name]) for name in SPLIT) / 2
    assert list(tmp_path.rglob("*.gguf")) == []

    assert f"The best here is --model {REPO}:UD-Q8_K_XL\n" in plan(REPO)
    assert "None fits" in plan(REPO, "--ram", 0.1)
    assert plan(f"{REPO}:bf16", "--json")["expert_formats"] == "BF16"
