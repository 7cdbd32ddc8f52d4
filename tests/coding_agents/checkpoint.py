"""A one-layer checkpoint that says a different text at each stage of a task, in a family's chat format.

A stage begins when its cue, a single token, is in the context. The attention head finds the cue that is latest in the
list of stages, and the MLP is a table from that stage and the current token to the next token.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from support.checkpoint import write_config
from support.families import FAMILIES
from support.gqa_checkpoints import COMMON_CONFIG
from support.server import REPOSITORY

HEAD = 32
PIECE_LENGTH = 12
VOCABULARY = 2048

Call = tuple[str, Mapping[str, object]]


class Stage:
    """The first has no cue."""

    def __init__(self, cue: str | None, remark: str, *calls: Call) -> None:
        self.cue, self.remark, self.calls = cue, remark, calls


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _invokes(calls: Sequence[Call], prefix: str, attributes: str) -> str:
    text = ""
    for name, arguments in calls:
        text += f'<{prefix}invoke name="{name}">\n'
        for key, value in arguments.items():
            kind = attributes.format(_text(isinstance(value, str)))
            text += f'<{prefix}parameter name="{key}"{kind}>{_text(value)}</{prefix}parameter>\n'
        text += f"</{prefix}invoke>\n"
    return text


def _v4_calls(calls: Sequence[Call]) -> str:
    return "\n\n<｜DSML｜tool_calls>\n" + _invokes(calls, "｜DSML｜", ' string="{}"') + "</｜DSML｜tool_calls>"


def _minimax_calls(calls: Sequence[Call]) -> str:
    return "\n<minimax:tool_call>\n" + _invokes(calls, "", "") + "</minimax:tool_call>"


def _qwen_calls(calls: Sequence[Call]) -> str:
    objects = [json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False) for name, arguments in calls]
    return "".join(f"\n<tool_call>\n{each}\n</tool_call>" for each in objects)


@dataclass(frozen=True)
class Dialect:
    calls: Callable[[Sequence[Call]], str]
    end: str
    special: tuple[str, ...]
    markers: tuple[str, ...]  # added tokens that are not special


DIALECTS = {
    "v4": Dialect(
        _v4_calls,
        "<｜end▁of▁sentence｜>",
        ("<｜begin▁of▁sentence｜>",),
        ("<｜User｜>", "<｜Assistant｜>", "<｜latest_reminder｜>", "<think>", "</think>", "｜DSML｜"),
    ),
    "minimax": Dialect(
        _minimax_calls,
        "[e~[",
        ("]~!b[", "]~b]"),
        ("<think>", "</think>", "<minimax:tool_call>", "</minimax:tool_call>"),
    ),
    "qwen3": Dialect(
        _qwen_calls,
        "<|im_end|>",
        ("<|im_start|>",),
        ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"),
    ),
}


def _cut(text: str, whole: Sequence[str]) -> list[str]:
    """Into pieces of which no two are alike. A marker or a cue is a piece of its own, the first time that it occurs."""
    pieces, pending = [], ""
    for run in filter(None, re.split(f"({'|'.join(map(re.escape, whole))})", text)):
        count = 1 if run in whole else max(len(run) // PIECE_LENGTH, 1)
        for start, end in pairwise(len(run) * part // count for part in range(count + 1)):
            pending += run[start:end]
            # A lone line break would also be the token that ends a prompt.
            if pending not in pieces and not pending.isspace():
                pieces.append(pending)
                pending = ""
    pieces[-1] += pending
    return pieces


def _train_tokenizer(dialect: Dialect, added: Sequence[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train([str(page) for page in sorted(REPOSITORY.glob("docs/*.md"))], trainer)
    tokenizer.add_special_tokens([dialect.end, *dialect.special])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in added])
    return tokenizer


def _weights(vocabulary: int, cues: list[int], scripts: list[list[int]]) -> dict[str, torch.Tensor]:
    """`cues` are those of all stages but the first. Every script ends with the end token."""
    # The residual stream is a constant and three one-hot parts: the stage that this token is the cue of, the stage that
    # attention found, and the token. All tokens that no script holds share the last part's first dimension.
    stages = len(scripts)
    constant, cued, found, unscripted = 0, 1, 1 + stages, 1 + 2 * stages
    dimension = {token: place for place, token in enumerate(sorted(set().union(*scripts)), unscripted + 1)}
    hidden = (max(dimension.values()) // HEAD + 1) * HEAD

    embedding, head = torch.zeros(2, vocabulary, hidden)
    for token in range(vocabulary):
        stage = cues.index(token) + 1 if token in cues else 0
        embedding[token, [constant, cued + stage, dimension.get(token, unscripted)]] = 1
    for token, place in dimension.items():
        head[token, place] = 8
    head[scripts[0][-1], constant] = 32  # ends the turn where the table has no row

    query, key, value = torch.zeros(3, HEAD, hidden)
    output = torch.zeros(hidden, HEAD)
    query[-1, constant] = 8  # RoPE barely turns a head's last pair
    for stage in range(stages):
        key[-1, cued + stage] = stage
        value[stage, cued + stage] = 1
        output[found + stage, stage] = (3 / hidden) ** 0.5  # undoes the norm

    rows = [
        (stage, *pair)
        for stage, script in enumerate(scripts)
        for pair in pairwise([unscripted, *map(dimension.get, script)])
    ]
    gate, up = torch.zeros(2, (len(rows) // HEAD + 1) * HEAD, hidden)
    down = torch.zeros(hidden, len(gate))
    for row, (stage, current, following) in enumerate(rows):
        gate[row, [found + stage, current, constant]] = torch.tensor([8.0, 8.0, -12.0])
        up[row, constant] = down[following, row] = 1

    layer = {f"self_attn.{name}_proj": w for name, w in zip("qkvo", (query, key, value, output), strict=True)}
    layer |= {"mlp.gate_proj": gate, "mlp.up_proj": up, "mlp.down_proj": down}
    layer |= {f"{name}_layernorm": torch.ones(hidden) for name in ("input", "post_attention")}
    weights = {"model.embed_tokens": embedding, "lm_head": head, "model.norm": torch.ones(hidden)}
    weights |= {f"model.layers.0.{name}": weight for name, weight in layer.items()}
    return {f"{name}.weight": weight.bfloat16() for name, weight in weights.items()}


def write_checkpoint(folder: Path, family: str, stages: Sequence[Stage]) -> list[object]:
    """Returns the flags that serve it."""
    dialect, cues = DIALECTS[family], [stage.cue for stage in stages[1:]]
    scripts = []
    for number, stage in enumerate(stages):
        answer = stage.remark + (dialect.calls(stage.calls) if stage.calls else "")
        text = FAMILIES[family].says(f"This is step {number} of my plan.", answer)
        scripts.append([*_cut(text, [*dialect.markers, *cues]), dialect.end])
    pieces = [piece for script in scripts for piece in script[:-1]]
    tokenizer = _train_tokenizer(dialect, [*dialect.markers, *cues, *pieces])

    number_of, vocabulary = tokenizer.token_to_id, tokenizer.get_vocab_size()
    weights = _weights(vocabulary, [*map(number_of, cues)], [[*map(number_of, script)] for script in scripts])
    intermediate, hidden = weights["model.layers.0.mlp.up_proj.weight"].shape
    config = COMMON_CONFIG | {
        "architectures": ["LlamaForCausalLM"],
        "eos_token_id": number_of(dialect.end),
        "head_dim": HEAD,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "max_position_embeddings": 1 << 17,
        "num_attention_heads": 1,
        "num_hidden_layers": 1,
        "rope_theta": 1e12,
        "vocab_size": vocabulary,
    }
    save_file(weights, write_config(folder / "model", config) / "model.safetensors")
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=dialect.end)
    return ["--model", folder / "model", "--tokenizer-path", FAMILIES[family].write_text_side(wrapped, folder / "text")]
