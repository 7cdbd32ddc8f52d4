"""Small random DeepSeek-V4.1 checkpoints in the official format."""

import itertools
from typing import Any

import torch
from tokenizers import Tokenizer, pre_tokenizers

from support import v4_checkpoints
from support.checkpoint import Checkpoint, byte_tokenizer
from support.plain_v41 import bucket_sizes, token_classes

OUTER_CONFIG = {
    "architectures": ["DeepseekV41ForCausalLM"],
    "model_type": "deepseek_v41",
    "bos_token_id": 0,
    "eos_token_id": 1,
    "quantization_config": {
        "activation_scheme": "dynamic",
        "expert_dtype": "fp4",
        "quant_method": "fp8",
        "scale_fmt": "ue8m0",
        "weight_block_size": [32, 32],
    },
}
# Layers 2 and 4 borrow a selection, and layer 5 makes its own among layer 3's candidates.
TEXT_CONFIG = {
    "model_type": "deepseek_v41_text",
    "candidate_block_size": 8,
    "candidate_source_layer_id": 3,
    "candidate_topk_blocks": 21,
    "compress_ratios": [0, 2, 2, 1, 1, 1],
    "engram_head_dim": 64,
    "engram_layer_ids": [1, 4],
    "engram_max_ngram_size": 4,
    "engram_n_heads": 2,
    "engram_pad_token_id": 2,
    "engram_vocab_size": 90,
    "index_source_layer_ids": [1, 3, 5],
    "index_topk": 152,
    "kv_source_layer_ids": [1, 3],
    "moe_intermediate_size": 128,
    "n_routed_experts": 8,
    "num_experts_per_tok": 6,
    "num_hidden_layers": 6,
    "rms_norm_eps": 1e-20,
}
# Spellings that Engram takes as alike, and some that it must not.
STEMS = [
    "the",
    "The",
    "THE",
    "thé",
    "thé",
    "ｔｈｅ",
    "İs",
    "is",
    "ﬁn",
    "fin",
    "Σς",
    "σς",
    "ß",
    "ẞ",
    "Ж",
    "ж",
    "й",
    "и",
    "한",
    "½",
    "²",
    "2",
    "́",
    "\ue000",
    "\u3000",
    "\x85",
    "कि",
    "क",
]
AROUND = ["{}", " {}", "{} ", "\t{}\r\n", "{}  x", "{}\nx", "\xa0{}", "{}\x1c", "{}\ufffd", "{}.", "{}{{"]


def tokenizer() -> Tokenizer:
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    texts = ["  ", "\n\n", " \t", *(form.format(stem) for form, stem in itertools.product(AROUND, STEMS))]
    spellings = dict.fromkeys(to_bytes.pre_tokenize_str(text)[0][0] for text in texts)
    return byte_tokenizer([spelling for spelling in spellings if len(spelling) > 1][:256])


def flash(**overrides: Any) -> Checkpoint:
    words = tokenizer()
    shared = {key: value for key, value in v4_checkpoints.FLASH_CONFIG.items() if key not in OUTER_CONFIG}
    text = shared | TEXT_CONFIG | {"engram_compressed_vocab_size": max(token_classes(words)) + 1} | overrides
    del text["num_hash_layers"]
    text["engram_num_embeddings"] = [sum(sizes) for sizes in bucket_sizes(text)]
    tensors = _Writer(OUTER_CONFIG | text, seed=0).checkpoint().tensors
    files = {"tokenizer.json": words.to_str().encode()}
    return Checkpoint(OUTER_CONFIG | {"text_config": text}, tensors, files=files, integer_weights=r"\.experts\.")


class _Writer(v4_checkpoints.Writer):
    def checkpoint(self) -> Checkpoint:
        vocabulary = self.config["vocab_size"]
        embedding, final_norm = self.random.embedding_and_final_norm(vocabulary, self.hidden, self.embedding_size)
        self._bf16("head", vocabulary, self.hidden)
        self.tensors |= {"embed.weight": embedding, "norm.weight": final_norm}
        for layer, ratio in enumerate(self.config["compress_ratios"]):
            name = f"layers.{layer}."
            for block in ("attn", "ffn"):
                self.tensors |= self.random.hyper_connection(f"{name}hc_{block}_", self.hidden)
            self._attention(name)
            self._experts(name, hashed=False)
            self.tensors[name + "ffn.gate.bias_vl"] = self.random.normal(self.config["n_routed_experts"])
            if layer in self.config["kv_source_layer_ids"]:
                self._entries(name + "attn.", ratio)
            if layer in self.config["index_source_layer_ids"]:
                heads = self.config["index_n_heads"]
                self._fp8(name + "attn.indexer.wq_b", heads * self.config["index_head_dim"], self.config["q_lora_rank"])
                self._bf16(name + "attn.indexer.weights_proj", heads, self.hidden, outlier=True)
        for layer, rows in zip(self.config["engram_layer_ids"], self.config["engram_num_embeddings"], strict=True):
            self._engram(f"layers.{layer}.engram.", rows)
        return Checkpoint(self.config, self.tensors)

    def _entries(self, name: str, ratio: int) -> None:
        width, index_width = self.config["head_dim"], self.config["index_head_dim"]
        for part in ("wkv", "wgate")[:ratio]:
            self._bf16(f"{name}compressor.{part}", width, self.hidden, outlier=True)
        self._key_norm(name + "compressor.norm", width, 1.6)
        self._bf16(name + "indexer.wk", index_width, width)
        self._key_norm(name + "indexer.k_norm", index_width, 1.0)

    def _engram(self, name: str, rows: int) -> None:
        width = self.config["engram_head_dim"]
        codes, scales = self.random.fp8(self.random.normal(rows, width), True, (1, 32))
        self.tensors |= {name + "embed.weight": codes, name + "embed.scale": scales.to(torch.float8_e8m0fnu)}
        heads = (self.config["engram_max_ngram_size"] - 1) * self.config["engram_n_heads"]
        self._fp8(name + "wkv", 5 * self.hidden, heads * width, 2.0)
        for part in "qk":
            self.tensors[f"{name}{part}_weight"] = self.random.normal(4, self.hidden, std=1.3).bfloat16()
