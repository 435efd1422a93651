"""Whether a virtual environment is whole. A cleaner of scratch storage deletes its files, and leaves its folders."""

import csv
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from slurmtune_trainer.files import PARTIAL, write_text

_MANIFEST = "slurmtune-manifest.json"
_THREADS = 16  # on a network file system, the time goes to waiting for answers


def write_manifest(environment: Path) -> None:
    """Python writes and replaces bytecode as it goes, so that is left out."""
    folders = {}
    for folder, _, names in os.walk(environment):
        lasting = [name for name in names if name != _MANIFEST and not name.startswith((PARTIAL, ".nfs"))]
        if lasting and not folder.endswith("__pycache__"):
            sizes = {name: Path(folder, name).lstat().st_size for name in lasting}
            folders[os.path.relpath(folder, environment)] = sizes
    write_text(environment / _MANIFEST, json.dumps({"format": 1, "folders": folders}))


def is_whole(environment: Path, *, check_sizes: bool = True) -> bool:
    """Without sizes it costs one listing of each folder, and no request for any file."""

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
    # Jobs never read pip's own files, so they are the first that a cleaner takes, folders and all.
    return any(package.name.startswith("pip-") for package in packages) and all(file.exists() for file in files)
