"""A model with random weights says only what a schema, a pattern, a grammar or a tool allows."""

import json
import re
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import jsonschema
import pytest

from support import gqa_checkpoints
from support.checkpoint import write_config
from support.families import FAMILIES
from support.schemas import SCHEMAS, SMALL, record
from support.scripted_model import byte_tokenizer
from support.server import Server, serve
from support.setups import CPU, GPU

TOKENIZER = byte_tokenizer(special=["</think>", "<think>", "<tool_call>", "｜DSML｜", "<|unused|>"])
# It soon ends its reasoning and its turn.
BIAS = {TOKENIZER.convert_tokens_to_ids(token): bias for token, bias in [("</think>", 3), ("<think>", 9), ("<eos>", 3)]}
FEW_CALLS = {TOKENIZER.convert_tokens_to_ids(byte): 4 for byte in "s/"}  # as they begin the end of a block
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "seed": 1, "n": 4, "max_tokens": 2000}
TOOLS = {
    "set": record(level=SMALL, unit={"enum": ["C", "F"]}),
    "tag": record(ids={"type": "array", "items": SMALL, "maxItems": 2}),
}


@contextmanager
def serve_random(folder: Path, family: str, *flags: object, tokenizer=TOKENIZER) -> Iterator[Server]:
    config = {"vocab_size": len(tokenizer) + 9, "eos_token_id": tokenizer.eos_token_id, "num_hidden_layers": 1}
    write_config(folder, gqa_checkpoints.llama().config | config)
    text_side = FAMILIES[family].write_text_side(tokenizer, folder / "text")
    with serve("--model", folder, "--load-format", "dummy", "--tokenizer-path", text_side, *flags) as server:
        yield server


@pytest.fixture(scope="module", params=[CPU.param(), GPU.param()])
def server(request, tmp_path_factory) -> Iterator[Server]:
    with serve_random(tmp_path_factory.mktemp("random"), "v4", *request.param.flags) as running:
        yield running


def chat(server, **body):
    return server.post("/v1/chat/completions", CHAT | body)["choices"]


def with_schema(schema, **options):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, **options}}}


@pytest.mark.parametrize("schema", SCHEMAS)
def test_schema(server, schema):
    for choice in chat(server, **with_schema(schema)):
        assert choice["finish_reason"] == "stop"
        jsonschema.validate(json.loads(choice["message"]["content"]), schema)


@pytest.mark.parametrize("setup", [setup.param() for one in (CPU, GPU) for setup in (one, one.in_ranks(2))])
def test_a_mask_made_during_its_step_gives_what_one_made_before_it_does(tmp_path, setup):
    texts, scores = [], []
    for flags in ([], ["--disable-radix-cache"]):
        with serve_random(tmp_path, "v4", *setup.flags, *flags) as server:
            [choice] = chat(server, n=1, regex="[a-z]{99}", top_k=5, logprobs=True)
        texts.append(choice["message"]["content"])
        scores.append([token["logprob"] for token in choice["logprobs"]["content"]])
    assert texts[0] == texts[1]
    assert len(set(texts[0])) > 5
    # On a busy machine a mask may be late, and its step is then taken again as a prefill, which rounds differently.
    assert scores[0] == pytest.approx(scores[1], abs=0.02)


def test_a_string_holds_only_whole_characters(server):
    """These are the bytes E0, ED, F0, F4, C0 and F5, which can start overlong forms and surrogates."""
    leads = dict.fromkeys(TOKENIZER.convert_tokens_to_ids(list("àíðôÀõ")), 4)
    for choice in chat(server, logit_bias=leads, **with_schema({"type": "string", "minLength": 30, "maxLength": 30})):
        assert len(json.loads(choice["message"]["content"])) == 30


def test_long_tokens_fill_a_string_to_its_limit_and_no_further(tmp_path):
    by_preference = ["abc", 'wxyz"', 'xy"']
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(by_preference)
    bias = dict(zip(tokenizer.convert_tokens_to_ids(by_preference), (100, 80, 60), strict=True))
    with serve_random(tmp_path, "v4", *CPU.flags, tokenizer=tokenizer) as server:
        for limit, expected in [(2, "xy"), (8, "abcabcxy"), (200, "abc" * 66 + "xy")]:
            schema = with_schema({"type": "string", "maxLength": limit})
            choice = chat(server, n=1, temperature=0, logit_bias=bias, **schema)[0]
            assert json.loads(choice["message"]["content"]) == expected


def test_an_unlimited_string_takes_escapes_and_no_raw_controls(server):
    bias = dict(zip(TOKENIZER.convert_tokens_to_ids(['"', "\\", "u", "Ċ"]), (1.5, 3.5, 2, 4), strict=True))  # Ċ is "\n"
    texts = [c["message"]["content"] for c in chat(server, n=16, logit_bias=bias, **with_schema({"type": "string"}))]
    assert all(isinstance(json.loads(text), str) for text in texts)
    assert any("\\u" in text for text in texts)


def test_an_exact_length_counts_an_escape_as_one_character(server):
    bias = {TOKENIZER.convert_tokens_to_ids("\\"): 5}
    choices = chat(server, logit_bias=bias, **with_schema({"type": "string", "minLength": 6, "maxLength": 6}))
    assert [len(json.loads(choice["message"]["content"])) for choice in choices] == [6] * 4
    assert all("\\" in choice["message"]["content"] for choice in choices)


