"""Requests whose every log-probability is held against the oracle."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from support.agreement import TOP_LOGPROBS, Transcript, assert_agrees
from support.noise import Rounding
from support.server import Server
from support.setups import CPU, Setup
from support.subject import Subject, random_tokens

# So hot that the seed alone picks the tokens. Every server then says the same, and the oracle runs once for all.
SEED_DECIDES = {"temperature": 100, "ignore_eos": True}


class Job(NamedTuple):
    prompt_length: int
    new_tokens: int
    seed: int


PREFILL = [Job(400, 0, seed=0)]
# Passes the end of the window, the ends of two 128-token blocks and the indexer's top-k.
DECODE = [Job(118, 182, seed=1)]
# More requests than may run at once, so that slots and pages are used again, by shorter sequences too.
CROWD = [Job(*shape, seed) for seed, shape in enumerate([(254, 6), (1, 40), (127, 9), (30, 7), (3, 33), (128, 5)], 2)]
SHORT = [Job(140, 30, seed=8), Job(3, 34, seed=9)]


def transcribe(server: Server, prompts: Sequence[list[int]], sampling: Sequence[dict[str, Any]]) -> list[Transcript]:
    """Sends the prompts as one batch, so that they run together."""
    scoring = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": TOP_LOGPROBS}
    replies = server.post("/generate", {"input_ids": prompts, "sampling_params": sampling, **scoring})
    return [Transcript.of_reply(prompt, reply) for prompt, reply in zip(prompts, replies, strict=True)]


def run(server: Server, jobs: Sequence[Job]) -> list[Transcript]:
    prompts = [random_tokens(job.prompt_length, job.seed) for job in jobs]
    sampling = [{"max_new_tokens": job.new_tokens, "sampling_seed": job.seed, **SEED_DECIDES} for job in jobs]
    transcripts = transcribe(server, prompts, sampling)
    for job, transcript in zip(jobs, transcripts, strict=True):
        output = transcript.tokens[job.prompt_length :]
        assert len(output) == job.new_tokens
        assert len(set(output)) >= job.new_tokens / 2, "each step should draw afresh"
    return transcripts


def check(server: Server, subject: Subject, rounding: Rounding, *batches: Sequence[Job]) -> None:
    for jobs in batches:
        for job, transcript in zip(jobs, run(server, jobs), strict=True):
            expected = subject.oracle.predict(transcript.tokens)
            assert_agrees(transcript, expected, subject.case.tolerances[rounding], f"{subject.name}, {job}")


def assert_serves_as(
    subject: Subject, model: Path, *flags: object, setup: Setup = CPU, batches: Sequence[Sequence[Job]] = (SHORT,)
) -> str:
    """Returns the server's log."""
    with setup.serve(model, *flags) as server:
        check(server, subject, setup.rounding, *batches)
        return server.log
