"""Calls what a user wrote in a child process, with a time limit and without Secrets. It is no sandbox."""

import atexit
import json
import os
import re
import selectors
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from slurmtune_api.base import Json, digest
from slurmtune_trainer.metrics.graders import worker
from slurmtune_trainer.metrics.graders.marks import GraderError, TimeLimitError

LOAD_SECONDS = 60.0
"""The least time for starting, since imports from a network disk are slow."""
_MOST_IDLE = 32
# A run with no operator has no Secrets, and holds its keys in variables like these.
_WITHHELD = re.compile(r"SLURMTUNE_.*|(.*_)?(TOKEN|KEY|APIKEY|PASSWORD|SECRET|JWT)")


class _Process:
    def __init__(self, environment: dict[str, str]) -> None:
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            [sys.executable, "-BP", "-m", worker.__name__],
            stdin=pipe,
            stdout=pipe,
            stderr=subprocess.DEVNULL,
            env=environment,
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout
        os.set_blocking(self._requests.fileno(), False)

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def exchange(self, value: Any, seconds: float, heartbeat: Callable[[], None]) -> Json:
        """Raises TimeoutError, or EOFError if the process ends."""
        unsent, reply = memoryview(json.dumps([value, seconds], default=str).encode() + b"\n"), bytearray()
        deadline = time.monotonic() + seconds
        with selectors.PollSelector() as selector:
            selector.register(self._requests, selectors.EVENT_WRITE)
            selector.register(self._replies, selectors.EVENT_READ)
            while not reply.endswith(b"\n"):
                ready = selector.select(min(1, deadline - time.monotonic()))
                heartbeat()
                if not ready and time.monotonic() >= deadline:
                    raise TimeoutError
                if not ready and not self.is_alive():  # a process that it forked may hold the pipe open
                    raise EOFError
                for key, _ in ready:
                    if key.fileobj is self._requests:
                        if not (unsent := unsent[os.write(key.fd, unsent) :]):
                            selector.unregister(self._requests)
                    elif chunk := os.read(key.fd, 2**16):
                        reply += chunk
                    else:
                        raise EOFError
        return dict(json.loads(reply))

    def end(self) -> int:
        """Also ends the processes that it started. Returns its exit status."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._requests.close()
        self._replies.close()
        return self._process.wait()


# Processes outlive a call, so that a reward that is asked for at every step is loaded only once.
_idle: list[tuple[str, _Process]] = []
_idle_lock = threading.Lock()


def _take_idle(key: str) -> _Process | None:
    with _idle_lock:
        index = next((index for index, (own, _) in enumerate(_idle) if own == key), None)
        process = None if index is None else _idle.pop(index)[1]
    if process and not process.is_alive():
        process.end()
        return None
    return process


def _keep_idle(key: str, process: _Process) -> None:
    with _idle_lock:
        _idle.append((key, process))
        if len(_idle) > _MOST_IDLE:
            _idle.pop(0)[1].end()


@atexit.register
def _end_idle() -> None:
    with _idle_lock:
        while _idle:
            _idle.pop()[1].end()


class Child:
    """A function that `worker` loads from `program`. Errors call it `subject`, such as "its pattern"."""

    def __init__(
        self, subject: str, program: Json, seconds: float, heartbeat: Callable[[], None], secrets: Collection[str]
    ) -> None:
        self._subject, self._program, self._seconds, self._heartbeat = subject, program, seconds, heartbeat
        self._environment = {
            name: value for name, value in os.environ.items() if not (name in secrets or _WITHHELD.fullmatch(name))
        }
        self._key = digest([json.dumps(program, default=str), self._environment])

    def load(self) -> None:
        """Raises GraderError for a program that is wrong whatever it is called with."""
        _keep_idle(self._key, self._loaded())

    def __call__(self, argument: Any) -> Any:
        process = self._loaded()
        reply = self._exchange(process, argument, self._seconds)
        _keep_idle(self._key, process)
        return self._value_of(reply)

    def _loaded(self) -> _Process:
        if process := _take_idle(self._key):
            return process
        process = _Process(self._environment)
        reply = self._exchange(process, self._program, max(self._seconds, LOAD_SECONDS))
        if "error" in reply:
            process.end()
        self._value_of(reply)
        return process

    def _exchange(self, process: _Process, value: Any, seconds: float) -> Json:
        try:
            return process.exchange(value, seconds, self._heartbeat)
        except BaseException as error:
            status = process.end()
            if isinstance(error, TimeoutError):
                raise TimeLimitError(f"{self._subject} took more than {seconds:g}s") from None
            if isinstance(error, EOFError | BrokenPipeError | ValueError):
                how = f"exit code {status}" if status >= 0 else f"signal {-status}"
                raise GraderError(f"{self._subject} ended its process, with {how}") from None
            raise

    def _value_of(self, reply: Json) -> Any:
        if "error" in reply:
            raise GraderError(f"{self._subject} {reply['error']}", reply["detail"])
        return reply["value"]
