"""Asks for scores that may build on a cached prefix, and holds them against transformers."""

from support.agreement import TOP_LOGPROBS, Transcript, assert_agrees
from support.oracle import Prediction
from support.workloads import SEED_DECIDES


def ask(server, subject, setup, prompts, start, new_tokens=40):
    """Checks every score from `start` on. Returns the whole sequences, and how much of each prompt was cached."""
    sampling = {"max_new_tokens": new_tokens, "sampling_seed": 1, **SEED_DECIDES}
    scoring = {"return_logprob": True, "logprob_start_len": start, "top_logprobs_num": TOP_LOGPROBS}
    replies = server.post("/generate", {"input_ids": prompts, "sampling_params": sampling, **scoring})
    sequences = [prompt + reply["output_ids"] for prompt, reply in zip(prompts, replies, strict=True)]
    for prompt, reply, tokens in zip(prompts, replies, sequences, strict=True):
        whole = subject.oracle.predict(tokens)
        expected = Prediction(whole.logits[start:], whole.steady[start:])
        tolerance = subject.case.tolerances[setup.rounding]
        assert_agrees(Transcript.of_reply(prompt[start:], reply), expected, tolerance, subject.name)
    return sequences, [reply["meta_info"]["cached_tokens"] for reply in replies]
