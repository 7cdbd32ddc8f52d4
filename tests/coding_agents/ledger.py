"""An MCP server on standard input and output. Its one tool appends its arguments to the file that argv names."""

import json
import sys
from pathlib import Path

DESCRIPTION = "Writes an entry into the harbour's ledger."
RECEIPT = "The ledger has taken the entry."
TOOL = {
    "name": "record",
    "description": DESCRIPTION,
    "annotations": {"destructiveHint": False, "openWorldHint": False},  # else Codex asks its user first
    "inputSchema": {
        "type": "object",
        "properties": {"berth": {"type": "string"}, "crates": {"type": "integer"}},
        "required": ["berth", "crates"],
    },
}


def answer(method: str, parameters: dict) -> dict:
    match method:
        case "initialize":
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "ledger", "version": "1"}}
            return {"result": {"protocolVersion": parameters["protocolVersion"], **about}}
        case "tools/list":
            return {"result": {"tools": [TOOL]}}
        case "tools/call":
            with Path(sys.argv[1]).open("a") as ledger:
                print(json.dumps(parameters["arguments"]), file=ledger)
            return {"result": {"content": [{"type": "text", "text": RECEIPT}]}}
    return {"error": {"code": -32601, "message": "no such method"}}


if __name__ == "__main__":
    for message in map(json.loads, sys.stdin):
        if "id" in message:
            reply = answer(message["method"], message.get("params", {}))
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply}), flush=True)
