"""The `slurmtune` command. Exit status: 0 done, 1 the run failed, 2 the input is wrong."""

import argparse
import sys
from importlib.metadata import version
from pathlib import Path

from slurmtune_cli.manifest import ManifestError


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(prog="slurmtune", description="Fine-tune LLMs on Slurm, or on this machine.")
    root.add_argument("--version", action="version", version=version("slurmtune"))
    commands = root.add_subparsers(dest="command", required=True)
    run = commands.add_parser(
        "run",
        help="prepare, train and evaluate a FineTuneRun on this machine",
        description="Prepare, train and evaluate a FineTuneRun on this machine, on one GPU if it has any. "
        "Ctrl-C stops at a checkpoint, and the same command goes on from there.",
    )
    run.add_argument("file", type=Path, help="a manifest; relative paths in it start from its folder")
    run.add_argument("--root", type=Path, default=Path("slurmtune-runs"), help="where results go (%(default)s)")
    run.add_argument("-o", "--output", choices=("yaml", "json"), default="yaml", help="how to print the status")
    return root


def main() -> int:
    arguments = parser().parse_args()
    try:
        from slurmtune_cli.run import run_command

        return run_command(arguments.file, arguments.root, arguments.output)
    except ManifestError as error:
        print(f"slurmtune: {error}", file=sys.stderr)
        return 2
