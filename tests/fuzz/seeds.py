"""Writes a first corpus for each fuzz target, and a dictionary, into the folder given."""

import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from support import expert_families, v4_checkpoints
from support import gqa_checkpoints as gqa
from support.families import FAMILIES
from support.gguf_checkpoints import NARROW_TYPES, as_gguf
from support.llama_cpp import gguf

ROOT = Path(__file__).parents[2]
TEXT = "@@<s>The café's 12345 ab  abc\n\t漢字</s>".encode()
SAMPLING = {"temperature": 0.5, "top_k": 3, "n": 2, "stop": ["b", "cd"], "logit_bias": {"7": 1}, "seed": 4}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": [1, "b"]}'}}
MESSAGES = [
    {"role": "system", "content": "a"},
    {"role": "user", "content": [{"type": "text", "text": "é"}]},
    {"role": "assistant", "content": None, "reasoning_content": "c", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "d"},
]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
INT4 = {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"num_bits": 4, "group_size": 32}}}}
BLOCKS = [{"type": "thinking", "thinking": "a"}, {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}]
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "d"}]}
ITEMS = [
    {"role": "developer", "content": [{"type": "input_text", "text": "a"}]},
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "b"}]},
    {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "1", "output": "c"},
]
REQUESTS = [
    {"messages": MESSAGES, "tools": TOOLS, "tool_choice": "required", "response_format": {"type": "json_object"}},
    {"messages": [{"role": "assistant", "content": BLOCKS}, {"role": "user", "content": [RESULT]}], "max_tokens": 2},
    {"input": ITEMS, "tools": [{"type": "function", "name": "f"}], "reasoning": {"effort": "low"}, "stream": True},
    {"text": ["abc", "d"], "rid": ["x", "y"], "sampling_params": SAMPLING, "stream": True},
    {"input_ids": [1, 200, 256], "return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2},
    {"prompt": "abcé", "echo": True, "logprobs": 1, "max_tokens": 2, **SAMPLING},
    {"messages": MESSAGES, "tools": TOOLS, "logprobs": True, "chat_template_kwargs": {"thinking": True}},
    {"tokens": [[1, 195], [257]], "abort_all": True},
]


def tokenizer_file() -> bytes:
    symbols = ["ab", "abc", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({s: i for i, s in enumerate(symbols)}, [("a", "b"), ("ab", "c")]))
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.normalizer = normalizers.NFC()
    split = pre_tokenizers.Split(Regex(r"\p{N}{1,3}| ?\p{L}+|\s+(?!\S)"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 258)])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer.to_str().encode()


def gguf_files() -> list[bytes]:
    """A tiny model of three families, and one block of every type."""
    tiny = {"hidden_size": 64, "vocab_size": 256, "num_hidden_layers": 1, "first_k_dense_replace": 0, "head_dim": 16}
    tiny |= {"num_attention_heads": 1, "num_key_value_heads": 1, "intermediate_size": 32, "moe_intermediate_size": 32}
    tiny |= {"n_routed_experts": 2, "num_local_experts": 2, "num_experts_per_tok": 1, "n_group": 1, "topk_group": 1}
    latent = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_nope_head_dim": 32, "v_head_dim": 32, "index_n_heads": 1}
    models = [expert_families.deepseek_v32(**tiny, **latent), expert_families.glm45(**tiny)]
    models.append(expert_families.minimax_m2(**tiny, rotary_dim=8))
    files = [file for model in models for file in as_gguf(model, NARROW_TYPES).files.values()]
    with tempfile.NamedTemporaryFile() as file:
        writer = gguf.GGUFWriter(file.name, "llama")
        for kind, (_, size) in gguf.GGML_QUANT_SIZES.items():
            writer.add_tensor(kind.name, np.ones((1, size), np.uint8), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return [*files, Path(file.name).read_bytes()]


def corpora() -> dict[str, list[bytes]]:
    configs = [v4_checkpoints.FLASH_CONFIG | {"n_routed_experts": 8}]
    configs += [make().config for make in (gqa.llama, gqa.qwen3_moe, gqa.granite_moe, gqa.olmoe)]
    configs += [make().config for make in (expert_families.deepseek_v32, expert_families.minimax_m2)]
    configs.append(expert_families.glm45().config | {"quantization_config": INT4})
    weights = safetensors.torch.save({"a": torch.ones(2, 3).bfloat16(), "b": torch.ones(1)}, {"format": "pt"})
    index = json.dumps({"weight_map": {"a": "a.safetensors", "b": "a.safetensors"}}).encode()
    answers = [family.says("a", "b" + family.calls).replace("write_file", "edit") for family in FAMILIES.values()]
    answers.append("<tool_call>\n<function=edit>\n<parameter=note>\nnull\n</parameter>\n</function>\n</tool_call>")
    return {
        "answer": [answer.encode() for answer in answers],
        "config": [json.dumps(config).encode() for config in configs],
        "gguf": gguf_files(),
        "request": [json.dumps(request).encode() for request in REQUESTS],
        "safetensors": [weights, weights + b"@@" + index],
        "tokenizer": [tokenizer_file() + TEXT],
    }


def main(folder: Path) -> None:
    for target, inputs in corpora().items():
        (folder / target).mkdir(parents=True, exist_ok=True)
        for number, content in enumerate(inputs):
            (folder / target / f"seed{number}").write_bytes(content)
    # Every key that the sources look for, and awkward values.
    keys = {key for file in (ROOT / "src").rglob("*.cpp") for key in re.findall(r'"(\w{3,40})"', file.read_text())}
    words = [f'\\"{key}\\"' for key in sorted(keys)] + ["null", "true", "-1", "1e39", "2147483647", "[]", "{}"]
    (folder / "words").write_text("".join(f'"{word}"\n' for word in words))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
