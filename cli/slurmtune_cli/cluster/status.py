"""Show a run's progress and scores, a sweep's leaderboard, or an endpoint's address.

On a terminal it follows the work until it ends, or the endpoint answers. Ctrl-C stops only the display.
"""

import argparse
import time
from collections.abc import Iterator

from rich.live import Live

from slurmtune_api.kinds import Subject
from slurmtune_cli.cluster import kubectl
from slurmtune_cli.cluster.views import view
from slurmtune_cli.output import print_message, print_result, stdout_console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help=kubectl.ANY_KIND)
    parser.add_argument("-w", "--watch", action="store_true", help="follow the run, also when not on a terminal")
    parser.add_argument("--once", action="store_true", help="show it once, also on a terminal")
    kubectl.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    console = stdout_console()
    is_live = console.is_terminal and not (arguments.output or arguments.once)
    snapshots = _poll(kubectl.Kubectl(arguments), arguments.name, follow=is_live or arguments.watch)
    if is_live:
        with Live(console=console, auto_refresh=False) as live:
            for run in snapshots:
                live.update(view(run), refresh=True)
    else:
        printed = ""
        for run in snapshots:
            if arguments.watch and printed != (
                printed := f"{run.status.state or 'Pending'}: {run.status.message or ''}"
            ):
                print_message(printed)
        if arguments.output:
            print_result(run.status.model_dump(mode="json", exclude_none=True, exclude={"work"}), arguments.output)
        else:
            console.print(view(run))
    return int(run.status.state == "Failed")


def _poll(cluster: kubectl.Kubectl, name: str, *, follow: bool) -> Iterator[Subject]:
    yield (subject := cluster.find(name, *kubectl.KINDS))
    while follow and not (subject.is_at_rest or (subject.is_seen and subject.status.state == "Serving")):
        time.sleep(kubectl.POLL_SECONDS)
        yield (subject := cluster.again(subject))
