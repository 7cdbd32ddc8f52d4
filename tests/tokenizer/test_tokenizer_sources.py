"""Tokenizers that do not come as tokenizer.json: GGUF's against Hugging Face's, and Kimi's ranks against tiktoken."""

import base64
import json
from pathlib import Path

import pytest
import tiktoken
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, normalizers
from tokenizers.pre_tokenizers import Split
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.models.qwen3_5 import tokenization_qwen3_5

from support.llama_cpp import converter, gguf
from support.text_probe import GRANITE, SMOLLM, LoadError, Probe, cached_model
from support.trained_tokenizers import CONTRACTION, FRAGMENTS, LEAD, PATTERNS, SPACES, byte_level, random_texts, train

TEXTS = ["", *FRAGMENTS, *random_texts(seed=3, count=400)]
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
KIMI_PATTERN = (
    rf"[\p{{Han}}]+|{LEAD}{UPPER}*{LOWER}+{CONTRACTION}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"
)


def assert_agrees(probe: Probe, oracle: Tokenizer) -> None:
    for text in TEXTS:
        ids = oracle.encode(text, add_special_tokens=False).ids
        assert probe("encode", text=text, add_special_tokens=False) == ids, ascii(text)
        assert probe("decode", ids=ids, skip=True) == oracle.decode(ids), ascii(text)


def write_gguf(path: Path, name: str, tokenizer: Tokenizer, architecture: str = "llama", **texts: str) -> Path:
    tokens = [tokenizer.id_to_token(token) for token in range(tokenizer.get_vocab_size())]
    added = {number: 3 if token.special else 4 for number, token in tokenizer.get_added_tokens_decoder().items()}
    writer = gguf.GGUFWriter(path, architecture)
    for key, text in texts.items():
        writer.add_string(key, text)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_list(tokens)
    writer.add_token_types([added.get(number, 1) for number in range(len(tokens))])
    writer.add_token_merges([" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("model", [GRANITE, SMOLLM])
def test_published_tokenizer_and_template_through_the_converter(tmp_path: Path, model: str) -> None:
    folder, file = cached_model(model), tmp_path / "model.gguf"
    converter(folder, file).write_vocab()
    oracle = transformers.AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "system", "content": "a"}, {"role": "user", "content": "é"}]
    with Probe() as probe:
        assert probe("load_tokenizer", folder=file)["eos"] == oracle.eos_token_id
        assert_agrees(probe, Tokenizer.from_file(str(folder / "tokenizer.json")))
        assert probe("load_chat", folder=file)
        expected = oracle.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        assert probe("render", request={"messages": messages}) == expected


GGUF_PATTERNS = {
    "deepseek-v3": PATTERNS["deepseek"],
    "glm4": PATTERNS["llama3"],
    "minimax-m2": PATTERNS["minimax"],
    "qwen2": PATTERNS["qwen3"],
    "qwen35": [tokenization_qwen3_5.PRETOKENIZE_REGEX],
}


@pytest.mark.parametrize("name", GGUF_PATTERNS)
def test_each_family_s_name_in_gguf(tmp_path: Path, name: str) -> None:
    oracle = train(byte_level(*(Split(Regex(pattern), "isolated") for pattern in GGUF_PATTERNS[name])))
    oracle.add_tokens([AddedToken("<s>", special=True), AddedToken("<\uff5cUser\uff5c>", normalized=False)])
    oracle.model.ignore_merges = name == "glm4"
    if name in ("minimax-m2", "qwen2", "qwen35"):
        oracle.normalizer = normalizers.NFC()
    with Probe() as probe:
        probe("load_tokenizer", folder=write_gguf(tmp_path / "model.gguf", name, oracle))
        assert_agrees(probe, oracle)


def test_an_unknown_name_in_gguf_is_refused(tmp_path: Path) -> None:
    with Probe() as probe, pytest.raises(LoadError, match=r"falcon.*--tokenizer-path"):
        probe("load_tokenizer", folder=write_gguf(tmp_path / "model.gguf", "falcon", train(byte_level())))


def test_kimi_s_ranks(tmp_path: Path) -> None:
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    vocabulary = train(byte_level(), vocab_size=2000).get_vocab()
    ranks = {bytes(map(byte_of.get, token)): rank for token, rank in vocabulary.items()}
    special = {"<|im_end|>": len(ranks) + 2}
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items()]
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    added = {number: {"content": text, "special": True} for text, number in special.items()}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    oracle = tiktoken.Encoding("kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=special)
    with Probe() as probe:
        probe("load_tokenizer", folder=tmp_path)
        for text in TEXTS:
            ids = oracle.encode(text, allowed_special="all")
            assert probe("encode", text=text, add_special_tokens=False) == ids, ascii(text)
            assert probe("decode", ids=ids, skip=False) == text, ascii(text)


V4_OPENINGS = {"first": "Reasoning Effort: Absolute maximum", "0731": "Reasoning Effort: Beyond maximum"}
COMMUNITY = "{# DSML #}community {{ messages[-1].content }}"


@pytest.mark.parametrize(
    ("file", "metadata", "flag", "release"),
    [
        ("v4.gguf", {"general.name": "DeepSeek V4 Flash"}, "", "first"),
        ("v4.gguf", {"general.name": "DeepSeek V4 Flash 0731"}, "", "0731"),
        ("V4-Flash-0731-Q2_K.gguf", {}, "", "0731"),
        ("v4.gguf", {"tokenizer.chat_template": "{# Beyond maximum #}" + COMMUNITY}, "", "0731"),
        ("v4.gguf", {}, "deepseek-v4-0731", "0731"),
        ("V4-Flash-0731-Q2_K.gguf", {}, "deepseek-v4", "first"),
    ],
)
def test_a_v4_gguf_uses_the_format_of_its_release(
    tmp_path: Path, file: str, metadata: dict[str, str], flag: str, release: str
) -> None:
    texts = {"tokenizer.chat_template": COMMUNITY, **metadata}
    model = write_gguf(tmp_path / file, "deepseek-v3", train(byte_level()), "deepseek4", **texts)
    request = {"messages": [{"role": "user", "content": "Q"}], "reasoning_effort": "max"}
    with Probe() as probe:
        probe("load_chat", folder=model, template=flag)
        assert V4_OPENINGS[release] in probe("render", request={**request, "chat_template_kwargs": {"thinking": True}})


@pytest.mark.parametrize(
    ("template", "ending"), [(COMMUNITY, "Assistant\uff5c></think>"), ("\ufeffExp {{ messages[-1].content }}", "Exp Q")]
)
def test_a_v32_gguf_keeps_only_an_official_template(tmp_path: Path, template: str, ending: str) -> None:
    texts = {"tokenizer.chat_template": template}
    model = write_gguf(tmp_path / "v32.gguf", "deepseek-v3", train(byte_level()), "deepseek32", **texts)
    with Probe() as probe:
        probe("load_chat", folder=model)
        prompt = probe("render", request={"messages": [{"role": "user", "content": "Q"}]})
    assert prompt.endswith(ending)
    assert "\ufeff" not in prompt
