"""End a run's training now, even if it is suspended, and score and publish what it has learned.

Its checkpoint is kept, so --undo goes on from there to the whole run's result.
"""

import argparse

from slurmtune_api.run import FineTuneRun
from slurmtune_cli.cluster import connection
from slurmtune_cli.cluster.errors import CommandError
from slurmtune_cli.cluster.follow import is_done
from slurmtune_cli.output import print_result
from slurmtune_trainer.core.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="the run")
    parser.add_argument("--undo", action="store_true", help="go on training a run that was finished early")
    connection.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    cluster = connection.connect(arguments)
    run = cluster.find(arguments.name, FineTuneRun)
    assert isinstance(run, FineTuneRun)
    finish, message = _undo(run) if arguments.undo else _finish(run)
    if finish != run.spec.finish:
        cluster.edit(run, {"spec": {"finish": finish or None}})
        cluster.advance()
        message += f" Follow it with: {cluster.hint('status', run.metadata.name)}"
    print_result({"name": run.metadata.name, "finish": finish}, arguments.output, message)
    return 0


def _finish(run: FineTuneRun) -> tuple[bool, str]:
    """The value for spec.finish, and what follows from it."""
    name, status = run.metadata.name, run.status
    if not run.spec.trains:
        raise InputError("InvalidArguments", f"{name} has the task {run.spec.task}, and so no training to finish")
    if run.spec.finish:
        return True, f"{name} was told to finish already. --undo trains the rest."
    if run.is_seen and not status.finished_step and (is_done(run) or status.adapter_path or status.model_path):
        return False, f"{name} has ended its training already."
    if not (status.work.checkpoint_step or (status.progress and status.progress.step)):
        raise CommandError(f"{name} has trained no step yet. To stop it, suspend or delete it")
    return True, f"{name} ends its training now, and is then scored."


def _undo(run: FineTuneRun) -> tuple[bool, str]:
    name = run.metadata.name
    if not run.spec.finish:
        return False, f"{name} was not told to finish."
    return False, f"{name} goes on {'once it is resumed' if run.spec.suspend else 'now'}."
