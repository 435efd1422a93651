"""Where one result of a run lies: its newest, or with NAME@FINGERPRINT an earlier one."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from slurmtune_api.run import FineTuneRun
from slurmtune_api.status import Outcome
from slurmtune_cli.cluster.base import Cluster
from slurmtune_cli.cluster.errors import CommandError
from slurmtune_cli.cluster.files import Files
from slurmtune_cli.output import print_message
from slurmtune_trainer.core.errors import InputError

_NAMES = 'cd -- "$1" 2>/dev/null || exit 0; for name in *; do [ ! -e "$name" ] || echo "$name"; done'


@dataclass(frozen=True)
class Result:
    name: str
    """As the user wrote it."""
    files: Files
    folder: str

    def snapshot(self, step: int) -> str:
        names = names_in(self.files, folder := f"{self.folder}/snapshots")
        steps = sorted(int(found[1]) for name in names if (found := re.fullmatch(r"step-(\d+)", name)))
        if step not in steps:
            advice = f"It has {', '.join(map(str, steps))}" if steps else "checkpoint.snapshots makes a run keep some"
            raise InputError("SnapshotNotFound", f"{self.name} has no snapshot of step {step}. {advice}")
        return f"{folder}/step-{step}"


def names_in(files: Files, folder: str) -> list[str]:
    """Those that are not hidden. A folder that is missing has none."""
    return files.output(_NAMES, folder).decode(errors="replace").splitlines()


def fingerprints_in(files: Files, directory: str) -> list[str]:
    return [name for name in names_in(files, directory) if re.fullmatch("[0-9a-f]{16}", name)]


def choose_fingerprint(name: str, start: str, fingerprints: list[str]) -> str:
    if len(found := {one for one in fingerprints if start and one.startswith(start)}) != 1:
        known = ", ".join(f"{name}@{one}" for one in dict.fromkeys(fingerprints)) or "none"
        problem = "several results that start with" if found else "no result"
        raise InputError("ResultNotFound", f"{name} has {problem} @{start}. It has {known}")
    return found.pop()


def find_outcome(cluster: Cluster, reference: str) -> tuple[FineTuneRun, Outcome]:
    """A sweep stands for its best run."""
    name, is_earlier, start = reference.partition("@")
    run = cluster.run(name)
    if not is_earlier:
        if not run.is_seen and run.status.fingerprint:
            print_message(f"Warning: the last edit of {name} has yet to take effect. This is the earlier result.")
        return run, run.status
    outcomes = {one.fingerprint: one for one in [*run.status.history, run.status] if one.fingerprint}
    if len(listed := [one for fingerprint, one in outcomes.items() if start and fingerprint.startswith(start)]) == 1:
        return run, listed[0]
    # History has room for five, and the disk keeps all.
    files, directory = cluster.files_of(run), _directory(cluster, run)
    fingerprint = choose_fingerprint(run.metadata.name, start, [*outcomes, *fingerprints_in(files, directory)])
    paths = {name: f"{directory}/{fingerprint}/{name}" for name in names_in(files, f"{directory}/{fingerprint}")}
    return run, Outcome(
        fingerprint=fingerprint,
        adapter_path=paths.get("adapter"),
        model_path=paths.get("model"),
        answers_path=paths.get("answers.jsonl"),
        predictions_path=paths.get("predictions.jsonl"),
    )


def result_of(cluster: Cluster, run: FineTuneRun, outcome: Outcome, name: str) -> Result:
    if not outcome.fingerprint:
        raise CommandError(f"{name} has no result. {why_no_result(run, outcome)}")
    path = outcome.adapter_path or outcome.model_path or outcome.answers_path
    folder = str(PurePosixPath(path).parent) if path else f"{_directory(cluster, run)}/{outcome.fingerprint}"
    return Result(name, cluster.files_of(run), folder)


def why_no_result(run: FineTuneRun, outcome: Outcome) -> str:
    if outcome is not run.status:
        return "That recipe did not get so far"
    trained = [old.fingerprint for old in run.status.history if old.adapter_path or old.model_path]
    earlier = f". The result before is {run.metadata.name}@{str(trained[-1])[:8]}" if trained else ""
    return f"It is {outcome.state or 'Pending'}{earlier}"


def _directory(cluster: Cluster, run: FineTuneRun) -> str:
    return run.status.work.directory or f"{cluster.site(run.spec.profile).namespace_folder}/{run.metadata.name}"
