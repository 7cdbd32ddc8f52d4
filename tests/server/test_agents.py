"""The official clients run a tool loop against a scripted model of each family, and their types accept every reply."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass

import anthropic
import openai
import pytest

from support.families import ANSWER, CALLS, FAMILIES, PLAN, REFLECTION, REMARK, SCHEMAS, Family
from support.scripted_model import CUE, write_scripted_model
from support.server import HOST, Server, serve

KEY = "sesame"
PAGE = 128
FUNCTIONS = [{"name": name, "description": "Does it.", "parameters": schema} for name, schema in SCHEMAS.items()]
CHAT_TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
RESULTS = ["Written.", CUE]
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@dataclass
class Agent:
    family: Family
    server: Server

    def __post_init__(self) -> None:
        options = {"api_key": KEY, "max_retries": 0, "_strict_response_validation": True}
        self.openai = openai.OpenAI(base_url=f"http://{HOST}:{self.server.port}/v1", **options)
        self.anthropic = anthropic.Anthropic(base_url=f"http://{HOST}:{self.server.port}", **options)
        self.effort = "low" if self.family.reasoning else "none"

    def thought(self, text: str) -> list[str]:
        return [text] if self.family.reasoning else []

    def chat(self, messages, stream=False, **options):
        options = {"model": "any", "tools": CHAT_TOOLS, "reasoning_effort": self.effort, "temperature": 0} | options
        if not stream:
            return self.openai.chat.completions.create(messages=messages, **options)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        options |= {"stream": True, "stream_options": {"include_usage": True}}
        for chunk in self.openai.chat.completions.create(messages=messages, **options):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot


@pytest.fixture(scope="module", params=FAMILIES)
def agent(request, tmp_path_factory) -> Iterator[Agent]:
    family, folder = FAMILIES[request.param], tmp_path_factory.mktemp("scripted")
    scripts = family.says(PLAN, REMARK + family.calls), family.says(REFLECTION, ANSWER)
    text_side = family.write_text_side(write_scripted_model(folder / "model", *scripts), folder / "text")
    with serve(
        "--model", folder / "model", "--tokenizer-path", text_side, "--device", "cpu", "--api-key", KEY
    ) as server:
        yield Agent(family, server)


def filling_a_page(question: str, tokens: int) -> str:
    """A question after which the tokens that the first turn computes end with a page. So the second turn reuses them
    all only if its history is the same to the last byte."""
    return question + "?" * (-(tokens - 1) % PAGE)


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]


@both_ways
def test_chat_completions(agent, stream):
    question = f"Chat {stream}"
    question = filling_a_page(question, agent.chat([{"role": "user", "content": question}]).usage.total_tokens)
    messages = [{"role": "user", "content": [{"type": "text", "text": question}]}]
    first = agent.chat(messages, stream)
    [choice] = first.choices
    assert (choice.finish_reason, choice.message.content, calls_of(choice.message)) == ("tool_calls", REMARK, CALLS)
    assert [getattr(choice.message, "reasoning_content", None)] == (agent.thought(PLAN) or [None])
    assert (first.usage.completion_tokens_details.reasoning_tokens > 0) == bool(agent.family.reasoning)

    messages.append(choice.message.model_dump(exclude_none=True))
    for call, result in zip(choice.message.tool_calls, RESULTS, strict=True):
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    second = agent.chat(messages, stream)
    [choice] = second.choices
    assert (choice.finish_reason, choice.message.content, choice.message.tool_calls) == ("stop", ANSWER, None)
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1


@both_ways
def test_responses(agent, stream):
    def respond(**options):
        options |= {
            "model": "any",
            "instructions": "Be brief.",
            "reasoning": {"effort": agent.effort},
            "temperature": 0,
        }
        options["tools"] = [{"type": "function", "strict": False, **function} for function in FUNCTIONS]
        if not stream:
            return agent.openai.responses.create(**options)
        with agent.openai.responses.stream(**options) as events:
            deltas = [event.delta for event in events if event.type == "response.function_call_arguments.delta"]
            final = events.get_final_response()
        assert "".join(deltas) == "".join(item.arguments for item in final.output if item.type == "function_call")
        return final

    question = f"Respond {stream}"
    question = filling_a_page(question, respond(input=question).usage.total_tokens)
    first = respond(input=question)
    calls = [item for item in first.output if item.type == "function_call"]
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    assert [item.content[0].text for item in first.output if item.type == "reasoning"] == agent.thought(PLAN)
    assert (first.status, first.output_text) == ("completed", REMARK)
    assert agent.openai.responses.retrieve(first.id).output_text == REMARK

    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": r} for c, r in zip(calls, RESULTS, strict=True)
    ]
    history = [{"role": "user", "content": question}, *(item.model_dump(exclude_none=True) for item in first.output)]
    second = respond(input=history + results, store=False)
    assert second.output_text == ANSWER
    assert second.usage.input_tokens_details.cached_tokens == first.usage.total_tokens - 1
    assert respond(input=results, previous_response_id=first.id).usage.input_tokens == second.usage.input_tokens
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        respond(input="And?", previous_response_id=second.id)


@both_ways
def test_anthropic_messages(agent, stream):
    tools = [{"name": name, "description": "Does it.", "input_schema": schema} for name, schema in SCHEMAS.items()]
    thinking = {"type": "enabled", "budget_tokens": 1024} if agent.family.reasoning else {"type": "disabled"}

    def request(messages):
        system = [
            {"type": "text", "text": text} for text in (f"x-anthropic-billing-header: {len(messages)}", "Be brief.")
        ]
        return {"model": "any", "system": system, "messages": messages, "tools": tools, "thinking": thinking}

    def send(messages):
        options = request(messages) | {"max_tokens": 8000, "extra_body": {"temperature": 0}}
        if not stream:
            return agent.anthropic.messages.create(**options)
        with agent.anthropic.messages.stream(**options) as events:
            return events.get_final_message()

    def total(usage):
        return usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens

    question = f"Message {stream}"
    messages = [
        {
            "role": "user",
            "content": filling_a_page(question, total(send([{"role": "user", "content": question}]).usage)),
        }
    ]
    first = send(messages)
    *said, write, listing = first.content
    assert [getattr(block, block.type) for block in said] == [*agent.thought(PLAN), REMARK]
    assert ([(use.name, use.input) for use in (write, listing)], first.stop_reason) == (CALLS, "tool_use")
    counted = agent.anthropic.messages.count_tokens(**request(messages))
    assert counted.input_tokens == total(first.usage) - first.usage.output_tokens

    results = [
        {"type": "tool_result", "tool_use_id": u.id, "content": r}
        for u, r in zip((write, listing), RESULTS, strict=True)
    ]
    second = send([*messages, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}])
    assert [getattr(block, block.type) for block in second.content] == [*agent.thought(REFLECTION), ANSWER]
    assert (second.stop_reason, second.usage.cache_read_input_tokens) == ("end_turn", total(first.usage) - 1)


def test_a_late_instruction_reaches_the_model_in_every_protocol(agent):
    """The model answers only once the cue is in its context, and thinks only if it was cued to answer."""
    options = {"model": "any", "extra_body": {"temperature": 0, "thinking": {"type": "enabled"}}}
    if not agent.family.reasoning:
        del options["extra_body"]["thinking"]
    question = {"role": "user", "content": "Go"}
    for role, late in itertools.product(["system", "developer"], [False, True]):
        instruction = {"role": role, "content": CUE}
        history = [question, instruction] if late else [{"role": "system", "content": "Hi"}, instruction, question]
        assert agent.openai.chat.completions.create(messages=history, **options).choices[0].message.content == ANSWER
        assert agent.openai.responses.create(input=history, **options).output_text == ANSWER
        assert agent.anthropic.messages.create(messages=history, max_tokens=99, **options).content[-1].text == ANSWER


@both_ways
def test_calls_of_a_namespace_pass_the_clients_validation(agent, stream):
    namespace = {"type": "namespace", "name": "disk", "description": "Files"}
    namespace["tools"] = [{"type": "function", **function} for function in FUNCTIONS]
    options = {"model": "any", "input": "Go", "tools": [namespace], "reasoning": {"effort": agent.effort}}
    reply = agent.openai.responses.create(**options, temperature=0, stream=stream)
    output = list(reply)[-1].response.output if stream else reply.output
    assert [(item.namespace, item.name) for item in output[-2:]] == [("disk", name) for name, _ in CALLS]


def test_strict_tools_allow_what_the_model_was_trained_to_write(agent):
    tools = [{"type": "function", "function": function | {"strict": True}} for function in FUNCTIONS]
    [choice] = agent.chat([{"role": "user", "content": "Go"}], tools=tools).choices
    assert (choice.message.content, calls_of(choice.message)) == (REMARK, CALLS)


def test_a_call_that_is_cut_off_is_text(agent):
    messages = [{"role": "user", "content": "Go"}]
    said = agent.family.says(PLAN, REMARK + agent.family.calls)
    limit = agent.chat(messages).usage.completion_tokens // 2
    [whole], [streamed] = (agent.chat(messages, stream, max_tokens=limit).choices for stream in (False, True))
    assert (whole.finish_reason, streamed.finish_reason, whole.message.tool_calls) == ("length", "length", None)
    assert streamed.message.content == whole.message.content
    assert whole.message.content in said
    assert "write_file" in whole.message.content


def test_reasoning_can_stay_in_the_content_or_come_at_once(agent):
    messages = [{"role": "user", "content": CUE}]
    [choice] = agent.chat(messages, extra_body={"separate_reasoning": False}).choices
    assert choice.message.content == agent.family.says(REFLECTION, ANSWER)
    options = {"model": "any", "reasoning_effort": agent.effort, "extra_body": {"stream_reasoning": False}}
    chunks = agent.openai.chat.completions.create(messages=messages, stream=True, temperature=0, **options)
    pieces = [getattr(chunk.choices[0].delta, "reasoning_content", None) for chunk in chunks]
    assert list(filter(None, pieces)) == agent.thought(REFLECTION)
