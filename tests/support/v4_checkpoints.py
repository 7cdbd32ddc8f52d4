"""Small random DeepSeek-V4 checkpoints in the official format.

Each function takes overrides of config.json. Sizes are chosen so that every part of the maths moves the output.
"""

from dataclasses import dataclass
from typing import Any

import torch

from support.checkpoint import Checkpoint, Tensors
from support.random_weights import RandomWeights

FLASH_CONFIG = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "attention_bias": False,
    "bos_token_id": 0,
    "compress_ratios": [0, 128, 4, 0],
    "compress_rope_theta": 160000,
    "eos_token_id": 1,
    "hc_eps": 1e-6,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "head_dim": 512,
    "hidden_act": "silu",
    "hidden_size": 128,
    "index_head_dim": 128,
    "index_n_heads": 16,
    "index_topk": 64,
    "max_position_embeddings": 1048576,
    "moe_intermediate_size": 256,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_attention_heads": 4,
    "num_experts_per_tok": 6,
    "num_hash_layers": 2,
    "num_hidden_layers": 3,
    "num_key_value_heads": 1,
    "num_nextn_predict_layers": 1,
    "o_groups": 2,
    "o_lora_rank": 128,
    "q_lora_rank": 128,
    "qk_rope_head_dim": 64,
    "quantization_config": {
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "quant_method": "fp8",
        "scale_fmt": "ue8m0",
        "weight_block_size": [128, 128],
    },
    "rms_norm_eps": 1e-6,
    # With the published 65,536, YaRN changes next to nothing in a few hundred tokens.
    "rope_scaling": {
        "beta_fast": 32,
        "beta_slow": 1,
        "factor": 16,
        "original_max_position_embeddings": 512,
        "type": "yarn",
    },
    "rope_theta": 10000,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus",
    "sliding_window": 128,
    "swiglu_limit": 10.0,
    "tie_word_embeddings": False,
    "topk_method": "noaux_tc",
    "torch_dtype": "bfloat16",
    "vocab_size": 512,
}


def flash(seed: int = 0, **overrides: Any) -> Checkpoint:
    """Only its last layer makes choices, so a near tie spoils one position and no other.

    Like the early uploads, its config does not say that the experts are FP4.
    """
    return Writer(FLASH_CONFIG | overrides, seed).checkpoint()


def flash_0731(seed: int = 0, **overrides: Any) -> Checkpoint:
    """Three DSpark blocks, two layers each of indexer and learned routing, and an indexer that keeps few entries."""
    config = {
        "compress_ratios": [4, 128, 4, 0, 0, 0],
        "dspark_block_size": 5,
        "dspark_markov_rank": 32,
        "dspark_noise_token_id": 511,
        "dspark_target_layer_ids": [0, 1, 2],
        "expert_dtype": "fp4",
        "index_topk": 16,
        "num_hash_layers": 1,
    }
    # This bias about cancels the chosen scores, so that weights which wrongly include it are far off.
    return Writer(FLASH_CONFIG | config | overrides, seed, router_bias=-3.5).checkpoint()


def fp8_experts(seed: int = 0, **overrides: Any) -> Checkpoint:
    """FP8 experts, as in the base models, with every matrix several blocks wide and other constants than the usual."""
    config = {
        "compress_ratios": [128, 4, 0],
        "expert_dtype": "fp8",
        "hc_sinkhorn_iters": 2,
        "hidden_size": 256,
        "n_routed_experts": 24,
        "num_hash_layers": 1,
        "num_hidden_layers": 2,
        "q_lora_rank": 256,
        "routed_scaling_factor": 2.5,
        "swiglu_limit": 3.0,
    }
    # With a small embedding, each block depends strongly on those before it.
    return Writer(FLASH_CONFIG | config | overrides, seed, embedding_size=3).checkpoint()


def all_heads(seed: int = 0, **overrides: Any) -> Checkpoint:
    """One layer with the published counts of heads, which kernels split into tiles."""
    config = {
        "compress_ratios": [4, 0],
        "index_n_heads": 64,
        "index_topk": 32,
        "n_routed_experts": 8,
        "num_attention_heads": 64,
        "num_hash_layers": 1,
        "num_hidden_layers": 1,
        "o_groups": 8,
    }
    return flash(seed, **config | overrides)


