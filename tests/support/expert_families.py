"""Small random BF16 checkpoints of the families with a biased router, with the published names and head sizes.

Each function takes overrides of config.json. quantisers.py turns the result into the other formats.
"""

from typing import Any

import torch

from support.checkpoint import Checkpoint, Tensors
from support.gqa_checkpoints import COMMON_CONFIG
from support.random_weights import RandomWeights

EMBEDDING_SIZE = 16
DEEPSEEK_ROUTING = {
    "first_k_dense_replace": 1,
    "intermediate_size": 512,
    "moe_intermediate_size": 256,
    "n_group": 1,
    "n_routed_experts": 24,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_nextn_predict_layers": 1,
    "routed_scaling_factor": 2.5,
    "topk_group": 1,
}
LATENT_ATTENTION = {
    "kv_lora_rank": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 256,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "rope_theta": 10000,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "v_head_dim": 128,
    # With the published 4,096, YaRN changes little in a few hundred tokens.
    "rope_scaling": {
        "beta_fast": 32,
        "beta_slow": 1,
        "factor": 40,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 256,
        "type": "yarn",
    },
}


def deepseek_v3(**overrides: Any) -> Checkpoint:
    config = {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3"}
    groups = {"n_group": 8, "n_routed_experts": 32, "topk_group": 3}
    return Writer(DEEPSEEK_ROUTING | LATENT_ATTENTION | config | groups | overrides).checkpoint()


def deepseek_v32(**overrides: Any) -> Checkpoint:
    config = {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32"}
    return deepseek_v3(**config | {"index_head_dim": 128, "index_n_heads": 16, "index_topk": 96} | overrides)


def kimi_k2(**overrides: Any) -> Checkpoint:
    config = {
        "model_type": "kimi_k2",
        "n_group": 1,
        "n_routed_experts": 24,
        "num_nextn_predict_layers": 0,
        "rope_scaling": LATENT_ATTENTION["rope_scaling"] | {"beta_fast": 1.0, "beta_slow": 1.0, "factor": 32.0},
        "rope_theta": 50000.0,
        "routed_scaling_factor": 2.827,
        "topk_group": 1,
    }
    return deepseek_v3(**config | overrides)


def glm5(**overrides: Any) -> Checkpoint:
    """Its second layer attends to what the first picked. Its heads' keys straddle FP8's blocks of 128 rows."""
    config = {
        "architectures": ["GlmMoeDsaForCausalLM"],
        "model_type": "glm_moe_dsa",
        "indexer_rope_interleave": True,
        "indexer_types": ["full", "shared"],
        "n_group": 1,
        "n_routed_experts": 24,
        "qk_nope_head_dim": 192,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_theta": 8000000, "rope_type": "default"},
        "topk_group": 1,
        "v_head_dim": 256,
    }
    checkpoint = deepseek_v32(**config | overrides)
    del checkpoint.config["rope_scaling"], checkpoint.config["rope_theta"]
    return checkpoint


def minimax_m2(**overrides: Any) -> Checkpoint:
    config = {
        "architectures": ["MiniMaxM2ForCausalLM"],
        "model_type": "minimax_m2",
        "bos_token_id": None,
        "eos_token_id": None,
        "head_dim": 128,
        "intermediate_size": 256,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "num_local_experts": 24,
        "qk_norm_type": "per_layer",
        "rope_theta": 5000000,
        "rotary_dim": 64,
        "scoring_func": "sigmoid",
        "use_qk_norm": True,
    }
    return Writer(config | overrides).checkpoint()


def glm45(**overrides: Any) -> Checkpoint:
    config = {
        "architectures": ["Glm4MoeForCausalLM"],
        "model_type": "glm4_moe",
        "attention_bias": True,
        "head_dim": 128,
        "num_attention_heads": 12,
        "num_key_value_heads": 1,
        "partial_rotary_factor": 0.5,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1000000,
        "use_qk_norm": True,
    }
    return Writer(DEEPSEEK_ROUTING | config | overrides).checkpoint()


def glm45_air(**overrides: Any) -> Checkpoint:
    """As in the real one, the dense width is no multiple of 128, nor the experts' of 256."""
    config = {"intermediate_size": 448, "moe_intermediate_size": 384, "routed_scaling_factor": 1.0}
    return glm45(**config | {"num_attention_heads": 4, "num_key_value_heads": 2, "use_qk_norm": False} | overrides)


class Writer:
    def __init__(self, config: dict[str, Any]) -> None:
        self.config = COMMON_CONFIG | {"hidden_size": 256, "num_experts_per_tok": 8, "rms_norm_eps": 1e-6} | config
        self.random = RandomWeights(0)
        self.tensors: Tensors = {}
        self.hidden = self.config["hidden_size"]

    def checkpoint(self) -> Checkpoint:
        vocabulary, layers = self.config["vocab_size"], self.config["num_hidden_layers"]
        embedding, final_norm = self.random.embedding_and_final_norm(vocabulary, self.hidden, EMBEDDING_SIZE)
        self.tensors |= {"model.embed_tokens.weight": embedding, "model.norm.weight": final_norm}
        self._linear("lm_head", vocabulary, self.hidden)
        for index in range(layers):
            layer = f"model.layers.{index}."
            self._norm(layer + "input_layernorm", self.hidden, outlier=True)
            self._attention(layer + "self_attn.", index)
            self._norm(layer + "post_attention_layernorm", self.hidden)
            self._feed_forward(layer, dense=index < self.config.get("first_k_dense_replace", 0))
        if self.config.get("num_nextn_predict_layers"):
            self._norm(f"model.layers.{layers}.enorm", self.hidden)
            self._linear(f"model.layers.{layers}.eh_proj", self.hidden, 2 * self.hidden)
        return Checkpoint(self.config, self.tensors)

    def _norm(self, name: str, width: int, gain: float = 1.0, outlier: bool = False) -> None:
        weight = self.random.norm(width, gain, outlier)
        self.tensors[name + ".weight"] = weight.float() if "index_topk" in self.config else weight

    def _linear(self, name: str, rows: int, columns: int, gain: float = 1.0, outlier: bool = False) -> None:
        self.tensors[name + ".weight"] = self.random.matrix(rows, columns, gain, outlier).bfloat16()

    def _attention(self, name: str, layer: int) -> None:
        (self._latent if "kv_lora_rank" in self.config else self._grouped)(name)
        shares = "indexer_types" in self.config and self.config["indexer_types"][layer] == "shared"
        if "index_topk" in self.config and not shares:
            self._indexer(name + "indexer.")

    def _latent(self, name: str) -> None:
        keys = ("num_attention_heads", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim")
        heads, query_rank, rank, plain, rotated = (self.config[key] for key in keys)
        self._linear(name + "q_a_proj", query_rank, self.hidden, 0.5, outlier=True)
        self._norm(name + "q_a_layernorm", query_rank)
        self._linear(name + "q_b_proj", heads * (plain + rotated), query_rank)
        self._linear(name + "kv_a_proj_with_mqa", rank + rotated, self.hidden, 1.3, outlier=True)
        self._norm(name + "kv_a_layernorm", rank)
        self._linear(name + "kv_b_proj", heads * (plain + self.config["v_head_dim"]), rank)
        self._linear(name + "o_proj", self.hidden, heads * self.config["v_head_dim"], 2.0)

    def _indexer(self, name: str) -> None:
        heads, width = self.config["index_n_heads"], self.config["index_head_dim"]
        self._linear(name + "wq_b", heads * width, self.config["q_lora_rank"])
        self._linear(name + "wk", width, self.hidden, outlier=True)
        self._linear(name + "weights_proj", heads, self.hidden, outlier=True)
        self._norm(name + "k_norm", width)
        self.tensors[name + "k_norm.bias"] = self.random.normal(width)

    def _grouped(self, name: str) -> None:
        head = self.config["head_dim"]
        queries, keys = head * self.config["num_attention_heads"], head * self.config["num_key_value_heads"]
        for part, width, gain in (("q", queries, 1.7), ("k", keys, 1.0), ("v", keys, 1.0)):
            self._linear(f"{name}{part}_proj", width, self.hidden, gain, outlier=True)
            if self.config["attention_bias"]:
                self.tensors[f"{name}{part}_proj.bias"] = self.random.normal(width, std=0.4 * gain).bfloat16()
            if self.config["use_qk_norm"] and part != "v":
                self._norm(f"{name}{part}_norm", width if "qk_norm_type" in self.config else head, gain * 1.1)
        if "qk_norm_type" in self.config:
            # Heads of unlike sizes tell a norm across heads from one within each.
            self.tensors[name + "k_proj.weight"][:head] *= 2
        self._linear(name + "o_proj", self.hidden, queries, 2.0)

    def _mlp(self, name: str, width: int, gain: float, parts: str = "gate_proj up_proj down_proj") -> None:
        gate, up, down = parts.split()
        self._linear(name + gate, width, self.hidden)
        self._linear(name + up, width, self.hidden)
        self._linear(name + down, self.hidden, width, gain)

    def _feed_forward(self, layer: str, dense: bool) -> None:
        if dense:
            self._mlp(layer + "mlp.", self.config["intermediate_size"], 1.0)
        elif self.config["model_type"] == "minimax_m2":
            block, experts = layer + "block_sparse_moe.", self.config["num_local_experts"]
            self.tensors[block + "gate.weight"] = self.random.matrix(experts, self.hidden)
            self.tensors[block + "e_score_correction_bias"] = self._bias(experts)
            for expert in range(experts):
                self._mlp(f"{block}experts.{expert}.", self.config["intermediate_size"], 3.5, "w1 w3 w2")
        else:
            experts, width = self.config["n_routed_experts"], self.config["moe_intermediate_size"]
            self._linear(layer + "mlp.gate", experts, self.hidden)
            self.tensors[layer + "mlp.gate.e_score_correction_bias"] = self._bias(experts)
            self._mlp(layer + "mlp.shared_experts.", width, 1.0)
            for expert in range(experts):
                self._mlp(f"{layer}mlp.experts.{expert}.", width, 5 / self.config["routed_scaling_factor"])

    def _bias(self, experts: int) -> torch.Tensor:
        """Most biased scores are negative, so that a group which is masked with zero would win."""
        return self.random.uniform(experts, low=-1.0, high=-0.7)
