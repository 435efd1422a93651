"""Push the files that a manifest's relative paths name, apply it, and follow it to its end.

Ctrl-C stops only the display. Submitting a changed file edits the run, and an unchanged one trains nothing again.
"""

import argparse
from pathlib import Path

from slurmtune_api.kinds import Subject
from slurmtune_api.run import FineTuneRun
from slurmtune_cli.cluster import connection
from slurmtune_cli.cluster.errors import UnreachableError
from slurmtune_cli.cluster.follow import (
    is_done,
    say_how_to_reach,
    show_lines,
    show_live,
    status_fields,
    up_to_date,
    updates,
)
from slurmtune_cli.cluster.list import name_with_kind
from slurmtune_cli.cluster.submission import Submitted, submit
from slurmtune_cli.cluster.views import view
from slurmtune_cli.manifest import read_documents
from slurmtune_cli.output import print_message, print_result, stdout_console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a manifest; relative paths in it start from its folder")
    parser.add_argument("-d", "--detach", action="store_true", help="return once it is applied")
    connection.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    entries = submit(connection.connect(arguments), read_documents(arguments.file), arguments.file, print_message)
    if arguments.detach:
        for entry in entries:  # on a login node, Slurm has had its say by now
            entry.subject = entry.cluster.again(entry.subject) if entry.cluster.is_login_node else entry.subject
            if up_to_date(entry.subject).status.state == "Failed":
                _conclude(entry)
        _say_how_to_follow(entries)
    else:
        try:
            for entry in entries:
                _follow(entry, [other for other in entries if entry.needs(other)], arguments.output)
        except (KeyboardInterrupt, UnreachableError):
            print_message("\nNo longer following. The work goes on.")
            _say_how_to_follow([entry for entry in entries if not entry.subject.is_at_rest])
            raise
        for entry in entries:
            _conclude(entry)
    if arguments.output:
        statuses = {name_with_kind(entry.subject): status_fields(up_to_date(entry.subject)) for entry in entries}
        print_result(statuses if len(entries) > 1 else statuses.popitem()[1], arguments.output)
    return int(not (arguments.detach or all(is_done(entry.subject) for entry in entries)))


def _follow(entry: Submitted, needed: list[Submitted], output: str | None) -> None:
    console, subject = stdout_console(), entry.cluster.again(entry.subject)
    can_start = all(is_done(other.subject) for other in needed)
    subjects = updates(entry.cluster, subject, gives_up=True) if can_start else [up_to_date(subject)]
    if console.is_terminal and not output:
        entry.subject = show_live(subjects, console)
    else:
        entry.subject = show_lines(subjects, prefix=f"{subject.metadata.name}: ")
        if not output:
            console.print(view(entry.subject))
    if not output:
        say_how_to_reach(entry.cluster, entry.subject)


def _say_how_to_follow(entries: list[Submitted]) -> None:
    for entry in entries:
        print_message(f"Follow it with: {entry.cluster.hint('status', name_with_kind(entry.subject))}")


def _conclude(entry: Submitted) -> None:
    subject, name = entry.subject, name_with_kind(entry.subject)
    if any((one.type, one.status) == ("Stale", "True") for one in subject.status.conditions):
        print_message(f"Warning: {name} began from an earlier result. Follow on: {entry.cluster.hint('rerun', name)}")
    if not is_done(subject):
        print_message(f"slurmtune: {name} is {subject.status.state}. {subject.status.message}{_advice(entry)}")
    elif _can_chat(subject):
        print_message(f"Try it with: {entry.cluster.hint('chat', name)}")


def _advice(entry: Submitted) -> str:
    status, rerun = entry.subject.status, entry.cluster.hint("rerun", name_with_kind(entry.subject))
    if status.reason in ("DatasetNotFound", "ModelNotFound") and " /" in f" {status.message}":
        if entry.cluster.is_login_node:
            return " The compute nodes must have an absolute path. A relative one is copied to the shared disk."
        return " Only a relative path is pushed: an absolute one is the cluster's."
    if status.state == "Failed" and status.reason != "GateFailed":
        return f" Edit the file and submit it again, or retry: {rerun}"
    return ""


def _can_chat(subject: Subject) -> bool:
    return not isinstance(subject, FineTuneRun) or subject.spec.trains
