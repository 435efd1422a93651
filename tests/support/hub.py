"""A stand-in for the Hugging Face Hub on loopback: the real one cannot be made to hold a test's repositories."""

import base64
import hashlib
import json
import os
import re
import tempfile
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

COMMIT = "c0ffee" + "0" * 34
_API = re.compile(r"/api/(?:models|datasets)/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")
_FILE = re.compile(r"(?:/datasets)?/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")
_WRITE = re.compile(r"/api/models/([^/]+/[^/]+)/(auth-check/write|preupload/main|commit/main)")


@dataclass
class Account:
    """Whom a token belongs to."""

    name: str
    role: str = "write"
    orgs: dict[str, str] = field(default_factory=dict)
    """The role in each."""
    scopes: tuple[str, ...] = ()
    """The namespaces and repositories that a fineGrained token may write to."""

    def whoami(self):
        scoped = [{"entity": {"name": name}, "permissions": ["repo.write"]} for name in self.scopes]
        token = {"role": self.role} | ({"fineGrained": {"scoped": scoped}} if self.role == "fineGrained" else {})
        orgs = [{"name": name, "roleInOrg": role} for name, role in self.orgs.items()]
        return {"name": self.name, "orgs": orgs, "auth": {"type": "access_token", "accessToken": token}}

    def may_write(self, repository):
        namespace = repository.partition("/")[0]
        member = namespace == self.name or self.orgs.get(namespace) in ("write", "admin")
        return member and (self.role == "write" or bool({namespace, repository} & set(self.scopes)))


@contextmanager
def serving(handler):
    """Yield the URL of a server on loopback."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def hub_handler(repositories, gated, accounts=None, writes=None):
    """`repositories` maps an id to its files' contents; `gated` maps an id to the token that opens it.

    `accounts` maps a token to its Account. A push changes `repositories`, and adds to the list `writes`:
    ("create", id, visibility) and ("commit", id, message). Every file travels in its commit, none by LFS or Xet.
    """
    writes = [] if writes is None else writes

    class Hub(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            path = unquote(urlsplit(self.path).path)
            if path == "/api/validate-yaml":
                return self.reply({})
            if path in ("/api/whoami-v2", "/api/repos/create") or _WRITE.fullmatch(path):
                return self.answer_account(path, body)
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

        def answer_account(self, path, body):
            account = (accounts or {}).get(self.headers.get("Authorization", "").removeprefix("Bearer "))
            if not account:
                return self.refuse(401, "InvalidCredentials")
            if path == "/api/whoami-v2":
                return self.reply(account.whoami())
            if path == "/api/repos/create":
                return self.create(account, json.loads(body))
            name, verb = _WRITE.fullmatch(path).groups()
            if name not in repositories:
                return self.refuse(404, "RepoNotFound")
            if not account.may_write(name):
                return self.refuse(403, "Forbidden")
            if verb == "preupload/main":
                mode = {"uploadMode": "regular", "shouldIgnore": False}
                return self.reply({"files": [file | mode for file in json.loads(body)["files"]]})
            return self.commit(name, body) if verb == "commit/main" else self.reply({})

        def create(self, account, wanted):
            name = f"{wanted['organization']}/{wanted['name']}"
            if not account.may_write(f"{wanted['organization']}/"):
                return self.refuse(403, "Forbidden")
            status = 409 if name in repositories else 200
            if status == 200:
                repositories[name] = {}
                writes.append(("create", name, wanted.get("visibility")))
            return self.send(status, json.dumps({"url": self.url(name)}).encode())

        def commit(self, name, body):
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "header":
                    writes.append(("commit", name, line["value"]["summary"]))
                elif line["key"] == "deletedFile":
                    del repositories[name][line["value"]["path"]]
                else:
                    repositories[name][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            self.reply({"commitUrl": f"{self.url(name)}/commit/{COMMIT}", "commitOid": COMMIT})

        def url(self, name):
            return f"http://{self.headers['Host']}/{name}"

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


def rate_limited(hub, is_limited, headers):
    """That Hub, which answers 429 with these headers whenever `is_limited()`."""

    class Limited(hub):
        def answer(self):
            if not is_limited():
                return super().answer()
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            return self.send(429, b"{}", **headers)

        do_GET = do_HEAD = do_POST = answer  # noqa: N815

    return Limited


def _entry(item):
    name, content = item
    return {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}


@contextmanager
def pointing_at(handler, token=None):
    """This process's Hub clients talk to that stand-in, as if HF_ENDPOINT had named it when they were imported."""
    with serving(handler) as url, tempfile.TemporaryDirectory() as home:
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_URL_HOSTS": frozenset({"127.0.0.1"}),
            "HF_HUB_CACHE": home,
            "HF_TOKEN_PATH": f"{home}/no-token",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        with patch.multiple(constants, **settings), patch.dict(os.environ, HF_TOKEN=token or ""):
            yield
