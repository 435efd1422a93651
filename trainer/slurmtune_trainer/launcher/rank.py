"""A task's side of the channel: it tells the launcher how it goes and how it ends."""

import faulthandler
import json
import logging
import os
import signal
import traceback
from collections.abc import Callable

from slurmtune_api.exits import Exit
from slurmtune_trainer.errors import explain, first_line, raised_at
from slurmtune_trainer.launcher.channel import Message, send
from slurmtune_trainer.launcher.secrets import redacted, secrets_of

_RANK = int(os.getenv("SLURM_PROCID", "0"))
_ORDERLY = (Exit.DONE, Exit.STOPPED, Exit.BUDGET_SPENT, Exit.IDLE)


def tell(message: Message) -> None:
    send({"rank": _RANK, "node": os.environ["SLURMD_NODENAME"], **message})


def ending(error: Exception, secrets: list[str]) -> Message:
    """Secrets go before any text is cut short, since half of one could no longer be recognised."""
    if known := explain(error):
        logging.info("%s", known)
        if known.code in _ORDERLY:
            return {"code": known.code}
        failure = {"location": known.location} if known.location else {}
        if known is not error:
            failure["exception"] = type(error).__name__
        return {
            "code": known.code,
            "reason": known.reason,
            "message": redacted(str(known), secrets),
            "failure": failure,
        }
    traceback.print_exception(error)
    # Reports are public, and an exception in prepare may quote a row.
    prepares = json.loads(os.getenv("SLURMTUNE_ORDER", "{}")).get("stage", "prepare") == "prepare"
    detail = "" if prepares else f": {first_line(redacted(str(error), secrets))}"
    return {"code": Exit.CRASHED, "failure": {"exception": type(error).__name__ + detail, "location": raised_at(error)}}


def conclude(work: Callable[[], None]) -> None:
    """Do the work, tell the launcher how it ended, and exit."""
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)
    logging.basicConfig(format=f"%(asctime)s [{_RANK}] %(message)s", level=logging.INFO if _RANK == 0 else None)
    logging.getLogger("httpx2").setLevel(logging.WARNING)
    tell({})
    try:
        work()
        end: Message = {"code": Exit.DONE}
    except Exception as error:
        end = ending(error, secrets_of(json.loads(os.environ["SLURMTUNE_ORDER"])))
    tell({"end": end})
    # An interpreter's tear-down takes seconds of GPU time, and can hang on a broken process group.
    os._exit(0 if end["code"] in _ORDERLY else end["code"])