def pro(seed: int = 0, **overrides: Any) -> Checkpoint:
    """V4-Pro's counts of heads and groups. As there, the first layer compresses by 128."""
    config = {
        "compress_ratios": [128, 0],
        "n_routed_experts": 8,
        "num_attention_heads": 128,
        "num_hash_layers": 1,
        "num_hidden_layers": 1,
        "o_groups": 16,
        "routed_scaling_factor": 2.5,
    }
    return flash(seed, **config | overrides)


def long_context(seed: int = 0, **overrides: Any) -> Checkpoint:
    """One thin layer with the published top-k, which only prompts of over 2,051 tokens pass."""
    config = {
        "compress_ratios": [4, 0],
        "index_topk": 512,
        "n_routed_experts": 8,
        "num_attention_heads": 2,
        "num_hash_layers": 1,
        "num_hidden_layers": 1,
        "rope_scaling": FLASH_CONFIG["rope_scaling"] | {"original_max_position_embeddings": 65536},
    }
    return flash(seed, **config | overrides)


def expert_outliers(seed: int = 0, **overrides: Any) -> Checkpoint:
    """The input of its experts has an outlier too. In 8 bits that is noisy, so it has a checkpoint of its own."""
    config = {
        "compress_ratios": [0, 0],
        "hidden_size": 1024,
        "n_routed_experts": 8,
        "num_hash_layers": 1,
        "num_hidden_layers": 1,
    }
    return Writer(FLASH_CONFIG | config | overrides, seed, expert_outliers=True).checkpoint()


