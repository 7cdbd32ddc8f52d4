"""Prints the noise and the planted faults of each model. In tests/: python -m support.calibrate [NAME ...]"""

import sys
from collections.abc import Iterable
from pathlib import Path

import torch
import transformers

from support import real_models
from support.agreement import Distance, effect_of
from support.cases import CASES
from support.noise import Rounding, imitate
from support.oracle import Oracle
from support.patches import Change
from support.replayed_routing import ReplayedRouting
from support.subject import Subject

DRAWS = 8


def show(name: str, what: str, draws: Iterable[Distance]) -> None:
    print(f"{name:20} {what:44} {Distance(*map(max, zip(*draws, strict=True)))}", flush=True)


def report_case(name: str) -> None:
    subject = Subject(name, Path())
    for rounding in Rounding:
        show(name, f"noise {rounding.value}", (subject.noise(rounding, seed) for seed in range(DRAWS)))
    for fault in subject.case.faults + subject.case.fine_faults:
        show(name, f"fault {fault.__name__}", [subject.effect_of(fault)])


def report_real_model(name: str) -> None:
    folder = real_models.find(name)
    if folder is None:
        print(f"{name} cannot be downloaded")
        return
    oracle = Oracle.of_folder(folder)
    prompt = torch.tensor([real_models.chat_prompt(transformers.AutoTokenizer.from_pretrained(folder))])
    tokens = oracle.model.generate(prompt, do_sample=False, max_new_tokens=real_models.ANSWER_TOKENS)[0].tolist()
    report_real_noise(name, oracle, tokens, [real_models.FAULT])
    if name == real_models.GRANITE:
        report_real_noise("replayed routing", ReplayedRouting(oracle, tokens), tokens, real_models.SUBTLE_FAULTS)


def report_real_noise(name: str, oracle: Oracle, tokens: list[int], faults: Iterable[Change]) -> None:
    for rounding in (Rounding.FP32, Rounding.GPU):
        changes = (imitate(rounding, integer_weights=None, seed=seed) for seed in range(DRAWS))
        show(name, f"noise {rounding.value}", (effect_of(change, oracle, tokens) for change in changes))
    for fault in faults:
        show(name, f"fault {fault.__name__}", [effect_of(fault, oracle, tokens)])


if __name__ == "__main__":
    for model in sys.argv[1:] or [*CASES, *real_models.TOLERANCES]:
        (report_case if model in CASES else report_real_model)(model)
