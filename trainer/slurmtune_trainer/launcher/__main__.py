"""The first program of every job. It starts the stage's tasks, and reports on them to Slurm and to the ledger."""

import json
import math
import os
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path

from slurmtune_api.exits import Exit
from slurmtune_trainer.errors import StageError, explain
from slurmtune_trainer.files import Ownership
from slurmtune_trainer.launcher import allocation, ledger, privileges, runtimes
from slurmtune_trainer.launcher.channel import Message
from slurmtune_trainer.launcher.environment import check_source_files, task_environment
from slurmtune_trainer.launcher.secrets import secrets_of
from slurmtune_trainer.launcher.supervisor import Limits, Supervisor, log
from slurmtune_trainer.launcher.witness import Witness

_EXIT_SECONDS = 0.5  # from killing the tasks to Slurm's end of the job


def main() -> Exit:
    order = json.loads(os.environ["SLURMTUNE_ORDER"])
    # One job is one attempt. Requeued by hand, it would spend its budget twice and overwrite its ledger entry.
    if int(os.getenv("SLURM_RESTART_COUNT", "0")):
        return Exit.STOPPED
    return launch(order)


def launch(order: Message) -> Exit:
    # Training can do without scontrol. These cannot, since their report is their result.
    if not shutil.which("srun") or (order["stage"] in ("prepare", "serve") and not shutil.which("scontrol")):
        return Exit.NO_SLURM_COMMANDS
    try:
        Ownership(Path(order["directory"]), order["job"]).take()
        if lost_job := order.get("recovers"):
            allocation.post_comment(ledger.recovered_report(Path(order["directory"]), lost_job))
            return Exit.DONE
        check_source_files(order)
        environment = task_environment(order)
        command = runtimes.command(order, environment)
        if order["stage"] == "serve":
            environment[allocation.LISTEN_VARIABLE] = allocation.listen_address()
        if order["stage"] == "prepare" and order.get("isCheckup"):
            environment[privileges.VARIABLE] = privileges.root_access()
    except (OSError, StageError) as error:
        if not (known := explain(error)):
            raise
        log(str(known))
        allocation.post_comment({"final": True, "reason": known.reason, "message": str(known)})
        return known.code
    return _run_stage(order, command, environment)


def _run_stage(order: Message, command: list[str], environment: dict[str, str]) -> Exit:
    clock = allocation.Clock.of_this_job()
    witness = Witness(secrets_of(order))
    supervisor = Supervisor(witness)
    posted: Message | None = None

    def write_ledger(code: Exit | None = None) -> None:
        # Slurm's clock for a job stops when it sends TERM, though the tasks run on to save.
        seconds = (supervisor.terminated_at or time.time()) - clock.start - supervisor.suspended_seconds
        ledger.write_entry(order, clock.start, seconds, code, witness.report)

    def post_report() -> None:
        nonlocal posted
        if (report := witness.report) != posted and allocation.post_comment(report):
            posted = report

    finished = threading.Event()
    chores = [_repeat(write_ledger, finished, clock, 30), _repeat(post_report, finished, clock, 10)]
    limits = _limits(order, clock)
    with allocation.reserve_port() as port:
        ours = {
            "MASTER_ADDR": allocation.head_node_name(),
            "MASTER_PORT": str(port.getsockname()[1]),
            allocation.BATCH_NODE_VARIABLE: os.environ["SLURMD_NODENAME"],
            "SLURMTUNE_DEADLINE": str(limits.kill_at),
        }
        code = supervisor.run(command, environment | ours, limits)
    finished.set()
    for chore in chores:
        chore.join()
    witness.report = witness.report | {"final": True}
    write_ledger(code)
    post_report()
    return code


def _repeat(chore: Callable[[], None], until: threading.Event, clock: allocation.Clock, most: int) -> threading.Thread:
    """Each in its own thread, since storage or slurmctld may stall. The pause is half a percent of the job's age."""

    def loop() -> None:
        chore()
        while not until.wait(min(max((time.time() - clock.start) / 200, 1), most)):
            chore()

    thread = threading.Thread(target=loop, daemon=True)
    thread.start()
    return thread


def _limits(order: Message, clock: allocation.Clock) -> Limits:
    kill_at = clock.start + order.get("budgetSeconds", math.inf) - _EXIT_SECONDS
    needs_warning = order["stage"] == "train" and kill_at > clock.end
    return Limits(
        warn_at=clock.warning(order["stopGraceSeconds"]) if needs_warning else math.inf,
        kill_at=kill_at,
        # A download can be silent for long, and prepare holds no GPU.
        silence_seconds=math.inf if order["stage"] == "prepare" else order["hangTimeoutSeconds"],
    )


if __name__ == "__main__":
    raise SystemExit(main())
