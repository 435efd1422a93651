"""Copy a data file or a folder to the cluster, and print its path there, for datasets[].source.

The path follows from the content. So a changed file gets a new one, and never changes under a run that uses it.
"""

import argparse
import hashlib
import io
import os
import tarfile
from pathlib import Path

from slurmtune_api.base import digest
from slurmtune_cli.cluster import kubectl
from slurmtune_cli.cluster.files import Files, site_of
from slurmtune_cli.output import print_result
from slurmtune_trainer.core.errors import InputError

PUSHED = ".data"  # no run can have this name
_SUMS = ".sha256"
# A stream that breaks off between two files is still a valid archive, hence the checksums.
_RECEIVE = f"""set -e; mkdir -p -- "${{1%/*}}"; draft=$(mktemp -d "$1.partial-XXXXXX"); trap 'rm -rf "$draft"' EXIT
cd "$draft"; tar -xmf -; sha256sum --quiet -c {_SUMS} >&2; rm {_SUMS}
chmod =rwx .; mv -T "$draft" "$1" || [ -d "$1" ]"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a file or a folder")
    kubectl.add_arguments(parser, with_profile=True)


def execute(arguments: argparse.Namespace) -> int:
    source = Path(os.path.abspath(arguments.file))  # noqa: PTH100 (resolving would follow a link to another name)
    paths = {str(path.relative_to(source.parent)): path for path in _files_of(source)}
    sums = {name: _sha256(path) for name, path in paths.items()}
    cluster = kubectl.Kubectl(arguments)
    site = site_of(cluster, arguments.profile)
    files, folder = Files(cluster, site), f"{site.namespace_folder}/{PUSHED}/{digest(sums)}"
    if is_new := not files.output('[ ! -d "$1" ] || echo there', folder).strip().endswith(b"there"):
        listing = "".join(f"{checksum}  {name}\n" for name, checksum in sums.items()).encode()
        with files.open(_RECEIVE, folder, writes=True) as (stream, _), tarfile.open(fileobj=stream, mode="w|") as tar:
            tar.addfile(_entry(_SUMS, len(listing)), io.BytesIO(listing))
            for name, path in paths.items():
                with path.open("rb") as file:
                    tar.addfile(_entry(name, path.stat().st_size), file)
    target = f"{folder}/{source.name}"
    print_result({"path": target, "files": len(paths), "copied": is_new}, arguments.output, target)
    return 0


def _files_of(source: Path) -> list[Path]:
    inside = (path for path in source.rglob("*") if not any(p.startswith(".") for p in path.relative_to(source).parts))
    if not (found := [path for path in [source, *sorted(inside)] if path.is_file()]):
        raise InputError("DatasetNotFound", f"{source} {'holds no file' if source.exists() else 'does not exist'}")
    if odd := next((path for path in found if not path.name.isprintable() or "\\" in path.name), None):
        raise InputError("InvalidData", f"{str(odd)!r} has a backslash or a control character in its name. Rename it")
    return found


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _entry(name: str, size: int) -> tarfile.TarInfo:
    entry = tarfile.TarInfo(name)
    entry.size = size
    return entry
