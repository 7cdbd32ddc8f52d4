"""Small random checkpoints of GLM-5.3-Flash, with the published names and head sizes."""

import re
from typing import Any

import torch

from support import expert_families
from support.checkpoint import Checkpoint

HEAD = 128
LINEAR_HEADS = 16
# What the FP8 release quantises: the MLPs, and the sparse layer but for kv_b_proj and its indexer.
QUANTISED = r"mlp\..*_proj$|\.1\.self_attn\.(q_a|q_b|o)_proj$|with_mqa$"
TEXT_CONFIG = {
    "model_type": "glm5_next_text",
    "hc_eps": 1e-6,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "head_dim": 0,
    "index_head_dim": HEAD,
    "index_kpool": 4,
    "index_kpool_always_select_tail": True,
    "index_kpool_compress": True,
    "index_n_heads": 16,
    "index_topk": 160,
    "indexer_types": ["full"] * 3,
    "kv_lora_rank": 512,
    "layer_types": ["linear_attention", "deepseek_sparse_attention", "linear_attention"],
    "linear_attn_config": {
        "num_heads": LINEAR_HEADS,
        "gate_lower_bound": -5.0,
        "head_dim": HEAD,
        "short_conv_kernel_size": 4,
        "kda_layers": [0, 2],
        "full_attn_layers": [1],
    },
    "mhc": True,
    "mla_use_nope": True,
    "mlp_layer_types": ["dense", "dense", "sparse"],
    "first_k_dense_replace": 2,
    "n_routed_experts": 12,
    "num_attention_heads": LINEAR_HEADS,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 3,
    "num_key_value_heads": LINEAR_HEADS,
    "pad_token_id": None,
    "q_lora_rank": 256,
    "qk_nope_head_dim": 256,
    "qk_rope_head_dim": 0,
    "rms_norm_eps": 1e-5,
    "scoring_func": "sigmoid",
    "swiglu_limit": 1.5,
    "topk_method": "noaux_tc",
    "v_head_dim": 256,
}
VISION_CONFIG = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 16,
    "projection_intermediate_size": 16,
}


def glm53_flash(**overrides: Any) -> Checkpoint:
    text = _Writer(expert_families.DEEPSEEK_ROUTING | TEXT_CONFIG | overrides).checkpoint()
    config = {
        "architectures": ["Glm5NextForConditionalGeneration"],
        "model_type": "glm5_next",
        "text_config": text.config,
        "tie_word_embeddings": False,
        "vision_config": VISION_CONFIG,
    }
    return Checkpoint(config, {re.sub(r"^model\.", "model.language_model.", n): t for n, t in text.tensors.items()})


class _Writer(expert_families.Writer):
    def _attention(self, name: str, layer: int) -> None:
        for block in ("attn", "ffn"):
            prefix = f"model.layers.{layer}.hc_{block}_"
            self.tensors |= self.random.hyper_connection(prefix, self.hidden)
            self.tensors[prefix + "fn"] = self.tensors[prefix + "fn"].bfloat16()
        if self.config["layer_types"][layer] == "linear_attention":
            self._kda(name)
            return
        super()._attention(name, layer)
        self.tensors[name + "q_b_proj.weight"] *= 2
        gate = self.random.matrix(HEAD, self.hidden, outlier=True)
        self.tensors[name + "indexer.index_kpool_compress_gate"] = gate.bfloat16()
        self.tensors[name + "indexer.index_kpool_compress_ape"] = self.random.normal(4, HEAD).bfloat16()

    def _kda(self, name: str) -> None:
        width = LINEAR_HEADS * HEAD
        for part in "qkv":
            self._linear(f"{name}{part}_proj", width, self.hidden, outlier=True)
            self.tensors[f"{name}{part}_conv1d.weight"] = self.random.normal(width, 1, 4, std=0.5).bfloat16()
        for part in "fg":
            self._linear(f"{name}{part}_a_proj", HEAD, self.hidden, outlier=True)
            self._linear(f"{name}{part}_b_proj", width, HEAD)
        self._linear(name + "b_proj", LINEAR_HEADS, self.hidden, outlier=True)
        self.tensors[name + "A_log"] = self.random.uniform(LINEAR_HEADS, low=-0.5, high=0.7)
        # Some channels forget within a token, and others keep hundreds.
        self.tensors[name + "dt_bias"] = torch.sub(self.random.normal(width, std=4), 3)
        self._norm(name + "o_norm", HEAD)
        self._linear(name + "o_proj", self.hidden, width, 1.5)
