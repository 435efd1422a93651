"""The watchdog of a stage's tasks: it forwards stop signals, and kills them on a hang or when the budget is spent."""

import os
import signal
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from slurmtune_api.exits import Exit
from slurmtune_trainer.core.errors import is_disk_full
from slurmtune_trainer.launcher.rank_monitor import RankMonitor

SUSPENSION_SECONDS = 10  # the watch loop sleeps 0.1 s, so a gap this long means that Slurm suspended the job
_EXIT_BY_SIGNAL = {signal.SIGUSR1: Exit.TIME_LIMIT, signal.SIGUSR2: Exit.STOPPED, signal.SIGTERM: Exit.STOPPED}


@dataclass(frozen=True)
class Deadlines:
    warn_at: float
    kill_at: float
    hang_timeout: float


class Supervisor:
    def __init__(self, monitor: RankMonitor) -> None:
        self._monitor = monitor
        self._stop: Exit | None = None
        self.terminated_at: float | None = None
        self.suspended_seconds = 0.0
        self._log_error: OSError | None = None
        for number in _EXIT_BY_SIGNAL:
            signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, _frame: object) -> None:
        self._stop = self._stop or _EXIT_BY_SIGNAL[signal.Signals(number)]
        if number == signal.SIGTERM:
            self.terminated_at = self.terminated_at or time.time()

    def run(self, command: list[str], environment: dict[str, str], deadlines: Deadlines) -> Exit:
        tasks = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # a TERM for the launcher's group is not for srun, which would kill the tasks
        )
        reader = threading.Thread(target=self._read_output, args=(tasks,), daemon=True)
        reader.start()
        if kill_reason := self._watch(tasks, deadlines):
            tasks.terminate()  # srun answers this by killing its tasks
            with suppress(subprocess.TimeoutExpired):
                tasks.wait(10)
            tasks.kill()
        tasks.wait()
        reader.join(5)
        if kill_reason:
            return kill_reason
        code = self._monitor.exit_code(tasks.returncode)
        if code == Exit.BUDGET_SPENT and self.suspended_seconds:
            code = Exit.STOPPED  # the tasks' deadline knew nothing of the suspension
        # A full disk has many ways to crash a library, and none is the node's fault.
        if code == Exit.CRASHED and not self._stop and self._log_error and is_disk_full(self._log_error):
            return Exit.DISK_FULL
        # A task that is told to stop before it has anything to save just dies of the signal.
        return self._stop if self._stop and code in (Exit.STOPPED, Exit.CRASHED) else code

    def _watch(self, tasks: subprocess.Popen[bytes], deadlines: Deadlines) -> Exit | None:
        """Wait for the tasks to end, or return why they have to be killed."""
        now = heartbeat_at = time.time()
        heartbeats, forwarded = 0, False
        while tasks.poll() is None:
            # Time spent suspended counts toward neither the time limit, the budget nor the hang timeout.
            if (gap := time.time() - self.suspended_seconds - now) > SUSPENSION_SECONDS:
                self.suspended_seconds += gap
            now = time.time() - self.suspended_seconds
            if now >= deadlines.warn_at:
                self._stop = self._stop or Exit.TIME_LIMIT
            if self._stop and not forwarded:
                log(f"Stopping ({self._stop.name})")
                tasks.send_signal(signal.SIGUSR1)
                forwarded = True
            if now >= deadlines.kill_at:
                return Exit.BUDGET_SPENT
            if heartbeats != self._monitor.heartbeats:
                heartbeats, heartbeat_at = self._monitor.heartbeats, now
            if now - heartbeat_at > deadlines.hang_timeout:
                log(f"No progress for {deadlines.hang_timeout:.0f} seconds. Each rank's stack follows.")
                self._monitor.record_hang()
                tasks.send_signal(signal.SIGUSR2)
                time.sleep(2)
                return Exit.HUNG
            time.sleep(0.1)
        return None

    def _read_output(self, tasks: subprocess.Popen[bytes]) -> None:
        assert tasks.stdout
        for line in tasks.stdout:
            if text := self._monitor.process_line(line.decode(errors="replace")):
                self._log_error = log(text.rstrip("\n"))


def log(text: str) -> OSError | None:
    """Returns a write error, since the job has to go on. Unbuffered, as Python would fail to flush at exit."""
    left = f"{text}\n".encode(errors="replace")
    try:
        while left:
            left = left[os.write(1, left) :]
    except OSError as error:
        return error
    return None
