"""Enough of the Hugging Face Hub to download from, on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

REPOSITORY, COMMIT = "test/tiny", "c" * 40


class StandInHub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.requests = folder, []
        self.failures = {}  # the end of a path: the status to answer with
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()

    def downloads(self):
        return {path.rpartition("/")[2] for method, path in self.requests if method == "GET" and "/resolve/" in path}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append((self.command, path))
        files = {file.name: file.read_bytes() for file in hub.folder.iterdir()}
        digests = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        name = path.rpartition("/")[2]
        if status := next((status for end, status in hub.failures.items() if path.endswith(end)), None):
            self.answer(status)
        elif REPOSITORY not in path:
            self.answer(404, headers={"X-Error-Code": "RepoNotFound"})
        elif "/revision/" in path and name not in ("main", COMMIT):
            self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        elif "/tree/" in path:
            listing = [{"type": "file", "path": name, "size": len(files[name]), "oid": digests[name]} for name in files]
            self.answer(200, json.dumps(listing).encode())
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            self.answer(200, json.dumps({"id": REPOSITORY, "sha": COMMIT, "siblings": siblings}).encode())
        elif name in files:
            self.answer(200, files[name], {"ETag": f'"{digests[name]}"', "X-Repo-Commit": COMMIT})
        else:
            self.answer(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})

    do_HEAD = do_GET

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
