"""The managed runtime: the locked packages, installed once on shared storage. Run as a module, it is prepare's task."""

import hashlib
import json
import os
import platform
import subprocess
import sys
import time
import uuid
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

from slurmtune_api.exits import Exit
from slurmtune_trainer.errors import InputError, StageError, is_disk_full
from slurmtune_trainer.files import in_turn, remove
from slurmtune_trainer.launcher.channel import Message
from slurmtune_trainer.launcher.rank import conclude, tell
from slurmtune_trainer.launcher.venv_manifest import is_whole, write_manifest

_ON_THE_INDEX = "13.0"  # the build that has no suffix
_TORCH_WHEELS = "https://download.pytorch.org/whl/{}/torch/"
_ABANDONED_AFTER_SECONDS = 6 * 3600
_TEMPORARY = "tmp"  # only an environment that is being built has this folder
_NO_VENV = "The nodes' Python needs its venv module. Install python3-venv there."


def locked() -> list[str]:
    lines = files("slurmtune_trainer.launcher").joinpath("requirements.txt").read_text(encoding="utf-8").splitlines()
    return [line for line in lines if not line.lstrip().startswith("#")]


def link_of(cache: str, managed: Message) -> Path:
    return link_for(cache, [locked(), managed["cuda"]])


def link_for(cache: str, contents: list[object]) -> Path:
    """It appears once the environment is whole. One that was moved would break, so it is built under another name."""
    identity = [*contents, os.path.realpath(sys.executable), sys.version_info[:2], platform.machine()]
    return Path(cache, "environments", hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16])


def ensure(link: Path, fill: Callable[[Path], None]) -> None:
    """An environment that is not whole is built anew beside it. Its folder stays, as a running job may use it."""
    with in_turn(link):
        if is_whole(link):
            return
        for unfinished in link.parent.glob(f"{link.name}-*/{_TEMPORARY}"):
            if time.time() - unfinished.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                remove(unfinished.parent)
        folder = link.with_name(f"{link.name}-{uuid.uuid4().hex[:8]}")
        try:
            fill(folder)
            write_manifest(folder)
            if not is_whole(link):  # on storage with no locks, another job may have been quicker
                (draft := folder / "link").symlink_to(folder.name)
                draft.replace(link)
        finally:
            if link.resolve() != folder.resolve():
                remove(folder)


def build(folder: Path, managed: Message) -> None:
    torch, others = next(line for line in locked() if line.startswith("torch==")), folder / "requirements.txt"
    folder.mkdir(parents=True)
    others.write_text("\n".join(line for line in locked() if line != torch), encoding="utf-8")
    install([["--no-deps", *_torch_arguments(torch, managed)], ["--requirement", str(others), "torch"]], folder)


def install(rounds: list[list[str]], folder: Path) -> None:
    """With pip, since a site's index, proxy and certificates are set for it."""
    if not find_spec("ensurepip"):
        raise InputError("PackageMissing", _NO_VENV)
    print(f"Building the environment {folder}", flush=True)
    _run([sys.executable, "-m", "venv", str(folder)], _NO_VENV)
    (temporary := folder / _TEMPORARY).mkdir()  # a node's own is often too small for CUDA's libraries
    # Python compiles what it imports. That is a small part, and compiling all would take longer than installing.
    pip = [str(folder / "bin/python"), "-m", "pip", "install", "--no-compile", "--no-cache-dir", "--progress-bar=off"]
    advice = "Set the site's index or proxy in pip.conf or in the profile's env, or use another runtime."
    for arguments in rounds:
        _run([*pip, *arguments], advice, TMPDIR=str(temporary))
    remove(temporary)


def _torch_arguments(pin: str, managed: Message) -> list[str]:
    cuda, wheels = managed["cuda"], managed.get("torchWheels")
    if cuda == _ON_THE_INDEX:
        return [pin.replace("==", "==="), *([f"--find-links={wheels}"] if wheels else [])]
    build = "cpu" if cuda == "cpu" else f"cu{cuda.replace('.', '')}"
    return [f"{pin}+{build}", f"--find-links={wheels or _TORCH_WHEELS.format(build)}"]


def _run(command: list[str], advice: str, **variables: str) -> None:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(done.stdout, flush=True)
    if is_disk_full(RuntimeError(done.stdout)):
        raise StageError(Exit.DISK_FULL, "The environment does not fit in storage.cache. It needs about 8 GiB.")
    if done.returncode:
        cause = ([line for line in done.stdout.splitlines() if line.lower().startswith("error")] or ["See the log"])[-1]
        message = f"The environment could not be built. {cause.removeprefix('ERROR: ').rstrip('.')}. {advice}"
        raise StageError(Exit.CRASHED, message, reason="EnvironmentFailed")


def _build_and_prepare() -> None:
    order = json.loads(os.environ["SLURMTUNE_ORDER"])
    link = link_of(order["cache"], order["runtime"]["managed"])
    if not is_whole(link):
        tell({"report": {"progress": {"activity": "building the environment, which later runs will share"}}})
        ensure(link, partial(build, managed=order["runtime"]["managed"]))
    os.execv(link / "bin/python", [str(link / "bin/python"), "-m", "slurmtune_trainer.task"])


if __name__ == "__main__":
    conclude(_build_and_prepare)
