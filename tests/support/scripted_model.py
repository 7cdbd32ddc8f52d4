"""A real checkpoint that says one given text, or another once a cue is in its context.

Each piece of a text is a token with a one-hot embedding, which the head maps to the next. One attention head looks for
the cue.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from support.checkpoint import write_config
from support.gqa_checkpoints import COMMON_CONFIG

CUE = "RESULT-IS-IN"
CONSTANT, IS_CUE, SAW_CUE, UNSCRIPTED, FIRST_PIECE = range(5)
HEAD = 32


def byte_tokenizer(added: Sequence[str] = (), special: Sequence[str] = ()) -> PreTrainedTokenizerFast:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "<eos>", *special])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in added])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="<eos>")


def _cut(text: str, everything: str) -> list[str]:
    """Into pieces that each occur once, and that end in the middle of markers."""
    pieces = [""]
    for character in text:
        if len(pieces[-1]) >= 11 and everything.count(pieces[-1]) == 1:
            pieces.append("")
        pieces[-1] += character
    while len(pieces[-1]) < 11 or everything.count(pieces[-1]) > 1:
        pieces[-2:] = ["".join(pieces[-2:])]
    return pieces


def write_scripted_model(folder: Path, first: str, after_cue: str) -> PreTrainedTokenizerFast:
    """Returns the tokenizer, for the caller to save."""
    scripts = [_cut(text, first + after_cue) for text in (first, after_cue)]
    tokenizer = byte_tokenizer([CUE, *scripts[0], *scripts[1]])
    hidden = math.ceil((FIRST_PIECE + sum(map(len, scripts))) / HEAD) * HEAD
    embedding, head = torch.zeros(2, len(tokenizer), hidden)
    embedding[:, [CONSTANT, UNSCRIPTED]] = 1
    embedding[tokenizer.convert_tokens_to_ids(CUE), IS_CUE] = 1
    dimensions = iter(range(FIRST_PIECE, hidden))
    for needs_cue, script in enumerate(scripts):
        tokens = tokenizer.convert_tokens_to_ids([*script, "<eos>"])
        head[tokens[0], [UNSCRIPTED, SAW_CUE, CONSTANT]] = torch.tensor([10, 5 * needs_cue, -2.5 * needs_cue])
        for token, successor, dimension in zip(tokens, tokens[1:], dimensions, strict=False):
            embedding[token, [UNSCRIPTED, dimension]] = torch.tensor([0.0, 1.0])
            head[successor, dimension] = 20

    query, key, value = torch.zeros(3, HEAD, hidden)
    output = torch.zeros(hidden, HEAD)
    query[-1, CONSTANT] = key[-1, IS_CUE] = 8  # RoPE barely turns a head's last pair
    value[0, IS_CUE] = 1
    output[SAW_CUE, 0] = math.sqrt(3 / hidden)
    layer = {f"self_attn.{name}_proj": w for name, w in zip("qkvo", (query, key, value, output), strict=True)}
    layer |= {f"mlp.{name}_proj": torch.zeros(hidden, hidden) for name in ("gate", "up", "down")}
    layer |= {f"{name}_layernorm": torch.ones(hidden) for name in ("input", "post_attention")}
    weights = {"model.embed_tokens": embedding, "lm_head": head, "model.norm": torch.ones(hidden)}
    weights |= {f"model.layers.0.{name}": weight for name, weight in layer.items()}
    folder.mkdir(parents=True)
    save_file({f"{name}.weight": weight.bfloat16() for name, weight in weights.items()}, folder / "model.safetensors")
    shape = {"hidden_size": hidden, "intermediate_size": hidden, "head_dim": HEAD, "vocab_size": len(tokenizer)}
    family = {"architectures": ["LlamaForCausalLM"], "num_attention_heads": 1, "num_hidden_layers": 1}
    write_config(folder, COMMON_CONFIG | shape | family | {"eos_token_id": tokenizer.eos_token_id, "rope_theta": 1e12})
    return tokenizer
