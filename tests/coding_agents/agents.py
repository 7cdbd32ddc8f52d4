"""How each agent is set up and started, what the model says to it, and how its own record of the task is read."""

import json
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from coding_agents import ledger, task
from coding_agents.checkpoint import Call, Stage
from support.server import REPOSITORY

INSTALLED = REPOSITORY / ".deps/agents"
KEY = "made-up-key"
PICTURE_NOTICE = "An image was left out here"  # what the server puts in a picture's place
SMALL_PAGE, LARGE_PAGE = task.prose(500), task.prose(9000)


@dataclass(frozen=True)
class Manual:
    """The settings are read from the manual, with only its examples of a port, a key and a context's size replaced."""

    text: str
    port: int
    context: int

    def block(self, word: str) -> str:
        blocks = [block for block in re.findall(r"^```\w+\n(.*?)^```", self.text, re.M | re.S) if word in block]
        assert len(blocks) == 1, f"the manual must have one block of code with {word}"
        examples = {"30000": str(self.port), "KEY": KEY, "131072": str(self.context)}
        return re.sub(rf"\b({'|'.join(examples)})\b", lambda match: examples[match[0]], blocks[0])

    def exports(self, word: str) -> dict[str, str]:
        lines = [shlex.split(line, comments=True) for line in self.block(word).splitlines()]
        return dict(line[1].split("=", 1) for line in lines if line[:1] == ["export"])


@dataclass(frozen=True)
class Launch:
    arguments: list[str]
    environment: dict[str, str]


@dataclass(frozen=True)
class Record:
    answer: str
    compactions: int
    sent_picture: bool


def _ledger_server(path: Path) -> dict[str, object]:
    return {"command": sys.executable, "args": [ledger.__file__, str(path)]}


def _json_lines(path: Path) -> list[dict]:
    with path.open() as lines:
        return [json.loads(line) for line in lines]


def _closing_stages(asks_for_summary: str, *turn_pages: Call) -> list[Stage]:
    return [
        Stage(PICTURE_NOTICE, "I will read the logbook.", *turn_pages),
        Stage(task.SUMMARY, "I will go on with the logbook.", *turn_pages),
        Stage(task.LAST_PAGE, task.ANSWER),
        Stage(asks_for_summary, f"<summary>Four things are done. {task.SUMMARY} That is all so far.</summary>"),
    ]


