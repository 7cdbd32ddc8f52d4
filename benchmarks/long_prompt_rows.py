"""The rows of speed_table.py for prompts as long as a coding agent's."""

import statistics
import time
from collections.abc import Callable

from minimax_gguf import write_minimax
from sharing import measure_sharing
from speed_runs import CUT_LAYERS, DEEPSEEK_CUT, LONG_PROMPT, QUARTER, Runs
from tandem_runs import Json, read_config, row_of

ALL_ON_GPU = ("--device", "cuda", "--kt-gpu-experts-ratio", 1)
TOKENS = 65536
LENGTHS = (512, 2048, 8192, 32768, 65536, 100_000)


def prefill_of(*tokens: int) -> tuple[object, ...]:
    """The first length is also the warm-up's, so it is short."""
    return "--prompt-tokens", 512, *tokens, "--decode-tokens", 0


def record(runs: Runs, name: str, report: Json, tokens: int, layers: int, peer: float | None = None) -> None:
    runs.record("long_prefill", name, report, ("prefill", tokens), peer, layers=layers, prompt_tokens=tokens)


def quarter_on_gpu(runs: Runs, name: str, config: Json, tokens: int) -> None:
    report = runs.other_model(name, config, *QUARTER, *prefill_of(tokens))
    record(runs, f"{name}, 25% on the GPU", report, tokens, config["num_hidden_layers"])


def minimax_q4_k(runs: Runs) -> None:
    report, peer = runs.on_gguf(write_minimax, runs.minimax_config(), *LENGTHS)
    runs.record_family("MiniMax-M2.1, Q4_K", report, CUT_LAYERS, peer)
    for tokens in LENGTHS:
        work, decode = ("prefill", tokens), row_of(report, "decode", tokens)["tokens_per_s"]
        runs.record(
            "by_length", f"{tokens:,}", report, work, peer.get(work), prompt_tokens=tokens, decode_tokens_per_s=decode
        )


def long_minimax(runs: Runs) -> None:
    quarter_on_gpu(runs, "MiniMax-M2.1, FP8", runs.minimax_config(), TOKENS)


def long_glm(runs: Runs) -> None:
    quarter_on_gpu(runs, "GLM-4.5, NVFP4", runs.glm_config(), TOKENS)


def long_deepseek_v3(runs: Runs) -> None:
    quarter_on_gpu(runs, "DeepSeek-V3, FP8", read_config(runs.options.v3_config) | DEEPSEEK_CUT, LONG_PROMPT)


def long_deepseek_v32(runs: Runs) -> None:
    config, tokens = read_config(runs.options.v32_config) | DEEPSEEK_CUT, 131072
    name, layers = "DeepSeek-V3.2, FP8, all on the GPU", config["num_hidden_layers"]
    report = runs.other_model(name, config, *ALL_ON_GPU, "--prompt-tokens", 512, tokens)
    record(runs, name, report, tokens, layers)
    share = row_of(report, "decode", tokens)["tokens_per_s"] / row_of(report, "decode", 512)["tokens_per_s"]
    runs.record("long_decode", name, report, ("decode", tokens), layers=layers, prompt_tokens=tokens, of_short=share)


def prefill_all(runs: Runs) -> None:
    report, peer = runs.all_on_gpu(), runs.peer_all_on_gpu().get(("prefill", 4096))
    record(runs, "DeepSeek-V4-Flash, all on the GPU", report, 4096, CUT_LAYERS, peer)


def long_whole_model(runs: Runs) -> None:
    layers = runs.config["num_hidden_layers"]
    record(runs, "DeepSeek-V4-Flash, as many on the GPU as fit", runs.whole(), LONG_PROMPT, layers)


def flash_seconds(config: Json, repeats: int) -> dict[str, float]:
    """PyTorch's time for one layer's causal attention, by back end."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    queries, keys, values = (
        torch.randn(1, config[f"num_{kind}_heads"], TOKENS, config["head_dim"], device="cuda", dtype=torch.bfloat16)
        for kind in ("attention", "key_value", "key_value")
    )

    def once() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        torch.nn.functional.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
        torch.cuda.synchronize()
        return time.perf_counter() - start

    seconds = {}
    for name, backend in (("flash", SDPBackend.FLASH_ATTENTION), ("cudnn", SDPBackend.CUDNN_ATTENTION)):
        with sdpa_kernel(backend):
            seconds[name] = statistics.median([once() for _ in range(repeats + 1)][1:])
    return seconds


def attention_alone(runs: Runs) -> None:
    """Only attention takes more than twice the time for twice the tokens, and that excess is half of its work."""
    layers = 4
    config = runs.minimax_config() | {"num_hidden_layers": layers, "num_local_experts": 8, "intermediate_size": 256}
    report = runs.other_model("attention", config, *ALL_ON_GPU, *prefill_of(TOKENS // 2, TOKENS))
    half, whole = (row_of(report, "prefill", tokens)["seconds"] for tokens in (TOKENS // 2, TOKENS))
    teraflop = 2 * TOKENS**2 * config["num_attention_heads"] * config["head_dim"] / 1e12
    rate = teraflop * layers / (2 * (whole - 2 * half))
    peers = {
        f"{name}_tflops": teraflop / seconds for name, seconds in flash_seconds(config, runs.options.repeats).items()
    }
    figures = {"tflops": rate, "of_flash": rate / peers["flash_tflops"]}
    runs.recorder.record("attention", "MiniMax-M2.1, 65,536 tokens", report, figures, peers, layers=layers)


def sharing(runs: Runs) -> None:
    config = runs.minimax_config()
    report = runs.ceilings()
    figures = measure_sharing(runs.options.tandem, config, runs.options.repeats, *QUARTER)
    runs.recorder.record("sharing", "MiniMax-M2.1, FP8", report, figures, None, "sampled", layers=CUT_LAYERS)


ROWS: list[Callable[[Runs], None]] = [
    minimax_q4_k,
    long_minimax,
    long_glm,
    long_deepseek_v3,
    long_deepseek_v32,
    prefill_all,
    long_whole_model,
    attention_alone,
    sharing,
]
