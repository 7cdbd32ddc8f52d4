"""Small random checkpoints of the grouped-query family, with the published names, types and head sizes.

Each function takes overrides of config.json: `llama(vocab_size=49152).write(folder)`.
"""

from typing import Any

from support.checkpoint import Checkpoint, Tensors
from support.random_weights import RandomWeights

COMMON_CONFIG = {
    "attention_bias": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "hidden_act": "silu",
    "max_position_embeddings": 4096,
    "num_hidden_layers": 2,
    "rope_scaling": None,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "vocab_size": 515,
}
FP8_CONFIG = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [128, 128]}
LOGIT_SPREAD = 2.0
SCORE_SPREAD = 2.0


def llama(seed: int = 0, **overrides: Any) -> Checkpoint:
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 192,
        "intermediate_size": 352,
        "mlp_bias": False,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "rms_norm_eps": 1e-5,
        "rope_theta": 100000,
    }
    return _Writer(COMMON_CONFIG | config | overrides, seed).checkpoint()


def qwen3(seed: int = 0, **overrides: Any) -> Checkpoint:
    """As in the small published ones, the heads are wider together than the hidden size, and the head is tied."""
    config = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "head_dim": 128,
        "hidden_size": 256,
        "intermediate_size": 384,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1000000,
        "sliding_window": None,
        "tie_word_embeddings": True,
        "use_sliding_window": False,
    }
    return _Writer(COMMON_CONFIG | config | overrides, seed).checkpoint()


def qwen3_moe(seed: int = 0, **overrides: Any) -> Checkpoint:
    """Pass `quantization_config=FP8_CONFIG` for FP8 block weights."""
    config = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "decoder_sparse_step": 1,
        "head_dim": 128,
        "hidden_size": 256,
        "intermediate_size": 384,
        "mlp_only_layers": [],
        "moe_intermediate_size": 256,
        "norm_topk_prob": True,
        "num_attention_heads": 8,
        "num_experts": 24,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1000000.0,
        "sliding_window": None,
        "use_sliding_window": False,
    }
    return _Writer(COMMON_CONFIG | config | overrides, seed).checkpoint()


def granite_moe(seed: int = 0, **overrides: Any) -> Checkpoint:
    config = {
        "architectures": ["GraniteMoeForCausalLM"],
        "model_type": "granitemoe",
        "attention_multiplier": 0.015625,
        "embedding_multiplier": 12.0,
        "hidden_size": 256,
        "intermediate_size": 256,
        "logits_scaling": 6.0,
        "num_attention_heads": 4,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 2,
        "num_local_experts": 32,
        "residual_multiplier": 0.22,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1500000.0,
        "tie_word_embeddings": True,
    }
    return _Writer(COMMON_CONFIG | config | overrides, seed).checkpoint()


def olmoe(seed: int = 0, **overrides: Any) -> Checkpoint:
    """Like the published config, this one has no rms_norm_eps."""
    config = {
        "architectures": ["OlmoeForCausalLM"],
        "model_type": "olmoe",
        "clip_qkv": None,
        "hidden_size": 256,
        "intermediate_size": 256,
        "norm_topk_prob": False,
        "num_attention_heads": 2,
        "num_experts": 24,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 2,
        "rope_theta": 10000.0,
    }
    return _Writer(COMMON_CONFIG | config | overrides, seed).checkpoint()


