"""Fetch a run's report, and open it in a browser."""

import argparse
import sys
import webbrowser
from pathlib import Path

from slurmtune_cli.cluster import kubectl
from slurmtune_cli.cluster.files import Files
from slurmtune_cli.output import print_result
from slurmtune_trainer.files import publishing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="the run")
    parser.add_argument("--to", type=Path, metavar="FILE", help="default: NAME.html")
    parser.add_argument("--no-open", action="store_true", help="only save it, as it does when not on a terminal")
    kubectl.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    cluster = kubectl.Kubectl(arguments)
    run = cluster.run(arguments.name)
    if not (source := run.status.report_path):
        raise kubectl.CommandError(f"{arguments.name} has no report yet. It is {run.status.state or 'Pending'}")
    target: Path = arguments.to or Path()
    target = (target / f"{arguments.name}.html" if target.is_dir() else target).absolute()
    with publishing(target) as draft:
        draft.write_bytes(Files.of(cluster, run).output('exec cat -- "$1"', source))
    print_result({"path": str(target), "source": source}, arguments.output, str(target))
    if sys.stdout.isatty() and not (arguments.no_open or arguments.output):
        webbrowser.open(target.as_uri())
    return 0
