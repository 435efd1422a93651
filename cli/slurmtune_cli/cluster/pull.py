"""Fetch what a run made into a new folder: its adapter or model with its scored answers, or its predictions."""

import argparse
import shutil
import tarfile
from pathlib import Path, PurePosixPath
from typing import IO

from slurmtune_api.run import FineTuneRun
from slurmtune_cli.cluster import kubectl
from slurmtune_cli.cluster.files import Files
from slurmtune_cli.output import print_message, print_result
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.files import atomic_write, manifest_damage, read_manifest, size_of
from slurmtune_trainer.core.prediction_record import DETAILS_FILE, RECORD_FILE, read_record

_BESIDE_ANSWERS = ("scores.json", "skipped.jsonl", DETAILS_FILE, RECORD_FILE)
_EXISTING = 'cd -- "$1" || exit; shift; for name; do [ ! -f "$name" ] || echo "$name"; done'
_ARCHIVE = 'cd -- "$1" && shift && exec tar -chf - -- "$@"'


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="the run, or a sweep for its best")
    parser.add_argument("--to", type=Path, metavar="FOLDER", help="default: NAME. It must be new or empty")
    parser.add_argument("--model", action="store_true", help="the merged model, in place of the adapter")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--answers", "--predictions", action="store_true", help="only the answers, or the predictions")
    only.add_argument("--no-answers", action="store_true", help="only the weights, with none of the data's rows")
    kubectl.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    if arguments.model and arguments.answers:
        raise InputError("InvalidArguments", "--answers fetches no model. Leave it out to get both")
    cluster = kubectl.Kubectl(arguments)
    run = cluster.run(arguments.name)
    weights, answers = _sources(run, arguments)
    target = _new_folder(Path(arguments.to or run.metadata.name).absolute())
    files, rerun = Files.of(cluster, run), f"Rerun {run.metadata.name} to make it again"
    with atomic_write(target) as draft:
        if weights:
            _fetch(files, weights, ["."], draft)
            if damage := manifest_damage(draft, read_manifest(draft) or {}):
                raise kubectl.CommandError(f"{weights} is damaged: {damage}. {rerun}")
        if answers and (damage := _fetch_answers(files, PurePosixPath(answers), draft)):
            if not weights:
                raise kubectl.CommandError(f"{answers} is damaged: {damage}. {rerun}")
            print_message(f"slurmtune: the answers are left out: {damage}")
    result = {"path": str(target), "source": weights or answers, "bytes": size_of(target)}
    print_result(result, arguments.output, str(target))
    return 0


def _sources(run: FineTuneRun, arguments: argparse.Namespace) -> tuple[str | None, str | None]:
    """The folder of the weights and the file of the answers, as far as they are wanted."""
    status = run.status
    weights = status.model_path if arguments.model else status.adapter_path or status.model_path
    answers = status.predictions_path or status.answers_path
    weights, answers = None if arguments.answers else weights, None if arguments.no_answers else answers
    if weights or (answers and not arguments.model):
        return weights, answers
    what = "whole model" if arguments.model else "answers" if arguments.answers else "result"
    why = f"It is {status.state or 'Pending'}"
    if arguments.model and status.adapter_path:
        why = "Set output.merge"
    elif status.state == "Succeeded" and not run.spec.trains and (arguments.model or arguments.no_answers):
        what, why = "weights", "Its task trains none"
    elif status.state == "Succeeded":
        why = "It stored no answers. A run with task: evaluate makes them"
    raise kubectl.CommandError(f"{arguments.name} has no {what}. {why}")


def _new_folder(target: Path) -> Path:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        is_in_use = target.exists() and (not target.is_dir() or any(target.iterdir()))
    except OSError as error:
        raise InputError("FolderInUse", f"cannot use {target}: {error.strerror}. Choose another with --to") from None
    if is_in_use:
        raise InputError("FolderInUse", f"{target} is there already. Remove it, or choose another with --to")
    return target


def _fetch_answers(files: Files, answers: PurePosixPath, folder: Path) -> str | None:
    """Describes a file that is missing or cut short."""
    wanted = [answers.name, *_BESIDE_ANSWERS]
    listed = files.output(_EXISTING, str(answers.parent), *wanted).decode(errors="replace").splitlines()
    if answers.name not in listed:
        return f"{answers.name} is missing"
    _fetch(files, str(answers.parent), [name for name in wanted if name in listed], folder)
    record = read_record(folder)
    (folder / RECORD_FILE).unlink(missing_ok=True)
    return manifest_damage(folder, record.sizes) if record else None


def _fetch(files: Files, source: str, names: list[str], folder: Path) -> None:
    with files.open(_ARCHIVE, source, *names) as (_, archive):
        _unpack(archive, folder)


def _unpack(archive: IO[bytes], folder: Path) -> None:
    """Plain files only, and only inside the folder, whatever the other side sends."""
    folder.mkdir(exist_ok=True)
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
