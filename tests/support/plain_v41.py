"""DeepSeek-V4.1 in plain PyTorch, as transformers has no such model: one sequence, all at once, with no cache.

Modules have the checkpoint's names, and the hooks that patches.py expects. v41_against_freetoken.py checks it.
"""

import itertools
import math
import re
import unicodedata
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import sympy
import torch
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional

from support.checkpoint import Checkpoint
from support.number_formats import round_e2m1_by_16, round_e2m1_by_32, round_e4m3

STREAMS = 4
WHITE_SPACE = "\t\n\v\f\r \x85\u1680\u2028\u2029"  # the others decompose to a space


def token_classes(tokenizer: Tokenizer) -> list[int]:
    def key(token: int) -> str:
        text = tokenizer.decode([token], skip_special_tokens=False)
        if "\ufffd" in text:
            return tokenizer.id_to_token(token)
        letters = (c.lower() for c in unicodedata.normalize("NFKD", text) if unicodedata.category(c)[0] != "M")
        folded = re.sub("[ \t\r\n]+", " ", "".join(letters))
        return folded if folded == " " else folded.strip(WHITE_SPACE).replace("\ue000", " ") or text

    numbers: dict[str, int] = {}
    return [numbers.setdefault(key(token), len(numbers)) for token in range(tokenizer.get_vocab_size())]


def bucket_sizes(config: dict[str, Any]) -> list[list[int]]:
    """For each layer with a table, a prime for each head."""
    primes = (n for n in itertools.count(config["engram_vocab_size"]) if sympy.isprime(n))
    heads = (config["engram_max_ngram_size"] - 1) * config["engram_n_heads"]
    return [list(itertools.islice(primes, heads)) for _ in config["engram_layer_ids"]]


def input_shares(earlier: Tensor, _own: Tensor) -> Tensor:
    return earlier


def eager_attention_forward(layer: Any, queries: Tensor, keys: Tensor, values: Tensor, seen: Tensor) -> Tensor:
    scores = (queries @ keys.T / math.sqrt(keys.shape[-1])).masked_fill(~seen[:, None], -torch.inf)
    with_sink = torch.cat([scores, layer.attn_sink[:, None].expand(len(scores), -1, 1)], -1)
    return functional.dropout(with_sink.softmax(-1)[..., :-1], p=0) @ values


def _best(scores: Tensor, count: int) -> Tensor:
    picks = scores[None].topk(min(count, scores.shape[-1])).indices[0]
    return torch.zeros_like(scores, dtype=torch.bool).scatter(1, picks, True) & (scores > -torch.inf)


