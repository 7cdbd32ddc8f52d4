#!/usr/bin/env python3
"""Holds the tests' oracle for DeepSeek-V4.1 against FreeToken 0.2.1's port of DeepSeek's code, on a CPU.

Give it the folder in which that wheel was unpacked. FreeToken's model code runs as it is: layers, hyper-connections,
compressors, indexers, RoPE, token classes, hashes and Engram. Its GPU kernels have plain stand-ins here, so rounding,
top-k, softmax attention and the experts are not checked independently.
"""

import argparse
import importlib
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
from torch.nn import functional

from support import v41_checkpoints
from support.number_formats import round_e2m1_by_16, round_e2m1_by_32, round_e4m3
from support.oracle import Oracle
from support.subject import random_tokens

TOKENS = 401
# One value that rounds the other way shows in the positions after it, so the median is held to this.
TOLERANCE = 1e-3


class Linear:
    def __init__(self, *_, **__):
        self.weight = None

    def forward(self, x):
        return x @ self.weight.T


class Norm:
    def __init__(self, _width, eps):
        self.eps, self.weight = eps, None

    def forward(self, x):
        return functional.rms_norm(x, x.shape[-1:], self.weight, self.eps)


def swiglu(gate, up, limit, _dtype=None):
    return functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)


def route(logits, bias, picks, route_scale, **_):
    scores = functional.softplus(logits).sqrt()
    chosen = (scores + bias).topk(picks).indices
    return route_scale * scores.gather(1, chosen) / scores.gather(1, chosen).sum(1, keepdim=True), chosen


class Experts:
    def __init__(self, _config, limit, **_):
        self.limit, self.matrices = limit, {}

    def routed_forward(self, x, weights, chosen):
        out = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            gate, down, up = (self.matrices[f"{expert}.w{part}.weight"] for part in "123")
            out += (weights * (chosen == expert)).sum(1, True) * (swiglu(x @ gate.T, x @ up.T, self.limit) @ down.T)
        return out


