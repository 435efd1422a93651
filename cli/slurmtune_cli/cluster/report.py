"""Fetch a run's report, or make a sweep's, and open it in a browser."""

import argparse
import os
import sys
import webbrowser
from pathlib import Path

from slurmtune_api.run import FineTuneRun
from slurmtune_api.sweep import FineTuneSweep
from slurmtune_cli.cluster import connection, sweep_page
from slurmtune_cli.cluster.errors import CommandError
from slurmtune_cli.output import print_result
from slurmtune_trainer.core.files import atomic_write


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="the run or sweep. Where they share a name: fts/NAME")
    parser.add_argument("--to", type=Path, metavar="FILE", help="default: NAME.html")
    parser.add_argument("--no-open", action="store_true", help="only save it, as it does when not on a terminal")
    connection.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    cluster = connection.connect(arguments)
    subject = cluster.find(arguments.name, FineTuneRun, FineTuneSweep)
    name, source = subject.metadata.name, subject.status.report_path if isinstance(subject, FineTuneRun) else None
    if isinstance(subject, FineTuneSweep) and subject.status.leaderboard:
        content = sweep_page.render(subject, cluster.all(FineTuneRun, name)).encode()
    elif isinstance(subject, FineTuneRun) and source:
        content = cluster.files_of(subject).output('exec cat -- "$1"', source)
    elif isinstance(subject, FineTuneRun) and subject.spec.predicts:
        raise CommandError(f"{name} only predicts, and has no report. Fetch its rows with slurmtune pull")
    else:
        raise CommandError(f"{name} has no report yet. It is {subject.status.state or 'Pending'}")
    target: Path = arguments.to or Path()
    target = (target / f"{name[:250]}.html" if target.is_dir() else target).absolute()
    with atomic_write(target) as draft:
        draft.write_bytes(content)
    print_result({"path": str(target), "source": source}, arguments.output, str(target))
    has_screen = not cluster.is_login_node or os.getenv("DISPLAY") or os.getenv("BROWSER")
    if sys.stdout.isatty() and has_screen and not (arguments.no_open or arguments.output):
        webbrowser.open(target.as_uri())
    return 0
