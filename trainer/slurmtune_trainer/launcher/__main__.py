"""The entry point of every job. It starts the stage's ranks, and reports to the job's Slurm comment and the ledger."""

import json
import math
import os
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path

from slurmtune_api.exits import Exit
from slurmtune_trainer.core.errors import StageError, as_stage_error
from slurmtune_trainer.core.files import Ownership
from slurmtune_trainer.core.redact import secrets_of
from slurmtune_trainer.launcher import allocation, ledger, privileges, runtimes
from slurmtune_trainer.launcher.channel import Message
from slurmtune_trainer.launcher.environment import check_source_files, task_environment
from slurmtune_trainer.launcher.rank_monitor import RankMonitor
from slurmtune_trainer.launcher.supervisor import Deadlines, Supervisor, log

_EXIT_SECONDS = 0.5  # from killing the tasks to Slurm's end of the job


def main() -> Exit:
    spec = json.loads(os.environ["SLURMTUNE_ORDER"])
    # One job is one attempt. Requeued by hand, it would spend its budget twice and overwrite its ledger entry.
    if int(os.getenv("SLURM_RESTART_COUNT", "0")):
        return Exit.STOPPED
    return launch(spec)


def launch(spec: Message) -> Exit:
    # Training can do without scontrol. These stages cannot: their result is the report that scontrol posts.
    if not shutil.which("srun") or (spec["stage"] in ("prepare", "serve") and not shutil.which("scontrol")):
        return Exit.NO_SLURM_COMMANDS
    try:
        Ownership(Path(spec["directory"]), spec["job"]).take()
        if lost_job := spec.get("recovers"):
            allocation.post_comment(ledger.recovered_report(Path(spec["directory"]), lost_job))
            return Exit.DONE
        check_source_files(spec)
        environment = task_environment(spec)
        command = runtimes.command(spec, environment)
        if spec["stage"] == "serve":
            environment[allocation.LISTEN_VARIABLE] = allocation.listen_address()
        if spec["stage"] == "prepare" and spec.get("isCheckup"):
            environment[privileges.VARIABLE] = privileges.root_access()
    except (OSError, StageError) as error:
        if not (known := as_stage_error(error)):
            raise
        log(str(known))
        allocation.post_comment({"final": True, "reason": known.reason, "message": str(known)})
        return known.code
    return _run_stage(spec, command, environment)


def _run_stage(spec: Message, command: list[str], environment: dict[str, str]) -> Exit:
    clock = allocation.JobClock.of_this_job()
    monitor = RankMonitor(secrets_of(spec))
    supervisor = Supervisor(monitor)
    posted: Message | None = None

    def write_ledger(code: Exit | None = None) -> None:
        # Slurm's clock for a job stops when it sends TERM, though the tasks run on to save.
        seconds = (supervisor.terminated_at or time.time()) - clock.start - supervisor.suspended_seconds
        ledger.write_entry(spec, clock.start, seconds, code, monitor.report)

    def post_report() -> None:
        nonlocal posted
        if (report := monitor.report) != posted and allocation.post_comment(report):
            posted = report

    finished = threading.Event()
    threads = [_repeat(write_ledger, finished, clock.start, 30), _repeat(post_report, finished, clock.start, 10)]
    deadlines = _deadlines(spec, clock)
    with allocation.reserve_port() as port:
        rank_variables = {
            "MASTER_ADDR": allocation.head_node_name(),
            "MASTER_PORT": str(port.getsockname()[1]),
            allocation.BATCH_NODE_VARIABLE: os.environ["SLURMD_NODENAME"],
            "SLURMTUNE_DEADLINE": str(deadlines.kill_at),
        }
        code = supervisor.run(command, environment | rank_variables, deadlines)
    finished.set()
    for thread in threads:
        thread.join()
    monitor.report = monitor.report | {"final": True}
    write_ledger(code)
    post_report()
    return code


def _repeat(action: Callable[[], None], until: threading.Event, start: float, max_interval: int) -> threading.Thread:
    """Runs in its own thread, since storage or slurmctld may stall. The interval is 0.5% of the job's age."""

    def loop() -> None:
        action()
        while not until.wait(min(max((time.time() - start) / 200, 1), max_interval)):
            action()

    thread = threading.Thread(target=loop, daemon=True)
    thread.start()
    return thread


def _deadlines(spec: Message, clock: allocation.JobClock) -> Deadlines:
    kill_at = clock.start + spec.get("budgetSeconds", math.inf) - _EXIT_SECONDS
    needs_warning = spec["stage"] == "train" and kill_at > clock.end
    return Deadlines(
        warn_at=clock.checkpoint_at(spec["stopGraceSeconds"]) if needs_warning else math.inf,
        kill_at=kill_at,
        # A download can go long without a heartbeat, and prepare holds no GPU.
        hang_timeout=math.inf if spec["stage"] == "prepare" else spec["hangTimeoutSeconds"],
    )


if __name__ == "__main__":
    raise SystemExit(main())
