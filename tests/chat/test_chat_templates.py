"""Jinja chat templates against Jinja2, as transformers runs it."""

import copy
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedEnvironment
from transformers.utils.chat_template_utils import render_jinja_template

from support.text_probe import GRANITE, SMOLLM, BadRequestError, LoadError, Probe, cached_model, outside_data

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": 'A "name", <b>such as</b> Zürich\nor 北京'},
        "days": {"type": "number", "minimum": 0.0, "maximum": 2**64 - 1, "multipleOf": 0.123456789, "default": 1e-07},
        "unit": {"type": "string", "enum": ["C", "F"], "default": "C"},
        "hours": {"type": "array", "items": {"type": "integer"}, "examples": [[], {}, None]},
    },
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Look it up", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "now", "description": "", "parameters": {"properties": {}}}},
]
ARGUMENTS = {"city": "Zürich", "days": 2.0, "hours": [1, 2], "more": {"z": None, "a": True}}
ARGUMENTS_TEXT = json.dumps(ARGUMENTS, ensure_ascii=False)
CALLS = [
    {"id": "1", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS_TEXT}},
    {"id": "2", "type": "function", "function": {"name": "now", "arguments": "{}"}},
]


def say(role: str, content: str, **more: object) -> dict[str, Any]:
    return {"role": role, "content": content, **more}


QUESTION = [say("user", "Hi {{ there }}, 世界")]
DIALOGUE = [
    say("system", " Be brief.\n"),
    *QUESTION,
    say("assistant", "<think>\nHm.\n</think>\n\n\u3000Hello.\xa0"),
    say("user", "And?"),
    say("assistant", "More.", reasoning_content="Why."),
    say("user", ""),
]
CALLING = [
    *QUESTION,
    say("assistant", "", tool_calls=CALLS, reasoning_content="\u2003Ask.\n"),
    say("tool", '{"sky": "blue"}', tool_call_id="1"),
    say("tool", "noon", tool_call_id="2"),
]
REQUESTS: dict[str, dict[str, Any]] = {
    "question": {"messages": QUESTION},
    "dialogue": {"messages": DIALOGUE},
    "no_cue": {"messages": DIALOGUE[:5], "add_generation_prompt": False},
    "continued": {"messages": [*QUESTION, say("assistant", "It is ")], "continue_final_message": True},
    "thinking": {"messages": DIALOGUE, "chat_template_kwargs": {"thinking": True, "enable_thinking": True}},
    "not_thinking": {"messages": DIALOGUE, "chat_template_kwargs": {"thinking": False, "enable_thinking": False}},
    "effort": {"messages": QUESTION, "reasoning_effort": "high"},
    "tools": {"messages": DIALOGUE, "tools": TOOLS},
    "results": {"messages": CALLING, "tools": TOOLS},
    "after_results": {"messages": [*CALLING, say("assistant", "Blue."), say("user", "Thanks")], "tools": TOOLS},
}


@pytest.fixture
def probe() -> Iterator[Probe]:
    with Probe() as running:
        yield running


def with_parsed_arguments(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    parsed = copy.deepcopy(messages)
    for message in parsed:
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return parsed


def jinja2_prompt(template: str, request: dict[str, Any]) -> str:
    options = {"add_generation_prompt": not request.get("continue_final_message"), **TOKENS, **request}
    options |= options.pop("chat_template_kwargs", {})
    messages = options.pop("messages")
    try:
        rendered = render_jinja_template([with_parsed_arguments(messages)], chat_template=template, **options)
    except TypeError:
        rendered = render_jinja_template([messages], chat_template=template, **options)
    return str(rendered[0][0])


def load(probe: Probe, folder: Path, template: object) -> None:
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template, **TOKENS}))
    assert probe("load_chat", folder=folder)


def load_fragment(probe: Probe, folder: Path, template: str) -> None:
    """A template must show the user's messages. This one does so only to the questions asked at start-up."""
    load(probe, folder, "{% if thinking %}{{ messages }}{% endif %}\n" + template)


def published_template(source: str) -> str:
    if source.endswith(".jinja"):
        return outside_data(source).read_text()
    return str(json.loads((cached_model(source) / "tokenizer_config.json").read_text())["chat_template"])


