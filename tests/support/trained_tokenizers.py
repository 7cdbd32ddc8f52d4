"""Small tokenizers with the published families' patterns, trained by Hugging Face's library on awkward text."""

import random
import sys
import unicodedata

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers.pre_tokenizers import ByteLevel, PreTokenizer, Sequence, Split

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LEAD = r"[^\r\n\p{L}\p{N}]?"
PATTERNS = {
    "deepseek": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        (
            r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
            rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{SPACES}"
        ),
    ],
    "qwen3": [rf"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"],
    "llama3": [rf"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"],
    "minimax": [
        (
            rf"{LEAD}{UPPER}*{LOWER}+{CONTRACTION}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}?"
            rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"
        )
    ],
    "olmoe": [],
}
ADDED = [
    AddedToken("<s>", special=True),
    AddedToken("</s>", special=True),
    AddedToken("<\uff5cUser\uff5c>", normalized=False),
    AddedToken("<think>", normalized=True),
    AddedToken("<think>>", normalized=False),
    AddedToken("<left>", lstrip=True, special=True),
    AddedToken("<right>", rstrip=True, normalized=False),
    AddedToken("<both>", lstrip=True, rstrip=True, normalized=True),
    AddedToken("   ", normalized=True),
    AddedToken("     ", normalized=True),
    AddedToken("\u1ebf\u4e00", normalized=True),
]
FRAGMENTS = [
    *[
        "The",
        " quick",
        " fox",
        "HTTPServer",
        "naïve",
        " Straße",
        "it's",
        "WE'LL",
        "'\u017f",
        "x_1",
        "https://a.b/c?d=1",
    ],
    *[
        "1234567",
        "3.14",
        "٣٤٥٦",
        "½²Ⅷ",
        "你好世界",
        "こんにちは",
        "カタカナー",
        "한국어",
        "привет",
        "مرحبا",
        "नमस्ते",
        "สวัสดี",
    ],
    *[
        "😀",
        "👩\u200d👩\u200d👧",
        "🇩🇪",
        "e\u0301",
        "e\u0302\u0301\u4e00",
        "a\u0301\u0316",
        "\u1100\u1161\u11a8",
        "가\u11a7",
    ],
    *[" ", " ", "  ", "    ", "\n", "\n\n", "\r\n", "\t", "\xa0", "\x85", "\u180e", "\u2028", "\u3000", "\u200b"],
    *["\0", "\x04", "\x1c", "\x7f", "\ufeff", "\ufffd", "\u212b", "...", "->", "-", "--", "{", '"', "\\", "<", "<|"],
    *["<|im_end|>", "<|end_of_text|>", "<|tool_call|>", *(token.content for token in ADDED)],
]


def characters_of_unicode(version: tuple[int, int]) -> list[str]:
    """Each library has tables of its own age, so only characters that both know can be compared."""
    known = tuple(map(int, unicodedata.unidata_version.split(".")[:2])) <= version
    category = unicodedata.category if known else unicodedata.ucd_3_2_0.category
    return [c for c in map(chr, range(sys.maxunicode + 1)) if category(c) not in ("Cn", "Cs", "Co")]


OLD_CHARACTERS = characters_of_unicode((9, 0))
ALPHABETS = [c for c in OLD_CHARACTERS if c < "\u3400"]


def random_texts(seed: int, count: int) -> list[str]:
    rng = random.Random(seed)
    pools = [FRAGMENTS] * 6 + [ALPHABETS, ALPHABETS, OLD_CHARACTERS]
    return ["".join(rng.choice(rng.choice(pools)) for _ in range(rng.randrange(40))) for _ in range(count)]


def byte_level(*steps: PreTokenizer) -> PreTokenizer:
    return Sequence([*steps, ByteLevel(add_prefix_space=False, use_regex=not steps)])


def train(pre_tokenizer: PreTokenizer, vocab_size: int = 900) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=vocab_size, initial_alphabet=ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(random_texts(seed=0, count=300), trainer)
    return tokenizer


def train_family(family: str) -> Tokenizer:
    tokenizer = train(byte_level(*(Split(Regex(pattern), "isolated") for pattern in PATTERNS[family])))
    tokenizer.add_tokens(ADDED)
    tokenizer.normalizer = {"qwen3": normalizers.NFC(), "olmoe": normalizers.Sequence([normalizers.NFC()])}.get(
        family, normalizers.Sequence([])
    )
    if single := {"llama3": "<s> $A", "minimax": "<s> <s> $A </s>"}.get(family):
        marks = [(name, tokenizer.token_to_id(name)) for name in ("<s>", "</s>")]
        template = processors.TemplateProcessing(single=single, special_tokens=marks)
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    return tokenizer
