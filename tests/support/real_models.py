"""Small published models, and the chat that they are tested on."""

import math
from pathlib import Path

import huggingface_hub
import transformers

from support import faults
from support.cases import tolerances

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCES = {
    # With 24 routers no position is steady, and flipped choices make most of the noise. So this checks the routers
    # themselves, roughly, and REPLAYED checks the rest.
    GRANITE: tolerances(fp32=(0.45, math.inf), gpu=(0.45, math.inf)),
    SMOLLM: tolerances(fp32=(0.03, 0.11), gpu=(0.065, 0.24)),
}
REPLAYED = tolerances(fp32=(0.075, 0.35), gpu=(0.11, 0.64))  # Granite, with the oracle's routing
CHAT = [
    {"role": "system", "content": "You answer in plain words."},
    {"role": "user", "content": "Why is the sky blue? My niece Zoë, who is 12, asked."},
]
ANSWER_TOKENS = 32
FAULT = faults.token_blind_to_itself
# Each is within the limits of the run with free routing.
SUBTLE_FAULTS = (faults.one_layer_loses_its_last_pick, faults.one_token_loses_a_pick)


def find(repo_id: str) -> Path | None:
    """The model's folder in the hub cache. It is downloaded if it is not there."""
    for cached_only in (True, False):
        try:
            files = {"allow_patterns": ["*.json", "*.safetensors", "*.jinja"], "local_files_only": cached_only}
            folder = Path(huggingface_hub.snapshot_download(repo_id, **files))
        except OSError:
            continue
        if (folder / "model.safetensors").exists():
            return folder
    return None


def chat_prompt(tokenizer: transformers.PreTrainedTokenizerBase) -> list[int]:
    return tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