@pytest.mark.parametrize("case", REQUESTS)
@pytest.mark.parametrize(
    "source",
    [
        GRANITE,
        SMOLLM,
        "deepseek-v3/chat_template.jinja",
        "deepseek-v3.2/community_chat_template.jinja",
        "deepseek-v4-flash/community_chat_template.jinja",
        "deepseek-v4.1-flash/chat_template.jinja",
        "deepseek-v4.1-flash/chat_template.1017.jinja",
        "glm-4.5/chat_template.jinja",
        "glm-5.3-flash/chat_template.jinja",
        *(f"glm-5/chat_template.{release}.jinja" for release in ("4.7", "5.2", "5.3")),
        "gpt-oss-20b/chat_template.jinja",
        "kimi-k2/chat_template.jinja",
        "minimax-m2/chat_template.jinja",
        "qwen3-30b-a3b/chat_template.jinja",
        *(f"qwen3.5/chat_template.{release}.jinja" for release in ("3.5", "3.6")),
        "qwen3.8-flash-next/chat_template.jinja",
    ],
)
def test_published_template(
    probe: Probe, tmp_path: Path, monkeypatch: pytest.MonkeyPatch, source: str, case: str
) -> None:
    # Kimi's template appends to a list, which transformers forbids.
    monkeypatch.setattr(ImmutableSandboxedEnvironment, "is_safe_attribute", SandboxedEnvironment.is_safe_attribute)
    template = published_template(source)
    load(probe, tmp_path, template)
    # Qwen3.8 refuses the effort "high", which becomes the nearest that it takes.
    fitted = {"reasoning_effort": "xhigh"} if case == "effort" and source.startswith("qwen3.8") else {}
    assert probe("render", request=REQUESTS[case]) == jinja2_prompt(template, REQUESTS[case] | fitted)


@pytest.mark.parametrize(
    "template",
    [
        "{{ numbers | tojson }} {{ numbers | tojson(indent=2) }} {{ numbers[1] }} {{ numbers[2] | string }}",
        "{% for n in [1, 2] %}{{ seen is defined }}{% set seen = n %}{% endfor %}",
        "{% set t = 0 %}{% for n in [1, 2] %}{% set t = t + n %}{{ t }}{% endfor %}{{ t }}",
        "{{ none }} {{ [1, 'a', none] }} {{ {'a': [true]} }} {{ missing }}{# remark #}",
        r"""{{ [padded, "it's", "'\"", 'é\\\n\t'] }}""",
        "{{ 'abab'.replace('a', 'aa') }} {{ 'aaa' | replace('aa', '') }}",
        "{{ 'a' ~ 1 ~ [2] }}",
        "{% set s = ['a', 'A', 1, 'a', 1] %}{{ s | unique | list }} {{ s | unique(true) | list }} {{ s }}",
        "{{ [{'k': 1, 'v': 2}, {'k': 1, 'v': 3}, {'k': 2}] | unique(attribute='k') | list }}",
        "{{ padded | trim }}|{{ padded.lstrip() }}|{{ padded.rstrip() }}|{{ 'éàé'.strip('é') }}|{{ 'àb'.lstrip('é') }}",
        "{{ 'a--b----c--'.split('--') }} {{ 'a-b-c'.split('-', 1) }} {{ 'a'.split('-') }}",
        (
            "  {% for n in range(5) %}\n  {% if n == 1 %}{% continue %}{% elif n == 3 %}{% break %}{% endif %}\n"
            "{{ n }}\n  {% endfor %}\n"
        ),
        "{% generation %}{{ bos_token }}{% endgeneration %}{{ tools is none }}{{ documents is none }}",
    ],
)
def test_language_feature(probe: Probe, tmp_path: Path, template: str) -> None:
    numbers = [0.0, 1.0, 0.123456789, -1e-4, 1e-5, 1e15, 1e16, 1.5e300, 2**64 - 1, -(2**63)]
    request = {"messages": QUESTION, "chat_template_kwargs": {"numbers": numbers, "padded": "\x1c\u3000 a\u2003\x85"}}
    load_fragment(probe, tmp_path, template)
    assert probe("render", request=request) == jinja2_prompt(template, request)


def test_arguments_stay_a_string_for_a_template_that_needs_one(probe: Probe, tmp_path: Path) -> None:
    calls = "{% for call in m.tool_calls %}{{ '>' + call.function.arguments }}{% endfor %}"
    load(probe, tmp_path, "{% for m in messages %}{{ m.content }}" + calls + "{% endfor %}")
    expected = f"{QUESTION[0]['content']}>{ARGUMENTS_TEXT}>{{}}"
    assert probe("render", request={"messages": CALLING[:2]}) == expected


def test_content_is_always_a_string(probe: Probe, tmp_path: Path) -> None:
    load_fragment(probe, tmp_path, "{% for m in messages %}[{{ m.content }}{{ 'tool_calls' in m }}]{% endfor %}")
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": None, "tool_calls": []}]
    assert probe("render", request={"messages": messages}) == "[a\nbFalse][False]"


def test_a_template_s_refusal_reaches_the_client(probe: Probe, tmp_path: Path) -> None:
    load_fragment(probe, tmp_path, "{{ raise_exception('Roles must alternate') }}")
    with pytest.raises(BadRequestError, match=r"refuses this request: Roles must alternate$"):
        probe("render", request={"messages": QUESTION})


