"""An HTTP server on loopback that serves a dict, and fails on request."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class Web:
    def __init__(self):
        self.files = {}
        # What happens to the next requests: a status, "cut" or "stall".
        self.faults = []
        self.requests = []
        self.authorization = None
        self.stalled, self.released = threading.Event(), threading.Event()
        self.url = None

    def answer(self, path):
        """A status, headers and a body."""
        if path in self.files:
            return 200, {}, self.files[path]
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
        self.revisions = {}
        self.commits = {}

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
            siblings = [{"rfilename": name} for name in self.commits[commit]]
            return 200, {}, json.dumps({"id": "org/net", "sha": commit, "siblings": siblings}).encode()
        if not path.startswith("org/net/resolve/"):
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        revision, _, name = path.removeprefix("org/net/resolve/").partition("/")
        commit = self.revisions[revision]
        if name not in self.commits[commit]:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        body = self.commits[commit][name]
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}, body


@contextlib.contextmanager
def serving(web):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            web.requests.append(self.path)
            fault = web.faults.pop(0) if web.faults else None
            if web.authorization and self.headers["Authorization"] != web.authorization:
                fault = 401
            path = unquote(self.path.partition("?")[0][1:])
            status, headers, body = (fault, {}, b"") if isinstance(fault, int) else web.answer(path)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": str(len(body))}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body[: len(body) // 2] if fault in ("cut", "stall") else body)
            if fault == "stall":
                web.stalled.set()
                web.released.wait()

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        web.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield web
        finally:
            web.released.set()
            server.shutdown()
