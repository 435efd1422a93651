"""The first program of every job. It starts the stage's tasks, and reports on them to Slurm and to the ledger."""

import json
import math
import os
import pwd
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path

from slurmtune_api.exits import Exit
from slurmtune_trainer.errors import StageError, explain
from slurmtune_trainer.files import Ownership
from slurmtune_trainer.launcher import allocation, ledger, runtimes
from slurmtune_trainer.launcher.channel import Message
from slurmtune_trainer.launcher.secrets import secrets_of
from slurmtune_trainer.launcher.supervisor import Limits, Supervisor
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
        command = [] if order.get("recovers") else runtimes.command(order)
        if order["stage"] == "serve":
            os.environ[allocation.LISTEN_VARIABLE] = allocation.listen_address()
    except (OSError, StageError) as error:
        if not (known := explain(error)):
            raise
        allocation.post_comment({"final": True, "message": str(known)})
        return known.code
    if lost_job := order.get("recovers"):
        allocation.post_comment(ledger.recovered_report(Path(order["directory"]), lost_job))
        return Exit.DONE
    return _run_stage(order, command)


def _run_stage(order: Message, command: list[str]) -> Exit:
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
        code = supervisor.run(command, _environment(order, port.getsockname()[1], limits), limits)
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


def _environment(order: Message, port: int, limits: Limits) -> dict[str, str]:
    defaults = {"PYTHONUNBUFFERED": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
    defaults["OMP_WAIT_POLICY"] = "PASSIVE"  # threads that spin make jobs that share cores many times slower
    try:
        account = pwd.getpwuid(os.getuid())
        defaults |= {"HOME": account.pw_dir, "USER": account.pw_name}
    except KeyError:  # a directory user whom this node cannot look up
        defaults |= {"HOME": order["cache"], "USER": os.getenv("SLURM_JOB_USER", "")}
    if "HF_HOME" not in os.environ:
        defaults |= {"HF_HUB_CACHE": f"{order['cache']}/hub", "HF_DATASETS_CACHE": f"{order['cache']}/datasets"}
    ours = {
        "MASTER_ADDR": allocation.head_node_name(),
        "MASTER_PORT": str(port),
        "SLURMTUNE_DEADLINE": str(limits.kill_at),
    }
    return defaults | dict(os.environ) | ours


if __name__ == "__main__":
    raise SystemExit(main())
