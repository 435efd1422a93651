"""Runs a stage in one process for each rank, as srun and the launcher do on a cluster."""

import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Pipe, wait
from pathlib import Path

from slurmtune_api.exits import Exit
from slurmtune_api.job_spec import JobSpec
from slurmtune_cli.machine import first_gpus
from slurmtune_cli.rank import Ending
from slurmtune_trainer.core.errors import StageError
from slurmtune_trainer.launcher.allocation import reserve_port
from slurmtune_trainer.launcher.environment import rank_defaults
from slurmtune_trainer.runtime.reporter import SendMessage, StopSignal

log = logging.getLogger("slurmtune_trainer")
_TICK_SECONDS, _LAST_WORDS_SECONDS = 0.1, 1
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_AGREED = (Exit.DONE, Exit.STOPPED, Exit.BUDGET_SPENT)  # all ranks reach these together


class RankError(StageError):
    def __init__(self, rank: int, ending: Ending) -> None:
        super().__init__(ending.code, ending.message, reason=ending.reason, location=ending.location)
        self.rank = rank


class _Rank:
    """It stays in this process group, so that Ctrl-Z and Ctrl-\\ reach it."""

    def __init__(self, number: int, environment: dict[str, str], log_file: Path) -> None:
        self.number, self.has_died = number, False
        self.ending: Ending | None = None
        self.connection, theirs = Pipe()
        with theirs, log_file.open("ab") as output:
            # -P, or a file of the user's such as datasets.py would be imported in place of the library.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "slurmtune_cli.rank", str(theirs.fileno())],
                env=environment | {"SLURM_LOCALID": str(number)},  # which names its archive of kernels
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
            )

    def listen(self, on_message: SendMessage) -> None:
        """Takes one message if there is any, and otherwise sees whether the process is gone."""
        code = self.process.poll()
        try:
            message = self.connection.recv() if self.connection.poll() else None
        except (EOFError, OSError):
            message, code = None, self.process.wait()
        if message is None:
            if code is not None:
                self.ending, self.has_died = self._death(code), True
        elif "end" in message:
            self.ending = Ending(*message["end"])
        elif "log" not in message:
            on_message(message)
        elif self.number:
            log.info("Rank %d: %s", self.number, message["log"][1])
        else:
            log.log(message["log"][0], "%s", message["log"][1])

    def _death(self, code: int) -> Ending:
        if -code in _STOP_SIGNALS:
            return Ending(Exit.STOPPED, "Stopped.")
        how = f"exited with code {code}" if code >= 0 else f"died of signal {-code} ({signal.strsignal(-code)})"
        advice = "The host may be out of memory." if -code == signal.SIGKILL else "The log has its output."
        return Ending(Exit.CRASHED, f"Rank {self.number} {how}. {advice}")

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()


def run_ranks(spec: JobSpec, on_message: SendMessage, stop: StopSignal, deadline: float, log_file: Path) -> None:
    """Raises a StageError unless all ranks finish. No process outlives it."""
    with ExitStack() as stack:
        stack.enter_context(stop.deferred())
        environment = _environment(spec, stack.enter_context(reserve_port()).getsockname()[1])
        ranks = []
        for number in range(spec.ranks):
            ranks.append(rank := _Rank(number, environment, log_file))
            stack.callback(rank.close)
            with suppress(OSError):  # its death is seen below
                rank.connection.send((spec, number, deadline))
        ended = _watch(ranks, spec, on_message, lambda: stop.requested)
    cause = min(ended, key=_blame)
    assert cause.ending
    if cause.ending.code != Exit.DONE:
        raise RankError(cause.number, cause.ending)


def _environment(spec: JobSpec, port: int) -> dict[str, str]:
    defaults = rank_defaults(spec.wire()) | dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo")
    defaults["OMP_NUM_THREADS"] = str(max((os.cpu_count() or 1) // spec.ranks, 1))
    own = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "CUDA_VISIBLE_DEVICES": first_gpus(spec.gpus)}
    return defaults | dict(os.environ) | own


def _watch(ranks: list[_Rank], spec: JobSpec, on_message: SendMessage, must_stop: Callable[[], bool]) -> list[_Rank]:
    """Returns those that have ended, in that order. Once one fails, the others could wait for it for ever."""
    ended: list[_Rank] = []
    give_up_at, quiet_seconds, is_stopping = None, 0.0, False
    while (running := [rank for rank in ranks if not rank.ending]) and time.monotonic() < (give_up_at or float("inf")):
        if must_stop() and not is_stopping:
            is_stopping, quiet_seconds = True, 0
            _send_signal(running, signal.SIGTERM)
        # Counted in ticks, so that a suspended machine or process is no hang.
        is_heard = wait([rank.connection for rank in running], _TICK_SECONDS)
        quiet_seconds = 0 if is_heard else quiet_seconds + _TICK_SECONDS
        if quiet_seconds > (limit := spec.stop_grace_seconds if is_stopping else spec.hang_timeout_seconds):
            _send_signal(running, signal.SIGUSR2)
            time.sleep(_LAST_WORDS_SECONDS)
            raise StageError(Exit.HUNG, f"No rank has made progress for {limit} seconds. The log has their stacks.")
        for rank in running:
            rank.listen(on_message)
            if rank.ending:
                ended.append(rank)
                if rank.has_died or rank.ending.code not in _AGREED:
                    give_up_at = give_up_at or time.monotonic() + _LAST_WORDS_SECONDS
    return ended


def _send_signal(ranks: list[_Rank], number: signal.Signals) -> None:
    for rank in ranks:
        rank.process.send_signal(number)


def _blame(rank: _Rank) -> tuple[int, int]:
    """The cause sorts first. A crash may only mean that a peer is gone, and only rank 0 knows why all have stopped."""
    assert rank.ending
    if (code := rank.ending.code) in _AGREED and not rank.has_died:
        return 3 + (code == Exit.DONE), rank.number
    return (1 if rank.has_died else 2 if code == Exit.CRASHED else 0), 0
