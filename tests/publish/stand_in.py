"""As much of the Hub's protocol as the real client needs to push and to pull, on loopback."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse


class Hub(ThreadingHTTPServer):
    """`fault(kind)` may return a status to answer with, or block. Kinds: create, access, upload, commit."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.blobs, self.commits = {}, {}, []
        self.fault = lambda kind: None
        self.closing = threading.Event()

    def handle_error(self, request, client_address):
        """Clients that give up on a stalled request are part of the tests."""


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def handle_any(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        kind = (
            "create"
            if path.endswith("/create")
            else "upload"
            if self.command == "PUT"
            else "commit"
            if "/commit/" in path
            else None
        )
        kind = "access" if "/auth-check" in path else kind
        if kind and (status := hub.fault(kind)):
            return self.answer({"error": "The stand-in refuses."}, status)
        revision = hashlib.sha1(str(len(hub.commits)).encode()).hexdigest()
        if kind == "create":
            return self.answer({"url": f"{hub.url}/owner/{json.loads(body)['name']}"})
        if kind == "upload":
            hub.blobs[path.rpartition("/")[2]] = body
        elif kind == "commit":
            self.commit(list(map(json.loads, body.splitlines())))
            return self.answer({"commitUrl": f"{hub.url}/owner/model/commit/{revision}", "commitOid": revision})
        elif "/preupload/" in path:
            large = re.compile(r".*\.(safetensors|pt|pth|png)")
            modes = [
                {
                    "path": one["path"],
                    "uploadMode": "lfs" if large.match(one["path"]) else "regular",
                    "shouldIgnore": False,
                }
                for one in json.loads(body)["files"]
            ]
            return self.answer({"files": modes})
        elif path.endswith("/objects/batch"):
            objects = [
                one | {"actions": {"upload": {"href": f"{hub.url}/lfs/{one['oid']}"}}}
                for one in json.loads(body)["objects"]
            ]
            return self.answer({"transfer": "basic", "objects": objects})
        elif "/tree/" in path:
            return self.answer(
                [
                    {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                    for name, data in hub.files.items()
                ]
            )
        elif "/resolve/" in path:
            data = hub.files.get(path.split("/", 5)[5])
            if data is None:
                return self.answer({}, 404, X_Error_Code="EntryNotFound")
            return self.answer(data, ETag=f'"{hashlib.sha1(data).hexdigest()}"', X_Repo_Commit=revision)
        elif path.startswith("/api/models/"):
            return self.answer(
                {"id": "owner/model", "sha": revision, "siblings": [{"rfilename": name} for name in hub.files]}
            )
        return self.answer({})

    def commit(self, lines):
        hub = self.server
        for key, value in ((line["key"], line["value"]) for line in lines):
            if key == "header":
                hub.commits.append(value["summary"])
            elif key == "deletedFile":
                del hub.files[value["path"]]
            else:
                hub.files[value["path"]] = (
                    hub.blobs[value["oid"]] if key == "lfsFile" else base64.b64decode(value["content"])
                )

    do_GET = do_HEAD = do_POST = do_PUT = handle_any
