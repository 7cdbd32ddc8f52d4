"""The routes on the real engine. The C++ tests beside this file pin the exact shapes against a scripted one."""

import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest
from transformers import PreTrainedTokenizerFast

from support import gqa_checkpoints
from support.server import Server, serve
from support.toy_tokenizer import toy_tokenizer

CONTEXT = 4096
PROMPT = "The café is open"
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": PROMPT}]
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def tokenizer() -> PreTrainedTokenizerFast:
    return toy_tokenizer()


@pytest.fixture(scope="module")
def folder(tmp_path_factory: pytest.TempPathFactory, tokenizer: PreTrainedTokenizerFast) -> Path:
    folder = gqa_checkpoints.llama().write(tmp_path_factory.mktemp("model"))
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1}))
    return folder


@pytest.fixture(scope="module")
def server(folder: Path) -> Iterator[Server]:
    with serve("--model", folder, "--served-model-name", "org/toy", "--context-length", CONTEXT) as running:
        yield running


def generate(server: Server, ids: list[int], count: int, **params: Any) -> Any:
    body = {"input_ids": ids, "sampling_params": {**GREEDY, "max_new_tokens": count, **params}, "return_logprob": True}
    return server.post("/generate", body)


def test_the_model_is_described(server: Server, folder: Path) -> None:
    info = server.get("/get_model_info")
    assert (info["model_path"], info["architectures"]) == (str(folder), ["LlamaForCausalLM"])
    assert server.get("/model_info") == info
    assert [(card["id"], card["max_model_len"]) for card in server.get("/v1/models")["data"]] == [("org/toy", CONTEXT)]


def test_text_is_the_decoded_ids_streamed_or_not(server: Server, tokenizer: PreTrainedTokenizerFast) -> None:
    ids = generate(server, tokenizer.encode(PROMPT), 40)["output_ids"]
    expected = tokenizer.decode(ids, skip_special_tokens=True)

    native = {"text": PROMPT, "sampling_params": {**GREEDY, "max_new_tokens": 40}}
    assert server.post("/generate", native)["text"] == expected
    texts = [event["text"] for event in server.stream("/generate", native)]
    assert texts[-1] == expected
    assert all(expected.startswith(text) for text in texts)

    openai = {"prompt": PROMPT, "max_tokens": 40, **GREEDY}
    assert server.post("/v1/completions", openai)["choices"][0]["text"] == expected
    assert "".join(event["choices"][0]["text"] for event in server.stream("/v1/completions", openai)) == expected


def test_a_chat_continues_its_template_with_the_models_defaults(
    server: Server, tokenizer: PreTrainedTokenizerFast
) -> None:
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    expected = generate(server, prompt, 20)["text"]

    # Greedy only because generation_config.json says so.
    chat = {"messages": MESSAGES, "max_completion_tokens": 20, "ignore_eos": True}
    reply = server.post("/v1/chat/completions", chat)
    assert reply["choices"][0]["message"]["content"] == expected
    assert reply["usage"] == {
        "prompt_tokens": len(prompt),
        "completion_tokens": 20,
        "total_tokens": len(prompt) + 20,
        "prompt_tokens_details": {"cached_tokens": 0},  # the prompt fills no page
        "completion_tokens_details": {"reasoning_tokens": 0},
        "reasoning_tokens": 0,
    }
    deltas = [event["choices"][0]["delta"] for event in server.stream("/v1/chat/completions", chat)]
    assert "".join(delta["content"] for delta in deltas) == expected


def test_echo_scores_a_prompt_as_it_was_generated(server: Server) -> None:
    generated = generate(server, [5, 6, 7], 8)
    expected = [row[0] for row in generated["meta_info"]["output_token_logprobs"]]
    body = {"prompt": [5, 6, 7, *generated["output_ids"]], "max_tokens": 0, "echo": True, "logprobs": 1}
    logprobs = server.post("/v1/completions", body)["choices"][0]["logprobs"]["token_logprobs"]
    assert logprobs[0] is None
    assert logprobs[3:] == pytest.approx(expected, abs=0.1)


def test_stop_strings_and_tokens_end_the_text(server: Server, tokenizer: PreTrainedTokenizerFast) -> None:
    (x,) = tokenizer.encode("x")
    only_x = {"logit_bias": {x: 100}}
    by_string = generate(server, [5], 50, stop="xxx", **only_x)
    assert (by_string["text"], by_string["output_ids"]) == ("", [x] * 3)
    by_token = generate(server, [5], 50, stop_token_ids=[x], min_new_tokens=2, **only_x)
    assert by_token["output_ids"].index(x) == 2
    assert by_token["meta_info"]["finish_reason"] == {"type": "stop", "matched": x}


def test_a_seed_repeats_and_its_samples_differ(server: Server) -> None:
    body = {"prompt": PROMPT, "n": 3, "seed": 11, "temperature": 5, "ignore_eos": True, "max_tokens": 4}
    first, second = ([choice["text"] for choice in server.post("/v1/completions", body)["choices"]] for _ in range(2))
    assert first == second
    assert len(set(first)) == 3


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": ""},
        {"prompt": []},
        {"prompt": [515]},
        {"prompt": [-1]},
        {"prompt": [5] * CONTEXT},
        {"max_tokens": CONTEXT},
        {"max_tokens": 2**31 - 1},
        {"min_tokens": 17},
        {"temperature": -1},
        {"top_p": 2},
        {"min_p": -1},
        {"repetition_penalty": 0},
        {"logit_bias": {"515": 1}},
        {"stop_token_ids": [-5]},
        {"stop": "x" * 2000},
    ],
    ids=lambda fields: str(fields)[:30],
)
def test_what_the_engine_cannot_take_is_a_400(server: Server, fields: dict[str, Any]) -> None:
    reply = server.request("POST", "/v1/completions", {"prompt": [5], **fields})
    assert reply.status == 400, reply.body
    assert reply.json()["object"] == "error"


def test_clients_that_come_at_once_each_get_their_own_answer(server: Server) -> None:
    def ask(token: int) -> list[int]:
        return generate(server, [token], 3, logit_bias={token: 100})["output_ids"]

    with ThreadPoolExecutor(64) as pool:
        assert list(pool.map(ask, range(2, 300))) == [[token] * 3 for token in range(2, 300)]


def test_a_disconnect_frees_the_engine(folder: Path) -> None:
    endless = {"input_ids": [5], "sampling_params": {**GREEDY, "max_new_tokens": CONTEXT - 1, "n": 1000}}
    with serve("--model", folder, "--max-running-requests", 1) as server:
        with server.open("POST", "/generate", {**endless, "stream": True}) as response:
            assert response.readline().startswith(b"data: ")
        start = time.monotonic()
        generate(server, [5], 1)
        assert time.monotonic() - start < 10
