"""The managed runtime: a venv of the locked packages, built once on shared storage. As a script, it starts prepare.

A run with benchmarks gets a second, small venv, which has lm-eval's packages and finds all others in the first.
"""

import csv
import hashlib
import json
import os
import platform
import subprocess
import sys
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

from slurmtune_api.exits import Exit
from slurmtune_trainer.core.errors import InputError, StageError, is_disk_full
from slurmtune_trainer.core.files import PARTIAL, file_lock, remove, write_text
from slurmtune_trainer.core.offline import IF_NO_NETWORK, not_fetched, offline_copies
from slurmtune_trainer.launcher.channel import Message
from slurmtune_trainer.launcher.rank import notify_launcher, run_and_exit

_MANIFEST = "slurmtune-manifest.json"
_THREADS = 16  # on a network file system, the time goes to round trips
_PYPI_CUDA = "13.0"  # the CUDA version of PyPI's torch wheel, which has no +cu suffix
_TORCH_WHEELS = "https://download.pytorch.org/whl/{}/torch/"
_ABANDONED_AFTER_SECONDS = 6 * 3600
TEMPORARY = "tmp"  # only an environment that is being built has this folder
BENCHMARKS_LOCK = "requirements-benchmarks.txt"  # only what lm-eval adds
_NO_VENV = "The nodes' Python needs its venv module. Install python3-venv there."


def write_manifest(environment: Path) -> None:
    """Lists the venv's files and sizes. Bytecode is left out, since Python rewrites it as it runs."""
    folders = {}
    for folder, _, names in os.walk(environment):
        kept = [name for name in names if name != _MANIFEST and not name.startswith((PARTIAL, ".nfs"))]
        if kept and not folder.endswith("__pycache__"):
            sizes = {name: Path(folder, name).lstat().st_size for name in kept}
            folders[os.path.relpath(folder, environment)] = sizes
    write_text(environment / _MANIFEST, json.dumps({"format": 1, "folders": folders}))


def is_intact(environment: Path, *, check_sizes: bool = True) -> bool:
    """A purge of scratch storage deletes files and leaves folders. Without sizes, this only lists each folder."""

    def has_its_files(folder: str) -> bool:
        path, sizes = environment / folder, folders[folder]
        if check_sizes:
            return all((path / name).lstat().st_size == size for name, size in sizes.items())
        return set(sizes) <= set(os.listdir(path))  # noqa: PTH208 (names, not paths)

    try:
        if not (environment / _MANIFEST).exists() and _matches_pip_records(environment):
            with suppress(OSError):  # an earlier release built it, and perhaps another user
                write_manifest(environment)
            return True
        folders = json.loads((environment / _MANIFEST).read_bytes())["folders"]
        with ThreadPoolExecutor(_THREADS) as pool:
            return all(pool.map(has_its_files, folders))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False


def _matches_pip_records(environment: Path) -> bool:
    packages = list(environment.glob("lib/*/site-packages/*.dist-info"))
    files = [environment / "pyvenv.cfg", environment / "bin/python"]
    for package in packages:
        rows = csv.reader((package / "RECORD").read_text(encoding="utf-8").splitlines())
        files += [package.parent / row[0] for row in rows if row and not row[0].endswith(".pyc")]
    # Jobs never read pip's own files, so a purge deletes them first, folders and all.
    return any(package.name.startswith("pip-") for package in packages) and all(file.exists() for file in files)


def locked(lock: str = "requirements.txt") -> list[str]:
    lines = files("slurmtune_trainer.launcher").joinpath(lock).read_text(encoding="utf-8").splitlines()
    return [line for line in lines if not line.lstrip().startswith("#")]


def managed_link(cache: str, managed: Message) -> Path:
    return link_for(cache, [locked(), managed["cuda"]])


def environments_for(spec: Message) -> dict[Path, Callable[[Path], None]]:
    """The links of the venvs that a job needs, each with what builds it. The last has the job's Python."""
    managed = spec["runtime"]["managed"]
    base = managed_link(spec["cache"], managed)
    needed: dict[Path, Callable[[Path], None]] = {base: partial(build, managed=managed)}
    if spec["stage"] in ("prepare", "evaluate") and spec.get("evaluation", {}).get("benchmarks"):
        pins = locked(BENCHMARKS_LOCK)
        needed[link_for(spec["cache"], [str(base), pins])] = partial(build_over, base, pins)
    return needed


def link_for(cache: str, contents: list[object]) -> Path:
    """The venv's symlink, made once it is complete. Moving a venv breaks it, so it is built under another name."""
    identity = [*contents, os.path.realpath(sys.executable), sys.version_info[:2], platform.machine()]
    return Path(cache, "environments", hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16])


def ensure(link: Path, fill: Callable[[Path], None]) -> None:
    """Rebuilds a damaged venv beside the old one, whose folder stays, as a running job may use it."""
    with file_lock(link):
        if is_intact(link):
            return
        for unfinished in link.parent.glob(f"{link.name}-*/{TEMPORARY}"):
            if time.time() - unfinished.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                remove(unfinished.parent)
        folder = link.with_name(f"{link.name}-{uuid.uuid4().hex[:8]}")
        try:
            fill(folder)
            write_manifest(folder)
            if not is_intact(link):  # on storage with no locks, another job may have been quicker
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


def build_over(base: Path, pins: list[str], folder: Path) -> None:
    install([["--no-deps", *pins]], folder)
    packages = next(folder.glob("lib/*/site-packages"))
    # Through the link, which still holds when the first venv is built again.
    line = f"import site; site.addsitedir({str(base / packages.relative_to(folder))!a})\n"
    (packages / "slurmtune-base.pth").write_text(line, encoding="ascii")


def install(rounds: list[list[str]], folder: Path) -> None:
    """Uses pip, since a site's index, proxy and certificates are configured for it."""
    if offline_copies():
        raise not_fetched(f"The environment for {os.path.realpath(sys.executable)}")
    if not find_spec("ensurepip"):
        raise InputError("PackageMissing", _NO_VENV)
    print(f"Building the environment {folder}", flush=True)
    _run([sys.executable, "-m", "venv", str(folder)], _NO_VENV)
    (temporary := folder / TEMPORARY).mkdir()  # a node's /tmp is often too small for CUDA's libraries
    # Python compiles what it imports. That is a small part, and compiling all would take longer than installing.
    pip = [str(folder / "bin/python"), "-m", "pip", "install", "--no-compile", "--no-cache-dir", "--progress-bar=off"]
    advice = (
        f"Set the site's index or proxy in pip.conf or in the profile's env, or use another runtime. {IF_NO_NETWORK}"
    )
    for arguments in rounds:
        _run([*pip, *arguments], advice, TMPDIR=str(temporary))
    remove(temporary)


def _torch_arguments(pin: str, managed: Message) -> list[str]:
    cuda, wheels = managed["cuda"], managed.get("torchWheels")
    if cuda == _PYPI_CUDA:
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
    environments = environments_for(json.loads(os.environ["SLURMTUNE_ORDER"]))
    for link, fill in environments.items():
        if not is_intact(link):
            activity = "building the environment, which later runs will share"
            notify_launcher({"report": {"progress": {"activity": activity}}})
            ensure(link, fill)
    python = [*environments][-1] / "bin/python"
    os.execv(python, [str(python), "-m", "slurmtune_trainer.task"])


if __name__ == "__main__":
    run_and_exit(_build_and_prepare)
