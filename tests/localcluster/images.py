"""What the operator's container is made of: a built image, or this machine's files in the place of one."""

import json
import os
import re
import shlex
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from localcluster.machine import PROJECT, run

_BASE_PATH = "/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin"
# Not all of /etc, so that no user has a passwd entry.
_SYSTEM = ["/bin", "/lib", "/lib64", "/sbin", "/usr", "/etc/alternatives", "/etc/ld.so.cache", "/etc/ssl"]


@dataclass
class Image:
    entrypoint: list[str]
    env: dict[str, str]
    mounts: dict[str, Path]
    """From a path in the container to its source on this machine."""


def from_installed(program):
    """The Python environment that holds `program`, with the ENV and ENTRYPOINT of the Dockerfile's last stage."""
    stage = (PROJECT / "Dockerfile").read_text().rpartition("\nFROM ")[2].replace("\\\n", " ")
    settings = shlex.split(" ".join(re.findall(r"^ENV (.*)", stage, re.M)).replace("$PATH", _BASE_PATH))
    pythons = [sys.base_prefix, os.path.realpath(sys.base_prefix), sys.prefix, program.parents[1]]
    sources = [PROJECT / folder for folder in ("cli", "crds", "operator", "trainer")]  # for an editable install
    mounts = {str(path): path for path in map(Path, _SYSTEM + pythons + sources) if path.exists()}
    entrypoint = json.loads(re.search(r"^ENTRYPOINT (.*)", stage, re.M)[1])
    return Image(entrypoint, _variables(settings), mounts | {"/opt/slurmtune/bin": program.parent})


@contextmanager
def from_buildah(name):
    buildah = shlex.split(os.getenv("BUILDAH", "buildah"))
    config = json.loads(run(*buildah, "inspect", "--type=image", name))["OCIv1"]["config"]
    container = run(*buildah, "from", "--pull-never", name).strip()
    try:
        root = Path(run(*buildah, "mount", container).strip())
        yield Image(config["Entrypoint"], _variables(config["Env"]), {"/": root})
    finally:
        run(*buildah, "rm", container)


def _variables(settings):
    return dict(setting.split("=", 1) for setting in settings)
