"""Runs a request on the ranks' workers. When one fails, dies or hangs, all are killed, and the next case has new ones.

A rank that waits in a collective cannot be interrupted, so each Slurm task only supervises, and a child computes.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol

from slurmtune_api.job_spec import JobSpec
from slurmtune_trainer.modeling.mesh import RankInfo
from slurmtune_trainer.stages.selftest.messages import Reply, Request
from slurmtune_trainer.stages.selftest.results import Host

POLL_SECONDS = 0.05
_START_SECONDS = 600  # importing from a network file system can take minutes
_GRACE_SECONDS = 2  # for the rank that caused a failure to say so, if one that lost it was quicker
_TRACE_CHARACTERS = 6000
_DEFAULT_VARIABLES = {"MASTER_ADDR": "127.0.0.1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}  # for use with no launcher


class CaseError(Exception):
    def __init__(self, message: str, trace: str, hung_seconds: float = 0) -> None:
        super().__init__(message)
        self.trace, self.hung_seconds = trace, hung_seconds


class WorkerHandle(Protocol):
    def send(self, request: Request) -> None: ...

    def receive(self) -> Reply | bool:
        """The reply, or else whether there was a heartbeat since the last call."""

    def kill(self) -> str:
        """Returns its last output. If it was busy, that ends with its stack."""


class LocalWorker:
    """A child process, started at the first request. Its output is copied to this process's."""

    def __init__(self, rank_info: RankInfo, port: int, module: str = f"{__package__}.worker") -> None:
        self._rank_info, self._port, self._module = rank_info, port, module
        self._process: subprocess.Popen[bytes] | None = None
        self._is_busy = False

    def _start(self) -> subprocess.Popen[bytes]:
        self._replies, write_end = os.pipe()
        os.set_blocking(self._replies, False)
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (kill closes it)
        self._copied_bytes, self._received, self._tail = 0, b"", ""
        try:
            return subprocess.Popen(
                [sys.executable, "-u", "-m", self._module, *map(str, (write_end, *self._rank_info))],
                env={**_DEFAULT_VARIABLES, **os.environ, "MASTER_PORT": str(self._port)},
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                pass_fds=[write_end],
                bufsize=0,
            )
        finally:
            os.close(write_end)

    def send(self, request: Request) -> None:
        self._process, self._is_busy = self._process or self._start(), True
        assert self._process.stdin
        with suppress(BrokenPipeError):  # receive() will say how it ended
            self._process.stdin.write(f"{request.model_dump_json()}\n".encode())

    def receive(self) -> Reply | bool:
        if not (self._process and self._is_busy):
            return False
        code, new = self._process.poll(), b""
        with suppress(BlockingIOError):
            while chunk := os.read(self._replies, 2**16):
                new += chunk
        self._copy_output()
        self._received = (self._received + new).lstrip()
        if self._received.endswith(b"\n"):
            reply, self._received = Reply.model_validate_json(self._received), b""
        elif code is not None:
            how = f"of the signal {signal.Signals(-code).name}" if code < 0 else f"with exit code {code}"
            reply = Reply(error=f"The process died {how}", trace=self._tail)
        else:
            return bool(new)
        self._is_busy = False
        return reply

    def kill(self) -> str:
        if not (process := self._process):
            return ""
        if self._is_busy and process.poll() is None:
            process.send_signal(signal.SIGUSR2)
            time.sleep(0.3)
        process.kill()
        with suppress(subprocess.TimeoutExpired):  # a process in a stuck driver never ends
            process.communicate(timeout=30)
        self._copy_output()
        self._output.close()
        os.close(self._replies)
        self._process, self._is_busy = None, False
        return self._tail

    def _copy_output(self) -> None:
        new = os.pread(self._output.fileno(), 2**24, self._copied_bytes)
        whole_lines = new[: new.rfind(b"\n") + 1]  # a secret that was cut in two would not be redacted
        self._copied_bytes += len(whole_lines)
        print(text := whole_lines.decode(errors="replace"), end="", flush=True)
        if len(tail := self._tail + text) > _TRACE_CHARACTERS:
            tail = tail[-_TRACE_CHARACTERS:].partition("\n")[2]
        self._tail = tail


class Workers:
    def __init__(
        self, handles: Sequence[WorkerHandle], spec: JobSpec, hang_seconds: float, heartbeat: Callable[[], None]
    ) -> None:
        self._handles, self._spec, self._hang_seconds, self._heartbeat = handles, spec, hang_seconds, heartbeat
        self._hosts: list[Host] = []

    def start(self) -> list[Host]:
        if not self._hosts:
            replies = self._gather(Request(action="join", spec=self._spec), _START_SECONDS)
            self._hosts = [reply.host for reply in replies if reply.host]
        return self._hosts

    def run(self, request: Request) -> list[Reply]:
        """The replies of the ranks that take part, in order. Raises CaseError."""
        self.start()
        return self._gather(request, self._hang_seconds)

    def close(self) -> list[str]:
        self._hosts = []
        return [handle.kill() for handle in self._handles]

    def _gather(self, request: Request, hang_seconds: float) -> list[Reply]:
        handles = self._handles if request.needs_all_ranks else self._handles[:1]
        for handle in handles:
            handle.send(request)
        replies: dict[int, Reply] = {}
        give_up_at, errors = time.monotonic() + hang_seconds, dict[int, Reply]()
        while len(replies) < len(handles) and time.monotonic() < give_up_at:
            time.sleep(POLL_SECONDS)
            self._heartbeat()
            for rank, handle in enumerate(handles):
                if rank not in replies and (found := handle.receive()):
                    if isinstance(found, Reply):
                        replies[rank] = found
                        errors |= {rank: found} if found.error else {}
                    next_at = time.monotonic() + (_GRACE_SECONDS if errors else hang_seconds)
                    give_up_at = min(give_up_at, next_at) if errors else next_at
        if len(replies) == len(handles) and not errors:
            return [replies[rank] for rank in sorted(replies)]
        raise self._failure(errors, [rank for rank in range(len(handles)) if rank not in replies], hang_seconds)

    def _failure(self, errors: dict[int, Reply], silent: list[int], hang_seconds: float) -> CaseError:
        names = [f"Rank {rank} on {host.node}" for rank, host in enumerate(self._hosts)]
        names = names or [f"Rank {rank}" for rank in range(len(self._handles))]
        tails = self.close()
        if not errors:
            stacks = "\n".join(f"{names[rank]}:\n{tails[rank]}" for rank in silent)
            return CaseError(f"No progress for {hang_seconds:.0f} seconds", stacks, hang_seconds)
        # A rank that lost its peer only follows the one that failed.
        first = min(errors, key=lambda rank: "Connection" in str(errors[rank].error))
        traces = {reply.error: f"{names[rank]}:\n{reply.trace}" for rank, reply in reversed(errors.items())}
        return CaseError(f"{names[first]}: {errors[first].error}", "\n".join(reversed(traces.values())))
