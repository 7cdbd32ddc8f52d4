"""The tokenizer against Hugging Face's."""

import json
import random
import time
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
from tokenizers import Regex, Tokenizer, normalizers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split

from support import v41_checkpoints
from support.text_probe import GRANITE, SMOLLM, LoadError, Probe, cached_model
from support.trained_tokenizers import (
    ADDED,
    ALPHABETS,
    FRAGMENTS,
    PATTERNS,
    byte_level,
    characters_of_unicode,
    random_texts,
    train,
    train_family,
)


@pytest.fixture
def probe() -> Iterator[Probe]:
    with Probe() as running:
        yield running


def load_both(probe: Probe, folder: Path, file: dict[str, Any]) -> Tokenizer:
    (folder / "tokenizer.json").write_text(json.dumps(file))
    probe("load_tokenizer", folder=folder)
    return Tokenizer.from_str(json.dumps(file))


def word_sizes(oracle: Tokenizer, text: str) -> list[int]:
    return [len(word) for word, _ in oracle.pre_tokenizer.pre_tokenize_str(text)]


def assert_agree(probe: Probe, oracle: Tokenizer, texts: list[str]) -> None:
    for i, text in enumerate(texts):
        special = i % 2 == 0
        assert probe("word_sizes", text=text) == word_sizes(oracle, text), ascii(text)
        ids = oracle.encode(text, add_special_tokens=special).ids
        assert probe("encode", text=text, add_special_tokens=special) == ids, ascii(text)
        assert probe("decode", ids=ids, skip=special) == oracle.decode(ids, skip_special_tokens=special), ascii(text)


@pytest.mark.parametrize("model", [GRANITE, SMOLLM])
def test_published_tokenizer(probe: Probe, model: str) -> None:
    folder = cached_model(model)
    oracle = Tokenizer.from_file(str(folder / "tokenizer.json"))
    eos = json.loads((folder / "tokenizer_config.json").read_text())["eos_token"]
    expected = {"vocab_size": oracle.get_vocab_size(), "eos": oracle.token_to_id(eos)}
    assert probe("load_tokenizer", folder=folder) == expected
    assert_agree(probe, oracle, ["", *FRAGMENTS, Path(__file__).read_text(), *random_texts(seed=1, count=1500)])


@pytest.mark.parametrize("family", PATTERNS)
def test_tokenizer_trained_with_a_family_s_pattern(probe: Probe, tmp_path: Path, family: str) -> None:
    file = json.loads(train_family(family).to_str())
    if family == "llama3":
        # Without some merges, words exist that only ignore_merges reaches.
        file["model"] |= {"ignore_merges": True, "merges": file["model"]["merges"][::2]}
    if family == "deepseek":
        file["model"]["merges"] = [" ".join(pair) for pair in file["model"]["merges"]]
    oracle = load_both(probe, tmp_path, file)
    assert_agree(probe, oracle, ["", *FRAGMENTS, *random_texts(seed=2, count=800)])


@pytest.mark.parametrize("family", PATTERNS)
def test_every_character_splits_alike(probe: Probe, tmp_path: Path, family: str) -> None:
    oracle = load_both(probe, tmp_path, json.loads(train_family(family).to_str()))
    characters = [c for c in characters_of_unicode((14, 0)) if not "CJK UNIFIED" < unicodedata.name(c, "") < "CJK V"]
    for start in range(0, len(characters), 200):
        text = "".join(f"a{c}!{c} " for c in characters[start : start + 200])
        assert probe("word_sizes", text=text) == word_sizes(oracle, text), ascii(characters[start])


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("behavior", ["isolated", "removed", "merged_with_previous", "merged_with_next", "contiguous"])
def test_split_behaviors(probe: Probe, tmp_path: Path, behavior: str, invert: bool) -> None:
    for pattern in (".", Regex(r"[\s\-]|\d{2}|\p{Han}|\u3053")):
        file = json.loads(train(byte_level(Split(pattern, behavior, invert)), vocab_size=300).to_str())
        assert_agree(probe, load_both(probe, tmp_path, file), random_texts(seed=3, count=100))


@pytest.mark.parametrize("individual_digits", [False, True])
@pytest.mark.parametrize("use_regex", [False, True])
def test_digits_and_prefix_space(probe: Probe, tmp_path: Path, individual_digits: bool, use_regex: bool) -> None:
    tokenizer = train(Sequence([Digits(individual_digits), ByteLevel(add_prefix_space=True, use_regex=use_regex)]))
    tokenizer.add_tokens(ADDED)
    assert_agree(probe, load_both(probe, tmp_path, json.loads(tokenizer.to_str())), random_texts(seed=4, count=200))


