"""Headless Chromium uses the web page."""

import json
import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from browser import DOWN, DRIVER, ENTER, ESCAPE, PASTE, PATIENCE_SECONDS, RIGHT, Browser, chromium, eventually
from support import gqa_checkpoints
from support.families import FAMILIES
from support.scripted_model import CUE, write_scripted_model
from support.server import HOST, Server, serve
from support.toy_tokenizer import toy_tokenizer

pytestmark = pytest.mark.skipif(DRIVER is None, reason="needs Chromium: scripts/setup.sh --browser")

KEY = "sésame"
SCRIPT = "<script>document.title = 'ran'</script>"
IMAGE = "<img src=x onerror=\"document.title = 'fired'\">"
THOUGHT = "Some <b>markup</b> will do."
PREFIX = "/behind/proxy"
DONE = "[DONE]"


@pytest.fixture(scope="module")
def running_browser() -> Iterator[Browser]:
    with chromium() as browser:
        yield browser


@pytest.fixture
def browser(running_browser) -> Iterator[Browser]:
    yield running_browser
    running_browser.new_tab()  # the page keeps its chat in the old one
    assert running_browser.errors() == []


@pytest.fixture(scope="module")
def moe(tmp_path_factory) -> Iterator[Server]:
    """It has 2 layers of 24 experts, and talks nonsense. Lookups are off, as they would add to the bytes a token."""
    folder = gqa_checkpoints.qwen3_moe().write(tmp_path_factory.mktemp("moe"))
    toy_tokenizer().save_pretrained(folder)
    flags = ("--context-length", 128, "--speculative-algorithm", "NONE", "--allowed-hosts", "listed.test")
    with serve("--model", folder, "--device", "cpu", *flags) as server:
        yield server


class Proxy(ThreadingHTTPServer):
    """Puts a server's page under PREFIX. The test answers for /live and for chats."""

    def __init__(self, server: Server) -> None:
        super().__init__((HOST, 0), ProxyHandler)
        self.behind = server
        self.live = None
        self.chats = []
        self.events = queue.Queue()  # None drops the connection


class ProxyHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.removeprefix(PREFIX) if self.path.startswith(PREFIX) else "/outside-the-prefix"
        reply = self.server.behind.request("GET", path)
        headers = {name: reply.headers[name] for name in ("Content-Type", "Content-Security-Policy")}
        live = self.server.live if path == "/live" else None
        self.answer(reply.status, headers, [json.dumps(live).encode() if live else reply.body])

    def do_POST(self):
        assert self.path == f"{PREFIX}/v1/chat/completions"
        self.server.chats.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        events = iter(lambda: self.server.events.get(timeout=PATIENCE_SECONDS), None)
        lines = (event if event is DONE else json.dumps(event) for event in events)
        self.answer(200, {"Content-Type": "text/event-stream"}, (f"data: {line}\n\n".encode() for line in lines))

    def answer(self, status, headers, pieces):
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in headers.items():
                if value:
                    self.send_header(name, value)
            self.end_headers()
            for piece in pieces:
                self.wfile.write(piece)

    def log_message(self, *_):
        pass


@contextmanager
def page_behind_proxy(browser: Browser, server: Server, live=None) -> Iterator[Proxy]:
    with Proxy(server) as proxy:
        proxy.live = live
        threading.Thread(target=proxy.serve_forever, args=(0.02,)).start()
        try:
            browser.open(f"http://{HOST}:{proxy.server_port}{PREFIX}/")
            yield proxy
        finally:
            proxy.shutdown()


def say(browser: Browser, text: str) -> None:
    """And waits for the reply's end."""
    browser.type("#prompt", text + ENTER)
    eventually(lambda: browser.texts("#send"), ["Send"])


def piece(text: str, field: str = "content") -> dict[str, object]:
    return {"choices": [{"delta": {field: text}}]}


def queue_reply(proxy: Proxy, *events: object) -> None:
    for event in (*events, DONE, None):
        proxy.events.put(event)


def contents(chat: dict[str, list[dict[str, str]]]) -> list[str]:
    return [message["content"] for message in chat["messages"]]


def rows(browser: Browser, card: str) -> list[str]:
    return browser.texts(f"{card} :is(tbody, tfoot) tr")


