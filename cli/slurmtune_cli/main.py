"""The `slurmtune` command. Exit status: 0 done, 1 the run failed, 2 the input is wrong."""

import argparse
import os
import sys
from importlib.metadata import version
from importlib.util import find_spec

from slurmtune_api.exits import Exit
from slurmtune_cli import convert, plan, run, score
from slurmtune_trainer.errors import InputError, explain

# Each module has `add_arguments` and `execute`, and imports the training libraries only in the second.
_COMMANDS = {"run": run, "plan": plan, "convert": convert, "score": score}


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(prog="slurmtune", description="Fine-tune LLMs on Slurm, or on this machine.")
    root.add_argument("--version", action="version", version=version("slurmtune"))
    commands = root.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = str(module.__doc__).partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("-o", "--output", choices=("yaml", "json"), default="yaml", help="how to print the result")
    return root


def main() -> int:
    arguments = parser().parse_args()
    for name in ("HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS"):
        os.environ.setdefault(name, "1")
    try:
        if not all(map(find_spec, ("torch", "peft", "trl", "datasets"))):
            raise InputError("PackageMissing", "this needs the trainer extra: pip install '.[trainer]' in its folder")
        status: int = _COMMANDS[arguments.command].execute(arguments)
    except KeyboardInterrupt:
        return 1
    except Exception as error:
        if not (known := explain(error)):
            raise
        print(f"slurmtune: {known}", file=sys.stderr)
        return 2 if known.code == Exit.WRONG_INPUT else 1
    return status
