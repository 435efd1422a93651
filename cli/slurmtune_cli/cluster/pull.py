"""Fetch a run's adapter, or its whole model, into a new folder."""

import argparse
import shutil
import tarfile
from pathlib import Path, PurePosixPath
from typing import IO

from slurmtune_cli.cluster import kubectl
from slurmtune_cli.cluster.files import Files
from slurmtune_cli.output import print_result
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.files import atomic_write, manifest_damage, read_manifest, size_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="the run, or a sweep for its best")
    parser.add_argument("--to", type=Path, metavar="FOLDER", help="default: NAME. It must be new or empty")
    parser.add_argument("--model", action="store_true", help="the merged model, in place of the adapter")
    kubectl.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    cluster = kubectl.Kubectl(arguments)
    run = cluster.run(arguments.name)
    status, target = run.status, Path(arguments.to or run.metadata.name).absolute()
    if not (source := status.model_path if arguments.model else status.adapter_path or status.model_path):
        why = "Set output.merge" if status.adapter_path else f"It is {status.state or 'Pending'}"
        raise kubectl.CommandError(f"{arguments.name} has no {'whole model' if arguments.model else 'result'}. {why}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        is_in_use = target.exists() and (not target.is_dir() or any(target.iterdir()))
    except OSError as error:
        raise InputError("FolderInUse", f"cannot use {target}: {error.strerror}. Choose another with --to") from None
    if is_in_use:
        raise InputError("FolderInUse", f"{target} is there already. Remove it, or choose another with --to")
    files = Files.of(cluster, run)
    with atomic_write(target) as draft:
        with files.open('cd -- "$1" && exec tar -chf - .', source) as (_, archive):
            _unpack(archive, draft)
        if damage := manifest_damage(draft, read_manifest(draft) or {}):
            raise kubectl.CommandError(f"{source} is damaged: {damage}. Rerun {run.metadata.name} to make it again")
    print_result({"path": str(target), "source": source, "bytes": size_of(target)}, arguments.output, str(target))
    return 0


def _unpack(archive: IO[bytes], folder: Path) -> None:
    """Plain files only, and only inside the folder, whatever the other side sends."""
    folder.mkdir()
    try:
        with tarfile.open(fileobj=archive, mode="r|") as tar:
            for member in tar:
                name = PurePosixPath(member.name)
                if name.is_absolute() or ".." in name.parts or not (member.isfile() or member.isdir()):
                    raise kubectl.CommandError(f"the result holds {member.name}, which is no plain file of its own")
                if content := tar.extractfile(member):
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    with (folder / name).open("wb") as file:
                        shutil.copyfileobj(content, file)
    except tarfile.TarError as error:
        message = f"the copy broke off ({error}). A login script that prints can cause this"
        raise kubectl.CommandError(message) from error
