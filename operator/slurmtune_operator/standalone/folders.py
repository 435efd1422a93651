"""The folders of runs, under a root that several users may share."""

import os
import pwd
import stat
from contextlib import suppress
from pathlib import Path

from slurmtune_operator.ports import InvalidObjectError
from slurmtune_operator.run.site import Site

_SHARED_IN_A_NAMESPACE = (".endpoints", ".data")


def claim_folder(site: Site, *, dry_run: bool = False) -> None:
    """A name is the first user's to take it, since two runs in one folder would each end the other's jobs."""
    scratch = Path(site.scratch).parents[site.folder.count("/")]
    try:
        if not dry_run:
            for namespace in (Path(site.namespace_folder), scratch):
                with suppress(OSError):  # scratch may be on the nodes only
                    _make_like_parent(namespace)
            for name in _SHARED_IN_A_NAMESPACE if _is_shared(Path(site.namespace_folder)) else ():
                _make_like_parent(Path(site.namespace_folder, name))
            Path(site.directory).mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            if (owner := Path(site.directory).stat().st_uid) != os.geteuid():
                advice = "Choose another name, or another namespace"
                raise InvalidObjectError(f"{site.directory} belongs to {_user(owner)}. {advice}")
        if not dry_run:  # before 23.02, Slurm fails a job whose log has no folder
            Path(site.directory, "logs").mkdir(exist_ok=True)
    except PermissionError as error:
        advice = "Choose another namespace, or have the folder's owner open it to your group"
        raise InvalidObjectError(f"cannot create {site.directory}: {error.strerror}. {advice}") from error


def _is_shared(folder: Path) -> bool:
    return folder.exists() and bool(folder.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH))


def _make_like_parent(folder: Path) -> None:
    """Whoever may write to the root may write here, whatever the first user's umask."""
    with suppress(FileExistsError):
        folder.mkdir()
        if _is_shared(folder.parent):
            parent = folder.parent.stat()
            with suppress(PermissionError):
                os.chown(folder, -1, parent.st_gid)
            folder.chmod(stat.S_IMODE(parent.st_mode))


def _user(uid: int) -> str:
    with suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return f"user {uid}"
