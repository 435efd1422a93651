"""Prepare, train and evaluate the FineTuneRuns of a file, or its FineTuneSweeps, on this machine.

It uses as many GPUs as resources.gpus asks for, or all that there are. Ctrl-C or a closed terminal stops it at a
checkpoint, and the same command goes on from there.
"""

import argparse
import errno
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple, TextIO, cast

from slurmtune_api.exits import Exit
from slurmtune_api.run import FineTuneRun
from slurmtune_api.status import RunStatus
from slurmtune_api.sweep import FineTuneSweep, SweepStatus
from slurmtune_cli.manifest import read_runs, read_sweeps, select_runs
from slurmtune_cli.output import print_message, print_result

_CLUSTER_ONLY = {"jobs", "history", "conditions", "observed_generation", "display", "work", "total_gpu_hours"}
_FILES = {"adapter_path", "model_path", "report_path"}


@contextmanager
def hangup_as_interrupt() -> Iterator[None]:
    """Inside, SIGHUP acts as Ctrl-C unless nohup ignores it, and output that nobody can read is dropped."""
    if (previous := signal.getsignal(signal.SIGHUP)) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    out, err = (cast(TextIO, _DroppingStream(stream)) for stream in (sys.stdout, sys.stderr))
    try:
        with redirect_stdout(out), redirect_stderr(err):
            yield
    finally:
        signal.signal(signal.SIGHUP, previous)
        out.flush()
        err.flush()


class _DroppingStream:
    """Writes can fail before the signal arrives, so its handler would be too late to redirect them."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._dropping():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._dropping():
            self._stream.flush()

    @contextmanager
    def _dropping(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EPIPE):
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a manifest; relative paths in it start from its folder")
    parser.add_argument("--root", type=Path, default=Path("slurmtune-runs"), help="where results go (%(default)s)")
    parser.add_argument("--name", help="only this run or sweep of the file")


@hangup_as_interrupt()
def execute(arguments: argparse.Namespace) -> int:
    subjects = read_sweeps(arguments.file, arguments.name) or select_runs(read_runs(arguments.file), arguments.name)
    results = {}
    for subject in subjects:
        done = _run(subject, arguments.root) if isinstance(subject, FineTuneRun) else _sweep(subject, arguments.root)
        results[subject.metadata.name] = done.status.model_dump(mode="json", exclude_none=True, exclude=_CLUSTER_ONLY)
        results[subject.metadata.name] |= done.files
        if done.status.state != "Succeeded":
            break
    print_result(results if len(subjects) > 1 else results[subject.metadata.name], arguments.output)
    if done.status.state == "Succeeded":
        return 0
    print_message(f"slurmtune: {done.status.message}")
    return 2 if done.code == Exit.WRONG_INPUT else 1


class _Done(NamedTuple):
    status: RunStatus | SweepStatus
    code: Exit
    files: dict[str, str]
    """Those of a sweep's best run."""


def _run(run: FineTuneRun, root: Path) -> _Done:
    from slurmtune_cli.local import ProgressBar, run_here

    with ProgressBar() as bar:
        status, code = run_here(run, root, bar)
    if status.headline:
        print_message(f"{run.metadata.name}: {status.headline}")
    return _Done(status, code, {})


def _sweep(sweep: FineTuneSweep, root: Path) -> _Done:
    from slurmtune_cli.local import ProgressBar
    from slurmtune_cli.local_sweep import run_sweep_here

    with ProgressBar() as bar:
        status, code, runs = run_sweep_here(sweep, root, bar)
    if status.state == "Succeeded":
        print_message(f"{sweep.metadata.name}: {status.message}")
    files = runs[status.best].status.model_dump(include=_FILES, exclude_none=True) if status.best else {}
    return _Done(status, code, files)
