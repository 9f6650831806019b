"""An HTTP server on loopback that serves a dict, and fails on request."""

import contextlib
import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote


class Web:
    def __init__(self):
        self.files = {}
        # What happens to the next requests: a status, a status with headers, "cut", "cut unnoticed",
        # "stall", "reset", or a function that gives the body to send in place of the right one.
        self.faults = []
        self.requests = []
        # How many bytes of content each GET was answered with.
        self.sent = []
        self.authorization = None
        # The headers that describe a body. A server that has an ETag or a date also serves ranges.
        self.describe = lambda body: {}
        self.heeds_if_range = True
        self.stalled, self.released = threading.Event(), threading.Event()
        self.url = None

    def use_etags(self):
        self.describe = lambda body: {"ETag": f'"{hashlib.sha256(body).hexdigest()}"'}

    def answer(self, path):
        """A status, headers and a body."""
        if path in self.files:
            return 200, self.describe(self.files[path]), self.files[path]
        folder = f"{path.rstrip('/')}/"
        inside = {
            name.removeprefix(folder).partition("/")[0] for name in self.files if name.startswith(folder)
        }
        page = "".join(f'<a href="{name}">{name}</a>' for name in sorted(inside))
        return (200, {"Content-Type": "text/html"}, page.encode()) if inside else (404, {}, b"")


class Hub(Web):
    """As much of the Hugging Face Hub as a download needs, with the one repository org/net."""

    def __init__(self):
        super().__init__()
        self.use_etags()
        self.revisions = {}
        self.commits = {}
        self.is_gated = False
        # How many files a summary, or one page of a listing, names.
        self.page = 1000
        # Further entries of a summary.
        self.info = {}

    def push(self, branch, files):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        self.revisions |= {branch: commit, commit: commit}
        return commit

    def answer(self, path):
        if path.startswith("api/models/org/net/revision/"):
            commit = self.revisions.get(path.removeprefix("api/models/org/net/revision/"))
            if commit is None:
                return 404, {"X-Error-Code": "RevisionNotFound"}, b""
            siblings = [{"rfilename": name} for name in self.commits[commit]][: self.page]
            return (
                200,
                {},
                json.dumps({"id": "org/net", "sha": commit, "siblings": siblings} | self.info).encode(),
            )
        if path.startswith("api/models/org/net/tree/"):
            return self._tree(*path.removeprefix("api/models/org/net/tree/").partition("/")[::2])
        if not path.startswith("org/net/resolve/"):
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        if self.is_gated:
            return 403, {"X-Error-Code": "GatedRepo"}, b""
        revision, _, name = path.removeprefix("org/net/resolve/").partition("/")
        commit = self.revisions[revision]
        if name not in self.commits[commit]:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        body = self.commits[commit][name]
        return 200, {"X-Repo-Commit": commit, **self.describe(body)}, body

    def _tree(self, revision, folder):
        commit = self.revisions[revision]
        target, _, query = self.requests[-1].partition("?")
        asked = {key: value.lower() for key, (value,) in parse_qs(query).items()}
        prefix, start = f"{folder}/" if folder else "", int(asked.get("cursor", 0))
        names = [name for name in self.commits[commit] if name.startswith(prefix)]
        if not names:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        names = [name for name in names if asked["recursive"] == "true" or "/" not in name[len(prefix) :]]
        page = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names[start:][: self.page]]
        more = f'<{self.url}{target}?recursive={asked["recursive"]}&cursor={start + self.page}>; rel="next"'
        return 200, {"Link": more} if names[start + self.page :] else {}, json.dumps(page).encode()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        web = self.server.web
        web.requests.append(self.path)
        fault = web.faults.pop(0) if web.faults else None
        if web.authorization and self.headers["Authorization"] != web.authorization:
            fault = 401
        if fault == "reset":
            return
        status, headers, body = self._answer(web, (fault, {}) if isinstance(fault, int) else fault)
        self.send_response(status)
        length = {} if fault == "cut unnoticed" else {"Content-Length": str(len(body))}
        for name, value in (headers | length).items():
            self.send_header(name, value)
        if self.command == "GET":
            body = fault(body) if callable(fault) else body
            body = body[: len(body) // 2] if fault in ("cut", "cut unnoticed", "stall") else body
            # Before the headers, after which a client may go on without reading the body.
            web.sent.append(len(body))
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(OSError):
                self.wfile.write(body)
        if fault == "cut" and headers:
            # A client drops what it has not read yet when it sees the break.
            time.sleep(0.05)
        if fault == "stall":
            web.stalled.set()
            web.released.wait()

    do_HEAD = do_GET

    def _answer(self, web, fault):
        if isinstance(fault, tuple):
            return *fault, b""
        status, headers, body = web.answer(unquote(self.path.partition("?")[0][1:]))
        tag = headers.get("ETag") or headers.get("Last-Modified")
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not (tag and asked) or (web.heeds_if_range and self.headers.get("If-Range", tag) != tag):
            return status, headers, body
        start = int(asked[1])
        part = body[start : int(asked[2] or len(body)) + 1]
        span = {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(body)}"}
        return (206, headers | span, part) if part else (416, {}, b"")

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(web):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.web, web.url = web, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield web
        finally:
            web.released.set()
            server.shutdown()
