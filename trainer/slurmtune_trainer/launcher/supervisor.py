"""Watches a stage's tasks: passes on requests to stop, and ends them when they hang or the budget is spent."""

import os
import signal
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from slurmtune_api.exits import Exit
from slurmtune_trainer.errors import is_disk_full
from slurmtune_trainer.launcher.witness import Witness

SUSPENSION_SECONDS = 10  # a longer gap in a loop that sleeps a tenth of a second
_WHY = {signal.SIGUSR1: Exit.TIME_LIMIT, signal.SIGUSR2: Exit.STOPPED, signal.SIGTERM: Exit.STOPPED}


@dataclass(frozen=True)
class Limits:
    warn_at: float
    kill_at: float
    silence_seconds: float


class Supervisor:
    def __init__(self, witness: Witness) -> None:
        self._witness = witness
        self._stop: Exit | None = None
        self.terminated_at: float | None = None
        self.suspended_seconds = 0.0
        self._log_error: OSError | None = None
        for number in _WHY:
            signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, _frame: object) -> None:
        self._stop = self._stop or _WHY[signal.Signals(number)]
        if number == signal.SIGTERM:
            self.terminated_at = self.terminated_at or time.time()

    def run(self, command: list[str], environment: dict[str, str], limits: Limits) -> Exit:
        tasks = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # a TERM for the launcher's group is not for srun, which would kill the tasks
        )
        listener = threading.Thread(target=self._listen, args=(tasks,), daemon=True)
        listener.start()
        verdict = self._watch(tasks, limits)
        if verdict:
            tasks.terminate()  # srun answers this by killing its tasks
            with suppress(subprocess.TimeoutExpired):
                tasks.wait(10)
            tasks.kill()
        tasks.wait()
        listener.join(5)
        if verdict:
            return verdict
        ending = self._witness.conclude(tasks.returncode)
        if ending == Exit.BUDGET_SPENT and self.suspended_seconds:
            ending = Exit.STOPPED  # the tasks' deadline knew nothing of the suspension
        # A full disk has many ways to crash a library, and none is the node's fault.
        if ending == Exit.CRASHED and not self._stop and self._log_error and is_disk_full(self._log_error):
            return Exit.DISK_FULL
        # A task that is told to stop before it has anything to save just dies of the signal.
        return self._stop if self._stop and ending in (Exit.STOPPED, Exit.CRASHED) else ending

    def _watch(self, tasks: subprocess.Popen[bytes], limits: Limits) -> Exit | None:
        """Wait for the tasks to end, or return why they have to be killed."""
        now = heard_at = time.time()
        heard, passed_on = 0, False
        while tasks.poll() is None:
            # While Slurm suspends a job, neither its time limit, its budget nor its silence runs on.
            if (gap := time.time() - self.suspended_seconds - now) > SUSPENSION_SECONDS:
                self.suspended_seconds += gap
            now = time.time() - self.suspended_seconds
            if now >= limits.warn_at:
                self._stop = self._stop or Exit.TIME_LIMIT
            if self._stop and not passed_on:
                log(f"Stopping ({self._stop.name})")
                tasks.send_signal(signal.SIGUSR1)
                passed_on = True
            if now >= limits.kill_at:
                return Exit.BUDGET_SPENT
            if heard != self._witness.messages_heard:
                heard, heard_at = self._witness.messages_heard, now
            if now - heard_at > limits.silence_seconds:
                log(f"No progress for {limits.silence_seconds:.0f} seconds. Each rank's stack follows.")
                self._witness.blame_for_hang()
                tasks.send_signal(signal.SIGUSR2)
                time.sleep(2)
                return Exit.HUNG
            time.sleep(0.1)
        return None

    def _listen(self, tasks: subprocess.Popen[bytes]) -> None:
        assert tasks.stdout
        for line in tasks.stdout:
            if text := self._witness.hear(line.decode(errors="replace")):
                self._log_error = log(text.rstrip("\n"))


def log(text: str) -> OSError | None:
    """Returns its error, since the job has to go on. It has no buffer, which Python would fail to flush at exit."""
    left = f"{text}\n".encode(errors="replace")
    try:
        while left:
            left = left[os.write(1, left) :]
    except OSError as error:
        return error
    return None
