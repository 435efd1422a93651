"""The pyslurm client. pyslurm runs in a process of its own for each user, which `native_worker` describes."""

import asyncio
import json
import os
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib.resources import files
from typing import Any

from pydantic import TypeAdapter

from slurmtune_operator.slurm.errors import UNKNOWN_JOB, ErrorMapper, RefusedError
from slurmtune_operator.slurm.protocol import AWAITING_RELEASE, JobRequest, OutageError, SlurmJob, Versions

_JOB = TypeAdapter(SlurmJob)
_ANSWER_SECONDS, _LONGEST_ANSWER_BYTES = 30, 2**26


class PyslurmClient:
    def __init__(self, user: str, token: Callable[[], Awaitable[str]]) -> None:
        self._errors, self._token = ErrorMapper("through pyslurm", user), token
        self._lock = asyncio.Lock()
        self._worker: asyncio.subprocess.Process | None = None
        self._workers_token = ""

    async def versions(self) -> Versions:
        await self.states()
        release = await self._read("version")
        return Versions(release.rpartition(".")[0], f"pyslurm {release}")

    async def states(self) -> dict[int, str]:
        return dict(await self._read("states"))

    async def job(self, job_id: int) -> SlurmJob | None:
        try:
            job = _JOB.validate_python(await self._call("job", job_id))
        except RefusedError as refusal:
            if refusal.number == UNKNOWN_JOB:
                return None
            raise self._errors.outage(str(refusal)) from refusal
        return await job.with_canceller(self)

    async def past_jobs(self, job_id: int) -> list[SlurmJob]:
        with suppress(OutageError, RefusedError):  # accounting is optional
            return [job for job in map(_JOB.validate_python, await self._call("past_jobs", job_id)) if not job.alive]
        return []

    async def node_address(self, node: str) -> str:
        with suppress(RefusedError):
            return str(await self._call("node_address", node) or node)
        return node

    async def submit_held(self, request: JobRequest) -> int:
        scheduling = request.scheduling
        description = {
            "name": request.name,
            "environment": request.environment,
            "working_directory": "/",
            "standard_output": request.log_pattern,
            "priority": 0,
            "comment": AWAITING_RELEASE,
            "is_requeueable": False,
            "account": request.account,
            "nodes": request.nodes,
            "ntasks": request.tasks,
            "gpus_per_task": request.gpus // request.tasks or None,
            "cpus_per_task": request.cpus_per_task,
            "memory_per_cpu": request.memory_per_cpu_mib,
            "time_limit": request.time_limit_minutes,
            "partitions": scheduling.partitions,
            "qos": scheduling.qos,
            "excluded_nodes": scheduling.exclude,
            "constraints": scheduling.constraint,
            "reservations": scheduling.reservation,
            "mail_user": scheduling.mail and scheduling.mail.user,
            "mail_types": scheduling.mail and scheduling.mail.events,
            "signal": request.warning_seconds and f"B:SIGUSR1@{request.warning_seconds}",
        }
        given = {name: value for name, value in description.items() if value not in (None, [])}
        try:
            return int(await self._call("submit", request.script, given))
        except RefusedError as refusal:
            raise self._errors.rejection(refusal) from refusal

    async def release(self, job_id: int, time_limit_minutes: int | None) -> None:
        if time_limit_minutes:
            await self.shorten(job_id, time_limit_minutes)
        await self._change("release", job_id, {})

    async def release_with_mail(self, job_id: int, address: str) -> None:
        await self._change("release", job_id, {"mail_user": address, "mail_types": ["END", "FAIL"]})

    async def shorten(self, job_id: int, time_limit_minutes: int) -> None:
        await self._change("shorten", job_id, time_limit_minutes)

    async def ask_to_stop(self, job_id: int) -> None:
        await self._change("ask_to_stop", job_id)

    async def cancel(self, job_id: int) -> None:
        await self._change("cancel", job_id)

    async def _change(self, *call: Any) -> None:
        with suppress(RefusedError):  # the job may have started or ended since it was last seen
            await self._call(*call)

    async def _read(self, *call: Any) -> Any:
        try:
            return await self._call(*call)
        except RefusedError as refusal:
            raise self._errors.outage(str(refusal)) from refusal

    async def _call(self, *call: Any) -> Any:
        token = await self._token()
        async with self._lock:
            try:
                async with asyncio.timeout(_ANSWER_SECONDS):
                    answer = await self._exchange(token, call)
            except BaseException as error:
                await self.close()  # or its late answer would be taken for that to the next call
                if not isinstance(error, OSError | ValueError):
                    raise
                cause = "it took too long" if isinstance(error, TimeoutError) else "see the operator's log"
                raise self._errors.outage(f"pyslurm or slurm.conf is missing or does not fit: {cause}") from error
        if "error" in answer:
            raise self._errors.error(*answer["error"])
        return answer["result"]

    async def _exchange(self, token: str, call: tuple[Any, ...]) -> Any:
        lines: list[Any] = [call]
        if not self._worker or token != self._workers_token:
            await self.close()
            source = files("slurmtune_operator.slurm").joinpath("native_worker.py").read_text(encoding="utf-8")
            python, pipe = os.getenv("SLURMTUNE_PYSLURM_PYTHON", sys.executable), asyncio.subprocess.PIPE
            self._worker = await asyncio.create_subprocess_exec(
                python, "-c", source, stdin=pipe, stdout=pipe, limit=_LONGEST_ANSWER_BYTES
            )
            self._workers_token, lines = token, [token, call]
        assert self._worker.stdin and self._worker.stdout
        self._worker.stdin.write("".join(f"{json.dumps(line)}\n" for line in lines).encode())
        return json.loads(await self._worker.stdout.readline())

    async def close(self) -> None:
        if worker := self._worker:
            self._worker = None
            with suppress(ProcessLookupError):
                worker.kill()
            await worker.wait()
