"""List the namespace's runs, sweeps and endpoints, oldest first."""

import argparse
from datetime import UTC, datetime

from slurmtune_api.base import Json
from slurmtune_api.display import format_hours
from slurmtune_api.headline import headline
from slurmtune_api.kinds import SHORT_NAMES, Subject
from slurmtune_api.run import FineTuneRun
from slurmtune_api.sweep import FineTuneSweep
from slurmtune_api.units import format_duration
from slurmtune_cli.cluster import connection
from slurmtune_cli.cluster.base import KINDS
from slurmtune_cli.cluster.follow import up_to_date
from slurmtune_cli.output import format_table, print_result

_HEADINGS = ["NAME", "STATE", "REASON", "PROGRESS", "GPU-HOURS", "RESULT", "AGE"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    connection.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    cluster, now = connection.connect(arguments), datetime.now(UTC)
    subjects = [up_to_date(one) for kind in KINDS for one in cluster.all(kind, skip_unreadable=True)]
    subjects.sort(key=lambda one: one.metadata.creation_timestamp or now)
    table = format_table([_HEADINGS, *(_cells(subject, now) for subject in subjects)])
    text = table if subjects else f"The namespace {cluster.namespace} has no runs. Start one with slurmtune submit."
    print_result(list(map(_fields, subjects)), arguments.output, text)
    return 0


def name_with_kind(subject: Subject) -> str:
    """As other commands take it. A run needs no kind."""
    short = next(short for short, kind in SHORT_NAMES.items() if isinstance(subject, kind))
    return subject.metadata.name if isinstance(subject, FineTuneRun) else f"{short}/{subject.metadata.name}"


def _fields(subject: Subject) -> Json:
    status, created = subject.status, subject.metadata.creation_timestamp
    progress, result = _progress_and_result(subject)
    fields = {"name": subject.metadata.name, "kind": subject.kind, "state": status.state, "reason": status.reason}
    fields |= {"progress": progress, "result": result, "created": created.isoformat() if created else None}
    return {name: value for name, value in fields.items() if value} | {"gpuHours": status.gpu_hours}


def _cells(subject: Subject, now: datetime) -> list[str]:
    status, age = subject.status, now - (subject.metadata.creation_timestamp or now)
    progress, result = _progress_and_result(subject)
    cells = [name_with_kind(subject), status.state, status.reason, progress, format_hours(status.gpu_hours), result]
    return [*(cell or "-" for cell in cells), format_duration(max(age.total_seconds(), 0))]


def _progress_and_result(subject: Subject) -> tuple[str | None, str | None]:
    if isinstance(subject, FineTuneSweep):
        return subject.status.display.runs, subject.status.best and f"best: {subject.status.best}"
    if isinstance(subject, FineTuneRun):
        return subject.status.display.progress, headline(scores) if (scores := subject.status.scores) else None
    return None, subject.status.url if subject.status.state == "Serving" else None