@dataclass
class Writer:
    config: dict[str, Any]
    seed: int
    embedding_size: float = 16
    router_bias: float = 8
    expert_outliers: bool = False

    def __post_init__(self) -> None:
        self.random = RandomWeights(self.seed)
        self.tensors: Tensors = {}
        self.hidden = self.config["hidden_size"]

    def checkpoint(self) -> Checkpoint:
        vocabulary, layers = self.config["vocab_size"], self.config["num_hidden_layers"]
        embedding, final_norm = self.random.embedding_and_final_norm(vocabulary, self.hidden, self.embedding_size)
        self._bf16("head", vocabulary, self.hidden)
        self._collapse("")
        self.tensors |= {"embed.weight": embedding, "norm.weight": final_norm}
        for layer, ratio in enumerate(self.config["compress_ratios"]):
            name = f"layers.{layer}." if layer < layers else f"mtp.{layer - layers}."
            self.tensors |= self.random.hyper_connection(name + "hc_attn_", self.hidden)
            self._attention(name)
            self._entries(name + "attn.", ratio)
            self.tensors |= self.random.hyper_connection(name + "hc_ffn_", self.hidden)
            self._experts(name, hashed=layer < self.config["num_hash_layers"])
        if "dspark_block_size" in self.config:
            self._dspark()
        else:
            self._mtp()
        has_mxfp4 = self.config.get("expert_dtype") != "fp8"
        return Checkpoint(self.config, self.tensors, integer_weights=r"\.experts\." if has_mxfp4 else None)

    def _norm(self, name: str, width: int, gain: float = 1.0, outlier: bool = False) -> None:
        self.tensors[name + ".weight"] = self.random.norm(width, gain, outlier)

    def _bf16(self, name: str, rows: int, columns: int, gain: float = 1.0, outlier: bool = False) -> None:
        self.tensors[name + ".weight"] = self.random.matrix(rows, columns, gain, outlier).bfloat16()

    def _fp8(self, name: str, rows: int, columns: int, gain: float = 1.0, outlier: bool = False) -> None:
        block = self.config["quantization_config"]["weight_block_size"]
        codes, scales = self.random.fp8(self.random.matrix(rows, columns, gain, outlier), True, block)
        self.tensors |= {name + ".weight": codes, name + ".scale": scales.to(torch.float8_e8m0fnu)}

    def _mxfp4(self, name: str, rows: int, columns: int, gain: float = 1.0, outlier: bool = False) -> None:
        self.tensors[name + ".weight"], self.tensors[name + ".scale"] = self.random.mxfp4(rows, columns, gain, outlier)

    def _collapse(self, name: str) -> None:
        self._norm(name + "norm", self.hidden)
        self.tensors[name + "hc_head_fn"] = self.random.matrix(4, 4 * self.hidden)
        self.tensors[name + "hc_head_base"] = self.random.normal(4)
        self.tensors[name + "hc_head_scale"] = torch.tensor([1.7])

    def _key_norm(self, name: str, width: int, gain: float) -> None:
        """The rotated dimensions are few, so they are made larger."""
        self._norm(name, width, gain)
        self.tensors[name + ".weight"][-self.config["qk_rope_head_dim"] :] *= 2

    def _attention(self, layer: str) -> None:
        heads, head_dim, rank = (self.config[key] for key in ("num_attention_heads", "head_dim", "q_lora_rank"))
        groups, group_rank = self.config["o_groups"], self.config["o_lora_rank"]
        name = layer + "attn."
        self._norm(layer + "attn_norm", self.hidden, outlier=True)
        self._fp8(name + "wq_a", rank, self.hidden, 0.5, outlier=True)
        self._norm(name + "q_norm", rank)
        self._fp8(name + "wq_b", heads * head_dim, rank, 0.5)
        self._fp8(name + "wkv", head_dim, self.hidden, 0.5, outlier=True)
        self._key_norm(name + "kv_norm", head_dim, 1.4)
        self.tensors[name + "attn_sink"] = self.random.uniform(heads, low=3, high=7)
        self._fp8(name + "wo_a", groups * group_rank, heads * head_dim // groups)
        self._fp8(name + "wo_b", self.hidden, groups * group_rank, 2.0)

    def _entries(self, name: str, ratio: int) -> None:
        head_dim, rank = self.config["head_dim"], self.config["q_lora_rank"]
        if ratio:
            # The few entries of ratio 128 need to be large to be heard beside the window.
            self._compressor(name + "compressor.", ratio, head_dim, 2.4 if ratio == 128 else 1.6)
        if ratio == 4:
            index_heads, index_dim = self.config["index_n_heads"], self.config["index_head_dim"]
            self._compressor(name + "indexer.compressor.", ratio, index_dim, 1.0)
            self._fp8(name + "indexer.wq_b", index_heads * index_dim, rank)
            self._bf16(name + "indexer.weights_proj", index_heads, self.hidden, outlier=True)

    def _compressor(self, name: str, ratio: int, width: int, gain: float) -> None:
        projected = 2 * width if ratio == 4 else width
        self.tensors[name + "ape"] = self.random.normal(ratio, projected)
        self._bf16(name + "wkv", projected, self.hidden, outlier=True)
        self._bf16(name + "wgate", projected, self.hidden, outlier=True)
        self._key_norm(name + "norm", width, gain)

    def _experts(self, layer: str, hashed: bool) -> None:
        experts, width, limit = (self.config[k] for k in ("n_routed_experts", "moe_intermediate_size", "swiglu_limit"))
        name, outlier = layer + "ffn.", self.expert_outliers
        self._norm(layer + "ffn_norm", self.hidden, outlier=outlier)
        self._bf16(name + "gate", experts, self.hidden, 2.0, outlier)
        if hashed:
            order = self.random.normal(self.config["vocab_size"], experts).argsort()
            self.tensors[name + "gate.tid2eid"] = order[:, : self.config["num_experts_per_tok"]].contiguous()
        else:
            self.tensors[name + "gate.bias"] = self.router_bias + self.random.uniform(experts, low=0, high=1.5)

        # About one value in five passes the clamp.
        input_gain, typical_product = 0.8 * limit, 0.3 * limit**2
        routed = self._fp8 if self.config.get("expert_dtype") == "fp8" else self._mxfp4
        shared = [("shared_experts.", self._fp8, 0.5)]
        for expert, matrix, gain in shared + [(f"experts.{e}.", routed, 1.0) for e in range(experts)]:
            matrix(name + expert + "w1", width, self.hidden, input_gain, outlier)
            matrix(name + expert + "w3", width, self.hidden, input_gain, outlier)
            matrix(name + expert + "w2", self.hidden, width, gain / typical_product)

    def _mtp(self) -> None:
        self._collapse("mtp.0.")
        for source in "eh":
            self._fp8(f"mtp.0.{source}_proj", self.hidden, self.hidden)
            self._norm(f"mtp.0.{source}norm", self.hidden)

    def _dspark(self) -> None:
        rank = self.config["dspark_markov_rank"]
        self._fp8("mtp.0.main_proj", self.hidden, 3 * self.hidden)
        self._norm("mtp.0.main_norm", self.hidden)
        self._collapse("mtp.2.")
        self._bf16("mtp.2.markov_head.markov_w1", self.config["vocab_size"], rank)
        self._bf16("mtp.2.markov_head.markov_w2", self.config["vocab_size"], rank)
        self._bf16("mtp.2.confidence_head.proj", 1, self.hidden + rank)
