#!/usr/bin/env python3
"""Writes a tokenizer for schema_speed.py, trained on the Python source that is installed.

The time to make a grammar's mask grows with the vocabulary, so this one has as many tokens as the model's.
"""

import argparse
import importlib
import sys
import sysconfig
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokens", type=int, default=129280, help="by default, as many as DeepSeek-V4 has")
    parser.add_argument("--sources", type=Path, default=sysconfig.get_path("purelib"), help="a folder of Python files")
    options = parser.parse_args()

    texts = (path.read_text(errors="replace") for path in sorted(options.sources.rglob("*.py")) if path.is_file())
    tokenizer = importlib.import_module("tokenizers").ByteLevelBPETokenizer()
    # These take ids 0 and 1, which DeepSeek's configs name as the first and last token.
    specials = ["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"]
    tokenizer.train_from_iterator(texts, vocab_size=options.tokens, special_tokens=specials, show_progress=False)
    if (found := tokenizer.get_vocab_size()) != options.tokens:
        sys.exit(f"{options.sources} gives {found} tokens, not {options.tokens}; give --sources more Python files")
    options.folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(options.folder / "tokenizer.json"))


if __name__ == "__main__":
    main()
