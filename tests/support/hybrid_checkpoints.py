"""Small random BF16 checkpoints of the families with linear attention, with the published names and head sizes.

Each function takes overrides of config.json. quantisers.py turns the result into the other formats.
"""

import math
import re
from typing import Any

import torch

from support.checkpoint import Checkpoint, Tensors
from support.expert_families import EMBEDDING_SIZE
from support.random_weights import RandomWeights

HEAD = 128
HYBRID_CONFIG = {
    "attention_bias": False,
    "eos_token_id": 1,
    "head_dim": 256,
    "hidden_act": "silu",
    "hidden_size": 256,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": HEAD,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 16,
    "linear_value_head_dim": HEAD,
    "max_position_embeddings": 4096,
    "mtp_num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_hidden_layers": 3,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "vocab_size": 515,
}
MROPE = {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_type": "default", "rope_theta": 10000000}
QWEN35 = {"attn_output_gate": True, "rope_parameters": MROPE | {"partial_rotary_factor": 0.25}}
EXPERTS = {
    "moe_intermediate_size": 256,
    "num_experts": 12,
    "num_experts_per_tok": 4,
    "shared_expert_intermediate_size": 256,
}


def qwen35_moe(**overrides: Any) -> Checkpoint:
    """The text model alone, with each expert under its own name."""
    names = {"architectures": ["Qwen3_5MoeForCausalLM"], "model_type": "qwen3_5_moe_text"}
    return Writer(names | QWEN35 | EXPERTS | overrides).checkpoint()


def qwen35_dense(**overrides: Any) -> Checkpoint:
    """As in the 0.8B, each value head has a key head of its own."""
    names = {"architectures": ["Qwen3_5ForCausalLM"], "model_type": "qwen3_5_text"}
    return Writer(names | QWEN35 | {"intermediate_size": 384, "linear_num_key_heads": 16} | overrides).checkpoint()


def qwen3_next(**overrides: Any) -> Checkpoint:
    names = {"architectures": ["Qwen3NextForCausalLM"], "model_type": "qwen3_next"}
    own = {"intermediate_size": 384, "norm_topk_prob": True, "partial_rotary_factor": 0.25, "rope_theta": 10000000}
    return Writer(names | EXPERTS | own | {"linear_num_key_heads": 8} | overrides).checkpoint()


def as_published(checkpoint: Checkpoint) -> Checkpoint:
    """As the BF16 releases are: inside a model that also takes images, and with the experts stacked."""
    text = dict(checkpoint.config)
    [architecture], tied = text.pop("architectures"), text.pop("tie_word_embeddings")
    config = {
        "architectures": [architecture.replace("CausalLM", "ConditionalGeneration")],
        "model_type": text["model_type"].removesuffix("_text"),
        "text_config": text,
        "tie_word_embeddings": tied,
        "vision_config": {},
    }
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if ".experts." not in name}
    for layer in range(text["num_hidden_layers"] if "num_experts" in text else 0):
        prefix = f"model.layers.{layer}.mlp.experts."
        gate, up, down = (
            torch.stack([checkpoint.tensors[f"{prefix}{e}.{part}_proj.weight"] for e in range(text["num_experts"])])
            for part in ("gate", "up", "down")
        )
        tensors |= {prefix + "gate_up_proj": torch.cat([gate, up], 1), prefix + "down_proj": down}
    tensors = {re.sub(r"^model\.", "model.language_model.", name): tensor for name, tensor in tensors.items()}
    return Checkpoint(config, tensors | {"model.visual.merger.norm.bias": torch.ones(4)})


