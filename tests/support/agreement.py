"""How far reported log-probabilities lie from the oracle's."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from support.oracle import Oracle, Prediction
from support.patches import Change

TOP_LOGPROBS = 20
STRETCH = 32


@dataclass(frozen=True)
class Transcript:
    """Row t holds what was reported after position t: the next token first, then the likeliest tokens."""

    tokens: list[int]
    ids: torch.Tensor
    logprobs: torch.Tensor

    @classmethod
    def of_reply(cls, prompt: list[int], reply: dict[str, Any]) -> "Transcript":
        meta = reply["meta_info"]
        tokens = prompt + reply["output_ids"]
        scores = meta["input_token_logprobs"] + meta["output_token_logprobs"]
        tops = meta["input_top_logprobs"] + meta["output_top_logprobs"]
        assert [token for _, token, _ in scores] == tokens
        assert scores[0][0] is None
        rows = [[score, *top] for score, top in zip(scores[1:], tops[1:], strict=True)]
        ids = torch.tensor([[token for _, token, _ in row] for row in rows])
        logprobs = torch.tensor([[logprob for logprob, _, _ in row] for row in rows])
        assert logprobs.isfinite().all()
        assert (logprobs[:, 1:].diff() <= 0).all(), "the likeliest tokens are out of order"
        assert (ids[:, 1:].sort().values.diff() > 0).all(), "a token is listed twice"
        return cls(tokens, ids, logprobs)

    @classmethod
    def of_prediction(cls, tokens: list[int], prediction: Prediction) -> "Transcript":
        logprobs = prediction.logprobs[:-1]
        ids = torch.cat([torch.tensor(tokens[1:])[:, None], logprobs.topk(TOP_LOGPROBS).indices], dim=1)
        return cls(tokens, ids, logprobs.gather(1, ids))


class Distance(NamedTuple):
    stretch: float  # the largest median error of 32 neighbouring positions, which a few flipped choices do not move
    single: float  # the largest error of one steady position

    def exceeds(self, limit: "Distance") -> bool:
        return not (self.stretch <= limit.stretch and self.single <= limit.single)

    def __str__(self) -> str:
        return f"{self.stretch:.3g} / {self.single:.3g}"


def position_errors(transcript: Transcript, expected: Prediction) -> torch.Tensor:
    """Root mean square over each row. Likeliest tokens are compared by rank too, so that none can be left out."""
    logprobs = expected.logprobs[:-1]
    by_token = transcript.logprobs - logprobs.gather(1, transcript.ids)
    by_rank = transcript.logprobs[:, 1:] - logprobs.topk(TOP_LOGPROBS).values
    return torch.maximum(by_token.square().mean(1), by_rank.square().mean(1)).sqrt()


def distance(transcript: Transcript, expected: Prediction) -> Distance:
    errors = position_errors(transcript, expected)
    stretch = errors.unfold(0, STRETCH, 1).median(1).values.max()
    return Distance(stretch.item(), (errors * expected.steady[:-1]).max().item())


def effect_of(change: Change, oracle: Oracle, tokens: list[int]) -> Distance:
    return distance(Transcript.of_prediction(tokens, oracle.predict_with(tokens, change)), oracle.predict(tokens))


def assert_agrees(transcript: Transcript, expected: Prediction, tolerance: Distance, label: str) -> None:
    found = distance(transcript, expected)
    if found.exceeds(tolerance):
        errors = position_errors(transcript, expected)
        spikes = ((errors > tolerance.single) & expected.steady[:-1]).nonzero().flatten().tolist()
        medians = ", ".join(f"{part.median():.2g}" for part in errors.split(STRETCH))
        raise AssertionError(
            f"{label}: stretch / single is {found}, over {tolerance}\n"
            f"median error of each {STRETCH} positions: {medians}\n"
            f"steady positions that are off: {spikes[:40]}"
        )
