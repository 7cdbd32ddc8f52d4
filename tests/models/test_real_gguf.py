"""Published weights, through llama.cpp's converter and quantiser, answer as they do in transformers.

The oracle gets the weights as the gguf package decodes them.
"""

import shutil
import subprocess

import pytest
import torch
import transformers

from support import noise, real_models
from support.agreement import Distance, assert_agrees, effect_of
from support.llama_cpp import converter, gguf
from support.oracle import Oracle
from support.setups import CPU, GPU
from support.workloads import transcribe

NEEDS_QUANTISER = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp's programs on PATH")
FILES = [
    pytest.param((real_models.SMOLLM, "Q8_0"), id="SmolLM2-Q8_0"),
    pytest.param((real_models.SMOLLM, "Q4_K_M"), id="SmolLM2-Q4_K_M", marks=NEEDS_QUANTISER),
    pytest.param((real_models.GRANITE, "Q4_K_M"), id="granite-Q4_K_M", marks=NEEDS_QUANTISER),
]


def convert(source, file_type, folder):
    """What llama-quantize writes is split as well."""
    if file_type == "Q8_0":
        converter(source, folder / "model.gguf", "MOSTLY_Q8_0").write()
        return
    full, whole = folder / "full", folder / "whole"
    converter(source, full, "MOSTLY_BF16").write()
    subprocess.run(["llama-quantize", full, whole, file_type], check=True, capture_output=True)
    subprocess.run(["llama-gguf-split", whole, folder / "model"], check=True, capture_output=True)
    full.unlink()


def load_weights(model, folder):
    stored = {tensor.name: tensor for file in folder.glob("*.gguf") for tensor in gguf.GGUFReader(file).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)

    def decoded(name):
        return torch.tensor(gguf.quants.dequantize(stored[name].data, stored[name].tensor_type))

    for name, weight in model.named_parameters():
        block = "blk." + name.split(".")[2]
        if name.endswith("experts.gate_up_proj"):
            values = torch.cat([decoded(f"{block}.ffn_{part}_exps.weight") for part in ("gate", "up")], 1)
        elif name.endswith("experts.down_proj"):
            values = decoded(f"{block}.ffn_down_exps.weight")
        elif "router" in name:
            values = decoded(f"{block}.ffn_gate_inp.weight")
        else:
            values = decoded(names.get_name(name, try_suffixes=[".weight"]))
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # GGUF has each rotary pair side by side
            values = values.unflatten(0, (-1, model.model.layers[0].self_attn.head_dim // 2, 2)).transpose(1, 2)
        weight.copy_(values.reshape(weight.shape))


@pytest.fixture(scope="module", params=FILES)
def model(request, tmp_path_factory):
    name, file_type = request.param
    source = real_models.find(name)
    if source is None:
        pytest.skip(f"needs {name}, which is not cached and cannot be downloaded")
    folder = tmp_path_factory.mktemp("gguf")
    convert(source, file_type, folder)
    oracle = Oracle.of_folder(source)
    load_weights(oracle.model, folder)
    return folder, transformers.AutoTokenizer.from_pretrained(source), oracle


@pytest.mark.parametrize("setup", [CPU.param(), GPU.param()])
def test_chat(model, setup):
    folder, tokenizer, oracle = model
    prompt = real_models.chat_prompt(tokenizer)
    length = real_models.ANSWER_TOKENS
    with setup.serve(folder, "--kt-gpu-experts-ratio", 0.5, "--sampling-defaults", "openai") as server:
        [transcript] = transcribe(server, [prompt], [{"temperature": 0, "max_new_tokens": length}])
        server.request("POST", "/flush_cache")
        chat = server.post(
            "/v1/chat/completions", {"messages": real_models.CHAT, "temperature": 0, "max_tokens": length}
        )

    # Every input of a product is rounded to 8 bits, and what that does depends on the model's outliers.
    rounding = [noise.imitate(setup.rounding, r"^(?!.*router)", seed) for seed in range(3)]
    draws = [effect_of(change, oracle, transcript.tokens) for change in rounding]
    tolerance = Distance(*(2 * max(errors) for errors in zip(*draws, strict=True)))
    assert_agrees(transcript, oracle.predict(transcript.tokens), tolerance, "GGUF")
    assert effect_of(real_models.FAULT, oracle, transcript.tokens).exceeds(tolerance)

    assert chat["usage"]["prompt_tokens"] == len(prompt)
    answer = tokenizer.decode(transcript.tokens[len(prompt) :], skip_special_tokens=True)
    assert chat["choices"][0]["message"]["content"][:40] == answer[:40]
