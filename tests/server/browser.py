"""Drives headless Chromium through chromedriver's WebDriver protocol. Standard library only."""

import base64
import http.client
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from support.server import HOST, free_port

DRIVER = shutil.which("chromedriver")
PATIENCE_SECONDS = 30
PASTE = "\ue009v\ue000"  # Ctrl+V
ENTER, ESCAPE, RIGHT, DOWN = "\ue007", "\ue00c", "\ue014", "\ue015"
FLAGS = [
    "--headless",
    "--no-sandbox",  # which does not start as root
    "--disable-dev-shm-usage",
    "--disable-gpu",
    "--no-proxy-server",
    f"--host-resolver-rules=MAP *.test {HOST}, MAP * ~NOTFOUND, EXCLUDE {HOST}",
    "--window-size=1280,900",
]


def eventually(probe: Callable[[], Any], expected: Any = True) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while (seen := probe()) != expected:
        assert time.monotonic() < deadline, f"{seen!r} never became {expected!r}"
        time.sleep(0.02)


class Browser:
    """Get one from `chromium`."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._session = ""
        eventually(self._driver_is_up)
        options = {"goog:chromeOptions": {"args": FLAGS}, "goog:loggingPrefs": {"browser": "SEVERE"}}
        self._session = "/session/" + self.command("/session", capabilities={"alwaysMatch": options})["sessionId"]

    def command(self, path: str, method: str = "POST", **body: Any) -> Any:
        with closing(http.client.HTTPConnection(HOST, self._port, timeout=2 * PATIENCE_SECONDS)) as connection:
            connection.request(method, self._session + path, json.dumps(body) if method == "POST" else None)
            response = connection.getresponse()
            value = json.load(response)["value"]
        assert response.status == 200, value["message"]
        return value

    def open(self, url: str) -> None:
        self.command("/url", url=url)

    def new_tab(self) -> None:
        """In place of the present one."""
        handle = self.command("/window/new", type="tab")["handle"]
        self.command("/window", "DELETE")
        self.command("/window", handle=handle)

    def reload(self) -> None:
        self.command("/refresh")

    def run(self, script: str, *arguments: Any) -> Any:
        """The body of an async function."""
        return self.command("/execute/sync", script=script, args=arguments)

    def texts(self, selector: str) -> list[str]:
        """Of the matching elements that are on show."""
        script = "return [...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility())"
        return self.run(script + ".map(e => e.innerText)", selector)

    def text(self, selector: str) -> str:
        return "".join(self.texts(selector))

    def click(self, selector: str) -> None:
        self.command(f"{self._find(selector)}/click")

    def type(self, selector: str, keys: str) -> None:
        self.command(f"{self._find(selector)}/value", text=keys)

    def errors(self) -> list[str]:
        """Exceptions and breaches of the security policy since the last call."""
        return [entry["message"] for entry in self.command("/se/log", type="browser") if entry["source"] != "network"]

    def devtools(self, name: str, **parameters: Any) -> Any:
        return self.command("/goog/cdp/execute", cmd=name, params=parameters)

    def screenshot(self) -> bytes:
        return base64.b64decode(self.command("/screenshot", "GET"))

    def _find(self, selector: str) -> str:
        [element] = self.command("/element", using="css selector", value=selector).values()
        return f"/element/{element}"

    def _driver_is_up(self) -> bool:
        with suppress(ConnectionError):
            return self.command("/status", "GET")["ready"]
        return False


@contextmanager
def chromium() -> Iterator[Browser]:
    port = free_port()
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
        subprocess.Popen(
            [DRIVER, f"--port={port}", "--silent"], env=os.environ | {"HOME": home, "TMPDIR": home}, process_group=0
        ) as driver,
    ):
        try:
            browser = Browser(port)
            yield browser
            browser.command("", "DELETE")
        finally:
            os.killpg(driver.pid, signal.SIGKILL)