def test_a_chat_with_a_key_keeps_markup_as_text(browser, tmp_path):
    family = FAMILIES["qwen3"]
    scripts = family.says(THOUGHT, f"**Look:** {SCRIPT} {IMAGE}"), "The cue is in my context."
    text_side = family.write_text_side(write_scripted_model(tmp_path / "model", *scripts), tmp_path / "text")
    with serve(
        "--model", tmp_path / "model", "--tokenizer-path", text_side, "--device", "cpu", "--api-key", KEY
    ) as server:
        url = f"http://{HOST}:{server.port}/"
        browser.open(url)
        eventually(lambda: browser.text("#key-title"), "This server needs its API key")
        browser.type("#key", "wrong" + ENTER)
        eventually(lambda: browser.text("#key-error"), "The server refused that key.")
        browser.type("#key", KEY + ENTER)
        eventually(lambda: browser.text("#status"), "Idle")
        browser.open(url)
        eventually(lambda: browser.text("#status"), "Idle")
        assert browser.run("return [location.href, localStorage.length, document.cookie]") == [url, 0, ""]

        say(browser, SCRIPT)
        assert browser.text(".user") == SCRIPT
        assert browser.text(".markdown") == f"Look: {SCRIPT} {IMAGE}"
        assert browser.text(".markdown strong") == "Look:"
        browser.click("summary")
        assert browser.text(".reasoning") == THOUGHT
        assert browser.run("return document.querySelectorAll('#messages :is(script, img, b)').length") == 0
        assert browser.run("return document.title") == "Tandem"

        say(browser, CUE)
        say(browser, "And now?")
        assert browser.texts(".markdown")[1:] == [scripts[1]] * 2
        browser.click("#new-chat")
        say(browser, "And now?")
        assert browser.texts(".markdown strong") == ["Look:"] * len(browser.texts(".user")) == ["Look:"]

        assert "dense" in browser.text("#hits")
        assert browser.texts("#heat-card") == []
    eventually(lambda: browser.text("#status"), "The server does not answer")


def test_a_chat_changes_the_live_view(browser, moe):
    def pictures():
        return browser.run("return [...document.querySelectorAll('canvas')].map(canvas => canvas.toDataURL())")

    browser.open(f"http://{HOST}:{moe.port}/")
    eventually(lambda: "(dashed)" in browser.text("#floor-note"))
    assert browser.text("#decode-speed") == "–"
    assert browser.text("#heat-shape") == "2 layers down, 24 experts across"
    before = pictures()

    # A random model may end its turn at once.
    while moe.get("/live")["decode"]["steps"] == 0:
        say(browser, "Hello")
    eventually(lambda: "% of " in browser.text("#decode-floor"))
    assert float(browser.text("#decode-speed").replace(",", "")) > 0
    assert [old != new for old, new in zip(before, pictures(), strict=True)] == [True, True]
    assert "6.29 MB a token" in browser.text("#hits")  # 2 layers of 8 picks of 3 BF16 matrices of 256 by 256

    browser.click("#new-chat")
    too_long = "~" * 130
    say(browser, too_long)
    assert "128" in browser.text("#messages .error")
    assert browser.run("return document.getElementById('prompt').value") == too_long


def test_stopping_and_broken_streams(browser, moe):
    with page_behind_proxy(browser, moe) as proxy:
        browser.type("#prompt", "One" + ENTER)
        proxy.events.put(piece("So far"))
        eventually(lambda: browser.text(".markdown"), "So far")
        browser.type("#prompt", ESCAPE)
        eventually(lambda: browser.text(".assistant > .note"), "Stopped")
        proxy.events.put(None)
        eventually(proxy.events.empty)

        for event in (piece("Then"), {"error": {"message": "The engine failed"}}, None, piece("Last"), None):
            proxy.events.put(event)
        say(browser, "Two")
        say(browser, "Three")
        assert browser.texts("#messages .error") == [
            "The engine failed",
            "The connection closed before the reply ended",
        ]
        assert [message["content"] for message in proxy.chats[-1]["messages"]] == [
            "One",
            "So far",
            "Two",
            "Then",
            "Three",
        ]