@dataclass(frozen=True)
class ClaudeCode:
    context: int
    pages: tuple[str, ...]
    knows_size: bool
    compactions = 1
    binary = INSTALLED / "claude_agent_sdk/_bundled/claude"
    stages = (
        Stage(None, "The late system message is missing."),
        Stage("Primary working directory", "I will count them first.", ("Bash", {"command": task.COUNT})),
        Stage(task.COUNTED, "I will read the note.", ("Read", {"file_path": task.NOTE})),
        Stage(
            f"1\t{task.OLD_LINE}",
            "I will mend the note.",
            ("Edit", {"file_path": task.NOTE, "old_string": task.OLD_LINE, "new_string": task.NEW_LINE}),
        ),
        Stage(
            "has been updated successfully", "I need a tool.", ("ToolSearch", {"query": "select:mcp__ledger__record"})
        ),
        Stage(ledger.DESCRIPTION, "I will record the crates.", ("mcp__ledger__record", task.ENTRY)),
        Stage(ledger.RECEIPT, "I will look at the flag.", ("Read", {"file_path": task.PICTURE})),
        *_closing_stages(
            "create a detailed summary of the conversation",
            ("Bash", {"command": task.TURN_PAGE, "description": "Left page"}),
            ("Bash", {"description": "The page on the right", "command": task.TURN_PAGE}),
        ),
    )

    @property
    def overflows(self) -> bool:
        """If it knows the context's size, it compacts 33,000 tokens before the end."""
        return not self.knows_size

    def set_up(self, manual: Manual, home: Path, ledger_path: Path) -> Launch:
        servers = json.dumps({"mcpServers": {"ledger": _ledger_server(ledger_path)}})
        arguments = ["--print", task.REQUEST, "--output-format", "stream-json", "--verbose", "--mcp-config", servers]
        arguments += ["--allowedTools", "Bash,Read,Edit,mcp__ledger__record"]
        quiet = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_TELEMETRY": "1"}
        environment = manual.exports("ANTHROPIC_BASE_URL") | quiet
        if not self.knows_size:  # as the manual advises for a small context
            del environment["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]
        return Launch(arguments, environment)

    def read_record(self, home: Path, output: Path) -> Record:
        events = _json_lines(output)
        results = [json.dumps(event["message"]) for event in events if event["type"] == "user"]
        return Record(
            answer=events[-1]["result"],
            compactions=sum(event.get("subtype") == "compact_boundary" for event in events),
            sent_picture=any('"media_type": "image/png"' in result for result in results),
        )


class Codex:
    binary = INSTALLED / "codex_cli_bin/bin/codex"
    context = 24576
    knows_size = overflows = True
    compactions = 2  # the second comes in good time
    # It goes on by itself only if it is the request for a summary that is too long. So the surprising page must bring
    # even its own guess to 90% of the context, and must fit once the earlier pages are gone.
    pages = (*[SMALL_PAGE] * 18, task.braille(12000) + task.prose(11000) * 2, *[LARGE_PAGE] * 5)
    patch = f"*** Begin Patch\n*** Update File: {task.NOTE}\n@@\n-{task.OLD_LINE}\n+{task.NEW_LINE}\n*** End Patch\n"
    stages = (
        Stage(None, "The second developer message is missing."),
        Stage("Filesystem sandboxing defines", "I will count them first.", ("exec_command", {"cmd": task.COUNT})),
        Stage(task.COUNTED, "I will mend the note.", ("apply_patch", {"input": patch})),
        Stage("Updated the following files", "I will record the crates.", ("mcp__ledger__record", task.ENTRY)),
        Stage(ledger.RECEIPT, "I will look at the flag.", ("view_image", {"path": task.PICTURE})),
        *_closing_stages("CONTEXT CHECKPOINT COMPACTION", ("exec_command", {"cmd": task.TURN_PAGE})),
    )

    def set_up(self, manual: Manual, home: Path, ledger_path: Path) -> Launch:
        (home / ".codex").mkdir()
        (home / ".codex/config.toml").write_text(manual.block("model_provider"))
        (home / ".codex/tandem.json").write_text(manual.block("apply_patch_tool_type"))
        settings = {f"mcp_servers.ledger.{key}": value for key, value in _ledger_server(ledger_path).items()}
        settings |= {"mcp_servers.ledger.required": True}
        settings |= {"analytics.enabled": False, "feedback.enabled": False, "otel.metrics_exporter": "none"}
        arguments = ["exec", "--json", "--strict-config", "--skip-git-repo-check", "--sandbox", "workspace-write"]
        arguments += [f"--config={key}={json.dumps(value)}" for key, value in settings.items()]
        return Launch([*arguments, task.REQUEST], manual.exports("export TANDEM_API_KEY"))

    def read_record(self, home: Path, output: Path) -> Record:
        items = [event["item"] for event in _json_lines(output) if event["type"] == "item.completed"]
        [session] = home.glob(".codex/sessions/**/*.jsonl")
        entries = _json_lines(session)
        results = [json.dumps(entry) for entry in entries if entry["payload"].get("type") == "function_call_output"]
        return Record(
            answer=items[-1].get("text", ""),
            compactions=sum(entry["type"] == "compacted" for entry in entries),
            sent_picture=any('"input_image"' in result for result in results),
        )


Agent = ClaudeCode | Codex
AGENTS: dict[str, Agent] = {
    "claude": ClaudeCode(context=26624, pages=(SMALL_PAGE,) * 36, knows_size=False),
    "claude-told": ClaudeCode(context=65536, pages=(SMALL_PAGE,) * 60, knows_size=True),
    "codex": Codex(),
}
