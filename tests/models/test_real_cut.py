"""Trained weights on real text agree with transformers on the kernels of the GPU and of AMX, in a small model.

It is SmolLM2's first layers in Q8_0, with the tokens of the text for a vocabulary. Each MLP is cut into experts that
every token picks, so it computes what it did before. Random weights lack a trained model's huge activations, and its
heads that look only at the first token.
"""

import json

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer

from support import faults, noise, real_models
from support.agreement import Distance, assert_agrees, distance, effect_of
from support.checkpoint import Checkpoint
from support.gguf_checkpoints import converter_of
from support.llama_cpp import gguf
from support.oracle import Oracle
from support.server import REPOSITORY
from support.setups import AMX, GPU, gpu_with
from support.workloads import SEED_DECIDES, transcribe

LAYERS = 12
EXPERTS = 4
TOKENS = 3000
DECODED = 40
Q8_0 = gguf.GGMLQuantizationType.Q8_0


def real_text(folder):
    """The published ids of the tokens that the text uses, and the text by their places in that list."""
    text = (REPOSITORY / "docs" / "architecture.md").read_text()
    used, prompt = torch.tensor(Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids[:TOKENS]).unique(
        return_inverse=True
    )
    return used, prompt.tolist()


def in_q8_0(weight):
    return torch.from_numpy(gguf.quants.dequantize(gguf.quants.quantize(weight.numpy(), Q8_0), Q8_0))


def cut_of(folder, used):
    published = json.loads((folder / "config.json").read_text())
    source = {name: tensor.float() for name, tensor in load_file(folder / "model.safetensors").items()}
    hidden, width = published["hidden_size"], published["intermediate_size"] // EXPERTS
    kept = ("hidden_size", "num_attention_heads", "num_key_value_heads", "rms_norm_eps", "rope_theta")
    config = {key: published[key] for key in (*kept, "max_position_embeddings", "tie_word_embeddings")} | {
        "architectures": ["GraniteMoeForCausalLM"],
        "model_type": "granitemoe",
        "attention_multiplier": (hidden / published["num_attention_heads"]) ** -0.5,
        "embedding_multiplier": 1.0,
        "residual_multiplier": 1.0,
        "logits_scaling": 1.0,
        "intermediate_size": width,
        "num_hidden_layers": LAYERS,
        "num_local_experts": EXPERTS,
        "num_experts_per_tok": EXPERTS,
        "vocab_size": len(used),
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    tensors = {"model.embed_tokens.weight": in_q8_0(source["model.embed_tokens.weight"][used])}
    tensors["model.norm.weight"] = source["model.norm.weight"]
    for layer in (f"model.layers.{index}." for index in range(LAYERS)):
        own = {name: tensor for name, tensor in source.items() if name.startswith(layer) and ".mlp." not in name}
        tensors |= {name: in_q8_0(tensor) if tensor.dim() == 2 else tensor for name, tensor in own.items()}
        gate, up, down = (source[f"{layer}mlp.{part}_proj.weight"] for part in ("gate", "up", "down"))
        gate_up = torch.cat([part.view(EXPERTS, width, hidden) for part in (gate, up)], dim=1)
        down = EXPERTS * down.view(hidden, EXPERTS, width).transpose(0, 1).contiguous()  # the router averages them
        tensors[layer + "block_sparse_moe.input_linear.weight"] = in_q8_0(gate_up)
        tensors[layer + "block_sparse_moe.output_linear.weight"] = in_q8_0(down)
        tensors[layer + "block_sparse_moe.router.layer.weight"] = torch.zeros(EXPERTS, hidden)
    return Checkpoint(config, tensors)


@pytest.fixture(scope="module")
def cut(tmp_path_factory):
    """The GGUF file, its oracle and the prompt."""
    published = real_models.find(real_models.SMOLLM)
    if published is None:
        pytest.skip(f"needs {real_models.SMOLLM}, which is not cached and cannot be downloaded")
    used, prompt = real_text(published)
    checkpoint, folder = cut_of(published, used), tmp_path_factory.mktemp("cut")
    converter_of(checkpoint, folder, {"file_type": "MOSTLY_Q8_0"}).write()
    return folder / "model.gguf", Oracle.of_checkpoint(checkpoint), prompt


@pytest.mark.parametrize("setup", [GPU.param(), gpu_with(2).chunked(1301).param(), AMX.param()])
def test_prefill_and_then_decode(cut, setup):
    model, oracle, prompt = cut
    with setup.serve(model, "--max-total-tokens", 4096) as server:
        [transcript] = transcribe(server, [prompt], [{"max_new_tokens": DECODED, "sampling_seed": 0, **SEED_DECIDES}])

    tokens = transcript.tokens
    rounding = effect_of(noise.imitate(setup.rounding, r"^(?!.*router)", seed=0), oracle, tokens)
    tolerance = Distance(*(2 * each for each in rounding))
    fault = effect_of(faults.token_blind_to_itself, oracle, tokens)
    print(f"tolerance {tolerance}; planted fault {fault}; found {distance(transcript, oracle.predict(tokens))}")
    assert fault.exceeds(Distance(*(1.5 * each for each in tolerance)))
    assert_agrees(transcript, oracle.predict(tokens), tolerance, "SmolLM2's cut")
