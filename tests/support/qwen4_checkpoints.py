"""Small random checkpoints of Qwen3.8-Flash-Next, with the published names and head sizes."""

from dataclasses import replace
from typing import Any

import torch

from support import hybrid_checkpoints as hybrid
from support.checkpoint import Checkpoint

STREAMS = 4
TABLE_PARTS = 12  # more than ten, so that their names sort wrongly as text
PRIMES = [101, 103, 107, 109]
CONFIG = {
    "architectures": ["Qwen4ExpForCausalLM"],
    "model_type": "qwen4_exp_text",
    "eos_token_id": 7,
    "hc_count": STREAMS,
    "hc_lowrank": 96,
    "heads_per_ngram": 2,
    "indexer_budget": 160,
    "indexer_compress_ratio": 4,
    "indexer_head_dim": hybrid.HEAD,
    "indexer_kv_heads": 1,
    "indexer_n_heads": 4,
    "make_ngram_vocab_size_divisible_by": TABLE_PARTS * 2,
    "ngram_size": 3,
    "ngram_vocab_size_base": 100,
    "output_gate_type": "sigmoid",
    "ple_conv_kernel_size": 4,
    "ple_embed_dim": 640,
    "ple_layer_ids": [3],
    "rope_parameters": hybrid.QWEN35["rope_parameters"],
    "split_ngram_parts": TABLE_PARTS,
}


def flash_next(**overrides: Any) -> Checkpoint:
    checkpoint = _Writer(hybrid.EXPERTS | CONFIG | overrides).checkpoint()
    del checkpoint.tensors["mtp.layers.0.input_layernorm.weight"]
    return checkpoint


def with_fp8_table(checkpoint: Checkpoint) -> Checkpoint:
    """One scale serves all its parts."""
    tensors, exact, scale = dict(checkpoint.tensors), {}, torch.tensor([0.0123]).bfloat16()
    for name, part in checkpoint.tensors.items():
        if ".shard_" in name:
            tensors[name] = (part.float() / scale.float()).clamp(-448, 448).to(torch.float8_e4m3fn)
            tensors[name.partition("shard_")[0] + "weight_scale"] = scale
            exact[name] = tensors[name].float() * scale.float()
    return replace(checkpoint, tensors=tensors, exact=exact)


class _Writer(hybrid.Writer):
    def _to_head(self, norm: torch.Tensor) -> None:
        self._mixer("model.hyper_connection_mixer.")
        self.tensors["model.hyper_connection_mixer.hc_norm.weight"] += 2 * norm.repeat(STREAMS)

    def _to_blocks(self, layer: str) -> None:
        for name in (layer + "attn_hyper_connection.", layer + "mlp_hyper_connection."):
            self._mixer(name)
            self._linear(name + "block_inject_weight", STREAMS, STREAMS * self.hidden, 4.0)
        if int(layer.split(".")[2]) + 1 in self.config["ple_layer_ids"]:
            self._table(layer + "ple.")

    def _mixer(self, name: str) -> None:
        """Its gates are about a half, which the norm makes up for."""
        rank, width = self.config["hc_lowrank"], STREAMS * self.hidden
        self._norm(name + "hc_norm", width, 2.0)
        self._linear(name + "input_mix_weight_down", rank, width, 2.0)
        self._linear(name + "input_mix_weight_up", width, rank, 2.0)

    def _attention(self, name: str) -> None:
        super()._attention(name)
        self._linear(name + "indexer.index_qk_proj", (self.config["indexer_n_heads"] + 1) * hybrid.HEAD, self.hidden)
        self._norm(name + "indexer.q_layernorm", hybrid.HEAD)
        self._norm(name + "indexer.k_layernorm", hybrid.HEAD)

    def _table(self, name: str) -> None:
        joined, width = self.config["ple_embed_dim"], STREAMS * self.hidden
        self._linear(name + "key_proj", width, joined)
        self._linear(name + "value_proj", self.hidden, joined)
        for part in ("key", "query", "conv"):
            self._norm(f"{name}norm_{part}", width)
        self.tensors[name + "conv1d.weight"] = self.random.normal(width, 1, 4, std=0.5).bfloat16()
        name, sizes = name + "ple_embedding.", torch.tensor(PRIMES)
        # They do not survive a float.
        self.tensors[name + "layer_multipliers"] = torch.tensor([2**53 + 1, 11_109_073_645_365_007, 8_052_911_324_071])
        self.tensors |= {name + "ngram_heads_vocab_sizes": sizes, name + "ngram_heads_offsets": sizes.cumsum(0) - sizes}
        for part in range(TABLE_PARTS):
            rows = self.random.normal(-(-sum(PRIMES) // (2 * TABLE_PARTS)) * 2, joined // len(PRIMES))
            self.tensors[f"{name}ngram_embedding.shard_{part}.weight"] = rows.bfloat16()