def test_settings_go_into_the_request_and_empty_ones_do_not(browser, moe):
    with page_behind_proxy(browser, moe) as proxy:
        queue_reply(proxy, piece("Hi"))
        say(browser, "One")
        assert set(proxy.chats[-1]) == {"messages", "stream", "stream_options"}

        browser.click("#show-settings")
        for name, text in {"system": "Be brief.", "temperature": "0", "top_k": "20", "top_p": "7"}.items():
            browser.type(f"[name={name}]", text)
        browser.click("#thinking [value=off]")
        browser.click("#show-settings")
        browser.type("#prompt", "Two" + ENTER)
        assert browser.run("return document.activeElement.name") == "top_p"
        assert len(proxy.chats) == 1

        browser.run("document.activeElement.value = '0.5'")
        browser.reload()
        queue_reply(proxy, piece("Yes"))
        say(browser, "")
        sent = proxy.chats[-1]
        assert (sent["temperature"], sent["top_k"], sent["top_p"], sent["enable_thinking"]) == (0, 20, 0.5, False)
        assert (sent["messages"][0]["role"], contents(sent)) == ("system", ["Be brief.", "One", "Hi", "Two"])


def test_the_server_takes_every_setting(browser, moe):
    browser.open(f"http://{HOST}:{moe.port}/")
    browser.click("#show-settings")
    values = {"system": "a", "temperature": 2, "top_p": 1, "top_k": 400, "min_p": 0, "presence_penalty": -2}
    for name, value in (values | {"max_tokens": 1}).items():
        browser.type(f"[name={name}]", str(value))
    browser.click("#thinking [value=on]")
    say(browser, "Hello")
    assert "1 token ·" in browser.text(".assistant > .note")


def test_a_retry_replaces_the_last_reply_only_if_another_comes(browser, moe):
    def retry(*events):
        queue_reply(proxy, *events)
        browser.click(".message:last-child .retry")
        eventually(lambda: proxy.events.empty() and browser.texts("#send") == ["Send"])
        assert contents(proxy.chats[-1]) == ["One", "First", "Two"]

    with page_behind_proxy(browser, moe) as proxy:
        for question, answer in (("One", "First"), ("Two", "Second")):
            queue_reply(proxy, piece(answer))
            say(browser, question)
        assert browser.texts(".retry") == ["Retry"]
        retry({"error": {"message": "Too busy"}})
        assert browser.texts(".markdown")[:2] == ["First", "Second"]
        retry(piece("Again"))
        assert (browser.texts(".user"), browser.texts(".markdown")) == (["One", "Two"], ["First", "Again"])
        queue_reply(proxy, piece("Third"))
        say(browser, "Three")
        assert contents(proxy.chats[-1]) == ["One", "First", "Two", "Again", "Three"]


def test_replies_and_code_are_copied_also_without_https(browser, moe):
    def pasted(button):
        browser.click(button)
        browser.type("#prompt", PASTE)
        return browser.run("const box = document.getElementById('prompt'); return [box.value, box.value = ''][0]")

    reply = "Use **this**:\n\n```py\nif a < b:\n    é()\n```"
    with page_behind_proxy(browser, moe) as proxy:
        browser.open(f"http://lan.test:{proxy.server_port}{PREFIX}/")
        assert browser.run("return isSecureContext") is False
        queue_reply(proxy, piece(reply))
        say(browser, "How?")
        assert pasted(".actions .copy") == reply
        assert pasted(".markdown .copy") == "if a < b:\n    é()"


def test_a_chat_survives_a_reload_in_the_middle_of_a_reply(browser, moe):
    with page_behind_proxy(browser, moe) as proxy:
        queue_reply(proxy, piece(THOUGHT, "reasoning_content"), piece(IMAGE))
        say(browser, SCRIPT)
        browser.type("#prompt", "Two" + ENTER)
        proxy.events.put(piece("So far"))
        eventually(lambda: browser.texts(".markdown"), [IMAGE, "So far"])
        browser.reload()
        proxy.events.put(None)
        eventually(proxy.events.empty)
        assert (browser.texts(".user"), browser.texts(".markdown")) == ([SCRIPT, "Two"], [IMAGE, "So far"])
        assert browser.run("return document.querySelectorAll('#messages :is(script, img, b)').length") == 0

        queue_reply(proxy, piece("Yes"))
        say(browser, "Three")
        assert contents(proxy.chats[-1]) == [SCRIPT, IMAGE, "Two", "So far", "Three"]
        assert proxy.chats[-1]["messages"][1]["reasoning_content"] == THOUGHT
        browser.click("#new-chat")
        browser.reload()
        assert browser.texts(".message") == []


