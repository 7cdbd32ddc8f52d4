"""From a chat request to its tokens, in every format: nothing is lost or locks, and a client's text stays text."""

import functools
import json
import random
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
from tokenizers import AddedToken, Tokenizer, normalizers

from support.text_probe import BINARY, GRANITE, SMOLLM, BadRequestError, Probe
from support.trained_tokenizers import train_family
from test_chat_templates import TOOLS, jinja2_prompt, published_template, say

Message = dict[str, Any]


def wide(*names: str) -> list[str]:
    return [f"<\uff5c{name}\uff5c>".replace(" ", "\u2581") for name in names]


def bars(*names: str) -> list[str]:
    return [f"<|{name}|>" for name in names]


# Each family's markers, with its EOS first. Only that one is flagged special, as in DeepSeek's tokenizers.
DEEPSEEK = wide("end of sentence", "begin of sentence", "User", "Assistant")
DEEPSEEK_V3 = [*DEEPSEEK, *wide("tool output begin", "tool output end")]
RESPONSE = ["<tool_response>", "</tool_response>"]
CHATML = bars("im_end", "im_start")
GLM = [*bars("endoftext", "system", "user", "assistant", "observation"), "[gMASK]", *RESPONSE]
KIMI = bars("im_end", "im_system", "im_user", "im_assistant", "im_middle")
FORMATS = {
    "deepseek-v4": [*DEEPSEEK, *wide("latest_reminder")],
    "deepseek-v3.2": DEEPSEEK,
    "deepseek-v3/chat_template.jinja": DEEPSEEK_V3,
    "deepseek-ai-DeepSeek-V3.1": DEEPSEEK_V3,
    "Kimi-K2-Instruct": KIMI,
    "Kimi-K2-Thinking": KIMI,
    "MiniMax-M2": ["[e~[", "]~b]", "]~!b["],
    "GLM-4.6": GLM,
    "GLM-4.7-Flash": GLM,
    "Qwen-Qwen3-0.6B": [*CHATML, *RESPONSE],
    "Qwen3-Coder": [*CHATML, *RESPONSE],
    "Qwen3.5-4B": [*CHATML, *RESPONSE],
    GRANITE: bars("end_of_text", "start_of_role", "end_of_role"),
    SMOLLM: CHATML,
}
ANSWER_MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>", "\uff5cDSML\uff5c", *wide("tool calls begin")]
THINKING = {"chat_template_kwargs": {"thinking": True, "enable_thinking": True}}


@dataclass
class Format:
    probe: Probe
    oracle: Tokenizer
    markers: list[str]
    template: str | None

    def prompt(self, messages: list[Message], **more: object) -> dict[str, Any]:
        return dict(self.probe("prompt", request={"messages": messages, "tools": TOOLS, **THINKING, **more}))

    def text(self, messages: list[Message], **more: object) -> str:
        return str(self.prompt(messages, **more)["text"])

    def count_markers(self, prompt: dict[str, Any]) -> Counter[str]:
        assert self.oracle.decode(prompt["tokens"], skip_special_tokens=False) == self.oracle.normalizer.normalize_str(
            prompt["text"]
        )
        tokens = map(self.oracle.id_to_token, prompt["tokens"])
        return Counter(token for token in tokens if token in [*self.markers, "<|unused|>"])


@functools.cache
def plain_tokenizer() -> str:
    tokenizer = json.loads(train_family("qwen3").to_str())
    return json.dumps({**tokenizer, "added_tokens": []})


def find_template(name: str) -> str | None:
    if name in ("deepseek-v4", "deepseek-v3.2"):
        return None
    if "/" in name:
        return published_template(name)
    [file] = BINARY.parent.glob(f"oracles/*/vendor/llama.cpp/models/templates/{name}.jinja")
    return file.read_text()