class Caches:
    """One prompt, whose rows are simply its positions."""

    def __init__(self, arguments):
        self.arguments, self.selection, self.stored = arguments, SimpleNamespace(), {}
        self.write_carry = self.write_boundary_carries = self.layer_window_slots_of = MagicMock()
        self.locs_prefill = lambda _table, end: torch.arange(end)[None]
        self.window_slots_of = lambda _table, first, end: torch.arange(first, end)
        self.compressed_rows_of = lambda _table, starts, ratio: starts // ratio
        self.positions_to_rows = lambda positions, *_: positions

    def store_window(self, keys, layer, _slots):
        self.stored["window", layer] = round_e4m3(keys, 32)

    def store_main(self, entries, layer, _rows):
        self.stored["entries", layer] = round_e2m1_by_16(entries)

    def store_index(self, keys, layer, _rows):
        self.stored["index", layer] = round_e2m1_by_32(keys)

    def window_topk_prefill(self, segment, _layer):
        return (torch.arange(segment.n)[:, None] - torch.arange(self.arguments.window_size)).clamp(min=-1)[None]

    def indexer_logits(self, queries, weights, source, _locs, _ratio, live, candidates, **_):
        scores = torch.einsum("bshn,bsh->bsn", (queries @ self.stored["index", source].T).relu(), weights)
        scores[torch.arange(scores.shape[-1]) >= live[..., None]] = -torch.inf
        return scores if candidates is None else self._at(scores, candidates)

    @staticmethod
    def _at(scores, places):
        return scores.gather(-1, places.clamp(0, scores.shape[-1] - 1)).masked_fill(
            (places < 0) | (places >= scores.shape[-1]), -torch.inf
        )

    @staticmethod
    def select_topk(scores, _live, count):
        best = scores.topk(count)
        return best.indices.masked_fill(best.values == -torch.inf, -1)

    def select_topk_in_candidates(self, scores, candidates, count):
        places = self.select_topk(scores, None, count)
        return candidates.gather(-1, places.clamp(min=0)).masked_fill(places < 0, -1)

    def select_candidate_blocks(self, scores, live, count, size):
        blocks = functional.pad(scores, (0, -scores.shape[-1] % size), value=-torch.inf).unflatten(-1, (-1, size))
        blocks = blocks.amax(-1).scatter(-1, ((live - 1) // size)[..., None].long(), torch.inf)
        return (self.select_topk(blocks, live, count)[..., None] * size + torch.arange(size)).flatten(-2)

    def attend(self, queries, layer, rows, window, sinks, scale):
        rows, source = rows[0].long(), self.arguments.roles[layer].kv_source
        keys = self.stored["window", layer][rows[:, :window]]
        if source is not None:
            keys = torch.cat([keys, self.stored["entries", source][rows[:, window:]]], 1)
        weights = (queries[0] @ keys.mT * scale).double().masked_fill(rows[:, None] < 0, -torch.inf).exp()
        return ((weights / (weights.sum(-1, keepdim=True) + sinks.exp()[:, None])).float() @ keys)[None]


def import_port(folder, context):
    packages = ("freetoken", "freetoken.layers", "freetoken.models", "freetoken.models.deepseek_v41")
    kernels = (f"kernel.triton.dsv4.{name}" for name in ("fp8_linear", "bf16_linear", "router", "swiglu"))
    others = ("core", "attention.dsv41_sparse", "models.blocks", "layers.quantization", "layers.quantization.scheme")
    stand_ins = {
        "BaseOP": object,
        "BaseLLMModel": object,
        "LinearReplicated": Linear,
        "RMSNorm": Norm,
        "VocabParallelEmbedding": Linear,
        "OPList": lambda layers: SimpleNamespace(op_list=layers),
        "make_moe_layer": Experts,
        "embed_input_ids": lambda embedding, tokens, _batch: embedding.weight[tokens],
        "get_global_ctx": lambda: context,
        "fp4_act_quant_inplace": lambda x, _run: x.copy_(round_e2m1_by_32(x)),
        "bf16_linear_fp32": functional.linear,
        "router_select": route,
        "fused_swiglu": swiglu,
    }
    for name in (*packages, *(f"freetoken.{name}" for name in (*kernels, *others))):
        sys.modules[name] = MagicMock(__path__=[str(folder / name.replace(".", "/"))], __spec__=None, **stand_ins)
    return [importlib.import_module(f"{packages[-1]}.{name}") for name in ("args", "model", "engram")]


def load(model, weights):
    for name, weight in weights.items():
        *path, last = name.split(".")
        if path == ["head"] or last == "bias_vl" or path[-2:] == ["engram", "embed"]:
            continue
        owner = model
        for depth, part in enumerate(path):
            if isinstance(owner, Experts):
                owner.matrices[".".join([*path[depth:], last])] = weight
                break
            held = owner.op_list[int(part)] if part.isdigit() else getattr(owner, part)
            if isinstance(held, torch.Tensor):  # a matrix that is no module of its own
                setattr(owner, part, weight)
                break
            owner = held
        else:
            setattr(owner, last, weight)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    context = SimpleNamespace(batch=SimpleNamespace(mm_embeds=None))
    args, port, engram = import_port(parser.parse_args().folder, context)

    checkpoint, tokens = v41_checkpoints.flash(), torch.tensor(random_tokens(TOKENS, seed=0))
    weights, arguments = checkpoint.weights(), args.DeepseekV41Args.from_hf(checkpoint.config["text_config"])
    context.attn_backend = Caches(arguments)
    model = port.Transformer(SimpleNamespace(dsv41_args=arguments, quant=None))
    load(model, weights)
    model.bind(torch.device("cpu"))

    tokenizer = MagicMock(backend_tokenizer=v41_checkpoints.tokenizer(), __len__=lambda _: arguments.vocab_size)
    rows = engram.EngramHash(arguments, *engram.build_compressed_token_map(tokenizer)).row_ids(tokens)
    for index, layer in enumerate(arguments.engram_layer_ids):
        found = weights[f"layers.{layer}.engram.embed.weight"][rows[:, index]].flatten(1)
        model.layers.op_list[layer].engram.attach_table(SimpleNamespace(lookup=lambda _, found=found: found))

    segment = SimpleNamespace(offset=0, n=TOKENS, table_idx=0, start_pos=0, end=TOKENS)
    metadata = SimpleNamespace(segments=[segment], decoder_segments=None, decoder_rows=None, decoder_pad=False)
    theirs = model.prefill(tokens, torch.arange(TOKENS), metadata) @ weights["head.weight"].T
    errors = (theirs - Oracle.of_checkpoint(checkpoint).predict(tokens.tolist()).logits).square().mean(1).sqrt()
    worst = errors.unfold(0, 32, 1).median(1).values.max()
    print(f"RMS error of the logits: median {errors.median():.2g}, worst median of 32 positions {worst:.2g}")
    sys.exit(0 if worst < TOLERANCE else 1)


if __name__ == "__main__":
    main()
