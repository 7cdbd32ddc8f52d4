"""A turn ends at the family's own markers, though its config may not list them."""

import pytest
from tokenizers import Tokenizer

from support.checkpoint import write_config
from support.server import serve

MARKERS = ["<|user|>", "<|observation|>", "<|im_end|>", "[e~[", "<|assistant|>"]


@pytest.mark.parametrize(
    ("name", "ends"), [("glm", ["<|user|>", "<|observation|>"]), ("kimi-int4", ["<|im_end|>"]), ("minimax", ["[e~["])]
)
def test_markers(subjects, tmp_path, name, ends):
    subject = subjects(name)
    tokenizer = Tokenizer.from_file(str(subject.folder / "tokenizer.json"))
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.save(str(write_config(tmp_path, subject.checkpoint.config) / "tokenizer.json"))
    with serve("--model", tmp_path, "--load-format", "dummy", "--device", "cpu", "--max-total-tokens", 256) as server:
        for marker in MARKERS:
            sampling = {"max_new_tokens": 3, "temperature": 0, "logit_bias": {tokenizer.token_to_id(marker): 100}}
            reason = server.post("/generate", {"text": "a", "sampling_params": sampling})["meta_info"]["finish_reason"]
            assert reason["type"] == ("stop" if marker in ends else "length"), marker