def test_a_chat_that_the_browser_will_not_store_says_so(browser, moe):
    with page_behind_proxy(browser, moe) as proxy:
        browser.run("Storage.prototype.setItem = () => { throw new DOMException('', 'QuotaExceededError') }")
        queue_reply(proxy, piece("Hi"))
        say(browser, "One")
        assert "a reload loses it" in browser.text("#unsaved")


class Relay(BaseHTTPRequestHandler):
    """A reverse proxy. Like nginx, it sends the server's own address as Host unless it is told to keep the client's."""

    def do_GET(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0)) or None
        headers = {name: value for name, value in self.headers.items() if name != "Host" or self.server.keeps_host}
        reply = self.server.behind.request(self.command, self.path, body, headers)
        ProxyHandler.answer(self, reply.status, {"Content-Type": reply.headers["Content-Type"]}, [reply.body])

    do_POST = do_GET  # noqa: N815
    log_message = ProxyHandler.log_message


@pytest.mark.parametrize(("name", "keeps_host"), [("listed.test", True), ("other.test", False), ("other.test", True)])
def test_the_page_behind_a_reverse_proxy(browser, moe, name, keeps_host):
    with ThreadingHTTPServer((HOST, 0), Relay) as proxy:
        proxy.behind, proxy.keeps_host = moe, keeps_host
        threading.Thread(target=proxy.serve_forever, args=(0.02,)).start()
        try:
            browser.open(f"http://{name}:{proxy.server_port}/")
            if (name, keeps_host) == ("other.test", True):
                assert "--allowed-hosts" in browser.text("body")
            else:
                say(browser, "Hello")
                assert (browser.texts("#messages .error"), len(browser.texts(".markdown"))) == ([], 1)
        finally:
            proxy.shutdown()


def test_another_sites_page_cannot_make_the_server_act(browser, moe):
    browser.open(f"http://other.test:{moe.port}/")  # a refusal, which has no security policy of its own
    before, logged = moe.metrics()["sglang:num_requests_total"], len(moe.log)
    script = """
        for (const server of arguments[0]) {
          await fetch(`${server}/generate`, { method: "POST", mode: "no-cors", body: '{"text": "a"}' }).catch(() => {});
          await fetch(`${server}/flush_cache`, { mode: "no-cors", referrerPolicy: "no-referrer" }).catch(() => {});
        }"""
    browser.run(script, [f"http://{host}:{moe.port}" for host in (HOST, "listed.test")])
    assert moe.metrics()["sglang:num_requests_total"] == before
    assert [moe.log[logged:].count(f"{route}: 403") for route in ("POST /generate", "GET /flush_cache")] == [2, 2]


def test_a_large_model_on_a_gpu(browser, moe):
    def reading(times, picks):
        work = {"steps": 100, "tokens": 200, "seconds": 3.9, "cpu_expert_seconds": 2.4, "between_seconds": 0.1}
        work |= {"expert_bytes": 100e9, "missed_bytes": 30e9, "cpu_bytes": 20e9, "floor_seconds": 2.5}
        work |= {"guesses": 800, "right_guesses": 680}
        slow_start = {"seconds": 100, "missed_bytes": 50e9}
        return moe.get("/live") | {
            "gpu": "H100",
            "memory": [{"name": "experts", "ram": 500e9, "gpu": 60e9}, {"name": "reserve", "ram": 2e9, "gpu": 0}],
            "decode": {name: times * value + slow_start.get(name, 0) for name, value in work.items()},
            "drafts": {"rounds": 30, "checked": 60, "accepted": 45},
            "layers": [{"picks": [0] * 384, "on_gpu": "1" * 384}]
            + [{"picks": picks + [0] * 382, "on_gpu": "01" + "0" * 382}] * 60,
        }

    with page_behind_proxy(browser, moe, reading(1, [0, 0])) as proxy:
        eventually(lambda: browser.text("#hit-rate"), "20%")
        proxy.live = reading(2, [300, 100])
        eventually(lambda: browser.text("#hit-rate"), "70%")
        assert browser.texts("#decode-speed, #decode-floor") == ["50.0", "63% of 80.0"]
        assert [row.split("\t")[1] for row in rows(browser, "#time")] == ["24.0", "15.0", "1.00", "40.0", "25.0"]
        assert rows(browser, "#hits")[1:] == ["Sent over PCIe\t10%\t50.0 MB", "Run on the CPU\t20%\t100 MB"]
        assert browser.texts("#guesses > *") == [
            "Of the picks guessed before attention, 85% were right.",
            "With drafts, a step has given 2.50 tokens. Of those checked, 75% were right.",
        ]
        assert rows(browser, "#memory") == ["Experts\t60.0 GB\t500 GB", "Reserve\t–\t2.00 GB", "Total\t60.0 GB\t502 GB"]
        assert browser.text("#heat-shape") == "61 layers down, 384 experts across"
        browser.type("#heat-map", RIGHT)
        assert "not counted" in browser.text("#heat-cell")
        browser.type("#heat-map", DOWN)
        assert browser.text("#heat-cell") == "Layer 1, expert 1: 25.0% of the layer’s picks, on the GPU"

        browser.devtools("Emulation.setDeviceMetricsOverride", width=340, height=700, deviceScaleFactor=1, mobile=False)
        assert browser.run("return document.documentElement.scrollWidth") <= 340
        browser.devtools("Emulation.clearDeviceMetricsOverride")