def test_a_string_holds_no_special_token_that_the_text_would_lack(server):
    bias = dict.fromkeys(TOKENIZER.convert_tokens_to_ids(["<think>", "｜DSML｜"]), 20)
    schema = json.dumps({"type": "string", "minLength": 9, "maxLength": 9})
    reply = server.post(
        "/v1/completions", {"prompt": "Hi", "json_schema": schema, "logit_bias": bias, "max_tokens": 200}
    )
    assert len(json.loads(reply["choices"][0]["text"])) == 9


def test_only_a_strict_tool_is_refused_for_a_keyword(server):
    def reply(strict):
        function = {"name": "tag", "strict": strict, "parameters": record(ids=SCHEMAS[2] | {"uniqueItems": True})}
        tools = {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}
        return server.request("POST", "/v1/chat/completions", CHAT | tools | {"max_tokens": 1})

    assert reply(False).status == 200
    refusal = reply(True)
    assert (refusal.status, 'tag, the keyword "uniqueItems"' in refusal.json()["message"]) == (400, True)


def test_the_constraint_starts_after_the_reasoning(server):
    choices = chat(
        server,
        regex="(yes|no)!",
        reasoning_effort="low",
        logit_bias=BIAS | {TOKENIZER.convert_tokens_to_ids("<think>"): 0},
    )
    assert {choice["message"]["content"] for choice in choices} <= {"yes!", "no!"}
    assert len({choice["message"].get("reasoning_content") for choice in choices}) == 4


def test_every_route_takes_a_grammar(server):
    ebnf = 'root ::= "(" ("ab" | [0-9]) ")" "é"'
    for choice in server.post("/v1/completions", {"prompt": "Hi", "n": 8, "ebnf": ebnf, "ignore_eos": True})["choices"]:
        assert re.fullmatch(r"\((ab|[0-9])\)é", choice["text"])
    schema = SCHEMAS[0]
    options = {"json_schema": json.dumps(schema), "max_new_tokens": 900}
    texts = [server.post("/generate", {"text": "Hi", "sampling_params": options})["text"]]
    form = {"type": "json_schema", "name": "x", "schema": schema}
    texts.append(
        server.post("/v1/responses", {"input": "Hi", "text": {"format": form}})["output"][0]["content"][0]["text"]
    )
    message = server.post("/v1/messages", CHAT | {"n": 1, "output_config": {"format": form}})
    texts.append(message["content"][0]["text"])
    for text in texts:
        jsonschema.validate(json.loads(text), schema)
    closers = {TOKENIZER.convert_tokens_to_ids(byte): 4 for byte in '"}]'}
    for choice in chat(server, response_format={"type": "json_object"}, logit_bias=closers):
        assert isinstance(json.loads(choice["message"]["content"]), dict)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_tool_choice(tmp_path, family):
    tools = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in TOOLS.items()]
    with serve_random(tmp_path, family, *CPU.flags) as server:

        def names_called(**body):
            called = []
            for choice in chat(server, tools=tools, logit_bias=BIAS | FEW_CALLS, n=8, reasoning_effort="none", **body):
                assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
                functions = [call["function"] for call in choice["message"]["tool_calls"]]
                for function in functions:
                    jsonschema.validate(json.loads(function["arguments"]), TOOLS[function["name"]])
                called.append([function["name"] for function in functions])
            return called

        assert all(names_called(tool_choice="required"))
        assert {len(names) for names in names_called(tool_choice="required", parallel_tool_calls=False)} == {1}
        assert names_called(tool_choice={"type": "function", "function": {"name": "tag"}}) == [["tag"]] * 8


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"regex": "(a"}, "grammar cannot be used"),
        ({"ebnf": "root ::= missing"}, "missing"),
        ({"regex": "(" * 200_000 + "a" + ")" * 200_000}, "grammar cannot be used"),
        ({"ebnf": 'root ::= "' + "a" * 2**20 + '"'}, "limit is 1048576"),
        (with_schema({"type": "nothing"}), "nothing"),
        (with_schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        ({"regex": "a", "ebnf": 'root ::= "a"'}, "only one"),
        ({"regex": "a", "min_tokens": 5}, "least number"),
        ({"tool_choice": "required"}, "not among the tools"),
    ],
    ids=range(9),
)
def test_a_bad_grammar_gets_a_400(server, body, named):
    reply = server.request("POST", "/v1/chat/completions", CHAT | body | {"stream": True})
    assert (reply.status, named in reply.json()["message"]) == (400, True), reply.body[:500]


def test_a_schema_that_is_not_strict_may_be_followed_in_part(server):
    [choice] = chat(server, n=1, **with_schema(SCHEMAS[2] | {"uniqueItems": True}, strict=False))
    jsonschema.validate(json.loads(choice["message"]["content"]), SCHEMAS[2])


def test_a_grammar_that_takes_too_long_stalls_no_one(tmp_path):
    slow = {
        "ebnf": "\n".join(
            [*(f'r{i} ::= r{i + 1} r{i + 1} | "" | [a-z]' for i in range(20_000)), 'r20000 ::= "a"', "root ::= r0"]
        )
    }
    with serve_random(tmp_path, "v4", *CPU.flags, "--max-running-requests", 1) as server, ThreadPoolExecutor(6) as pool:
        waiting = [pool.submit(server.request, "POST", "/v1/chat/completions", CHAT | slow) for _ in range(6)]
        time.sleep(0.5)
        chat(server, max_tokens=8)
        assert chat(server, regex="quick")[0]["message"]["content"] == "quick"
        assert not any(request.done() for request in waiting)
        assert [request.result().status for request in waiting] == [400] * 6
