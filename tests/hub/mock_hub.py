"""A hub on loopback for one repository. It lists files in pages, and sends their bytes through a redirect."""

import hashlib
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from support.server import HOST

REPO = "org/model-GGUF"
PAGE_ENTRIES = 3


class MockHub(ThreadingHTTPServer):
    def __init__(self, files: dict[str, bytes]) -> None:
        super().__init__((HOST, 0), _Handler)
        self.url = f"http://{HOST}:{self.server_port}"
        self.storage_url = f"http://localhost:{self.server_port}"  # another origin, as the real one's is
        self.files = files
        self.commit = "a" * 40  # of main, which is the only one that it has
        self.lists_files = True
        self.requests = 0
        self.sent: dict[str, int] = {}  # bytes of each file


class _Handler(BaseHTTPRequestHandler):
    server: MockHub

    def do_GET(self) -> None:
        hub, url = self.server, urlsplit(self.path)
        hub.requests += 1
        if url.path.startswith(f"/api/models/{REPO}/tree/") and hub.lists_files:
            self._list(url.path, int(parse_qs(url.query).get("cursor", ["0"])[0]))
        elif url.path.startswith(f"/{REPO}/resolve/"):
            self._resolve(*url.path.removeprefix(f"/{REPO}/resolve/").split("/", 1))
        elif url.path.startswith("/storage/"):
            self._send(url.path.removeprefix("/storage/"))
        else:
            self._answer(403, {})

    def do_HEAD(self) -> None:
        self.do_GET()

    def _list(self, path: str, first: int) -> None:
        files = self.server.files
        folders = sorted({name.rpartition("/")[0] for name in files} - {""})
        entries = [{"type": "directory", "oid": "0" * 40, "size": 0, "path": name} for name in folders]
        entries += [{"type": "file", "oid": "0" * 40, "size": len(files[name]), "path": name} for name in sorted(files)]
        end = first + PAGE_ENTRIES
        link = {"Link": f'<{self.server.url}{path}?recursive=true&cursor={end}>; rel="next"'}
        self._answer(200, link if end < len(entries) else {}, json.dumps(entries[first:end]).encode())

    def _resolve(self, revision: str, name: str) -> None:
        hub = self.server
        if revision not in ("main", hub.commit):
            self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif name not in hub.files:
            self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": hub.commit})
        else:
            identity = {
                "X-Repo-Commit": hub.commit,
                "X-Linked-ETag": f'"{hashlib.sha256(hub.files[name]).hexdigest()}"',
            }
            self._answer(
                302, identity | {"X-Linked-Size": len(hub.files[name]), "Location": f"{hub.storage_url}/storage/{name}"}
            )

    def _send(self, name: str) -> None:
        content = self.server.files[name]
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        part = content[int(first) : int(last or len(content)) + 1]
        if self.command == "GET":
            self.server.sent[name] = self.server.sent.get(name, 0) + len(part)
        extent = {"Content-Range": f"bytes {first}-{int(first) + len(part) - 1}/{len(content)}"}
        self._answer(*((206, extent) if "Range" in self.headers else (200, {})), part)

    def _answer(self, status: int, headers: dict[str, object], body: bytes = b"") -> None:
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def mock_hub(files: dict[str, bytes]) -> Iterator[MockHub]:
    with MockHub(files) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.02,)).start()
        try:
            yield hub
        finally:
            hub.shutdown()