class _Weights(torch.nn.Module):
    """Holds what lies under one prefix. Called, it is a matrix."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight)


class _Experts(torch.nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.num_experts, self.limit = config.n_routed_experts, config.swiglu_limit

    def mlp(self, expert: Any, x: Tensor) -> Tensor:
        return expert.w2(
            functional.silu(expert.w1(x).clamp(max=self.limit)) * expert.w3(x).clamp(-self.limit, self.limit)
        )

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        shares = torch.zeros(len(x), self.num_experts).scatter(1, chosen, weights)
        return sum(shares[:, [e]] * self.mlp(self.get_submodule(str(e)), x) for e in range(self.num_experts))


@dataclass
class _Shared:
    """What a layer leaves for those after it. The masks are [position, entry]."""

    entries: Any = None
    index_keys: Any = None
    selected: Any = None
    candidates: Any = None


class PlainV41(torch.nn.Module):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.config = SimpleNamespace(**checkpoint.config["text_config"])
        self.classes = torch.tensor(token_classes(Tokenizer.from_str(checkpoint.files["tokenizer.json"].decode())))
        for name, tensor in checkpoint.weights().items():
            *path, last = name.split(".")
            owner: torch.nn.Module = self
            for part in path:
                if not hasattr(owner, part):
                    owner.add_module(part, _Experts(self.config) if part == "experts" else _Weights())
                owner = owner.get_submodule(part)
            owner.register_parameter(last, torch.nn.Parameter(tensor))

    def forward(self, input_ids: Tensor, **_: Any) -> Any:
        [tokens], shared = input_ids, _Shared()
        streams = self.embed.weight[tokens][:, None].repeat(1, STREAMS, 1)
        shares = torch.eye(STREAMS)[0].expand(len(tokens), -1)
        for index in range(self.config.num_hidden_layers):
            layer = self.layers.get_submodule(str(index))
            if index in self.config.engram_layer_ids:
                streams = streams + self._engram(layer.engram, self._table_rows(index, tokens), streams)
            for block in ("attn", "ffn"):
                own, writes, mixes = self._connection(layer, block, streams)
                x = (input_shares(shares, own)[..., None] * streams).sum(1)
                x = self._norm(x) * layer.get_submodule(block + "_norm").weight
                y = self._attention(layer.attn, index, x, shared) if block == "attn" else self._moe(layer.ffn, x)
                streams, shares = writes[..., None] * y[:, None] + mixes.mT @ streams, own
        return SimpleNamespace(
            logits=self.head(self._norm((shares[..., None] * streams).sum(1)) * self.norm.weight)[None]
        )

    def _norm(self, x: Tensor) -> Tensor:
        return x * (x.square().mean(-1, keepdim=True) + self.config.rms_norm_eps).rsqrt()

    def _connection(self, layer: Any, block: str, streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        matrix, base, scale = (getattr(layer, f"hc_{block}_{part}") for part in ("fn", "base", "scale"))
        sizes, eps = [STREAMS, STREAMS, STREAMS**2], self.config.hc_eps
        logits = functional.linear(self._norm(streams.flatten(1)), matrix) * scale.repeat_interleave(
            torch.tensor(sizes)
        )
        reads, writes, mixes = (logits + base).split(sizes, -1)
        mixes = mixes.unflatten(-1, (STREAMS, STREAMS)).softmax(-1) + eps
        for axis in [-2] + [-1, -2] * (self.config.hc_sinkhorn_iters - 1):
            mixes = mixes / (mixes.sum(axis, keepdim=True) + eps)
        return reads.sigmoid() + eps, 2 * writes.sigmoid(), mixes

    def _table_rows(self, layer: int, tokens: Tensor) -> Tensor:
        config = self.config
        length, bound = config.engram_max_ngram_size, (2**63 - 1) // config.engram_compressed_vocab_size // 2
        multipliers = 2 * np.random.default_rng(10007 * layer).integers(bound, size=length) + 1
        padded = self.classes[functional.pad(tokens, (length - 1, 0), value=config.engram_pad_token_id)]
        terms = padded.unfold(0, length, 1).flip(1).numpy() * multipliers
        hashes = np.bitwise_xor.accumulate(terms, 1)[:, 1:].repeat(config.engram_n_heads, 1)
        sizes = np.array(bucket_sizes(vars(config))[config.engram_layer_ids.index(layer)])
        return torch.from_numpy(hashes % sizes + sizes.cumsum() - sizes)

    def _engram(self, engram: Any, rows: Tensor, streams: Tensor) -> Tensor:
        keys, value = engram.wkv(engram.embed.weight[rows].flatten(1)).unflatten(1, (STREAMS + 1, -1)).split(STREAMS, 1)
        match = (engram.q_weight * self._norm(streams) * engram.k_weight * self._norm(keys)).sum(-1, keepdim=True)
        match = match / math.sqrt(self.config.hidden_size)
        return match.abs().clamp(min=1e-6).sqrt().copysign(match).sigmoid() * value

    def _moe(self, ffn: Any, x: Tensor) -> Tensor:
        scores = functional.softplus(ffn.gate(x)).sqrt()
        chosen = (scores + ffn.gate.bias).topk(self.config.num_experts_per_tok).indices
        weights = functional.normalize(scores.gather(1, chosen), p=1) * self.config.routed_scaling_factor
        return ffn.experts(x, chosen, weights) + ffn.experts.mlp(ffn.shared_experts, x)

    def _rotate(self, x: Tensor, positions: Tensor, compressed: bool) -> Tensor:
        width, yarn = self.config.qk_rope_head_dim, self.config.rope_scaling
        theta, pairs = (
            self.config.compress_rope_theta if compressed else self.config.rope_theta,
            torch.arange(width // 2),
        )
        rates = theta ** (-2 * pairs.double() / width)
        if compressed:
            turns = yarn["original_max_position_embeddings"] / (2 * math.pi)
            fast, slow = (width / 2 * math.log(turns / yarn[key], theta) for key in ("beta_fast", "beta_slow"))
            slowed = ((pairs - math.floor(fast)) / (math.ceil(slow) - math.floor(fast))).clamp(0, 1)
            rates = rates * (1 - slowed + slowed / yarn["factor"])
        turn = (1j * positions[:, None] * rates).exp().view(len(x), *[1] * (x.dim() - 2), width // 2)
        turned = torch.view_as_complex(x[..., -width:].unflatten(-1, (-1, 2)).double()) * turn
        return torch.cat([x[..., :-width], torch.view_as_real(turned).flatten(-2).float()], -1)

    def _attention(self, attn: Any, layer: int, x: Tensor, shared: _Shared) -> Tensor:
        config, positions = self.config, torch.arange(len(x))
        ratio = config.compress_ratios[layer]
        latent = self._norm(attn.wq_a(x)) * attn.q_norm.weight
        queries = self._rotate(attn.wq_b(latent).unflatten(1, (-1, config.head_dim)), positions, ratio > 0)
        keys = round_e4m3(self._rotate(self._norm(attn.wkv(x)) * attn.kv_norm.weight, positions, ratio > 0), 32)
        age = positions[:, None] - positions
        seen = (age >= 0) & (age < config.sliding_window)
        if layer in config.kv_source_layer_ids:
            self._compress(attn, x, ratio, shared)
        if layer in config.index_source_layer_ids:
            self._select(attn.indexer, layer, x, latent, shared)
        if ratio:
            keys, seen = torch.cat([keys, shared.entries]), torch.cat([seen, shared.selected], 1)
        heads = self._rotate(eager_attention_forward(attn, queries, keys, keys, seen), -positions, ratio > 0)
        groups = zip(heads.flatten(1).chunk(config.o_groups, 1), attn.wo_a.weight.chunk(config.o_groups), strict=True)
        return attn.wo_b(torch.cat([functional.linear(group, matrix) for group, matrix in groups], 1))

    def _compress(self, attn: Any, x: Tensor, ratio: int, shared: _Shared) -> None:
        runs = x[: len(x) // ratio * ratio].unflatten(0, (len(x) // ratio, ratio))
        shares = attn.compressor.wgate(runs).softmax(1) if ratio > 1 else 1
        pooled = self._norm((attn.compressor.wkv(runs) * shares).sum(1)) * attn.compressor.norm.weight
        index_keys, starts = (
            self._norm(attn.indexer.wk(pooled)) * attn.indexer.k_norm.weight,
            torch.arange(len(runs)) * ratio,
        )
        shared.entries = round_e2m1_by_16(self._rotate(pooled, starts, True))
        shared.index_keys = round_e2m1_by_32(self._rotate(index_keys, starts, True))

    def _select(self, indexer: Any, layer: int, x: Tensor, latent: Tensor, shared: _Shared) -> None:
        config, positions = self.config, torch.arange(len(x))
        queries = self._rotate(indexer.wq_b(latent).unflatten(1, (config.index_n_heads, -1)), positions, True)
        scores = (indexer.weights_proj(x)[..., None] * (round_e2m1_by_32(queries) @ shared.index_keys.T).relu()).sum(1)
        whole, entries = (positions[:, None] + 1) // config.compress_ratios[layer], torch.arange(scores.shape[1])
        scores = scores.masked_fill(entries >= whole, -torch.inf)
        if layer == config.candidate_source_layer_id:
            size = config.candidate_block_size
            with_newest = scores.masked_fill(entries == whole - 1, torch.inf)
            blocks = functional.max_pool1d(with_newest, size, ceil_mode=True)
            shared.candidates = _best(blocks, config.candidate_topk_blocks)[:, entries // size]
        elif shared.candidates is not None:
            scores = scores.masked_fill(~shared.candidates, -torch.inf)
        shared.selected = _best(scores, config.index_topk)
