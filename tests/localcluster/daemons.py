"""Background processes that outlive the command that started them, and are found again by their recorded ids."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from localcluster.machine import ClusterError


def wait_until(condition, seconds=60, what="a condition"):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} seconds for {what() if callable(what) else what}")
        time.sleep(0.5)
    return result


def birth(pid):
    """When a live process started. With its id, that tells it from any later process."""
    with suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
        return None if state == "Z" else fields[18]
    return None


class Daemons:
    def __init__(self, folder):
        self._folder = folder

    def log(self, name):
        return self._folder / "logs" / f"{name}.log"

    def pid(self, name):
        record = self._folder / "pids" / name
        pid, born = record.read_text().split() if record.exists() else (0, "")
        return int(pid) if birth(pid) == born else None

    def start(self, name, command, ready=lambda: True, **options):
        if not self.pid(name):
            for kind in ("logs", "pids"):
                (self._folder / kind).mkdir(exist_ok=True)
            with self.log(name).open("a") as log:
                streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                command = [str(part) for part in command]
                process = subprocess.Popen(command, cwd=self._folder, start_new_session=True, **streams, **options)
            (self._folder / "pids" / name).write_text(f"{process.pid} {birth(process.pid)}")

        def is_up():
            if not self.pid(name):
                raise ClusterError(
                    f"{name} ended at once. {self.log(name)} says:\n{self.log(name).read_text()[-2000:]}"
                )
            with suppress(ClusterError, OSError):
                return ready()

        wait_until(is_up, 120, f"{name}; see {self.log(name)}")

    def stop(self, name, how=signal.SIGTERM):
        if pid := self.pid(name):
            os.kill(pid, how)
            try:
                wait_until(lambda: not self.pid(name), 15)
            except TimeoutError:
                self.stop(name, signal.SIGKILL)
