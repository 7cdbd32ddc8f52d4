"""A tokenizer and chat template that fit the small checkpoints' vocabulary."""

import json

from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast


def toy_tokenizer() -> PreTrainedTokenizerFast:
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([json.__doc__], vocab_size=500, special_tokens=["<s>", "</s>"], show_progress=False)
    return PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer,
        eos_token="</s>",
        chat_template="{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>assistant:",
    )
