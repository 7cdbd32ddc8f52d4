"""The rows of speed_table.py for drafts. A random head really runs, and its acceptance is replayed."""

from collections.abc import Callable

from long_prompt_rows import ALL_ON_GPU
from speed_runs import CUT_LAYERS, QUARTER, Runs
from tandem_runs import DATA, NVFP4, Json, read_config

# Tokens a round, for one draft and more, on coding prompts with thinking. From SemiAnalysisAI's InferenceX.
V4_MTP = (1.79, 2.27, 2.49, 2.54, 2.55, 2.55)  # of V4-Pro
V4_DSPARK = (1.84, 2.51, 3.01, 3.36, 3.61)  # of V4-Pro-0813
QWEN35_MTP = (1.93, 2.73, 3.39, 3.97, 4.41, 4.80)  # of the 397B


def compare(runs: Runs, name: str, config: Json, lengths: tuple[float, ...], *flags: object) -> None:
    """Without drafts the head is not loaded, and leaves its memory to the experts."""
    flags = (*flags, "--routing", runs.options.trace)
    plain = runs.other_model(name, config, *flags)["rows"][-1]["tokens_per_s"]
    report = runs.other_model(name, config, *flags, "--acceptance-lengths", *lengths)
    figures = report["rows"][-1]["with_drafts"]
    figures |= {"plain_tokens_per_s": plain, "of_plain": figures["tokens_per_s"] / plain}
    layers = config.get("text_config", config)["num_hidden_layers"]
    runs.recorder.record("drafts", name, report, figures, None, "trace", layers=layers)


def v4_cut(runs: Runs, name: str, lengths: tuple[float, ...], *flags: object) -> None:
    compare(runs, f"DeepSeek-V4-Flash, {name}", runs.config | {"num_hidden_layers": CUT_LAYERS}, lengths, *flags)


def drafts_whole_model(runs: Runs) -> None:
    compare(runs, "DeepSeek-V4-Flash, as many on the GPU as fit", runs.config, V4_MTP, "--device", "cuda")


def drafts_dspark(runs: Runs) -> None:
    config = read_config(DATA / "deepseek-v4-flash-0731" / "config.json")
    compare(runs, "DeepSeek-V4-Flash-0731, DSpark, as many on the GPU as fit", config, V4_DSPARK, "--device", "cuda")


def agent(runs: Runs, name: str, *flags: object) -> None:
    config = read_config(DATA / "deepseek-v4-flash-0731" / "config.json")
    report = runs.other_model(name, config, "--device", "cuda", "--routing", runs.options.trace, *flags)
    runs.recorder.record("agent", name, report, report["agent"], None, "trace")


def agent_plain(runs: Runs) -> None:
    agent(runs, "Without drafts", "--agent-turns", 20)


def agent_dspark(runs: Runs) -> None:
    agent(runs, "With DSpark", "--agent-turns", 20, "--acceptance-lengths", *V4_DSPARK)


def drafts_qwen35(runs: Runs) -> None:
    config = read_config(DATA / "qwen3.5" / "config.35b-a3b.json") | {"quantization_config": NVFP4}
    compare(runs, "Qwen3.5-35B, NVFP4, all on the GPU", config, QWEN35_MTP, *ALL_ON_GPU)


def drafts_none_on_gpu(runs: Runs) -> None:
    v4_cut(runs, "none on the GPU", V4_MTP, "--device", "cuda", "--kt-gpu-experts-ratio", 0)


def drafts_rejected(runs: Runs) -> None:
    v4_cut(runs, "all on the GPU, always rejected", (1,), *ALL_ON_GPU)


def drafts_many_sequences(runs: Runs) -> None:
    v4_cut(runs, "25% on the GPU, 32 sequences", V4_MTP, *QUARTER, "--batch-sizes", 32, "--prompt-tokens", 64)


ROWS: list[Callable[[Runs], None]] = [
    drafts_whole_model,
    drafts_dspark,
    drafts_qwen35,
    drafts_none_on_gpu,
    drafts_rejected,
    drafts_many_sequences,
    agent_plain,
    agent_dspark,
]
