"""Published weights answer a chat as they do in transformers."""

from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import transformers

from support import real_models
from support.agreement import assert_agrees, effect_of
from support.noise import Rounding
from support.oracle import Oracle
from support.replayed_routing import ReplayedRouting
from support.setups import CPU, GPU
from support.workloads import transcribe


@dataclass
class RealModel:
    name: str
    folder: Path
    tokenizer: transformers.PreTrainedTokenizerBase
    oracle: Oracle


@pytest.fixture(scope="module", params=real_models.TOLERANCES, ids=lambda name: name.split("/")[1])
def model(request):
    folder = real_models.find(request.param)
    if folder is None:
        pytest.skip(f"needs {request.param}, which is not cached and cannot be downloaded")
    return RealModel(
        request.param, folder, transformers.AutoTokenizer.from_pretrained(folder), Oracle.of_folder(folder)
    )


def check_under_replayed_routing(model, setup, tokens, prompt_tokens):
    oracle = ReplayedRouting(model.oracle, tokens)
    expected = oracle.predict(tokens)
    assert expected.steady.all()
    transcript = oracle.transcribe(model.folder, (*setup.flags, "--kt-gpu-experts-ratio", 0.5), prompt_tokens)
    assert_agrees(transcript, expected, real_models.REPLAYED[setup.rounding], "replayed routing")
    for fault in real_models.SUBTLE_FAULTS:
        assert effect_of(fault, oracle, tokens).exceeds(real_models.REPLAYED[Rounding.FP32]), fault.__name__


@pytest.mark.parametrize("setup", [CPU.param(), GPU.param()])
def test_chat(model, setup):
    prompt = real_models.chat_prompt(model.tokenizer)
    length = real_models.ANSWER_TOKENS
    with setup.serve(model.folder, "--kt-gpu-experts-ratio", 0.5) as server:
        [transcript] = transcribe(server, [prompt], [{"temperature": 0, "max_new_tokens": length}])
        request = {"messages": real_models.CHAT, "temperature": 0, "max_tokens": length, "logprobs": True}
        chat = server.post("/v1/chat/completions", request)

    tolerances = real_models.TOLERANCES[model.name]
    tolerance = tolerances[setup.rounding]
    expected = model.oracle.predict(transcript.tokens)
    assert_agrees(transcript, expected, tolerance, model.name)
    assert effect_of(real_models.FAULT, model.oracle, transcript.tokens).exceeds(tolerances[Rounding.GPU])

    if model.name == real_models.GRANITE:
        check_under_replayed_routing(model, setup, transcript.tokens, len(prompt))

    # Greedy tokens may differ only where transformers has a near tie.
    answer = transcript.tokens[len(prompt) :]
    rows = expected.logprobs[len(prompt) - 1 : -1]
    shortfall = rows.amax(1) - rows[torch.arange(len(answer)), answer]
    assert shortfall.max() <= tolerance.stretch

    # The chat route hides its prompt, but any other tokens would change these numbers.
    [choice] = chat["choices"]
    assert chat["usage"]["prompt_tokens"] == len(prompt)
    assert choice["message"]["content"] == model.tokenizer.decode(answer, skip_special_tokens=True)
    reported = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    assert reported == pytest.approx(transcript.logprobs[len(prompt) - 1 :, 0].tolist(), abs=tolerance.stretch)