class Writer:
    def __init__(self, config: dict[str, Any]) -> None:
        self.config = HYBRID_CONFIG | config
        self.random = RandomWeights(0)
        self.tensors: Tensors = {}
        self.hidden = self.config["hidden_size"]

    def checkpoint(self) -> Checkpoint:
        vocabulary = self.config["vocab_size"]
        embedding, final_norm = self.random.embedding_and_final_norm(vocabulary, self.hidden, EMBEDDING_SIZE)
        self.tensors["model.embed_tokens.weight"] = embedding
        self._to_head(final_norm - 1)
        self._linear("lm_head", vocabulary, self.hidden)
        for index, kind in enumerate(self.config["layer_types"]):
            layer = f"model.layers.{index}."
            self._to_blocks(layer)
            if kind == "linear_attention":
                self._delta_net(layer + "linear_attn.")
            else:
                self._attention(layer + "self_attn.")
            if "num_experts" in self.config:
                self._experts(layer + "mlp.")
            else:
                self._mlp(layer + "mlp.", self.config["intermediate_size"], 1.0)
        self._norm("mtp.pre_fc_norm_embedding", self.hidden)
        self._norm("mtp.layers.0.input_layernorm", self.hidden)
        return Checkpoint(self.config, self.tensors)

    def _to_head(self, norm: torch.Tensor) -> None:
        self.tensors["model.norm.weight"] = norm

    def _to_blocks(self, layer: str) -> None:
        self._norm(layer + "input_layernorm", self.hidden)
        self._norm(layer + "post_attention_layernorm", self.hidden)

    def _norm(self, name: str, width: int, gain: float = 1.0) -> None:
        self.tensors[name + ".weight"] = self.random.norm(width, gain) - 1

    def _linear(self, name: str, rows: int, columns: int, gain: float = 1.0) -> None:
        self.tensors[name + ".weight"] = self.random.matrix(rows, columns, gain).bfloat16()

    def _delta_net(self, name: str) -> None:
        heads = self.config["linear_num_value_heads"]
        values = heads * HEAD
        channels = values + 2 * self.config["linear_num_key_heads"] * HEAD
        if self.config["model_type"] == "qwen3_next":
            rows = {"qkvz": channels + values, "ba": 2 * heads}
        else:
            rows = {"qkv": channels, "z": values, "b": heads, "a": heads}
        for part, count in rows.items():
            self._linear(f"{name}in_proj_{part}", count, self.hidden)
        taps = self.config["linear_conv_kernel_dim"]
        self.tensors[name + "conv1d.weight"] = self.random.normal(channels, 1, taps, std=0.5).bfloat16()
        # Some heads forget within a token, and others keep a thousand.
        self.tensors[name + "A_log"] = self.random.uniform(heads, low=math.log(1e-3), high=math.log(2)).bfloat16()
        self.tensors[name + "dt_bias"] = self.random.normal(heads).bfloat16()
        self.tensors[name + "norm.weight"] = self.random.norm(HEAD)
        self._linear(name + "out_proj", self.hidden, values, 1.5)

    def _attention(self, name: str) -> None:
        head = self.config["head_dim"]
        queries, keys = head * self.config["num_attention_heads"], head * self.config["num_key_value_heads"]
        for part, rows in (("q", 2 * queries), ("k", keys), ("v", keys)):
            self._linear(f"{name}{part}_proj", rows, self.hidden)
        self._norm(name + "q_norm", head, 1.9)
        self._norm(name + "k_norm", head, 1.1)
        self._linear(name + "o_proj", self.hidden, queries, 4.0)

    def _mlp(self, name: str, width: int, gain: float) -> None:
        self._linear(name + "gate_proj", width, self.hidden)
        self._linear(name + "up_proj", width, self.hidden)
        self._linear(name + "down_proj", self.hidden, width, gain)

    def _experts(self, name: str) -> None:
        # A wide spread gives the last expert chosen little weight, so that a near tie there costs little.
        self._linear(name + "gate", self.config["num_experts"], self.hidden, 2.0)
        self._linear(name + "shared_expert_gate", 1, self.hidden)
        self._mlp(name + "shared_expert.", self.config["shared_expert_intermediate_size"], 1.5)
        for expert in range(self.config["num_experts"]):
            self._mlp(f"{name}experts.{expert}.", self.config["moe_intermediate_size"], 1.5)
