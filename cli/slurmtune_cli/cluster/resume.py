"""Let a suspended run or sweep go on from its checkpoints, or an endpoint serve again."""

import argparse

from slurmtune_cli.cluster import connection
from slurmtune_cli.cluster.base import ANY_KIND
from slurmtune_cli.cluster.errors import CommandError
from slurmtune_cli.cluster.list import name_with_kind
from slurmtune_cli.cluster.rerun import request_rerun
from slurmtune_cli.cluster.suspend import find_unowned
from slurmtune_cli.output import print_result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help=ANY_KIND)
    connection.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    cluster = connection.connect(arguments)
    subject = find_unowned(cluster, arguments.name, "resume")
    name, status = name_with_kind(subject), subject.status
    message = f"{name} goes on now. Follow it with: {cluster.hint('status', name)}"
    if subject.spec.suspend:
        cluster.edit(subject, {"spec": {"suspend": None}})
    elif subject.is_at_rest and status.reason == "Idle":
        request_rerun(cluster, subject)
    elif subject.is_at_rest and status.state == "Suspended":
        raise CommandError(f"{name} was not suspended by hand. {status.message}")
    elif subject.is_at_rest and status.state == "Failed":
        raise CommandError(f"{name} has failed. Retry it with: {cluster.hint('rerun', name)}")
    else:
        message = f"{name} is not suspended. It is {status.state or 'Pending'}."
    cluster.advance()
    print_result({"name": subject.metadata.name, "suspend": False}, arguments.output, message)
    return 0
