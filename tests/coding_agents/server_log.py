"""What the server's log must say of a task."""

import re
from dataclasses import dataclass
from itertools import pairwise, takewhile

from coding_agents.agents import Agent

LEAST_CACHED_SHARE = 0.95
RECOMPUTED_TOKENS = 256  # the most that docs/api.md allows of a common prefix
_TURN = re.compile(r"/v1/\w+: (\d+) prompt tokens, (\d+) of them cached, and \d+ new ones in ([\d.]+) s")
_OVERFLOW = re.compile(r"^.*: 400 .*--context-length.*$", re.M)
_TROUBLE = re.compile(r"^.*(?:warning:|error:|cancel).*$", re.M | re.I)


@dataclass(frozen=True)
class Turn:
    prompt: int
    cached: int
    seconds: float


def turns(log: str) -> list[Turn]:
    return [Turn(int(prompt), int(cached), float(seconds)) for prompt, cached, seconds in _TURN.findall(log)]


def prefills(log: str) -> int:
    """How many have begun. The server logs only long ones."""
    return log.count("Prefill: starting")


def _before_compaction(log: str, agent: Agent) -> list[Turn]:
    before, *later = _OVERFLOW.split(log)
    assert bool(later) == agent.overflows, f"{len(later)} requests were too long"
    if agent.knows_size:
        assert not any(map(turns, later[:-1])), "the context's end was passed again after the compaction"
    early = turns(before)
    if agent.overflows:
        return early
    # The request for a summary is the one after which the prompt shrinks.
    return [turn for turn, _ in takewhile(lambda pair: pair[0].prompt < pair[1].prompt, pairwise(early))]


def check_log(log: str, agent: Agent, prefill_seconds: float) -> str:
    """Returns its figures, in words."""
    trouble = _TROUBLE.findall(_OVERFLOW.sub("", log))
    assert not trouble, f"a request failed: {trouble[0]}"
    early = _before_compaction(log, agent)
    assert early[0].seconds >= prefill_seconds, f"the first turn took only {early[0].seconds} s"
    for last, turn in pairwise(early):
        assert turn.cached >= last.prompt - RECOMPUTED_TOKENS, f"the prefix changed between {last} and {turn}"
    share = min(turn.cached / turn.prompt for turn in early[1:])
    assert share >= LEAST_CACHED_SHARE, f"a turn was only {share:.1%} cached"
    return (
        f"{len(turns(log))} turns, the first of {early[0].prompt} tokens in {early[0].seconds:.0f} s; "
        f"the next {len(early) - 1} at least {share:.1%} cached; {len(_OVERFLOW.findall(log))} refused as too long"
    )
