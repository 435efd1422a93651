"""Have a run read its inputs again and do what is left. This also retries a failed run, from its checkpoints.

A sweep passes this on to all its runs. An endpoint wakes.
"""

import argparse
from datetime import UTC, datetime

from slurmtune_api.meta import RERUN_ANNOTATION, Resource
from slurmtune_cli.cluster import connection, secrets
from slurmtune_cli.cluster.base import ANY_KIND, KINDS, Cluster
from slurmtune_cli.output import print_result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help=ANY_KIND)
    connection.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    cluster = connection.connect(arguments)
    run = cluster.find(arguments.name, *KINDS)
    if cluster.is_login_node:  # a new token is a common reason to retry
        for secret in secrets.as_documents(secrets.from_environment(cluster, run, {})):
            cluster.apply(secret)
    mark = request_rerun(cluster, run)
    cluster.advance()
    name, when = run.metadata.name, "once it is resumed" if run.spec.suspend else "now"
    print_result({"name": name, "rerun": mark}, arguments.output, f"{name} goes again {when}.")
    return 0


def request_rerun(cluster: Cluster, subject: Resource) -> str:
    mark = datetime.now(UTC).isoformat(timespec="milliseconds")
    cluster.edit(subject, {"metadata": {"annotations": {RERUN_ANNOTATION: mark}}})
    return mark
