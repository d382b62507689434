"""A loopback server that speaks enough of the Hugging Face Hub's protocol for the real clients."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlparse

import yaml

TOKEN = "hf_loopbackTokenForTests"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # name: {"private": bool, "head": commit, "commits": {commit: {path: content}}}
        self.blobs = {}
        self.token = {"role": "write"}  # what TOKEN may do, as whoami gives it
        self.cuts = 0  # this many downloads of weights break off half way
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def files(self, repo):
        return self.repos[repo]["commits"][self.repos[repo]["head"]]

    def commit(self, repo, files):
        state = self.repos[repo]
        files = state["commits"].get(state["head"], {}) | files
        state["head"] = hashlib.sha1(f"{repo}{len(state['commits'])}".encode()).hexdigest()
        state["commits"][state["head"]] = files
        return state["head"]


def object_id(path, content):
    if path.endswith(".safetensors"):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def tree(files, folder, recursive):
    """The files and folders in `folder` of a repository."""
    parents = {str(parent) for file in files for parent in PurePosixPath(file["path"]).parents} - {"."}
    entries = files + [{"type": "directory", "path": parent, "oid": "0" * 40} for parent in sorted(parents)]
    prefix = f"{folder}/" if folder else ""
    below = [entry for entry in entries if entry["path"].startswith(prefix)]
    return [entry for entry in below if recursive or "/" not in entry["path"].removeprefix(prefix)]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send(self, status, body=b"", headers=None, cut=False):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def handle_any(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        known = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if path.startswith("/upload/"):
            hub.blobs[hashlib.sha256(body).hexdigest()] = body
            return self.send(200)
        if path == "/api/validate-yaml":
            card = yaml.safe_load(json.loads(body)["content"].split("---\n")[1])
            valid = card and (card.get("license") != "other" or {"license_name", "license_link"} <= card.keys())
            return self.send(200 if valid else 400, {"errors": [] if valid else [{"message": "invalid metadata"}]})
        if not known and (self.command == "POST" or path == "/api/whoami-v2"):
            return self.send(401, {"error": "Invalid credentials"})
        if path == "/api/whoami-v2":
            return self.send(200, {"name": "owner", "orgs": [{"name": "Team"}], "auth": {"accessToken": hub.token}})
        if path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request['organization']}/{request['name']}"
            if repo in hub.repos:
                return self.send(409, {"url": f"{hub.url}/{repo}"})
            private = request.get("private") or request.get("visibility") == "private"
            hub.repos[repo] = {"private": bool(private), "head": None, "commits": {}}
            hub.commit(repo, {})
            return self.send(200, {"url": f"{hub.url}/{repo}"})
        match = re.fullmatch(r"(?:/api/models|/api/datasets|/datasets)?/([^/]+/[^/]+?)(?:\.git)?(?:/(.*))?", path)
        if not match or match[1] not in hub.repos or (hub.repos[match[1]]["private"] and not known):
            return self.send(404, {}, {"X-Error-Code": "RepoNotFound"})
        return self.in_repo(match[1], (match[2] or "").split("/"), body)

    def in_repo(self, repo, route, body):
        hub, state = self.server, self.server.repos[repo]
        files = hub.files(repo)
        if route[0] == "resolve":
            commit, name = state["head"] if route[1] == "main" else route[1], "/".join(route[2:])
            content = state["commits"].get(commit, {}).get(name)
            if content is None:
                return self.send(404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
            start = int(re.match(r"bytes=(\d+)", self.headers.get("Range", "bytes=0"))[1])
            headers = {"ETag": f'"{object_id(name, content)}"', "X-Repo-Commit": commit}
            if start:
                headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
            cut = self.command == "GET" and name.endswith(".safetensors") and hub.cuts > 0
            hub.cuts -= cut
            return self.send(206 if start else 200, content[start:], headers, cut)
        if route[0] == "preupload":
            modes = [
                {
                    "path": (name := file["path"]),
                    "uploadMode": "lfs" if name.endswith(".safetensors") else "regular",
                    "shouldIgnore": False,
                    "oid": object_id(name, files[name]) if name in files else None,
                }
                for file in json.loads(body)["files"]
            ]
            return self.send(200, {"files": modes})
        if route[:2] == ["info", "lfs"]:
            upload = {"actions": {"upload": {"href": f"{hub.url}/upload/"}}}
            objects = [blob | ({} if blob["oid"] in hub.blobs else upload) for blob in json.loads(body)["objects"]]
            return self.send(200, {"transfer": "basic", "objects": objects})
        if route[0] == "commit":
            values = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] != "header"]
            added = {v["path"]: hub.blobs[v["oid"]] if "oid" in v else base64.b64decode(v["content"]) for v in values}
            commit = hub.commit(repo, added)
            return self.send(200, {"commitOid": commit, "commitUrl": f"{hub.url}/{repo}/commit/{commit}"})
        listing = [{"type": "file", "path": n, "size": len(c), "oid": object_id(n, c)} for n, c in files.items()]
        if route[0] == "paths-info":
            asked = parse_qs(body.decode())["paths"]
            return self.send(200, [file for file in listing if file["path"] in asked])
        if route[0] == "tree":
            return self.send(200, tree(listing, "/".join(route[2:]), "recursive=true" in self.path.lower()))
        siblings = [{"rfilename": name} for name in files]
        return self.send(200, {"id": repo, "sha": state["head"], "private": state["private"], "siblings": siblings})

    do_GET = do_HEAD = do_POST = do_PUT = handle_any
