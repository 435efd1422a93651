"""List the namespace's checkpoints that no run needs, and with --delete remove them.

What a live or suspended run needs is never touched, nor a result that a run or endpoint can reach,
however many runs lie between.
"""

import argparse
import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from slurmtune_api.endpoint import FineTuneEndpoint
from slurmtune_api.kinds import Subject
from slurmtune_api.run import FineTuneRun
from slurmtune_api.sweep import FineTuneSweep
from slurmtune_api.units import format_size
from slurmtune_cli.cluster import connection
from slurmtune_cli.cluster.files import Files, LocalFiles
from slurmtune_cli.cluster.reachable import paths_in, reachable
from slurmtune_cli.output import print_result
from slurmtune_trainer.core.errors import InputError

_FINGERPRINT = "[0-9a-f]" * 16
_NAME = re.compile("[a-z0-9][a-z0-9.-]*")
_SIZES = f"""cd -- "$1" 2>/dev/null || exit 0
for path in $2/{_FINGERPRINT}$3; do
if [ -d "$path" ] && [ "$4" "${{path%%/*}}" ]; then du -sk -- "$path"; fi; done"""
_RESULTS = f"""cd -- "$1" || exit
for path in */{_FINGERPRINT}; do [ ! -f "$path/recipe.json" ] || echo "$path"; done"""
# A job writes its ledger twice a minute. This also sees jobs from `slurmtune render`, and those of a deleted run.
_BUSY = """cd -- "$1" 2>/dev/null || exit 0
find . -mindepth 3 -maxdepth 3 -path './*/jobs/*.json' -mmin -10 -exec grep -l '"exitCode": null' {} + || true"""


class Folder(NamedTuple):
    path: str
    run: str
    fingerprint: str
    size_bytes: int
    is_result: bool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--delete", action="store_true", help="remove what is listed")
    parser.add_argument("--results", nargs="+", default=[], metavar="NAME", help="these runs' results, in their place")
    connection.add_arguments(parser, with_profile=True)


def execute(arguments: argparse.Namespace) -> int:
    cluster = connection.connect(arguments)
    site = cluster.site(arguments.profile)
    files, root = cluster.files(site), site.namespace_folder
    found = [] if arguments.results else _folders(files, str(PurePosixPath(site.scratch).parent), "*", is_result=False)
    for name in arguments.results:
        if not (own := _NAME.fullmatch(name) and _folders(files, root, name, is_result=True)):
            raise InputError("RunNotFound", f"{root} holds no results of a run {name}")
        found += own
    # Asked last, since measuring can take minutes, in which a run may start.
    busy = {line.split("/")[1] for line in files.output(_BUSY, root).decode().splitlines() if line.startswith("./")}
    runs = cluster.all(FineTuneRun)
    verdicts = {folder: why_needed(folder, runs, is_busy=folder.run in busy) for folder in found}
    if arguments.results:
        results, paths = _roots(runs, cluster.all(FineTuneEndpoint), cluster.all(FineTuneSweep))
        undecided = _undecided(runs, busy)
        for path in files.output(_RESULTS, root).decode(errors="replace").splitlines():
            if who := undecided.get(path.partition("/")[0]):
                results.setdefault(f"{root}/{path}", who)
        reached = reachable(files, results, paths)
        verdicts = {folder: why or _why_reached(folder, reached) for folder, why in verdicts.items()}
    unneeded = [folder for folder, why in verdicts.items() if not why]
    for first in range(0, len(unneeded) if arguments.delete else 0, 100):
        files.output('exec rm -rf -- "$@"', *(folder.path for folder in unneeded[first : first + 100]))

    verb, total = "removed" if arguments.delete else "unneeded", sum(folder.size_bytes for folder in unneeded)
    lines = [
        f"{format_size(f.size_bytes):>10}  {f.path}  {f'kept: {why}' if why else verb}" for f, why in verdicts.items()
    ]
    hint = " Remove it with --delete." if unneeded and not arguments.delete else ""
    lines.append(f"{format_size(total)} {verb}.{hint}")
    listed = [{"path": f.path, "bytes": f.size_bytes, "keptBecause": why} for f, why in verdicts.items()]
    result = {"folders": listed, "unneededBytes": total, "deleted": arguments.delete}
    print_result(result, arguments.output, "\n".join(lines))
    return 0


