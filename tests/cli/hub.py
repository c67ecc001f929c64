"""A stand-in for the Hugging Face hub on loopback, with as much of its API and of Git LFS as an upload uses."""

import base64
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_of_the_stand_in"


@dataclass
class Repo:
    private: bool
    files: dict = field(default_factory=dict)


class Hub(ThreadingHTTPServer):
    """The token is that of the user `me`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.repos, self._blobs = f"http://127.0.0.1:{self.server_port}", {}, {}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def answer(self, path, body, authorization):
        if path.startswith("/blobs/"):
            self._blobs[path.removeprefix("/blobs/")] = body
            return 200, {}
        if authorization != f"Bearer {TOKEN}":
            return 401, {"error": "Invalid credentials"}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            return self._create(json.loads(body))
        if path.endswith(".git/info/lfs/objects/batch"):
            wanted = json.loads(body)["objects"]
            objects = [one | {"actions": {"upload": {"href": f"{self.url}/blobs/{one['oid']}"}}} for one in wanted]
            return 200, {"transfer": "basic", "objects": objects}
        if (
            not (found := re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(\w+)/main)?", path))
            or found[1] not in self.repos
        ):
            return 404, {"error": "Not found"}
        repo = self.repos[name := found[1]]
        match found[2]:
            case "tree":
                return 200, [{"type": "file", "path": file, "size": 1, "oid": "0"} for file in repo.files]
            case "preupload":
                modes = {
                    one["path"]: "lfs" if ".safet" in one["path"] else "regular" for one in json.loads(body)["files"]
                }
                return 200, {"files": [{"path": f, "uploadMode": m, "shouldIgnore": False} for f, m in modes.items()]}
            case "commit":
                self._commit(repo, map(json.loads, body.splitlines()))
                return 200, {"commitUrl": f"{self.url}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40}
        return 200, {"id": name, "private": repo.private}

    def _create(self, asked):
        name = f"{asked['organization'] or 'me'}/{asked['name']}"
        if not name.startswith("me/"):
            return 403, {"error": "You may not write there"}
        status = 409 if name in self.repos else 200
        self.repos.setdefault(name, Repo(asked.get("private", asked.get("visibility") == "private")))
        return status, {"url": f"{self.url}/{name}"}

    def _commit(self, repo, operations):
        for kind, value in ((one["key"], one["value"]) for one in operations):
            if kind == "deletedFile":
                del repo.files[value["path"]]
            elif kind != "header":
                repo.files[value["path"]] = (
                    base64.b64decode(value["content"]) if kind == "file" else self._blobs[value["oid"]]
                )


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = self.server.answer(self.path.partition("?")[0], body, self.headers["Authorization"])
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass
