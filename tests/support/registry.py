"""A container registry with one image. It holds only links into /usr, so a test mounts that and the jobs' Python."""

import gzip
import hashlib
import io
import json
import platform
import tarfile
from http.server import BaseHTTPRequestHandler

MARKER = "only-in-the-image"
_OCI = "application/vnd.oci.image"


def registry_handler(variables, requests):
    """`variables` are the image's ENV. Each path that is asked for is added to `requests`."""
    blobs, layer = {}, _layer()

    def described(content, kind):
        blobs[name := f"sha256:{hashlib.sha256(content).hexdigest()}"] = content
        return {"mediaType": f"{_OCI}.{kind}", "digest": name, "size": len(content)}

    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "config": {"Env": [f"{name}={value}" for name, value in variables.items()], "Entrypoint": ["/bin/false"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = {"schemaVersion": 2, "mediaType": f"{_OCI}.manifest.v1+json"}
    manifest["config"] = described(json.dumps(config).encode(), "config.v1+json")
    manifest["layers"] = [described(gzip.compress(layer), "layer.v1.tar+gzip")]
    described(content := json.dumps(manifest).encode(), "manifest.v1+json")
    blobs |= {"1": content, "": b"{}"}

    class Registry(BaseHTTPRequestHandler):
        def answer(self):
            requests.append(self.path)
            body = blobs.get(self.path.rpartition("/")[2])
            self.send_response(200 if body else 404)
            self.send_header("Content-Type", manifest["mediaType"])
            self.send_header("Content-Length", str(len(body or b"")))
            self.send_header("Docker-Content-Digest", f"sha256:{hashlib.sha256(body or b'').hexdigest()}")
            self.end_headers()
            if body and self.command == "GET":
                self.wfile.write(body)

        do_GET = do_HEAD = answer  # noqa: N815

        def log_message(self, *_):
            pass

    return Registry


def _layer():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name in ("usr", "etc", "bin", "lib", "lib64", MARKER):
            entry = tarfile.TarInfo(name)
            entry.mode, is_link = 0o755, name.startswith(("bin", "lib"))
            entry.type, entry.linkname = (tarfile.SYMTYPE, f"usr/{name}") if is_link else (tarfile.DIRTYPE, "")
            archive.addfile(entry)
    return buffer.getvalue()