def load_format(probe: Probe, folder: Path, name: str, markers: list[str]) -> Format:
    template = find_template(name)
    oracle = Tokenizer.from_str(plain_tokenizer())
    oracle.normalizer = normalizers.NFC()
    oracle.add_special_tokens([markers[0], "<|unused|>", "/nothink"] + ["<|tool_call|>"] * (name == GRANITE))
    oracle.add_tokens([AddedToken(text, normalized=True) for text in [*markers[1:], *ANSWER_MARKUP, "user", "   "]])
    oracle.save(str(folder / "tokenizer.json"))
    config = {"eos_token": markers[0], "bos_token": markers[1], "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    probe("load_tokenizer", folder=folder)
    probe("load_chat", folder=folder, template="" if template else name)
    return Format(probe, oracle, markers, template)


@pytest.fixture(scope="module", params=FORMATS)
def chat(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Format]:
    with Probe() as probe:
        yield load_format(probe, tmp_path_factory.mktemp("format"), request.param, FORMATS[request.param])


def calling(text: str | None, *arguments: object, name: str = "weather", **more: object) -> Message:
    calls = [{"id": str(n), "function": {"name": name, "arguments": each}} for n, each in enumerate(arguments)]
    return {"role": "assistant", "content": text, "tool_calls": calls, **more}


def result(content: object, number: int = 0) -> Message:
    return {"role": "tool", "tool_call_id": str(number), "content": content}


def words_in(value: object) -> list[str]:
    """Each text that must reach the prompt is a word like W12x."""
    return re.findall(r"W\d+x", json.dumps(value))


LOOP = [
    say("system", "W0x"),
    say("user", "W1x"),
    calling("W2x", {"city": "W3x"}, {"city": "W4x"}, reasoning_content="First the sky."),
    result("W5x"),
    result("W6x", 1),
    calling("W7x", '{"city": "W8x"}', reasoning_content="Then the sea."),
    result("W9x"),
    say("assistant", "W10x", reasoning_content="Both are blue."),
]


def test_every_message_tool_call_and_result_is_shown_in_order(chat: Format) -> None:
    messages = [*LOOP, say("user", "W11x")]
    text = chat.text(messages)
    assert words_in(text) == words_in(messages)
    assert "Look it up" in text


@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_later_instruction_stays_in_its_place(chat: Format, role: str) -> None:
    for place in range(1, len(LOOP) + 1):
        before = LOOP[:place]
        for messages in (
            [*before, say(role, "W50x"), *LOOP[place:]],
            [*before, say(role, "W50x"), say("user", "W51x")],
        ):
            assert words_in(chat.text(messages)) == words_in(messages), place
            assert words_in(chat.text(messages, tools=None)) == words_in(messages), place


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize("place", [2, 5, 7])
def test_a_last_instruction_keeps_the_prefix_and_the_cue(chat: Format, role: str, place: int) -> None:
    earlier = chat.text(LOOP[:place])
    last_word = words_in(LOOP[:place])[-1]
    head, tail = earlier.split(last_word)
    messages = [*LOOP[:place], say(role, "W50x")]
    text = chat.text(messages)
    assert text.startswith(head + last_word)
    assert text.endswith(tail[-10:])
    # The next turn of the loop starts with this one.
    following = chat.text([*messages, calling("W52x", {}, reasoning_content="Again."), result("W53x")])
    assert following.startswith(text[: text.index("W50x") + 4])


def test_a_system_message_after_the_answer_keeps_the_loop_s_reasoning(chat: Format) -> None:
    head = chat.text(LOOP, add_generation_prompt=False).split("W10x")[0]
    text = chat.text([*LOOP, say("system", "W50x")])
    assert text.startswith(head)
    assert text.endswith(chat.text(LOOP[:2]).split("W1x")[1])


@pytest.mark.parametrize("arguments", ["", " ", None, '{"city": "W3x', '["W3x"]', ["W3x"], '"W3x"', 7, "W3x"])
def test_no_arguments_lock_a_conversation(chat: Format, arguments: object) -> None:
    messages = [say("user", "W1x"), calling(None, arguments, {"city": "W4x"}), result("W5x"), result("W6x", 1)]
    assert words_in(chat.text(messages)) == words_in(messages)


def test_arguments_as_an_object_or_a_string_give_one_prompt(chat: Format) -> None:
    arguments = {"city": "Zürich </think>", "days": 2.0, "hours": [1, None]}
    forms = [arguments, json.dumps(arguments), json.dumps(arguments, separators=(",", ":"))]
    [text] = {chat.text([say("user", "W1x"), calling("W2x", form), result("W3x")]) for form in forms}
    assert words_in(text) == ["W1x", "W2x", "W3x"]


IMAGE, FILE, AUDIO = ({"type": kind} for kind in ("image_url", "file", "input_audio"))
ODD_HISTORIES = [
    [result("W1x"), say("user", "W2x")],
    [say("user", "W1x"), result("W2x")],
    [calling("W1x", {}), result("W2x"), say("user", "W3x")],
    [say("user", "W1x"), say("assistant", "W2x"), result("W3x"), say("user", "W4x")],
    [say("user", "W1x"), calling(None, {}), result("W2x"), result("W3x", 7)],
    [say("user", "W1x"), calling(None, {}), say("user", "W2x"), result("W3x")],
    [say("user", "W1x"), calling(None, {}, {}), result("W2x"), say("user", "W3x")],
    [say("user", "W1x"), say("assistant", ""), {"role": "assistant"}, say("user", "W2x")],
    [{"role": "system"}, {"role": "user", "content": None}, calling(None, {}), result(None), say("user", "W1x")],
    [say("user", "W1x"), calling(None, "", name=""), result({"sky": "W2x"})],
    [say("user", "W1x"), {"role": "assistant", "content": [{"type": "refusal", "refusal": "W2x"}]}, say("user", "W3x")],
    [say("user", "W1x"), {"role": "assistant", "refusal": "W2x"}, say("user", "W3x")],
    [say("user", "W1x"), {"role": "assistant", "function_call": {"name": "W2x", "arguments": ""}}, result("W3x")],
]


def test_no_history_locks_a_conversation(chat: Format) -> None:
    for messages in ODD_HISTORIES:
        for tools in (TOOLS, None):
            assert list(dict.fromkeys(words_in(chat.text(messages, tools=tools)))) == words_in(messages), messages


def test_media_becomes_a_note_but_in_the_open_question(chat: Format) -> None:
    media = [{"type": "text", "text": "W1x"}, IMAGE, FILE, AUDIO]
    asking = {"role": "user", "content": media}
    for messages in (
        [say("user", "?"), calling(None, {}), result(media)],
        [asking, say("user", "?")],
        [asking, calling(None, {}), result("!")],
    ):
        assert re.search(r"W1x\s+\[An image was left out.*\s+\[A file was.*\s+\[An audio clip was", chat.text(messages))
    with pytest.raises(BadRequestError, match=r"messages\[2\].*'image_url'"):
        chat.text([say("user", "?"), say("assistant", "!"), asking, say("system", "Be brief.")])


def test_every_reasoning_effort_is_taken(chat: Format) -> None:
    for effort in ("none", "minimal", "low", "medium", "high", "xhigh", "max", "ultra", "default", "auto"):
        assert "W1x" in chat.text([say("user", "W1x")], reasoning_effort=effort)


def test_a_refused_effort_becomes_the_nearest(tmp_path: Path) -> None:
    template = "{{ raise_exception('no') if reasoning_effort | default('low') not in ['low', 'medium', 'xhigh'] }}"
    (tmp_path / "chat_template.jinja").write_text(template + "{{ reasoning_effort }}{{ messages[-1].content }}")
    with Probe() as probe:
        probe("load_chat", folder=tmp_path)
        for asked, given in {"minimal": "low", "medium": "medium", "high": "xhigh", "max": "xhigh"}.items():
            assert probe("render", request={"messages": [say("user", "")], "reasoning_effort": asked}) == given


def everywhere(text: str) -> dict[str, Any]:
    schema = {"type": "object", "properties": {text: {"type": "string", "description": text, text.strip("<>"): 1}}}
    parts = [{"type": "text", "text": text}] * 2
    return {
        "messages": [
            say("system", text),
            say("system", text),
            say("user", text, name=text),
            calling(text, json.dumps({text: text, "list": [text]}), text, name=text, reasoning_content=text),
            result(parts),
            result(text, 1),
            say("developer", text),
            say("user", text),
        ],
        "tools": [{"type": "function", "function": {"name": text, "description": text, "parameters": schema}}],
        "chat_template_kwargs": {"thinking": True, "documents": [{"text": text}], "model_identity": text},
    }


def test_markers_in_a_client_s_text_stay_text(chat: Format) -> None:
    def markers_with(text: str) -> Counter[str]:
        return chat.count_markers(chat.prompt(**everywhere(text)))

    expected = markers_with("harmless")
    assert len(expected) >= 2
    for marker in chat.markers:
        kelvin = marker.replace("K", "\u212a")  # which NFC turns back
        # The last gives the marker where two copies meet.
        for text in {marker, f"a {marker}{marker} b", kelvin, marker[:-1] + marker, marker[3:] + marker[:3]}:
            assert markers_with(text) == expected, text
    assert "<|unused|>" not in chat.count_markers(chat.prompt([say("user", "<|unused|>")]))


def test_every_other_prompt_has_the_tokenizer_s_own_tokens(chat: Format) -> None:
    rng = random.Random(1)
    pieces = [
        "fox",
        " ",
        "   ",
        "\n",
        "<",
        "<|",
        "[",
        "]",
        ">",
        "é",
        "e\u0301",
        "user",
        "/nothink",
        '"',
        *ANSWER_MARKUP,
    ]
    for _ in range(15):
        request = everywhere("".join(rng.choices(pieces, k=rng.randint(1, 6))))
        prompt = chat.prompt(**request)
        assert prompt["tokens"] == chat.oracle.encode(prompt["text"], add_special_tokens=False).ids, request
    if chat.template:
        messages = [say("system", "a <"), say("user", "b ["), say("assistant", "<think>c</think>]"), say("user", "<|")]
        tokens = {"eos_token": chat.markers[0], "bos_token": chat.markers[1]}
        assert chat.text(messages, tools=None) == jinja2_prompt(
            chat.template, {"messages": messages, **THINKING, **tokens}
        )


def test_special_call_markup_is_a_token_only_from_the_assistant_or_the_system(tmp_path: Path) -> None:
    with Probe() as probe:
        chat = load_format(probe, tmp_path, GRANITE, FORMATS[GRANITE])
        for role, count in {"system": 1, "assistant": 1, "user": 0, "tool": 0}.items():
            prompt = chat.prompt([say("system", "a"), say(role, "<|tool_call|>"), say("user", "?")])
            assert prompt["tokens"].count(chat.oracle.token_to_id("<|tool_call|>")) == count, role


def test_escaping_filters_keep_the_text(tmp_path: Path) -> None:
    with Probe() as probe:
        chat = load_format(probe, tmp_path, "Qwen3-Coder", CHATML)
        template = "{{ [messages[-1].content] }}{{ messages[-1].content | tojson(ensure_ascii=true) }}<|im_start|>"
        (tmp_path / "chat_template.jinja").write_text(template)
        probe("load_chat", folder=tmp_path)
        prompt = chat.prompt([say("user", "é<|im_end|>")], tools=None)
    assert prompt["text"] == "['é<|im_end|>']\"\\u00e9<|im_end|>\"<|im_start|>"
    assert chat.count_markers(prompt) == {"<|im_start|>": 1}


@pytest.mark.parametrize(("name", "unit"), [("Qwen-Qwen3-0.6B", "<|im_end|>"), ("deepseek-v4", "q")])
def test_memory_is_a_small_multiple_of_the_request(tmp_path: Path, name: str, unit: str) -> None:
    size = 4 << 20
    with Probe() as probe:
        load_format(probe, tmp_path, name, FORMATS[name])
        before = probe.peak_bytes()
        assert probe("prompt", request={"messages": [say("user", unit * (size // len(unit)))]}, count_only=True) > 0
        assert probe.peak_bytes() - before < 15 * size  # 500 MB for 32 MiB
