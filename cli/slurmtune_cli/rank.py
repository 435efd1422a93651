"""One rank of a stage on this machine. Its argument is the descriptor of its connection to `slurmtune run`."""

import faulthandler
import logging
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

from slurmtune_api.exits import Exit
from slurmtune_trainer.core.errors import StageError, as_stage_error, first_line, raised_at
from slurmtune_trainer.core.garbage import collect_rarely
from slurmtune_trainer.launcher.channel import Message
from slurmtune_trainer.launcher.kernel_cache import node_local_kernels

log = logging.getLogger("slurmtune_trainer")


class Ending(NamedTuple):
    code: Exit
    message: str = ""
    reason: str | None = None
    location: str | None = None


def explained(error: Exception) -> StageError:
    if known := as_stage_error(error):
        return known
    log.info("Crashed", exc_info=error)
    message = f"{type(error).__name__}: {first_line(error)}. The log has the traceback."
    return StageError(Exit.CRASHED, message, location=raised_at(error))


class _Link(logging.Handler):
    """Carries reports and log records, from any thread."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection, self._sending = connection, threading.Lock()

    def send(self, message: Message) -> None:
        with self._sending, suppress(OSError):  # with nobody to hear it, a rank still saves
            self._connection.send(message)

    def emit(self, record: logging.LogRecord) -> None:
        self.send({"log": (record.levelno, self.format(record))})


def _stop_with_the_parent(connection: Connection, grace_seconds: int) -> None:
    """A parent that was killed can tell nobody, and its ranks would hold their GPUs to the end."""
    with suppress(EOFError, OSError):
        connection.recv()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(grace_seconds)
    os._exit(Exit.STOPPED)


def main() -> None:
    collect_rarely()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # as SIGTERM: it ends a rank that has nothing to save
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    spec, rank, deadline = connection.recv()
    threading.Thread(target=_stop_with_the_parent, args=(connection, spec.stop_grace_seconds), daemon=True).start()
    link = _Link(connection)
    log.handlers, log.propagate = [link], False
    log.setLevel(logging.WARNING if rank else logging.INFO)
    ending = Ending(Exit.DONE)
    try:
        with node_local_kernels(spec.wire()):
            from slurmtune_trainer.modeling.mesh import RankInfo
            from slurmtune_trainer.stages.dispatch import run_stage
            from slurmtune_trainer.stages.job import Job

            run_stage(Job(spec, link.send, RankInfo(rank, spec.ranks, local_rank=rank), deadline))
    except Exception as error:
        log.setLevel(logging.INFO)  # for the traceback
        known = explained(error)
        ending = Ending(known.code, str(known).removeprefix(f"{known.location}: "), known.reason, known.location)
    link.send({"end": tuple(ending)})
    os._exit(0)  # an interpreter's tear-down can hang on a broken process group


if __name__ == "__main__":
    main()
