"""Prepare, train and evaluate the FineTuneRuns of a file on this machine.

It uses one GPU if there is any. Ctrl-C or a closed terminal stops it at a checkpoint, and the same command goes on from
there.
"""

import argparse
from pathlib import Path

from slurmtune_api.exits import Exit
from slurmtune_cli.hangup import hangup_as_interrupt
from slurmtune_cli.manifest import chosen, read_runs
from slurmtune_cli.output import print_message, print_result

_CLUSTER_ONLY = {"jobs", "history", "conditions", "observed_generation", "display", "work", "total_gpu_hours"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a manifest; relative paths in it start from its folder")
    parser.add_argument("--root", type=Path, default=Path("slurmtune-runs"), help="where results go (%(default)s)")
    parser.add_argument("--name", help="only this run of the file")


@hangup_as_interrupt()
def execute(arguments: argparse.Namespace) -> int:
    runs = chosen(read_runs(arguments.file), arguments.name)
    from slurmtune_cli.local import LocalRun, environment_of
    from slurmtune_cli.progress import ProgressBar

    statuses = {}
    for run in runs:
        with environment_of(run), ProgressBar() as bar:
            local = LocalRun(run, arguments.root.resolve(), bar)
            code = local.finish()
        statuses[run.metadata.name] = local.status.model_dump(mode="json", exclude_none=True, exclude=_CLUSTER_ONLY)
        if local.status.state != "Succeeded":
            break
    print_result(statuses if len(runs) > 1 else statuses[run.metadata.name], arguments.output)
    if local.status.state == "Succeeded":
        return 0
    print_message(f"slurmtune: {local.status.message}")
    return 2 if code == Exit.WRONG_INPUT else 1
