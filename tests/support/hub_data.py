"""A stand-in for the hub's server, on loopback, whose one data set is a folder. The client is the real one."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

REPO = "someone/data"
URL = f"hf://datasets/{REPO}"
COMMIT = "c" * 40


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self):
        path, root = unquote(urlsplit(self.path).path), self.server.root
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, path))
        if self.server.refuses:
            return self.send({"error": "Forbidden"}, 403)
        if path.endswith("/validate-yaml"):
            return self.send({})
        if path.endswith("/repos/create"):
            return self.send({"url": f"{self.server.url}/datasets/{REPO}"})
        found = re.fullmatch(rf"(?:/api)?/datasets/{REPO}(?:/([a-z-]+)/[^/]+/?(.*))?", path)
        if not found or not root.exists():
            return self.send({}, 404, {"X-Error-Code": "RepoNotFound"})
        action, name = found[1], found[2] or ""
        if action in (None, "revision"):
            files = [file.relative_to(root).as_posix() for file in root.rglob("*") if file.is_file()]
            return self.send({"id": REPO, "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]})
        if action == "paths-info":
            names = parse_qs(body.decode())["paths"]
            return self.send([self.describe(root / name) for name in names if (root / name).exists()])
        if action == "preupload":
            files = json.loads(body)["files"]
            return self.send({"files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in files]})
        if action == "commit":
            return self.commit(body)
        if action == "tree" and (root / name).is_dir():
            members = (root / name).rglob("*") if "recursive=true" in self.path.lower() else (root / name).iterdir()
            return self.send([self.describe(member) for member in sorted(members)])
        if action == "resolve" and (root / name).is_file():
            return self.download(root / name)
        return self.send({}, 404, {"X-Error-Code": "EntryNotFound"})

    def describe(self, path):
        content = path.read_bytes() if path.is_file() else b""
        return {
            "type": "file" if path.is_file() else "directory",
            "path": path.relative_to(self.server.root).as_posix(),
            "size": len(content),
            "oid": hashlib.sha1(content).hexdigest(),
        }

    def download(self, path):
        content, headers = path.read_bytes(), {"ETag": self.describe(path)["oid"], "X-Repo-Commit": COMMIT}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.send(content[int(span[1]) : int(span[2]) + 1], 206, headers)
        return self.send(content, 200, headers)

    def commit(self, body):
        for line in map(json.loads, body.splitlines()):
            target = self.server.root / line["value"].get("path", "")
            if line["key"] == "file":
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(base64.b64decode(line["value"]["content"]))
            elif line["key"] == "deletedFile":
                target.unlink()
        self.send({"commitUrl": f"{self.server.url}/datasets/{REPO}/commit/{COMMIT}", "commitOid": COMMIT})

    def send(self, content, status=200, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response_only(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content if self.command != "HEAD" else b"")

    do_GET = do_HEAD = do_POST = answer


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def downloads(self):
        return [path.split("/", 6)[6] for method, path in self.requests if method == "GET" and "/resolve/" in path]


@contextmanager
def hub_of(root):
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.root, server.requests, server.refuses = root, [], False
        server.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
