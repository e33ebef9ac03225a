"""A stand-in for the Hugging Face Hub, and for its storage on a second port."""

import base64
import hashlib
import json
import re
import time
import uuid
from collections import Counter
from urllib.parse import parse_qs, unquote, urlsplit

from tests.servers.base import Server

TOKEN = "hf_dummytoken"
PAGE = 10
LARGE = (".tar", ".idx", ".mesh", ".gz", ".mkv", ".mp4", ".zst")


class Hub(Server):
    def __init__(self):
        super().__init__(self.route)
        self.storage = Server(self.serve_signed)
        self.heads, self.commits, self.blobs, self.private = {}, {}, {}, {}
        self.history, self.resolved = [], Counter()
        self.signed = {}
        self.tokens_at_storage = 0
        self.url_seconds, self.ties_ranges = 3600, False
        self.refusal = lambda request: None
        """May return (status, headers) for a request to the Hub."""

    def __exit__(self, *_):
        self.storage.__exit__()
        super().__exit__()

    def publish(self, repo, folder):
        self.commit(
            repo,
            {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()},
        )
        return f"hf://datasets/{repo}"

    def files(self, repo):
        return self.commits[self.heads[repo]]

    def commit(self, repo, files):
        self.heads[repo] = sha = hashlib.sha1(uuid.uuid4().bytes).hexdigest()
        self.commits[sha] = files
        return sha

    def route(self, request):
        def send(value, headers=()):
            request.reply(200, json.dumps(value).encode(), headers)

        def fail(status, code):
            request.reply(status, headers={"X-Error-Code": code})

        url = urlsplit(request.path)
        if refusal := self.refusal(request):
            return request.reply(refusal[0], headers=refusal[1])
        if url.path == "/api/validate-yaml":
            return send({})
        if url.path == "/api/repos/create":
            asked = json.loads(request.body)
            repo = f"{asked['organization']}/{asked['name']}"
            if repo not in self.heads:
                self.private[repo] = asked.get("private") or asked.get("visibility") == "private"
                self.commit(repo, {".gitattributes": b"*.tar filter=lfs"})
            return send({"url": f"{self.url}/datasets/{repo}"})
        repo, action, revision, path = re.fullmatch(
            r"(?:/api)?/datasets/([^/]+/[^/]+?)(?:\.git)?(?:/([^/]+)/([^/]+)/?(.*))?", url.path
        ).groups()
        if repo not in self.heads or (
            self.private.get(repo) and request.headers["Authorization"] != f"Bearer {TOKEN}"
        ):
            return fail(401, "RepoNotFound")
        if action == "info":
            upload = {"href": f"{self.storage.url}/upload?Signature=secret"}
            return send(
                {
                    "objects": [
                        o | {"actions": {"upload": upload}}
                        for o in json.loads(request.body)["objects"]
                    ]
                }
            )
        sha = self.heads[repo] if revision in (None, "main") else revision
        if sha not in self.commits:
            return fail(404, "RevisionNotFound")
        files, path = self.commits[sha], unquote(path or "")

        if action in (None, "revision"):
            return send({"id": repo, "sha": sha})
        if action == "tree":
            below = sorted(name for name in files if not path or name.startswith(f"{path}/"))
            if path and not below:
                return fail(404, "EntryNotFound")
            start = int(parse_qs(url.query).get("cursor", [0])[0])
            more = {"Link": f'<{self.url}{url.path}?cursor={start + PAGE}>; rel="next"'}
            page = [
                {"type": "file", "path": n, "size": len(files[n]), "oid": blob_id(files[n])}
                for n in below[start:][:PAGE]
            ]
            return send(page, more if start + PAGE < len(below) else {})
        if action == "preupload":
            names = [file["path"] for file in json.loads(request.body)["files"]]
            return send(
                {
                    "files": [
                        {
                            "path": n,
                            "uploadMode": "lfs" if n.endswith(LARGE) else "regular",
                            "shouldIgnore": False,
                        }
                        for n in names
                    ]
                }
            )
        if action == "commit":
            return self.apply(request, repo, dict(files))
        if path not in files:
            return fail(404, "EntryNotFound")
        self.resolved[path] += 1
        if not path.endswith(LARGE):
            return send_range(request, files[path])
        signature = uuid.uuid4().hex
        bound = (
            (request.headers["Range"] or "none") if self.ties_ranges else request.headers["Range"]
        )
        self.signed[signature] = files[path], time.time() + self.url_seconds, bound
        expires = int(time.time() + self.url_seconds)
        location = f"{self.storage.url}/blob?Expires={expires}&Signature={signature}"
        return request.reply(302, headers={"Location": location, "X-Repo-Commit": sha})

    def apply(self, request, repo, files):
        changed = []
        for line in map(json.loads, request.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "deletedFile":
                if files.pop(value["path"], None) is None:
                    return request.reply(404, headers={"X-Error-Code": "EntryNotFound"})
            elif kind != "header":
                files[value["path"]] = (
                    base64.b64decode(value["content"])
                    if kind == "file"
                    else self.blobs[value["oid"]]
                )
                changed.append(value["path"])
        self.history.append(changed)
        sha = self.commit(repo, files)
        return request.reply(
            200,
            json.dumps(
                {"commitUrl": f"{self.url}/datasets/{repo}/commit/{sha}", "commitOid": sha}
            ).encode(),
        )

    def serve_signed(self, request):
        self.tokens_at_storage += "Authorization" in request.headers
        if request.command == "PUT":
            self.blobs[hashlib.sha256(request.body).hexdigest()] = request.body
            return request.reply(200)
        data, expiry, bound = self.signed.get(request.path.rpartition("=")[2], (b"", 0, None))
        if time.time() > expiry:
            return request.reply(403, b"Expired")
        if bound and bound != (request.headers["Range"] or "none"):
            return request.reply(403, b"Auth failed: invalid range")
        return send_range(request, data)


def blob_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def send_range(request, data):
    if not request.headers["Range"]:
        return request.reply(200, data)
    first, last = map(int, re.findall(r"\d+", request.headers["Range"]))
    if first >= len(data):
        return request.reply(416)
    last = min(last, len(data) - 1)
    return request.reply(
        206, data[first : last + 1], {"Content-Range": f"bytes {first}-{last}/{len(data)}"}
    )
