"""Stop a run or a sweep at a checkpoint, or an endpoint, and free its GPUs. resume goes on from there."""

import argparse

from slurmtune_api.kinds import Subject
from slurmtune_api.run import FineTuneRun
from slurmtune_cli.cluster import connection
from slurmtune_cli.cluster.base import ANY_KIND, Cluster
from slurmtune_cli.cluster.list import name_with_kind
from slurmtune_cli.output import print_result
from slurmtune_trainer.core.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help=ANY_KIND)
    connection.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    cluster = connection.connect(arguments)
    subject = find_unowned(cluster, arguments.name, "suspend")
    name, state, suspend = name_with_kind(subject), subject.status.state, subject.spec.suspend
    if suspend:
        message = f"{name} was told to suspend already."
    elif subject.is_at_rest and state != "Suspended":
        message = f"{name} is {state}, so there is nothing to stop."
    else:
        cluster.edit(subject, {"spec": {"suspend": (suspend := True)}})
        cluster.advance()
        message = f"{name} stops now. Go on with: {cluster.hint('resume', name)}"
    print_result({"name": subject.metadata.name, "suspend": suspend}, arguments.output, message)
    return 0


def find_unowned(cluster: Cluster, reference: str, command: str) -> Subject:
    """Refuses a sweep's run, since the sweep would undo the edit."""
    subject = cluster.find_only(reference)
    if isinstance(subject, FineTuneRun) and (sweep := sweep_of(subject)):
        way = cluster.hint(command, f"fts/{sweep}")
        raise InputError("InvalidArguments", f"the sweep {sweep} decides when {subject.metadata.name} runs. Use {way}")
    return subject


def sweep_of(subject: Subject) -> str | None:
    return next((owner.name for owner in subject.metadata.owner_references if owner.kind == "FineTuneSweep"), None)
