"""MTP layers for the small checkpoints, and what they should say.

A head's layer and final norm come from a *donor*, a model of the same family with one layer. The oracle is the donor in
transformers, with the head's input in place of its embedding.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from support import expert_families, glm5_next_checkpoints, hybrid_checkpoints, qwen4_checkpoints, v4_checkpoints
from support.checkpoint import Checkpoint, Tensors
from support.oracle import Oracle, Prediction
from support.patches import Change, Patches
from support.random_weights import RandomWeights

STREAMS = 4


@dataclass(frozen=True)
class HeadKind:
    case: str
    donor: Callable[[], Checkpoint]
    names: dict[str, str]  # patterns in the donor's tensors' names, and what they are in the head; {} is the layer
    inputs: tuple[str, ...]  # the norms of the embedding and of the state, and then one projection or one for each
    zero_centred: bool = False


_APPENDED = {r"^model\.layers\.0\.": "model.layers.{}.", r"^model\.norm\.": "model.layers.{}.shared_head.norm."}
_APPENDED_INPUTS = tuple(f"model.layers.{{}}.{name}" for name in ("enorm", "hnorm", "eh_proj"))
_QWEN = {r"^model\.(?=layers\.0\.|norm\.|hyper)": "mtp."}
_QWEN_NORMS = ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden")
_ONE_LAYER = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
_ONE_FULL_LAYER = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
_ONE_SPARSE_LAYER = _ONE_LAYER | {
    "indexer_types": ["full"],
    "layer_types": ["deepseek_sparse_attention"],
    "mlp_layer_types": ["sparse"],
}
HEADS = {
    "glm-air": HeadKind("glm-air", partial(expert_families.glm45_air, **_ONE_LAYER), _APPENDED, _APPENDED_INPUTS),
    "glm5": HeadKind(
        "glm5-bf16", partial(expert_families.glm5, **_ONE_LAYER, indexer_types=["full"]), _APPENDED, _APPENDED_INPUTS
    ),
    "glm-flash": HeadKind(
        "glm-flash",
        partial(glm5_next_checkpoints.glm53_flash, **_ONE_SPARSE_LAYER),
        {
            r"(?<=model\.)layers\.0\.(?!hc_)": "layers.{}.",
            r"(?<=model\.)norm\.": "layers.{}.shared_head.norm.",
        },
        tuple(name.replace("model.", "model.language_model.") for name in _APPENDED_INPUTS),
    ),
    "qwen35": HeadKind(
        "qwen35", partial(hybrid_checkpoints.qwen35_moe, **_ONE_FULL_LAYER), _QWEN, (*_QWEN_NORMS, "mtp.fc"), True
    ),
    "flash-next": HeadKind(
        "flash-next",
        partial(qwen4_checkpoints.flash_next, **_ONE_FULL_LAYER, ple_layer_ids=[]),
        _QWEN,
        (*_QWEN_NORMS, "mtp.fc_embedding", "mtp.fc_hidden"),
        True,
    ),
    "v4": HeadKind(
        "v4",
        partial(v4_checkpoints.flash, seed=1, num_hidden_layers=1, num_hash_layers=0, compress_ratios=[0, 0]),
        {r"^layers\.0\.": "mtp.0.", r"^(?=hc_head_|norm\.)": "mtp.0."},
        ("mtp.0.enorm", "mtp.0.hnorm", "mtp.0.e_proj", "mtp.0.h_proj"),
    ),
}


class Headed:
    """A checkpoint with a head, beside the oracles of both."""

    def __init__(self, kind: HeadKind, model: Checkpoint, oracle: Oracle) -> None:
        config = model.config.get("text_config", model.config)
        layers, hidden = config["num_hidden_layers"], config["hidden_size"]
        self.kind, self.oracle, donor = kind, oracle, kind.donor()
        tensors = {n: t for n, t in model.tensors.items() if not n.startswith("mtp.")}
        for pattern, name in kind.names.items():
            tensors |= {
                re.sub(pattern, name.format(layers), n): t for n, t in donor.tensors.items() if re.search(pattern, n)
            }

        random, self.has_streams = RandomWeights(7), len(kind.inputs) == 4
        state_width = STREAMS * hidden if kind.case == "flash-next" else hidden
        self.inputs = [random.norm(hidden), random.norm(state_width)]
        self.inputs += [
            random.matrix(hidden, hidden if self.has_streams else 2 * hidden).bfloat16() for _ in kind.inputs[2:]
        ]
        for name, tensor in zip(kind.inputs, self.inputs, strict=True):
            centre = 1 if kind.zero_centred and tensor.dim() == 1 else 0
            tensors[name.format(layers) + ".weight"] = tensor - centre
            tensors.pop(name.format(layers) + ".scale", None)
        self.checkpoint = replace(model, tensors=tensors)
        own_head: Tensors = {n: t for n, t in model.tensors.items() if n in ("lm_head.weight", "head.weight")}
        self.donor = Oracle.of_checkpoint(replace(donor, tensors=donor.tensors | own_head))
        self.epsilon = config["rms_norm_eps"]

    def predict(self, tokens: list[int], known: int, *changes: Change, swapped: bool = False) -> Prediction:
        """Row t is for the token after t + 1. From row `known` on, the head goes on from its own states."""
        states, found = self._run(self.oracle, tokens[:known], *changes)
        steady = found.steady
        embeddings = self.oracle.model.get_input_embeddings().weight
        while True:
            inputs = self._inputs(embeddings[tokens[1 : states.shape[1] + 1]][None], states, swapped)
            own, found = self._run(self.donor, tokens[: states.shape[1]], partial(self._feed, inputs))
            if states.shape[1] == len(tokens) - 1:
                return Prediction(
                    found.logits, found.steady & functional.pad(steady, (0, len(found.steady) - known), value=True)
                )
            states = torch.cat([states, own[:, -1:]], 1)

    def _run(self, oracle: Oracle, tokens: list[int], *changes: Change) -> tuple[torch.Tensor, Prediction]:
        kept = []

        def keep(patches: Patches) -> None:
            last = f"layers.{patches.config.num_hidden_layers - 1}" if self.has_streams else "model.norm"
            patches.change_output(last, lambda state: kept.append(state) or state)

        found = oracle.predict_with(tokens, keep, *changes)
        return kept[0], found

    def _inputs(self, embeddings: torch.Tensor, states: torch.Tensor, swapped: bool) -> torch.Tensor:
        norms, matrices = [t.float() for t in self.inputs[:2]], [t.float() for t in self.inputs[2:]]
        both = [
            functional.rms_norm(x, w.shape, w, self.epsilon) for x, w in zip((embeddings, states), norms, strict=True)
        ]
        if not self.has_streams:
            return torch.cat(both[::-1] if swapped else both, -1) @ matrices[0].T
        for_embedding, for_state = matrices[::-1] if swapped else matrices
        each = both[1].view(*embeddings.shape[:2], STREAMS, -1) @ for_state.T
        return (each + (both[0] @ for_embedding.T)[:, :, None]).view(states.shape)

    def _feed(self, inputs: torch.Tensor, patches: Patches) -> None:
        if self.kind.case == "glm-flash":  # its head has a plain residual, which four equal ones stand for
            inputs = inputs[:, :, None].repeat(1, 1, STREAMS, 1)
            patches.wrap_forward("_hc", _plain_connection)
        patches.wrap_forward("layers.0", lambda inner, _own, *args, **kwargs: inner(inputs, *args, **kwargs))


def _plain_connection(inner: Any, streams: torch.Tensor) -> Any:
    writes, mixes, _ = inner(streams)
    return torch.ones_like(writes), torch.eye(STREAMS).expand_as(mixes), streams.mean(2)