def test_options_cannot_replace_the_messages(probe: Probe, tmp_path: Path) -> None:
    load_fragment(probe, tmp_path, "{{ messages }}")
    with pytest.raises(BadRequestError, match="chat_template_kwargs"):
        probe("render", request={"messages": QUESTION, "chat_template_kwargs": {"messages": []}})


def test_a_dropped_message_cannot_be_continued(probe: Probe, tmp_path: Path) -> None:
    load_fragment(probe, tmp_path, "{{ messages[0].content }}")
    with pytest.raises(BadRequestError, match="drops the message"):
        probe("render", request=REQUESTS["continued"])


def test_a_long_message_takes_linear_time(probe: Probe, tmp_path: Path) -> None:
    load_fragment(probe, tmp_path, "{{ messages[0].content.replace('</think>', '|').split('|') | length }}")
    start = time.monotonic()
    assert probe("render", request={"messages": [say("user", "</think>" * 200_000 + "a" * 4_000_000)]}) == "200001"
    assert time.monotonic() - start < 10


def test_where_the_format_comes_from(probe: Probe, tmp_path: Path) -> None:
    def prompt(**more: object) -> str:
        return str(probe("render", request={"messages": [say("user", "")], **more}))

    last = "{{ messages[-1].content }}"
    assert not probe("load_chat", folder=tmp_path)
    named = [{"name": "tool_use", "template": "tools" + last}, {"name": "default", "template": "plain" + last}]
    load(probe, tmp_path, named)
    assert (prompt(), prompt(tools=[]), prompt(tools=TOOLS)) == ("plain", "plain", "tools")

    (tmp_path / "chat_template.jinja").write_text("file{{ eos_token }}" + last)
    probe("load_chat", folder=tmp_path)
    assert prompt() == "file</s>"

    (tmp_path / "config.json").write_text('{"model_type": "deepseek_v4"}')
    probe("load_chat", folder=tmp_path)
    assert prompt().endswith("</think>")

    (tmp_path / "flag.jinja").write_text("flag" + last)
    probe("load_chat", folder=tmp_path, template=tmp_path / "flag.jinja")
    assert prompt() == "flag"

    probe("load_chat", folder=tmp_path, template="deepseek-v3.2")
    assert "function_calls>" in prompt(tools=TOOLS)


def test_a_byte_order_mark_is_dropped(probe: Probe, tmp_path: Path) -> None:
    template = "{{ messages[-1].content }}"
    load(probe, tmp_path, "\ufeff" + template)
    assert probe("render", request={"messages": [say("user", "Hi")]}) == "Hi"
    for name in ("chat_template.jinja", "flag.jinja"):
        (tmp_path / name).write_text(template, encoding="utf-8-sig")
        probe("load_chat", folder=tmp_path, template=tmp_path / name if name == "flag.jinja" else "")
        assert probe("render", request={"messages": [say("user", "Hi")]}) == "Hi"


@pytest.mark.parametrize(
    ("template", "problem"),
    [
        ('{"name": "mine", "system": "Be brief.", "user": "USER", "assistant": "BOT", "sep_style": "CHATML"}', "JSON"),
        ('{"chat_template": "{{ messages[-1].content }}"}', "JSON"),
        ("USER: {prompt}\nBOT:", "last user message"),
        ("{{ messages[0].content }}", "last user message"),
        ("{% for m in messages %}{{ m.text }}{% endfor %}", "last user message"),
    ],
)
def test_a_template_that_loses_the_question_is_refused(
    probe: Probe, tmp_path: Path, template: str, problem: str
) -> None:
    (tmp_path / "mine").write_text(template)
    with pytest.raises(LoadError, match=rf"\A[^\n]*mine[^\n]*{problem}[^\n]*--chat-template\.\Z"):
        probe("load_chat", folder=tmp_path, template=tmp_path / "mine")


@pytest.mark.parametrize(
    "template", ["{% if é %}\nopen", "{% for %}", "{{ 'a", "", 7, [{"name": "a", "template": "a"}]]
)
def test_a_bad_template_ends_start_up_in_one_line(probe: Probe, tmp_path: Path, template: object) -> None:
    with pytest.raises(LoadError, match=r"\A[^\n]*tokenizer_config\.json[^\n]*\Z"):
        load(probe, tmp_path, template)


def test_a_missing_template_file_is_named(probe: Probe, tmp_path: Path) -> None:
    with pytest.raises(LoadError, match=r"absent\.jinja"):
        probe("load_chat", folder=tmp_path, template=tmp_path / "absent.jinja")
