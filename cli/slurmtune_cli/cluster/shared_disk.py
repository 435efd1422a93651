"""Which of a login node's files the compute nodes can read where they are."""

import os
from pathlib import Path

from slurmtune_api.base import digest
from slurmtune_cli.cluster.push import PUSHED, Pushed, Upload, own_folder
from slurmtune_operator.run.site import Site
from slurmtune_trainer.core.files import atomic_write

NODE_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm", "/run/user")
LINK_ABOVE_BYTES = 2**30


def is_private(path: str, site: Site) -> bool:
    """Whether it is in a folder of which each node has its own. One that holds the profile's storage is shared."""
    folders = (folder for folder in NODE_FOLDERS if Path(os.path.realpath(path)).is_relative_to(folder))
    return any(not Path(os.path.realpath(site.namespace_folder)).is_relative_to(folder) for folder in folders)


def is_worth_linking(upload: Upload, site: Site) -> bool:
    """A small file is copied anyway, so that it never changes under a run."""
    if upload.size_bytes <= LINK_ABOVE_BYTES:
        return False
    shared = {_device(Path(folder)) for folder in (site.directory, site.scratch, site.cache)}
    return all(_device(file) in shared and not is_private(str(file), site) for file in upload.files)


def link(upload: Upload, site: Site) -> Pushed:
    """The path follows from sizes and dates, so a changed file is still an edit."""
    targets = {str(file.relative_to(upload.base)): file.resolve() for file in upload.files}
    stamps = {name: [str(file), file.stat().st_size, file.stat().st_mtime_ns] for name, file in targets.items()}
    folder = Path(own_folder(f"{site.namespace_folder}/{PUSHED}/{digest(stamps)}", site))
    if is_new := not folder.is_dir():
        with atomic_write(folder) as draft:
            for name, target in targets.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).symlink_to(target)
    return Pushed(f"{folder}/{upload.name}", is_new)


def _device(path: Path) -> int:
    return next(one for one in (path, *path.parents) if one.exists()).stat().st_dev
