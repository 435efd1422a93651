"""The `slurmtune` command, also `kubectl finetune`. Exit status: 0 done, 1 the run failed, 2 the input is wrong."""

import argparse
import logging
import os
import sys
from importlib.metadata import version
from pathlib import Path

from slurmtune_api.exits import Exit
from slurmtune_cli import chat, compare, convert, fetch, init, plan, render, run, score
from slurmtune_cli.cluster import (
    delete,
    doctor,
    finish,
    gc,
    logs,
    pull,
    push,
    report,
    rerun,
    resume,
    status,
    submit,
    suspend,
)
from slurmtune_cli.cluster import list as list_command
from slurmtune_cli.extras import require_trainer
from slurmtune_cli.output import WarningHandler, print_message
from slurmtune_trainer.core.errors import as_stage_error
from slurmtune_trainer.core.garbage import collect_rarely

# Each module has `add_arguments` and `execute`. The first group imports the training libraries, but only in `execute`.
_WITH_THE_TRAINER = [chat, compare, run, plan, convert, score]
_WITHOUT_THE_TRAINER = [init, submit, list_command, status, logs, report, pull, push, finish, suspend, resume, rerun]
_WITHOUT_THE_TRAINER += [delete, gc, doctor, fetch, render]


def parser() -> argparse.ArgumentParser:
    name = "kubectl finetune" if Path(sys.argv[0]).stem == "kubectl-finetune" else "slurmtune"
    root = argparse.ArgumentParser(prog=name, description="Fine-tune LLMs on Slurm, or on this machine.")
    root.add_argument("--version", action="version", version=version("slurmtune"))
    commands = root.add_subparsers(metavar="COMMAND", required=True)
    for module in _WITHOUT_THE_TRAINER + _WITH_THE_TRAINER:
        summary = str(module.__doc__).partition("\n")[0]
        command = commands.add_parser(module.__name__.rpartition(".")[2], help=summary, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("-o", "--output", choices=("yaml", "json"), help="print the result in this format")
        command.set_defaults(module=module)
    return root


def main() -> int:
    collect_rarely()
    arguments = parser().parse_args()
    for name in ("HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS"):
        os.environ.setdefault(name, "1")
    logger = logging.getLogger("slurmtune_trainer")
    logger.handlers, logger.propagate = [WarningHandler(logging.WARNING)], False
    try:
        if arguments.module in _WITH_THE_TRAINER:
            require_trainer()
        code: int = arguments.module.execute(arguments)
    except (KeyboardInterrupt, BrokenPipeError):
        return 1
    except Exception as error:
        if not (known := as_stage_error(error)):
            raise
        print_message(f"slurmtune: {known}")
        return 2 if known.code == Exit.WRONG_INPUT else 1
    return code
