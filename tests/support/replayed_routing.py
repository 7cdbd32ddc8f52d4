"""One routing for the oracle and for Tandem, so that no near tie in a router can hide a fault or look like one."""

import json
import subprocess
from pathlib import Path

import torch

from support.agreement import TOP_LOGPROBS, Transcript
from support.oracle import Oracle
from support.patches import Patches
from support.server import BINARY, PATIENCE_SECONDS


class ReplayedRouting(Oracle):
    """Keeps the experts and weights that the plain oracle picks for `tokens`, whatever is changed afterwards."""

    def __init__(self, oracle: Oracle, tokens: list[int]) -> None:
        super().__init__(oracle.model)
        self.tokens = tokens
        self.by_layer = []

        def record(patches: Patches) -> None:
            patches.change_output(".router", lambda picks: self.by_layer.append(picks) or picks)

        oracle.predict_with(tokens, record)

    def predict_with(self, tokens, *changes):
        """No router has a choice to make, so every position is steady."""
        assert list(tokens) == self.tokens

        def replay(patches: Patches) -> None:
            for router, picks in zip(patches.modules(".router"), self.by_layer, strict=True):
                patches.replace(router, "forward", lambda _, picks=picks: picks)

        return super().predict_with(tokens, replay, *changes)

    def transcribe(self, folder: Path, flags: tuple[object, ...], prompt_tokens: int, guesses=None) -> Transcript:
        """What Tandem says under this routing. `guesses` has, for each layer, a flat table of [token id, picks]."""
        picks = [torch.stack([experts, weights], -1).tolist() for experts, weights, _ in self.by_layer]
        request = {"tokens": self.tokens, "picks": picks, "prompt_tokens": prompt_tokens, "top_count": TOP_LOGPROBS}
        command = [BINARY.with_name("replay_routing"), "--model", folder, *map(str, flags)]
        output = subprocess.check_output(
            command, input=json.dumps(request | {"guesses": guesses}), text=True, timeout=PATIENCE_SECONDS
        )
        self.counts = json.loads(output)
        ids, logprobs = torch.tensor(self.counts.pop("rows")).unbind(-1)
        return Transcript(self.tokens, ids.long(), logprobs)