def test_pick_counts_wrap_around_and_servers_restart(browser, moe):
    browser.open(f"http://{HOST}:{moe.port}/")
    script = """
        const recent = new (await import("./web/recent.js")).Recent();
        return arguments[0].map(([started, tokens, picks]) => {
          recent.take({ started, decode: { steps: tokens, tokens }, prefill: { tokens: 0 }, layers: [{ picks }] });
          return [...recent.heat[0]];
        });"""
    readings = [(1, 0, [2**32 - 2]), (1, 256, [3]), (2, 1, [7, 1])]
    assert browser.run(script, readings)[1:] == [[(2**31 - 1) + 5], [7, 1]]


RENDER = """
    const [text, step] = arguments;
    const view = new (await import("./web/markdown.js")).MarkdownView();
    const start = performance.now();
    document.getElementById("messages").replaceChildren(view.node);
    for (let end = step; end < text.length + step; end += step) view.show(text.slice(0, end));
    view.node.offsetHeight;
    const milliseconds = performance.now() - start;
    for (const name of ["title", "target", "rel"])
      view.node.querySelectorAll("a").forEach((a) => a.removeAttribute(name));
    return [view.node.innerHTML.slice(0, 1000), milliseconds];"""
MARKDOWN = {
    "__b__ `*d*` ``a`b`` ~~e~~": "<p><strong>b</strong> <code>*d*</code> <code>a`b</code> <del>e</del></p>",
    "*a **b** c* and **d *e***": "<p><em>a <strong>b</strong> c</em> and <strong>d <em>e</em></strong></p>",
    r"snake_case_name, 2*x*y, a * b, \*c\*": "<p>snake_case_name, 2*x*y, a * b, *c*</p>",
    "# T\ntext\n\n---\n> q": "<h3>T</h3><p>text</p><hr><blockquote><p>q</p></blockquote>",
    "```c\n<b>\n\n# *x*\n```\nend": "<pre><code>&lt;b&gt;\n\n# *x*</code></pre><p>end</p>",
    "3. a\n   - b\n\n4. c": '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol>',
    "|a|\n|-:|\n|b\\|c|": '<table><tr><th style="text-align: right;">a</th></tr>'
    '<tr><td style="text-align: right;">b|c</td></tr></table>',
    "[a](https://x.test/b_(c)) http://y.test/z.": '<p><a href="https://x.test/b_(c)">a</a> '
    '<a href="http://y.test/z">http://y.test/z</a>.</p>',
    "![alt](http://x.test/i.png)": '<p><a href="http://x.test/i.png">alt</a></p>',
    "[a](javascript:b()) [c](data:text/html,d) [e](/flush_cache)": "<p>[a](javascript:b()) [c](data:text/html,d) "
    "[e](/flush_cache)</p>",
}


def test_markdown_whole_and_streamed(browser, moe):
    browser.open(f"http://{HOST}:{moe.port}/")
    for text, expected in MARKDOWN.items():
        assert [browser.run(RENDER, text, step)[0] for step in (len(text), 1)] == [expected] * 2


def test_a_model_in_a_loop_does_not_hang_the_page(browser, moe):
    browser.open(f"http://{HOST}:{moe.port}/")
    for unit in ("*a ", "**a** ", "[a](", "` ``", "> ", "- ", "- a\n", "a\n\n", "|-|\n", " ", "http://"):
        text = unit * (29_000 // len(unit)) + "x"  # a longer block is not parsed
        assert browser.run(RENDER, text, len(text))[1] < 3000, unit