def why_needed(folder: Folder, runs: Sequence[FineTuneRun], *, is_busy: bool) -> str | None:
    if own := next((run for run in runs if run.metadata.name == folder.run), None):
        status = own.status
        # Until prepare has pinned one, any earlier fingerprint may turn out to be the run's own.
        is_undecided = not own.is_seen or not status.work.pinned
        is_current = status.fingerprint == folder.fingerprint
        if _may_go_on(own) and (is_current or is_undecided):
            return f"{folder.run} is {status.state or 'Pending'}"
        if folder.is_result and is_current:
            return f"it is the result of {folder.run}, so delete that run first"
        if status.finished_step and not folder.is_result:
            return f"{folder.run} was finished early, and can go on"
        if is_current and status.state == "Succeeded" and not own.spec.training.why_not_extensible:
            return f"{folder.run} can go on from it if it is made longer"
    elif is_busy:
        return "a job is writing there"
    for run in runs if folder.is_result else []:
        # A finished adapter still needs the weights that it was trained on.
        began_there = run.status.work.parent and run.status.work.parent.folder == folder.path
        may_begin_there = _may_go_on(run) and run.spec.model.from_run == folder.run
        taught = run.status.work.teacher and run.status.work.teacher.folder == folder.path
        if taught or (_may_go_on(run) and run.spec.teacher_run == folder.run):
            return f"it is the teacher of {run.metadata.name}"
        if began_there or may_begin_there or folder.path in run.spec.model_dump_json():
            return f"{run.metadata.name} starts from it"
    return None


def _roots(
    runs: list[FineTuneRun], endpoints: list[FineTuneEndpoint], sweeps: list[FineTuneSweep]
) -> tuple[dict[str, str], dict[str, str]]:
    """The results that status names, and the paths that specs name, each with who needs it."""
    results: dict[str, str] = {}
    paths: dict[str, str] = {}
    subjects: list[Subject] = [*sweeps, *endpoints, *runs]
    for subject in subjects:
        who = f"the {subject.kind.removeprefix('FineTune').lower()} {subject.metadata.name}"
        paths |= dict.fromkeys(paths_in(subject.spec.wire()), who)
        if not isinstance(subject, FineTuneSweep):
            work = subject.status.work
            results |= {result.folder: who for result in [work.parent, work.teacher, *work.served.values()] if result}
            if isinstance(subject, FineTuneRun) and work.directory and subject.status.fingerprint:
                results[f"{work.directory}/{subject.status.fingerprint}"] = who
    return results, paths


def _undecided(runs: list[FineTuneRun], busy: set[str]) -> dict[str, str]:
    """The runs of which any result may yet be used, each with who may use it."""
    names = {name: f"the job of {name}" for name in busy - {run.metadata.name for run in runs}}
    for run in filter(_may_go_on, runs):
        if not (run.is_seen and run.status.work.pinned):
            names |= dict.fromkeys([run.metadata.name, *run.spec.earlier_runs], f"the run {run.metadata.name}")
    return names


def _why_reached(folder: Folder, reached: dict[str, str]) -> str | None:
    # By the path's end alone, since the storage may be known by several names.
    users = (who for path, who in reached.items() if f"/{folder.run}/{folder.fingerprint}/" in f"{path}/")
    return next((f"{who} needs it" for who in users), None)


def _may_go_on(run: FineTuneRun) -> bool:
    return not run.is_seen or run.status.state not in ("Succeeded", "Failed")


def _folders(files: Files, base: str, runs: str, *, is_result: bool) -> list[Folder]:
    # On a login node, another user's folder belongs to a run in that user's store.
    is_ours = "-O" if isinstance(files, LocalFiles) else "-d"
    sizes = files.output(_SIZES, base, runs, "" if is_result else "/checkpoints", is_ours)
    lines = sizes.decode(errors="replace").splitlines()
    found = (re.fullmatch(rf"(\d+)\t(({_NAME.pattern})/({_FINGERPRINT})(/checkpoints)?)", line) for line in lines)
    return [Folder(f"{base}/{one[2]}", one[3], one[4], 1024 * int(one[1]), is_result) for one in found if one]
