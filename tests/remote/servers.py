"""A web server and a Hub, which fail when they are told to."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
from urllib.parse import unquote, urlsplit


class Site:
    """Each of `faults` spoils one request: a status, "hang up", or "cut", which sends half of the body."""

    def __init__(self):
        self.files = {}
        self.faults = []
        self.requests = []
        self.has_ranges = True
        self.has_versions = True
        self.fault_headers = {}

    def content(self, path):
        """The body, or None, and more headers."""
        return self.files.get(path), {}

    def answer(self, request):
        path = unquote(urlsplit(request.path).path)
        request.rfile.read(int(request.headers.get("Content-Length", 0)))
        self.requests.append((path, request.headers))
        fault = self.faults.pop(0) if self.faults else None
        if fault == "hang up":
            return
        body, headers = self.content(path)
        status = 404 if body is None else 200
        body = body or b""
        if self.has_versions:
            headers["ETag"] = f'"{hashlib.sha1(body).hexdigest()}"'
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))
        if isinstance(fault, int):
            status, body, headers = fault, b"", self.fault_headers
        elif wanted and self.has_ranges:
            status, body = 206, body[int(wanted[1]) : int(wanted[2] or len(body)) + 1]
        request.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            request.send_header(name, value)
        request.end_headers()
        if request.command != "HEAD":
            with contextlib.suppress(ConnectionError):
                request.wfile.write(body[: len(body) // 2] if fault == "cut" else body)


class Hub(Site):
    """One data set, `owner/news`, whose branch is at its last commit."""

    def __init__(self):
        super().__init__()
        self.commits = {}

    def commit(self, files):
        self.commits[f"{len(self.commits) + 1:040x}"] = {"README.md": b"# News\n"} | files

    def content(self, path):
        pattern = r"(?:/api)?/datasets/owner/news(?:/(revision|tree|paths-info|resolve)/(\w+)/?(.*))?"
        found = re.fullmatch(pattern, path)
        if found is None:
            return None, {"X-Error-Code": "RepoNotFound"}
        kind, revision, name = found.groups()
        commit = revision if revision in self.commits else list(self.commits)[-1]
        files = self.commits[commit]
        if kind in ("resolve", "tree") and name:
            missing = {} if name in files else {"X-Error-Code": "EntryNotFound"}
            return files.get(name), {"X-Repo-Commit": commit} | missing
        listing = [{"type": "file", "path": path, "size": len(body), "oid": commit} for path, body in files.items()]
        answer = listing if kind in ("tree", "paths-info") else {"id": "owner/news", "sha": commit}
        return json.dumps(answer).encode(), {}


@contextlib.contextmanager
def serving(site):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            site.answer(self)

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        site.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield site
        finally:
            server.shutdown()
