"""A local server with the hub's routes for one model, whose branches a test can move."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


@contextmanager
def stand_in_hub(model, commits, host="127.0.0.1", *, gated=False, cut=()):
    """`commits` has a folder for each hash. Yields the URL, and the mapping of branch to hash.

    A `gated` model gives its files only to the token `granted`. Files in `cut` never arrive.
    """
    branches = {}
    route = re.compile(rf"(?:/api/models)?/{model}(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if not (found := route.fullmatch(unquote(self.path.partition("?")[0]))):
                return self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
            kind, revision, name = found.groups()
            commit = branches.get(revision or "main", revision)
            if commit not in commits:
                return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
            paths = [path for path in commits[commit].rglob("*") if path.is_file()]
            files = {str(path.relative_to(commits[commit])): path.read_bytes() for path in paths}
            hashes = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
            headers = {"X-Repo-Commit": commit}
            if kind == "resolve" and gated and self.headers["Authorization"] != "Bearer granted":
                return self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
            if kind == "resolve" and name not in files:
                return self.reply(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
            if kind == "resolve":
                return self.reply(200, files[name], headers | {"ETag": hashes[name]}, name in cut)
            about = {"id": model, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
            tree = [
                {"type": "file", "path": n, "size": len(files[n]), "oid": hashes[n]} for n in files
            ]
            return self.reply(200, json.dumps(tree if kind == "tree" else about).encode(), headers)

        def do_HEAD(self):
            self.do_GET()

        def reply(self, status, body, headers, is_cut=False):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET" and not is_cut:
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((host, 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever)
        thread.start()
        try:
            yield f"http://{host}:{server.server_port}", branches
        finally:
            server.shutdown()
            thread.join()
