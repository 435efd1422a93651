"""Print the log of a run's newest job, or follow the run through all its jobs."""

import argparse
import json
import subprocess
import sys
import threading
from pathlib import PurePosixPath

from slurmtune_api.endpoint import FineTuneEndpoint
from slurmtune_api.kinds import Workload
from slurmtune_api.run import FineTuneRun
from slurmtune_api.status import JobRecord
from slurmtune_api.text import escape_controls
from slurmtune_cli.cluster import connection
from slurmtune_cli.cluster.base import POLL_SECONDS, Cluster
from slurmtune_cli.cluster.errors import CommandError
from slurmtune_cli.cluster.files import Files
from slurmtune_trainer.core.errors import InputError

_FOLLOW = 'exec tail -c +1 -F -- "$1"'
_REST = '[ ! -e "$1" ] || exec tail -c "+$2" -- "$1"'  # a job that never started has no log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="the run, or fte/NAME for an endpoint")
    parser.add_argument("-f", "--follow", action="store_true", help="go on with later jobs, until the run ends")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--job", type=int, metavar="ID", help="start from this Slurm job")
    which.add_argument("--all", action="store_true", help="start from the first job")
    connection.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    cluster = connection.connect(arguments)
    run = cluster.find(arguments.name, FineTuneRun, FineTuneEndpoint)
    assert isinstance(run, Workload)
    files, first = cluster.files_of(run), _first_sequence(run, arguments)
    while True:
        job = next((job for job in run.status.jobs if job.sequence >= first), None)
        if job:
            log = _Log(files, run, job, as_json=arguments.output == "json")
            if arguments.follow and not job.outcome:
                run = log.follow(cluster)
            log.finish()
            first = job.sequence + 1
            if not (arguments.follow or arguments.all):
                return 0
        elif not arguments.follow or run.is_at_rest:
            return int(arguments.follow and run.status.state == "Failed")
        else:
            cluster.pause()
            run = cluster.again(run)


def read_logs(cluster: Cluster, run: Workload, *, of_all_jobs: bool) -> str:
    started, files = [job for job in run.status.jobs if job.start_time], cluster.files_of(run)
    logs = (files.output(_REST, _path_of(run, job), "1") for job in (started if of_all_jobs else started[-1:]))
    return escape_controls(b"".join(logs).decode(errors="replace"))


def _path_of(run: Workload, job: JobRecord) -> str:
    return str(PurePosixPath(run.status.log_path or "").with_name(f"{job.stage}-{job.id}.log"))


def _first_sequence(run: Workload, arguments: argparse.Namespace) -> int:
    jobs = run.status.jobs
    if not (jobs or arguments.follow):
        raise CommandError(f"{run.metadata.name} has had no job yet. {run.status.message or ''}".strip())
    if arguments.job is not None:
        if not (found := [job.sequence for job in jobs if job.id == arguments.job]):
            raise InputError("JobNotFound", f"the run's jobs are {', '.join(str(job.id) for job in jobs) or 'none'}")
        return found[-1]
    started = [job.sequence for job in jobs if job.start_time]
    return 0 if arguments.all or not started else started[-1]


class _Log:
    def __init__(self, files: Files, run: Workload, job: JobRecord, *, as_json: bool) -> None:
        self._files, self._run, self._job, self._as_json = files, run, job, as_json
        self._path = _path_of(run, job)
        self._printed_bytes = 0
        print(f"--- {job.stage}, job {job.id}{'' if job.start_time else ', not started'}", file=sys.stderr, flush=True)

    def follow(self, cluster: Cluster) -> Workload:
        """Until the job has ended, over one connection. `finish` prints whatever that missed."""
        with self._files.start(_FOLLOW, self._path, errors=subprocess.DEVNULL) as tail:

            def copy() -> None:
                for line in tail.stdout or []:
                    if line.endswith(b"\n"):
                        self._print(line)

            (printer := threading.Thread(target=copy, daemon=True)).start()
            try:
                while True:
                    printer.join(POLL_SECONDS)
                    cluster.advance()
                    run = cluster.again(self._run)
                    if not any(job.name == self._job.name and not job.outcome for job in run.status.jobs):
                        return run
                    if not printer.is_alive():  # the connection is gone, so each poll opens a new one
                        self.finish()
                        cluster.pause()
            finally:
                tail.terminate()
                printer.join(5)

    def finish(self) -> None:
        with self._files.open(_REST, self._path, str(self._printed_bytes + 1)) as (_, rest):
            for line in rest:
                self._print(line)

    def _print(self, line: bytes) -> None:
        self._printed_bytes += len(line)
        text = line.decode(errors="replace").removesuffix("\n")
        entry = {"job": self._job.id, "stage": self._job.stage, "line": text}
        print(json.dumps(entry) if self._as_json else escape_controls(text), flush=True)
