"""A stand-in for the Hugging Face Hub on loopback: the real one cannot be made to hold a test's repositories."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34
_API = re.compile(r"/api/(?:models|datasets)/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")
_FILE = re.compile(r"(?:/datasets)?/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")


def hub_handler(repositories, gated):
    """`repositories` maps an id to its files' contents; `gated` maps an id to the token that opens it."""

    class Hub(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            path = unquote(urlsplit(self.path).path)
            route = _API.fullmatch(path) or _FILE.fullmatch(path)
            if not route or route[1] not in repositories:
                return self.refuse(401, "RepoNotFound")
            name, verb, revision, inside = route.groups()
            files = repositories[name]
            if revision not in (None, "main", COMMIT):
                return self.refuse(404, "RevisionNotFound")
            if verb in (None, "revision"):
                return self.reply({"id": name, "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]})
            if verb in ("tree", "paths-info"):
                return self.refuse(404, "EntryNotFound") if inside else self.reply(list(map(_entry, files.items())))
            if name in gated and self.headers.get("Authorization") != f"Bearer {gated[name]}":
                return self.refuse(401, "GatedRepo")
            if inside not in files:
                return self.refuse(404, "EntryNotFound")
            return self.send(200, files[inside], ETag=f'"{hashlib.sha1(files[inside]).hexdigest()}"')

        do_GET = do_HEAD = do_POST = answer  # noqa: N815

        def reply(self, value):
            self.send(200, json.dumps(value).encode())

        def refuse(self, status, code):
            self.send(status, b"{}", **{"X-Error-Code": code})

        def send(self, status, body, **headers):
            self.send_response(status)
            for header, value in {"X-Repo-Commit": COMMIT, "Content-Length": len(body), **headers}.items():
                self.send_header(header, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    return Hub


def _entry(item):
    name, content = item
    return {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
