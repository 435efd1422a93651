"""The job script, and the trainer's source that prepare carries in it."""

import base64
import hashlib
import io
import zipfile
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable

_PACKAGES = ("slurmtune_api", "slurmtune_trainer")


@cache
def script(*, with_source: bool) -> str:
    template = files("slurmtune_trainer").joinpath("launcher", "job.sh").read_text(encoding="utf-8")
    return template.replace("@SOURCE@", base64.b64encode(_archive()).decode() if with_source else "")


@cache
def code_digest() -> str:
    return hashlib.sha256(_archive()).hexdigest()[:16]


@cache
def _archive() -> bytes:
    """A zip file that Python imports from. Its entries carry no dates, so equal source gives equal bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for package in _PACKAGES:
            for name, content in _sources(files(package), package):
                archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _sources(folder: Traversable, prefix: str) -> Iterator[tuple[str, bytes]]:
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.is_dir():
            yield from _sources(entry, f"{prefix}/{entry.name}")
        elif entry.name.endswith((".py", ".jinja", ".txt")):
            yield f"{prefix}/{entry.name}", entry.read_bytes()
