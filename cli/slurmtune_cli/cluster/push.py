"""Copy a data file or a folder to the cluster, and print its path there, for datasets[].source.

The path follows from the content. So a changed file gets a new one, and never changes under a run that uses it.
"""

import argparse
import hashlib
import io
import os
import tarfile
from pathlib import Path
from typing import NamedTuple

from slurmtune_api.base import digest
from slurmtune_cli.cluster import connection
from slurmtune_cli.cluster.files import Files, LocalFiles
from slurmtune_cli.output import print_result
from slurmtune_operator.run.site import Site
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.data.sources.locations import files_under

PUSHED = ".data"  # no run can have this name
_SUMS = ".sha256"
# A stream that breaks off between two files is still a valid archive, hence the checksums.
_RECEIVE = f"""set -e; mkdir -p -- "${{1%/*}}"; draft=$(mktemp -d "$1.partial-XXXXXX"); trap 'rm -rf "$draft"' EXIT
cd "$draft"; tar -xmf -; sha256sum --quiet -c {_SUMS} >&2; rm {_SUMS}
chmod =rwx .; mv -T "$draft" "$1" || [ -d "$1" ]"""


class Upload(NamedTuple):
    base: Path
    """The files keep their paths from this folder."""
    files: tuple[Path, ...]
    name: str
    """What stands for them in a spec, from `base`: a file, a folder or a glob."""

    @classmethod
    def of(cls, source: Path) -> "Upload":
        return cls(source.parent, files_of(source), source.name)

    @property
    def size_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.files)


class Pushed(NamedTuple):
    path: str
    is_new: bool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a file or a folder")
    connection.add_arguments(parser, with_profile=True)


def execute(arguments: argparse.Namespace) -> int:
    upload = Upload.of(Path(os.path.abspath(arguments.file)))  # noqa: PTH100 (resolving would follow a link)
    cluster = connection.connect(arguments)
    site = cluster.site(arguments.profile)
    target, is_new = push(upload, cluster.files(site), site)
    print_result({"path": target, "files": len(upload.files), "copied": is_new}, arguments.output, target)
    return 0


def push(upload: Upload, files: Files, site: Site) -> Pushed:
    paths = {str(path.relative_to(upload.base)): path for path in upload.files}
    if odd := next((name for name in paths if not name.isprintable() or "\\" in name), None):
        raise InputError("InvalidData", f"{odd!r} has a backslash or a control character in its name. Rename it")
    sums, links = {name: _sha256(path) for name, path in paths.items()}, _links_among(paths)
    folder = f"{site.namespace_folder}/{PUSHED}/{digest([sums, links] if links else sums)}"
    folder = own_folder(folder, site) if isinstance(files, LocalFiles) else folder
    if is_new := not files.is_folder(folder):
        listing = "".join(f"{checksum}  {name}\n" for name, checksum in sums.items()).encode()
        with files.open(_RECEIVE, folder, writes=True) as (stream, _), tarfile.open(fileobj=stream, mode="w|") as tar:
            tar.addfile(_entry(_SUMS, len(listing)), io.BytesIO(listing))
            for name, path in paths.items():
                if name in links:
                    tar.addfile(_link_entry(name, links[name]))
                else:
                    with path.open("rb") as file:
                        tar.addfile(_entry(name, path.stat().st_size), file)
    return Pushed(f"{folder}/{upload.name}", is_new)


def own_folder(folder: str, site: Site) -> str:
    """Under a shared root, another user may have pushed the same, and could change or remove it."""
    is_taken = os.path.lexists(folder) and os.lstat(folder).st_uid != os.geteuid()
    return f"{folder}-{site.tenant.user}" if is_taken else folder


def files_of(source: Path) -> tuple[Path, ...]:
    """Without hidden files, and through links, as a run reads a folder."""
    inside = files_under(source)
    visible = (path for path in inside if not any(part.startswith(".") for part in path.relative_to(source).parts))
    if not (found := [path for path in (sorted(visible) if source.is_dir() else [source]) if path.is_file()]):
        raise InputError("DatasetNotFound", f"{source} {'holds no file' if source.exists() else 'does not exist'}")
    return tuple(found)


def _links_among(paths: dict[str, Path]) -> dict[str, str]:
    """A run reads a file with several names once. As copies, its rows would count twice."""
    first_names: dict[Path, str] = {}
    firsts = {name: first_names.setdefault(path.resolve(), name) for name, path in paths.items()}
    return {name: first for name, first in firsts.items() if first != name}


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _entry(name: str, size: int) -> tarfile.TarInfo:
    entry = tarfile.TarInfo(name)
    entry.size = size
    return entry


def _link_entry(name: str, target: str) -> tarfile.TarInfo:
    entry = tarfile.TarInfo(name)
    entry.type, entry.linkname = tarfile.SYMTYPE, os.path.relpath(target, Path(name).parent)
    return entry
