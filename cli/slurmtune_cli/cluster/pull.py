"""Fetch what a run made into a new folder: its adapter or model with its scored answers, or its predictions.

NAME@FINGERPRINT is an earlier result of the run, as status lists them.
"""

import argparse
import shutil
import tarfile
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from slurmtune_api.run import FineTuneRun
from slurmtune_api.status import Outcome
from slurmtune_cli.cluster import connection
from slurmtune_cli.cluster.base import Cluster
from slurmtune_cli.cluster.errors import CommandError
from slurmtune_cli.cluster.files import Files
from slurmtune_cli.cluster.results import find_outcome, result_of, why_no_result
from slurmtune_cli.output import print_message, print_result
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.files import atomic_write, manifest_damage, read_manifest, size_of
from slurmtune_trainer.core.prediction_record import DETAILS_FILE, RECORD_FILE, read_record

_BESIDE_ANSWERS = ("scores.json", "skipped.jsonl", DETAILS_FILE, RECORD_FILE)
_EXISTING = 'cd -- "$1" || exit; shift; for name; do [ ! -f "$name" ] || echo "$name"; done'
_ARCHIVE = 'cd -- "$1" && shift && exec tar -chf - -- "$@"'


class Parts(NamedTuple):
    """What to fetch. By default, the adapter with the answers."""

    model: bool = False
    only_answers: bool = False
    no_answers: bool = False
    step: int | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="the run, NAME@FINGERPRINT for an earlier result, or a sweep for its best")
    parser.add_argument("--to", type=Path, metavar="FOLDER", help="default: NAME. It must be new or empty")
    parser.add_argument("--model", action="store_true", help="the merged model, in place of the adapter")
    parser.add_argument("--step", type=int, metavar="N", help="the snapshot of that step, also while the run trains")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--answers", "--predictions", action="store_true", help="only the answers, or the predictions")
    only.add_argument("--no-answers", action="store_true", help="only the weights, with none of the data's rows")
    connection.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    parts = Parts(arguments.model, arguments.answers, arguments.no_answers, arguments.step)
    target, source = pull(connection.connect(arguments), arguments.name, arguments.to, parts)
    print_result({"path": str(target), "source": source, "bytes": size_of(target)}, arguments.output, str(target))
    return 0


def pull(cluster: Cluster, name: str, to: Path | None, parts: Parts) -> tuple[Path, str]:
    """Returns the new folder, and where its content is on the cluster."""
    if parts.model and parts.only_answers:
        raise InputError("InvalidArguments", "--answers fetches no model. Leave it out to get both")
    if parts.step is not None and (parts.model or parts.only_answers):
        raise InputError("InvalidArguments", "a snapshot is neither merged nor scored, so it has only its weights")
    run, outcome = find_outcome(cluster, name)
    folder_name = run.metadata.name + (f"@{str(outcome.fingerprint)[:8]}" if "@" in name else "")
    if parts.step is None:
        weights, answers = _sources(run, outcome, name, parts)
    else:
        weights, answers = result_of(cluster, run, outcome, name).snapshot(parts.step), None
        folder_name += f"-step-{parts.step}"
    target, files = _new_folder(Path(to or folder_name).absolute()), cluster.files_of(run)
    rerun = f"Rerun {run.metadata.name}{' with that recipe' * (outcome is not run.status)} to make it again"
    with atomic_write(target) as draft:
        if weights:
            if not files.is_folder(weights):
                raise CommandError(f"{weights} has been removed. {rerun}")
            fetch(files, weights, ["."], draft)
            if damage := manifest_damage(draft, read_manifest(draft) or {}):
                raise CommandError(f"{weights} is damaged: {damage}. {rerun}")
        if answers and (damage := _fetch_answers(files, PurePosixPath(answers), draft)):
            if not weights:
                raise CommandError(f"{answers} is damaged: {damage}. {rerun}")
            print_message(f"slurmtune: the answers are left out: {damage}")
    return target, str(weights or answers)


def _sources(run: FineTuneRun, outcome: Outcome, name: str, parts: Parts) -> tuple[str | None, str | None]:
    """The folder of the weights and the file of the answers, as far as they are wanted."""
    weights = outcome.model_path if parts.model else outcome.adapter_path or outcome.model_path
    answers = outcome.predictions_path or outcome.answers_path
    weights, answers = None if parts.only_answers else weights, None if parts.no_answers else answers
    if weights or (answers and not parts.model):
        return weights, answers
    what = "whole model" if parts.model else "answers" if parts.only_answers else "result"
    why = why_no_result(run, outcome)
    if parts.model and outcome.adapter_path:
        why = "Set output.merge"
    elif outcome.state == "Succeeded" and not run.spec.trains and (parts.model or parts.no_answers):
        what, why = "weights", "Its task trains none"
    elif outcome.state == "Succeeded":
        why = "It stored no answers. A run with task: evaluate makes them"
    raise CommandError(f"{name} has no {what}. {why}")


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
    fetch(files, str(answers.parent), [name for name in wanted if name in listed], folder)
    record = read_record(folder)
    (folder / RECORD_FILE).unlink(missing_ok=True)
    return manifest_damage(folder, record.sizes) if record else None


def fetch(files: Files, source: str, names: list[str], folder: Path) -> None:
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
                    raise CommandError(f"the result holds {member.name}, which is no plain file of its own")
                if content := tar.extractfile(member):
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    with (folder / name).open("wb") as file:
                        shutil.copyfileobj(content, file)
    except tarfile.TarError as error:
        message = f"the copy broke off ({error}). A login script that prints can cause this"
        raise CommandError(message) from error
