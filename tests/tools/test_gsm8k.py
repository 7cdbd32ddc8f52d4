"""`tandem eval gsm8k` against a stand-in server whose answers are known."""

import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.server import BINARY, free_port

# The right answer, and what the server says.
PROBLEMS = {
    "One?": ("1 + 0 = 1\n#### 1", " It is 1."),
    "Thousands?": ("#### 1,200", " 3 times 400 is $1200"),
    "Zeros?": ("#### 7", " 007"),
    "Wrong?": ("#### 5", " 5, or rather 6"),
    "Silent?": ("#### 0", " No idea"),
}


class StandIn(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        question = body["text"].rsplit("Question: ", 1)[1].removesuffix("\nAnswer:")
        allowed = self.path == "/generate" and self.headers["Authorization"] == "Bearer key"
        reply = {"text": PROBLEMS[question][1], "meta_info": {"completion_tokens": 3}} if allowed else "no entry"
        self.send_response(200 if allowed else 401)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as running:
        running.bodies = []
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        yield running
        running.shutdown()


@pytest.fixture
def data(tmp_path):
    lines = [json.dumps({"question": question, "answer": answer}) for question, (answer, _) in PROBLEMS.items()]
    (tmp_path / "test.jsonl").write_text("\r\n".join(lines) + "\r\n\r\n", encoding="utf-8-sig")
    return tmp_path / "test.jsonl"


def run(data, port, *flags):
    command = [BINARY, "eval", "gsm8k", "--data", data, "--port", port, "--num-shots", 2, *flags]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)


def test_prompts_and_scores(server, data):
    report = json.loads(run(data, server.server_port, "--api-key", "key", "--json").stdout)
    assert [answer["correct"] for answer in report["answers"]] == [True, True, True, False, False]
    assert (report["accuracy"], report["invalid"]) == (0.6, 0.2)
    examples = "Question: One?\nAnswer: 1 + 0 = 1\n#### 1\n\nQuestion: Thousands?\nAnswer: #### 1,200\n\n"
    assert {body["text"] for body in server.bodies} == {f"{examples}Question: {q}\nAnswer:" for q in PROBLEMS}
    assert "Accuracy: 0.750" in run(data, server.server_port, "--api-key", "key", "--num-questions", 4).stdout


def test_a_failure_gives_one_line_and_no_score(server, data):
    refused, unreachable = run(data, server.server_port), run(data, free_port())
    data.write_text('{"question": "Why?"}')
    bad_file = run(data, server.server_port)
    for result, complaint in [(refused, 'answered 401: "no entry"'), (unreachable, "--port"), (bad_file, "line 1")]:
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
        assert complaint in result.stderr
