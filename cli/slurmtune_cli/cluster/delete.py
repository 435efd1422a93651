"""Delete runs, sweeps with their runs, or endpoints. A job stops at a checkpoint, and all files stay.

Submitting the same manifest again finds that work. gc removes the files.
"""

import argparse

from slurmtune_api.kinds import Subject
from slurmtune_api.run import ABANDON_ANNOTATION, FineTuneRun
from slurmtune_api.sweep import FineTuneSweep
from slurmtune_cli.cluster import connection
from slurmtune_cli.cluster.base import ANY_KIND, Cluster
from slurmtune_cli.cluster.list import name_with_kind
from slurmtune_cli.cluster.suspend import sweep_of
from slurmtune_cli.output import print_message, print_result

_WAIT_SECONDS = 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="+", metavar="NAME", help=ANY_KIND)
    parser.add_argument("--no-wait", action="store_true", help="return before their jobs have ended")
    parser.add_argument("--abandon", action="store_true", help="while Slurm is out of reach: leave their jobs to you")
    connection.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    cluster = connection.connect(arguments)
    subjects = {name_with_kind(found): found for found in map(cluster.find_only, arguments.names)}
    going = [part for subject in subjects.values() for part in _with_its_runs(cluster, subject)]
    for subject in going if arguments.abandon else []:
        cluster.edit(subject, {"metadata": {"annotations": {ABANDON_ANNOTATION: "true"}}})
    for name, subject in subjects.items():
        if (sweep := sweep_of(subject)) and f"fts/{sweep}" not in subjects:
            print_message(f"Warning: the sweep {sweep} makes {name} again, unless its values are taken out there.")
        cluster.delete(type(subject), subject.metadata.name)
    cluster.advance()
    for subject in [] if arguments.no_wait else going:
        cluster.wait_until_gone(subject, _WAIT_SECONDS)
    message = f"{'Deleting' if arguments.no_wait else 'Deleted'} {', '.join(subjects)}. The files stay."
    print_result({"deleted": list(subjects)}, arguments.output, message)
    return 0


def _with_its_runs(cluster: Cluster, subject: Subject) -> list[Subject]:
    runs = cluster.all(FineTuneRun, subject.metadata.name) if isinstance(subject, FineTuneSweep) else []
    return [subject, *(run for run in runs if sweep_of(run) == subject.metadata.name)]
