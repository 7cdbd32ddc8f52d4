"""DSpark heads for the small checkpoints of DeepSeek-V4 and V4.1, and what they should say.

As in draft_heads.py, the layers come from a donor. The oracle runs it over the context and the block together. Each
attention gets the model's summary in place of its input for the context, and the block's rows get DSpark's mask.
"""

import re
from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

from support import plain_v41, v4_checkpoints, v41_checkpoints
from support.checkpoint import Checkpoint
from support.oracle import Oracle
from support.patches import Patches
from support.random_weights import RandomWeights

BLOCK, NOISE, RANK, WINDOW, LAYERS = 5, 511, 32, 128, 3
_V41_DONOR = {
    "candidate_source_layer_id": -1,
    "engram_layer_ids": [],
    "index_source_layer_ids": [],
    "kv_source_layer_ids": [],
    "n_routed_experts": 4,
    "num_experts_per_tok": 3,
}


class WithDspark:
    def __init__(self, model: Checkpoint, oracle: Oracle) -> None:
        self.oracle, self.is_v41 = oracle, "text_config" in model.config
        shape = {"num_hidden_layers": LAYERS, "compress_ratios": [0] * LAYERS}
        if self.is_v41:
            donor, self.targets = v41_checkpoints.flash(**shape | _V41_DONOR), [2, 3, 5]
        else:
            donor, self.targets = v4_checkpoints.flash(1, num_hash_layers=0, **shape), [0, 1, 2]
        config = model.config.get("text_config", model.config) | {
            "dspark_block_size": BLOCK,
            "dspark_markov_rank": RANK,
            "dspark_noise_token_id": NOISE,
            "dspark_target_layer_ids": self.targets,
        }
        tensors = {name: tensor for name, tensor in model.tensors.items() if not name.startswith("mtp.")}
        for pattern, name in ((r"^layers\.", "mtp."), (r"^(?=hc_head_|norm\.)", "mtp.2.")):
            tensors |= {re.sub(pattern, name, n): t for n, t in donor.tensors.items() if re.search(pattern, n)}

        random, hidden, vocabulary = RandomWeights(8), config["hidden_size"], config["vocab_size"]
        own = [random.matrix(hidden, LAYERS * hidden), random.norm(hidden)]
        own[0][:, 1::2] = 0  # the embedding's channels, which would drown what the layers differ in
        own += [random.normal(vocabulary, RANK), random.matrix(vocabulary, RANK)]
        markov = ("embed", "head") if self.is_v41 else ("markov_w1", "markov_w2")
        names = ["mtp.0.main_proj", "mtp.0.main_norm", *(f"mtp.2.markov_head.{name}" for name in markov)]
        tensors |= {name + ".weight": tensor.bfloat16() for name, tensor in zip(names, own, strict=True)}
        self.projection, self.norm, self.markov_embedding, self.markov_head = (t.bfloat16().float() for t in own)
        if self.is_v41:
            config = model.config | {
                "text_config": config
                | {"dspark_n_routed_experts": 4, "dspark_num_experts_per_tok": 3, "num_nextn_predict_layers": LAYERS}
            }
        self.checkpoint = replace(model, config=config, tensors=tensors)
        shared = {name: model.tensors[name] for name in ("embed.weight", "head.weight")}
        self.donor = Oracle.of_checkpoint(replace(donor, tensors=donor.tensors | shared))

    def summaries(self, tokens: list[int], targets: list[int]) -> torch.Tensor:
        """V4's targets are the residuals that leave a layer, and V4.1's those that enter one."""
        streams = []

        def keep(patches: Patches) -> None:
            def connection(inner: Any, layer: Any, block: str, entering: torch.Tensor) -> Any:
                streams.extend([entering] * (block == "attn"))
                return inner(layer, block, entering)

            if self.is_v41:
                patches.wrap(patches.model, "_connection", connection)
            for layer in () if self.is_v41 else range(LAYERS):
                patches.change_output(f"layers.{layer}", lambda leaving: streams.append(leaving[0]) or leaving)

        self.oracle.predict_with(tokens, keep)
        joined = torch.cat([streams[layer].mean(1) for layer in targets], -1)
        return functional.rms_norm(joined @ self.projection.T, self.norm.shape, self.norm, 1e-12)

    def logprobs(self, tokens: list[int], summaries: torch.Tensor, causal: bool = False) -> torch.Tensor:
        """Of the block after the summaries' positions, if the tokens that follow them are drafted."""
        known = len(summaries)
        seen = torch.ones(known + BLOCK, known + BLOCK, dtype=torch.bool)
        seen[:, : max(known - WINDOW, 0)] = False
        if causal:
            seen[known:] &= seen.new_ones(seen.shape).tril()[known:]

        def in_v4(patches: Patches) -> None:
            def attend(inner: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
                return inner(torch.cat([summaries[None], x[:, known:]], 1), *args, **kwargs)

            mask = torch.zeros(seen.shape).masked_fill(~seen, -torch.inf)[None, None]
            patches.wrap_forward("self_attn", attend)
            patches.wrap_attention(lambda inner, layer, q, k, v, _mask, **kwargs: inner(layer, q, k, v, mask, **kwargs))

        def in_v41(patches: Patches) -> None:
            def attend(inner: Any, attn: Any, layer: int, x: torch.Tensor, shared: Any) -> Any:
                return inner(attn, layer, torch.cat([summaries, x[known:]]), shared)

            patches.wrap(patches.model, "_attention", attend)
            patches.wrap(plain_v41, "eager_attention_forward", lambda inner, *args: inner(*args[:-1], seen))

        rows = tokens[: known + 1] + [NOISE] * (BLOCK - 1)
        logits = self.donor.predict_with(rows, in_v41 if self.is_v41 else in_v4).logits[known:]
        return (logits + self.markov_embedding[tokens[known : known + BLOCK]] @ self.markov_head.T).log_softmax(-1)
