"""A rank's side of the channel: it sends heartbeats, reports and its exit status to the launcher."""

import faulthandler
import json
import logging
import os
import signal
import traceback
from collections.abc import Callable

from slurmtune_api.exits import Exit
from slurmtune_trainer.core.errors import as_stage_error, first_line, raised_at
from slurmtune_trainer.core.redact import redacted, secrets_of
from slurmtune_trainer.launcher.channel import Message, send
from slurmtune_trainer.launcher.kernel_cache import node_local_kernels

_RANK = int(os.getenv("SLURM_PROCID", "0"))
_CLEAN_EXITS = (Exit.DONE, Exit.STOPPED, Exit.BUDGET_SPENT, Exit.IDLE)


def notify_launcher(message: Message) -> None:
    send({"rank": _RANK, "node": os.environ["SLURMD_NODENAME"], **message})


def exit_message(error: Exception, secrets: list[str]) -> Message:
    """The exit message for an error. Secrets are redacted before truncation, since half of one would not match."""
    if known := as_stage_error(error):
        logging.info("%s", known)
        if known.code in _CLEAN_EXITS:
            return {"code": known.code}
        failure = {"location": known.location} if known.location else {}
        if known is not error:
            failure["exception"] = type(error).__name__
        message = redacted(str(known), secrets)
        return {"code": known.code, "reason": known.reason, "message": message, "failure": failure}
    traceback.print_exception(error)
    # Reports are public, and an exception in prepare may quote a row.
    prepares = json.loads(os.getenv("SLURMTUNE_ORDER", "{}")).get("stage", "prepare") == "prepare"
    detail = "" if prepares else f": {first_line(redacted(str(error), secrets))}"
    return {"code": Exit.CRASHED, "failure": {"exception": type(error).__name__ + detail, "location": raised_at(error)}}


def run_and_exit(work: Callable[[], None]) -> None:
    """Runs `work`, sends its exit status to the launcher, and exits."""
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)
    logging.basicConfig(format=f"%(asctime)s [{_RANK}] %(message)s", level=logging.INFO if _RANK == 0 else None)
    logging.getLogger("httpx2").setLevel(logging.WARNING)
    notify_launcher({})
    spec = json.loads(os.environ["SLURMTUNE_ORDER"])
    try:
        with node_local_kernels(spec):
            work()
        end: Message = {"code": Exit.DONE}
    except Exception as error:
        end = exit_message(error, secrets_of(spec))
    notify_launcher({"end": end})
    # An interpreter's tear-down takes seconds of GPU time, and can hang on a broken process group.
    os._exit(0 if end["code"] in _CLEAN_EXITS else end["code"])