def test_any_tokens_decode_alike(probe: Probe, tmp_path: Path) -> None:
    oracle = load_both(probe, tmp_path, json.loads(train_family("deepseek").to_str()))
    rng = random.Random(5)
    for _ in range(2000):
        ids = [rng.randrange(rng.choice([256, oracle.get_vocab_size() + 50])) for _ in range(rng.randrange(20))]
        assert probe("decode", ids=ids, skip=False) == oracle.decode(ids, skip_special_tokens=False), ids


def test_nfc_equals_python_s(probe: Probe) -> None:
    characters = characters_of_unicode((15, 0))
    marks = [c for c in characters if unicodedata.combining(c)]
    jamo = [chr(code) for code in range(0x1100, 0x1200)]
    rng = random.Random(6)
    pools = [marks, marks, jamo, ALPHABETS, ["a", "e", "가"]]
    mixed = "".join(rng.choice(rng.choice(pools)) for _ in range(200_000))
    for text in ("".join(characters), unicodedata.normalize("NFD", "".join(characters)), mixed):
        assert probe("nfc", text=text).split("a") == unicodedata.normalize("NFC", text).split("a")


def test_the_config_is_applied_as_by_transformers(probe: Probe, tmp_path: Path) -> None:
    from transformers import PreTrainedTokenizerFast

    tokenizer = train_family("llama3")
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = {
        "add_bos_token": False,
        "add_eos_token": True,
        "bos_token": {"__type": "AddedToken", "content": "<s>"},
        "eos_token": "<|im_end|>",
        "pad_token": "x",
        "added_tokens_decoder": {str(tokenizer.get_vocab_size()): {"content": "<|im_end|>", "special": True}},
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    oracle = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    assert probe("load_tokenizer", folder=tmp_path)["eos"] == oracle.eos_token_id
    for text in random_texts(seed=7, count=200):
        ids = oracle.encode(text)
        assert probe("encode", text=text, add_special_tokens=True) == ids, ascii(text)
        assert probe("decode", ids=ids, skip=True) == oracle.decode(ids, skip_special_tokens=True), ascii(text)


@pytest.mark.parametrize(
    ("family", "config", "adds"),
    [
        ("deepseek", {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": True}, True),
        ("deepseek", {"tokenizer_class": "LlamaTokenizerFast"}, True),
        ("deepseek", {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": False}, False),
        ("deepseek", {"tokenizer_class": "Qwen2Tokenizer", "add_bos_token": True}, False),
        (
            "llama3",
            {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": True},
            True,
        ),  # as its post-processor does
    ],
)
def test_add_bos_token_counts_as_in_sglang(
    probe: Probe, tmp_path: Path, family: str, config: dict[str, object], adds: bool
) -> None:
    oracle = Tokenizer.from_str(train_family(family).to_str())
    oracle.add_special_tokens(["<s>"])
    oracle.save(str(tmp_path / "tokenizer.json"))
    template = "{{ bos_token }}{{ messages[-1].content }}"
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({**config, "bos_token": "<s>", "chat_template": template})
    )
    probe("load_tokenizer", folder=tmp_path)
    probe("load_chat", folder=tmp_path)
    bos, fox = [oracle.token_to_id("<s>")], oracle.encode("fox", add_special_tokens=False).ids
    assert probe("encode", text="fox", add_special_tokens=True) == bos * adds + fox
    assert probe("prompt", request={"messages": [{"role": "user", "content": "fox"}]})["tokens"] == bos + fox


def test_a_word_longer_than_a_window_of_merges(probe: Probe, tmp_path: Path) -> None:
    oracle = train_family("qwen3")
    load_both(probe, tmp_path, json.loads(oracle.to_str()))
    word = "".join(random.Random(5).choices(["fox", "quick", "the", "e", "o", "é"], k=250_000))
    assert probe("encode", text=word, add_special_tokens=False) == oracle.encode(word, add_special_tokens=False).ids


@pytest.mark.parametrize("family", ["deepseek", "qwen3", "minimax"])
@pytest.mark.parametrize("unit", ["fox", "A", "\t", "\n\t", "7", "你好", "\u0301\u0316", "<think", "The quick fox. "])
def test_a_megabyte_is_not_quadratic(probe: Probe, tmp_path: Path, family: str, unit: str) -> None:
    load_both(probe, tmp_path, json.loads(train_family(family).to_str()))
    text = unit * (1_000_000 // len(unit.encode()))
    start = time.monotonic()
    ids = probe("encode", text=text, add_special_tokens=False)
    # Quadratic work takes minutes. The margin is for a busy machine.
    assert time.monotonic() - start < 10
    assert sorted(probe("decode", ids=ids, skip=False)) == sorted(text)


def split_by(pattern: str) -> dict[str, Any]:
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, {"type": "ByteLevel"}]}}


def bpe(**changes: object) -> dict[str, Any]:
    return {"model": {"type": "BPE", "vocab": {"a": 0, "b": 1}, "merges": [], **changes}}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFKC"}]}}, "NFKC"),
        ({"pre_tokenizer": {"type": "Metaspace"}}, "Metaspace"),
        ({"pre_tokenizer": None}, "ByteLevel"),
        ({"pre_tokenizer": {"type": "Digits"}}, "ByteLevel"),
        ({"decoder": {"type": "WordPiece"}}, "WordPiece"),
        ({"decoder": None}, "decoder"),
        ({"post_processor": {"type": "RobertaProcessing"}}, "RobertaProcessing"),
        ({"added_tokens": [{"id": 2, "content": "c", "single_word": True}]}, "single_word"),
        ({"added_tokens": [{"id": 1, "content": "c"}]}, "two tokens have the id 1"),
        ({"added_tokens": [{"id": 2, "content": "a"}]}, "two ids"),
        ({"added_tokens": [{"id": 2**40, "content": "c"}]}, "the id of 'c'"),
        ({"model": {"type": "Unigram"}}, "Unigram"),
        (bpe(dropout=0.1), "dropout"),
        (bpe(end_of_word_suffix="</w>"), "end_of_word_suffix"),
        (bpe(unk_token="a"), "unk_token"),
        (bpe(byte_fallback=True), "byte_fallback"),
        (bpe(merges=["a b"]), "'ab'"),
        (bpe(merges=["ab"]), "left right"),
        (bpe(merges=[[1, 2]]), "damaged"),
        (split_by(r"[\p{L}&&[^\p{Han}]]+"), "&&"),
        (split_by(r"\h+"), r"\\h"),
        (split_by(r"\p{N}{1,3}+"), r"\}\+"),
        (split_by("^a"), r"\^"),
        (split_by("(?m:.)"), r"\(\?m"),
        (split_by("a*"), "empty"),
        (split_by("(a"), "parenthesis"),
        (
            {
                "post_processor": {
                    "type": "TemplateProcessing",
                    "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
                    "special_tokens": {"<s>": {"ids": [9999]}},
                }
            },
            "adds 9999",
        ),
    ],
)
def test_what_is_not_supported_is_refused_by_name(
    probe: Probe, tmp_path: Path, change: dict[str, Any], named: str
) -> None:
    file = {"pre_tokenizer": {"type": "ByteLevel"}, "decoder": {"type": "ByteLevel"}, **bpe(), **change}
    (tmp_path / "tokenizer.json").write_text(json.dumps(file))
    with pytest.raises(LoadError, match=rf"tokenizer\.json.*{named}"):
        probe("load_tokenizer", folder=tmp_path)


@pytest.mark.parametrize("repo_id", [None, GRANITE, SMOLLM])
def test_engrams_classes_are_those_of_hugging_faces_normalizers(
    probe: Probe, tmp_path: Path, repo_id: str | None
) -> None:
    text = (cached_model(repo_id) / "tokenizer.json").read_text() if repo_id else v41_checkpoints.tokenizer().to_str()
    oracle = load_both(probe, tmp_path, json.loads(text))
    fold = normalizers.Sequence(
        [
            normalizers.NFKC(),
            normalizers.NFD(),
            normalizers.StripAccents(),
            normalizers.Lowercase(),
            normalizers.Replace(Regex(r"[ \t\r\n]+"), " "),
        ]
    )

    def key(token: int) -> str:
        decoded = oracle.decode([token], skip_special_tokens=False)
        if "\ufffd" in decoded:
            return oracle.id_to_token(token)
        folded = fold.normalize_str(decoded)
        return folded if folded == " " else normalizers.Strip().normalize_str(folded).replace("\ue000", " ") or decoded

    numbers: dict[str, int] = {}
    expected = [numbers.setdefault(key(token), len(numbers)) for token in range(oracle.get_vocab_size())]
    assert len(numbers) < 0.9 * len(expected)
    assert probe("token_classes") == expected
