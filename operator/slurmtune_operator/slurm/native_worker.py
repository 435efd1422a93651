"""Calls pyslurm for one user: a token on the first line of input, then a call and its answer on each line.

It is a process of its own because libslurm reads its token once, blocks, and exits on a bad slurm.conf. It needs only
the standard library, so any Python that has pyslurm can run it.
"""

import importlib
import json
import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any

_INFINITE = 0xFFFFFFFF


def _facts(job: Any) -> dict[str, Any]:
    """What the controller's and accounting's records have in common."""
    user = job.user_name or ""
    return {
        "id": job.id,
        "name": job.name,
        "user": "" if user.isdigit() else user,  # this host need not know the cluster's users
        "state": job.state,
        "submit_time": job.submit_time,
        "start_time": job.start_time,
        "comment": (job.comment or "").strip(),
        "exit_code": job.exit_code,
        "signal": job.exit_code_signal or None,
        "failed_node": getattr(job, "failed_node", None) or "",  # the controller's has it from pyslurm 25.05 on
    }


def _calls(pyslurm: Any) -> dict[str, Callable[..., Any]]:
    def job(job_id: int) -> dict[str, Any]:
        found = pyslurm.Job.load(job_id)
        return _facts(found) | {
            "reason": found.state_reason,
            "partition": found.partition,
            "end_time": None if found.state in ("PENDING", "RUNNING", "SUSPENDED") else found.end_time,
            "run_seconds": found.run_time or 0,
            "time_limit_minutes": found.time_limit,
            "nodes": found.allocated_nodes or "",
            "restarts": found.requeue_count,
        }

    def past_job(found: Any) -> dict[str, Any]:
        return _facts(found) | {
            "from_accounting": True,
            "end_time": found.end_time,
            "run_seconds": found.elapsed_time or 0,
            "nodes": (found.nodelist or "").removeprefix("None assigned"),
            "cancelled_by_user": found.cancelled_by not in (None, "root", "slurm", str(_INFINITE)),
        }

    def past_jobs(job_id: int) -> list[dict[str, Any]]:
        return list(map(past_job, pyslurm.db.Jobs.load(pyslurm.db.JobFilter(ids=[job_id])).values()))

    def submit(script: str, description: dict[str, Any]) -> Any:
        # pyslurm first tries a script as a path, and chokes on a long one.
        with tempfile.NamedTemporaryFile("w") as file:
            file.write(script)
            file.flush()
            return pyslurm.JobSubmitDescription(script=file.name, **description).submit()

    def change(job_id: int, **changes: Any) -> None:
        pyslurm.Job(job_id).modify(pyslurm.JobSubmitDescription(**changes))

    return {
        "version": lambda: pyslurm.__version__,
        "states": lambda: [(found.id, found.state) for found in pyslurm.Jobs.load().values()],
        "job": job,
        "past_jobs": past_jobs,
        "node_address": lambda name: pyslurm.Node.load(name).address,
        "submit": submit,
        # pyslurm sends no empty text.
        "release": lambda job_id, more: change(job_id, priority=_INFINITE, comment=" ", **more),
        "shorten": lambda job_id, minutes: change(job_id, time_limit=minutes),
        "ask_to_stop": lambda job_id: pyslurm.Job(job_id).send_signal("SIGUSR2", steps="batch"),
        "cancel": lambda job_id: pyslurm.Job(job_id).cancel(),
    }


def main() -> None:
    # pyslurm copies each SLURM_ variable of os.environ into every job. putenv reaches libslurm alone.
    settings = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("SLURM_")}
    for name, value in (settings | {"SLURM_JWT": json.loads(input())}).items():
        os.putenv(name, value)
    pyslurm = importlib.import_module("pyslurm")
    calls = _calls(pyslurm)
    for name, *arguments in map(json.loads, sys.stdin):
        try:
            answer = {"result": calls[name](*arguments)}
        except pyslurm.RPCError as error:
            answer = {"error": [error.errno, error.msg]}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
