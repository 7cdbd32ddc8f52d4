"""Each family's chat template, and what a model of it says when it calls two tools and when it then answers."""

import json
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedTokenizerFast

from support.server import BINARY
from support.text_probe import outside_data

CODE = "if a < b:\n    print(\"x\\n\", '</p>')  # é語\n"
CALLS = [("write_file", {"path": "42", "text": CODE, "mode": 420}), ("list_files", {"globs": ["*.py"], "all": True})]
SCHEMAS = {
    "write_file": {"path": {"type": "string"}, "text": {"type": "string"}, "mode": {"type": "integer"}},
    "list_files": {"globs": {"type": "array", "items": {"type": "string"}}, "all": {"type": "boolean"}},
}
SCHEMAS = {name: {"type": "object", "properties": each, "required": list(each)} for name, each in SCHEMAS.items()}
PLAN, REMARK, REFLECTION, ANSWER = "Two tools will do.", "Let me look.", "Both have worked.", "The file is written."


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _calls(call: str, argument: str | None = None) -> str:
    def arguments(given: dict[str, object]) -> str:
        if argument is None:
            return _json(given)
        written = [(k, v if isinstance(v, str) else _json(v), _json(isinstance(v, str))) for k, v in given.items()]
        return "".join(argument.format(*each) for each in written)

    return "".join(call.format(name, arguments(given), number) for number, (name, given) in enumerate(CALLS))


def _dsml(block: str, prefix: str = "｜DSML｜") -> str:
    argument = f'<{prefix}parameter name="{{0}}" string="{{2}}">{{1}}</{prefix}parameter>\n'
    calls = _calls(f'<{prefix}invoke name="{{0}}">\n{{1}}</{prefix}invoke>\n', argument)
    return f"\n\n<{prefix}{block}>\n{calls}</{prefix}{block}>"


@dataclass(frozen=True)
class Family:
    format: (
        str  # a template's name in llama.cpp or its path in the outside data, or the model_type of a built-in format
    )
    reasoning: str | None  # with {} for its text; None if it does not reason while it uses tools
    calls: str

    def says(self, reasoning: str, rest: str) -> str:
        return (self.reasoning or "").format(reasoning) + rest

    def write_text_side(self, tokenizer: PreTrainedTokenizerFast, folder: Path) -> Path:
        """For --tokenizer-path."""
        tokenizer.save_pretrained(folder)
        if self.format.endswith(".jinja"):
            in_llama_cpp = BINARY.parent.glob(f"oracles/*/vendor/llama.cpp/models/templates/{self.format}")
            template = next(in_llama_cpp, None) or outside_data(self.format)
            (folder / "chat_template.jinja").write_bytes(template.read_bytes())
        else:
            (folder / "config.json").write_text(json.dumps({"model_type": self.format}))
        return folder


_V31 = _calls("<｜tool▁call▁begin｜>{0}<｜tool▁sep｜>{1}<｜tool▁call▁end｜>")
_KIMI = _calls("<|tool_call_begin|>functions.{0}:{2}<|tool_call_argument_begin|>{1}<|tool_call_end|>")
_MINIMAX = _calls('<invoke name="{0}">\n{1}</invoke>\n', '<parameter name="{0}">{1}</parameter>\n')
_GLM = _calls("\n<tool_call>{0}\n{1}</tool_call>", "<arg_key>{0}</arg_key>\n<arg_value>{1}</arg_value>\n")
_QWEN = _calls('\n<tool_call>\n{{"name": "{0}", "arguments": {1}}}\n</tool_call>')
_GLM47 = _calls("<tool_call>{0}{1}</tool_call>", "<arg_key>{0}</arg_key><arg_value>{1}</arg_value>")
_QWEN35 = _calls("\n<tool_call>\n<function={0}>\n{1}</function>\n</tool_call>", "<parameter={0}>\n{1}\n</parameter>\n")
FAMILIES = {
    "v4": Family("deepseek_v4", "{}</think>", _dsml("tool_calls")),
    "v41": Family("deepseek-v4.1-flash/chat_template.1017.jinja", "{}</think>", _dsml("calls", "｜DSML｜ ")),
    "v32": Family("deepseek_v32", "{}</think>", _dsml("function_calls")),
    "v31": Family("deepseek-ai-DeepSeek-V3.1.jinja", None, f"<｜tool▁calls▁begin｜>{_V31}<｜tool▁calls▁end｜>"),
    "kimi": Family(
        "Kimi-K2-Thinking.jinja", "<think>{}</think>", f"<|tool_calls_section_begin|>{_KIMI}<|tool_calls_section_end|>"
    ),
    "minimax": Family("MiniMax-M2.jinja", "{}\n</think>\n\n", f"\n<minimax:tool_call>\n{_MINIMAX}</minimax:tool_call>"),
    "glm": Family("GLM-4.6.jinja", "\n<think>{}</think>\n", _GLM),
    "qwen3": Family("Qwen-Qwen3-0.6B.jinja", "<think>\n{}\n</think>\n\n", _QWEN),
    "glm47": Family("GLM-4.7-Flash.jinja", "{}</think>", _GLM47),
    "qwen35": Family("Qwen3.5-4B.jinja", "{}\n</think>\n\n", "\n" + _QWEN35.replace("true", "True")),
}
