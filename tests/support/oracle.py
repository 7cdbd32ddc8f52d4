"""What a model should say: transformers in FP32 on the dequantised weights, or plain_v41.py."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from support.checkpoint import Checkpoint
from support.number_formats import hadamard, round_bf16, round_e2m1_by_32, round_e4m3
from support.patches import Change, Patches
from support.plain_v41 import PlainV41

ROTATED_DIMS = 64
CLEAR_MARGIN = 0.04
_LOAD_OPTIONS = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
# transformers lacks Kimi's name, and would rotate all of MiniMax's head.
_CORRECTIONS = {"kimi_k2": {"model_type": "deepseek_v3"}, "minimax_m2": {"partial_rotary_factor": 0.5}}

transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()


@dataclass(frozen=True)
class Prediction:
    logits: torch.Tensor  # [position, token]: row t predicts the token after position t
    steady: torch.Tensor  # [position]: no router or indexer made a choice there that rounding could flip

    @cached_property
    def logprobs(self) -> torch.Tensor:
        return self.logits.log_softmax(-1)


class Oracle:
    def __init__(self, model: torch.nn.Module, fp8_cache: bool = False) -> None:
        self.fp8_cache = fp8_cache
        self.model = model.eval().requires_grad_(False)
        self._predictions: dict[tuple[int, ...], Prediction] = {}

    @classmethod
    def of_folder(cls, folder: Path) -> "Oracle":
        return cls(transformers.AutoModelForCausalLM.from_pretrained(folder, **_LOAD_OPTIONS))

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint, fp8_cache: bool = False) -> "Oracle":
        """transformers maps the names on disk to its own, so a wrong name or shape in a writer fails here."""
        if checkpoint.config["model_type"] == "deepseek_v41":
            return cls(PlainV41(checkpoint))
        settings = {key: value for key, value in checkpoint.config.items() if key != "quantization_config"}
        settings |= _CORRECTIONS.get(settings["model_type"], {})
        config = transformers.AutoConfig.for_model(**copy.deepcopy(settings))
        has_images = "vision_config" in settings
        by_config = (
            transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
            if has_images
            else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        )
        model, report = by_config[type(config)].from_pretrained(
            None, config=config, state_dict=checkpoint.weights(), output_loading_info=True, **_LOAD_OPTIONS
        )
        assert all(".visual." in name for names in report.values() for name in names), report
        return cls(model, fp8_cache)

    def predict(self, tokens: Sequence[int]) -> Prediction:
        key = tuple(tokens)
        if key not in self._predictions:
            self._predictions[key] = self.predict_with(tokens)
        return self._predictions[key]

    def predict_with(self, tokens: Sequence[int], *changes: Change) -> Prediction:
        steady = torch.ones(len(tokens), dtype=torch.bool)
        with Patches(self.model) as patches, torch.no_grad():
            if self.model.config.model_type == "deepseek_v4":
                _round_as_v4_was_trained(patches)
            elif self.fp8_cache:
                _round_cache_to_fp8(patches)
            _mark_close_calls(patches, steady)
            for change in changes:
                change(patches)
            logits = self.model(torch.tensor([tokens]), use_cache=False).logits[0]
        return Prediction(logits, steady)


def round_cache_entries(entries: torch.Tensor) -> torch.Tensor:
    plain, rotated = entries[..., :-ROTATED_DIMS], entries[..., -ROTATED_DIMS:]
    return torch.cat([round_e4m3(plain), round_bf16(rotated)], dim=-1)


def _round_as_v4_was_trained(patches: Patches) -> None:
    def attend(inner: Any, layer: Any, queries: Any, keys: Any, _values: Any, *args: Any, **kwargs: Any) -> Any:
        entries = round_cache_entries(keys)
        return inner(layer, queries, entries, entries, *args, **kwargs)

    def score(inner: Any, queries: torch.Tensor, keys: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        return inner(round_e2m1_by_32(hadamard(queries)), round_e2m1_by_32(hadamard(keys)), hidden)

    patches.wrap_attention(attend)
    if "compressed_sparse_attention" in patches.model.config.layer_types:
        patches.wrap_forward("indexer.scorer", score)


def _round_cache_to_fp8(patches: Patches) -> None:
    def attend(inner: Any, layer: Any, queries: Any, keys: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
        return inner(layer, queries, round_e4m3(keys), round_e4m3(values), *args, **kwargs)

    if hasattr(patches.model.config, "kv_lora_rank"):
        patches.change_output("kv_a_layernorm", lambda latent: round_e4m3(latent))
        patches.change_index_inputs(lambda queries, keys: [round_e4m3(hadamard(x), 128) for x in (queries, keys)])
    else:
        patches.wrap_attention(attend)


def _mark_close_calls(patches: Patches, steady: torch.Tensor) -> None:
    """Routers and indexers all end in a top-k over one row of scores for each position."""
    if hasattr(patches.config, "indexer_budget"):  # this one alone takes the positions one by one
        steady[patches.config.indexer_budget + patches.config.indexer_compress_ratio - 1 :] = False

    def topk(inner: Any, scores: torch.Tensor, k: int, *args: Any, **kwargs: Any) -> Any:
        if scores.dim() == 3 and len(scores) == 1:
            # An indexer ranks many close scores, so any choice that it makes can flip.
            steady.logical_and_((scores[0] > -1e30).sum(-1) <= k)
        elif scores.dim() == 2 and k < scores.shape[-1]:
            steady.logical_and_(_router_margin(scores, k) > CLEAR_MARGIN)
        return inner(scores, k, *args, **kwargs)

    patches.wrap(torch, "topk", topk)
    patches.wrap(torch.Tensor, "topk", topk)


def _router_margin(scores: torch.Tensor, k: int) -> torch.Tensor:
    """The lead of the last expert chosen over the first left out, as a share of the best expert's lead."""
    are_probabilities = torch.allclose(scores.sum(-1), torch.tensor(1.0))
    ranked = (scores.log() if are_probabilities else scores).sort(descending=True).values
    return (ranked[:, k - 1] - ranked[:, k]) / (ranked[:, 0] - ranked[:, k])