class _Writer:
    """Gains undo Granite's multipliers, so that in every family each block adds about as much as the embedding."""

    def __init__(self, config: dict[str, Any], seed: int) -> None:
        self.config = config
        self.random = RandomWeights(seed)
        self.tensors: Tensors = {}
        self.family = config["model_type"]
        self.hidden = config["hidden_size"]
        self.branch_gain = 1 / config.get("residual_multiplier", 1)

    def checkpoint(self) -> Checkpoint:
        vocabulary = self.config["vocab_size"]
        embedding_size = 1 / self.config.get("embedding_multiplier", 1)
        self.tensors["model.embed_tokens.weight"] = self.random.normal(
            vocabulary, self.hidden, std=embedding_size
        ).bfloat16()
        for layer in range(self.config["num_hidden_layers"]):
            self._attention(f"model.layers.{layer}.")
            self._feed_forward(f"model.layers.{layer}.", dense=layer in self.config.get("mlp_only_layers", []))

        head_gain = LOGIT_SPREAD * self.config.get("logits_scaling", 1)
        if self.config["tie_word_embeddings"]:
            # Random signs keep a tied head from always predicting the token that it was given.
            norm = self.random.norm(self.hidden, head_gain / embedding_size / self.hidden**0.5)
            self.tensors["model.norm.weight"] = norm * self.random.normal(self.hidden).sign().bfloat16()
        else:
            self.tensors["model.norm.weight"] = self.random.norm(self.hidden)
            self.tensors["lm_head.weight"] = self.random.matrix(vocabulary, self.hidden, head_gain).bfloat16()
        return Checkpoint(self.config, self.tensors)

    def _linear(self, name: str, rows: int, columns: int, gain: float = 1.0, outlier: bool = False) -> None:
        weight = self.random.matrix(rows, columns, gain, outlier)
        if "quantization_config" in self.config:
            codes, scales = self.random.fp8(weight, power_of_two=False)
            self.tensors |= {f"{name}.weight": codes, f"{name}.weight_scale_inv": scales}
        else:
            self.tensors[f"{name}.weight"] = weight.bfloat16()

    def _attention(self, layer: str) -> None:
        heads = self.config["num_attention_heads"]
        head_dim = self.config.get("head_dim", self.hidden // heads)
        query_width, key_width = heads * head_dim, self.config["num_key_value_heads"] * head_dim
        query_gain = SCORE_SPREAD / head_dim**0.5 / self.config.get("attention_multiplier", head_dim**-0.5)
        self.tensors[layer + "input_layernorm.weight"] = self.random.norm(self.hidden, outlier=True)
        self._linear(layer + "self_attn.q_proj", query_width, self.hidden, query_gain, outlier=True)
        self._linear(layer + "self_attn.k_proj", key_width, self.hidden, outlier=True)
        self._linear(layer + "self_attn.v_proj", key_width, self.hidden, outlier=True)
        self._linear(layer + "self_attn.o_proj", self.hidden, query_width, 2 * self.branch_gain)
        per_head = (head_dim, head_dim)
        norm_widths = {"qwen3": per_head, "qwen3_moe": per_head, "olmoe": (query_width, key_width)}.get(self.family)
        if norm_widths:
            self.tensors[layer + "self_attn.q_norm.weight"] = self.random.norm(norm_widths[0], SCORE_SPREAD)
            self.tensors[layer + "self_attn.k_norm.weight"] = self.random.norm(norm_widths[1])

    def _mlp(self, name: str, width: int) -> None:
        self._linear(name + "gate_proj", width, self.hidden, outlier=True)
        self._linear(name + "up_proj", width, self.hidden, outlier=True)
        self._linear(name + "down_proj", self.hidden, width, 2.0)

    def _router(self, name: str, experts: int) -> None:
        # A wide spread gives the last expert chosen little weight, so that a near tie there costs little.
        self.tensors[name] = self.random.matrix(experts, self.hidden, 2.0, outlier=True).bfloat16()

    def _feed_forward(self, layer: str, dense: bool) -> None:
        self.tensors[layer + "post_attention_layernorm.weight"] = self.random.norm(self.hidden, outlier=True)
        width = self.config["intermediate_size"]
        if dense or self.family in ("llama", "qwen3"):
            self._mlp(layer + "mlp.", width)
        elif self.family == "granitemoe":
            block, experts = layer + "block_sparse_moe.", self.config["num_local_experts"]
            self._router(block + "router.layer.weight", experts)
            gate_up = self.random.matrix(experts * 2 * width, self.hidden, outlier=True)
            down = self.random.matrix(experts * self.hidden, width, 2 * self.branch_gain)
            self.tensors[block + "input_linear.weight"] = gate_up.view(experts, 2 * width, self.hidden).bfloat16()
            self.tensors[block + "output_linear.weight"] = down.view(experts, self.hidden, width).bfloat16()
        else:
            self._router(layer + "mlp.gate.weight", self.config["num_experts"])
            for expert in range(self.config["num_experts"]):
                self._mlp(f"{layer}mlp.experts.{expert}.", self.config.get("moe_intermediate_size", width))
