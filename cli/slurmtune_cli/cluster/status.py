"""Show a run's progress and scores, a sweep's leaderboard, or an endpoint's address.

On a terminal it follows the work until it ends, or the endpoint answers. Ctrl-C stops only the display.
"""

import argparse

from slurmtune_cli.cluster import connection
from slurmtune_cli.cluster.base import ANY_KIND, KINDS
from slurmtune_cli.cluster.follow import say_how_to_reach, show_lines, show_live, status_fields, tunnel_to, updates
from slurmtune_cli.cluster.views import view
from slurmtune_cli.output import print_result, stdout_console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help=ANY_KIND)
    parser.add_argument("-w", "--watch", action="store_true", help="follow the run, also when not on a terminal")
    parser.add_argument("--once", action="store_true", help="show it once, also on a terminal")
    connection.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    console = stdout_console()
    is_live = console.is_terminal and not (arguments.output or arguments.once)
    cluster = connection.connect(arguments)
    subject = cluster.find(arguments.name, *KINDS)
    if is_live:
        subject = show_live(updates(cluster, subject), console)
    else:
        subject = show_lines(updates(cluster, subject)) if arguments.watch else subject
        if arguments.output:
            tunnel = tunnel_to(cluster, subject)
            print_result(status_fields(subject) | ({"tunnel": tunnel} if tunnel else {}), arguments.output)
        else:
            console.print(view(subject))
    if not arguments.output:
        say_how_to_reach(cluster, subject)
    return int(subject.status.state == "Failed")
