"""The client for a login node or a job: Slurm's own commands, as the caller."""

import os
import pwd
import re
import signal
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from slurmtune_operator.slurm import columns
from slurmtune_operator.slurm.errors import AGAINST_POLICY, UNKNOWN_JOB, ErrorMapper, RefusedError
from slurmtune_operator.slurm.gpu_minimum import GpuMinimum, read_gpu_minimum
from slurmtune_operator.slurm.programs import call, outage, sacct, sacctmgr, squeue
from slurmtune_operator.slurm.protocol import (
    AWAITING_RELEASE,
    JobRequest,
    NotedError,
    OutageError,
    RejectedError,
    SlurmJob,
    Versions,
)

# scontrol cannot lift a hold and clear a Comment in one request. So a job is held by a begin time, which it can move.
_HELD = (f"--begin=now+{columns.HELD_FOR.days}days", f"--comment={AWAITING_RELEASE}")
_RELEASED = ("StartTime=2001-01-01", "Comment=")  # Slurm reads a time in the past as now, by its own clock
_JOB_ID = re.compile(r"^(?:Submitted batch job )?(\d+)(?:;\S+| on cluster \S+)?$", re.MULTILINE)
# sbatch names the limit. Those on queued jobs, and on an allowance of time, pass by themselves.
_LASTING_LIMIT = re.compile(r"\b(?!\w*(Submit|Grp\w*Minutes|GrpWall))(QOS|Assoc)?(Max|Min|Grp)[A-Z]\w+")


def caller() -> str:
    """The user that Slurm takes this process for."""
    with suppress(KeyError):
        return pwd.getpwuid(os.getuid()).pw_name
    return os.getenv("SLURM_JOB_USER") or os.getenv("USER") or str(os.getuid())


def sbatch_options(request: JobRequest) -> list[str]:
    """Where the job runs, with what, and where it logs."""
    scheduling, mail = request.scheduling, request.scheduling.mail
    options = {
        "job-name": request.name,
        "output": request.log_pattern,
        "open-mode": "append",
        "account": request.account,
        "nodes": request.nodes,
        "ntasks": request.tasks,
        "gpus-per-task": request.gpus // request.tasks,
        "cpus-per-task": request.cpus_per_task,
        "mem-per-cpu": request.memory_per_cpu_mib,
        "time": request.time_limit_minutes,
        "partition": ",".join(scheduling.partitions),
        "qos": scheduling.qos,
        "exclude": ",".join(scheduling.exclude),
        "constraint": scheduling.constraint,
        "reservation": scheduling.reservation,
        "mail-user": mail and mail.user,
        "mail-type": mail and ",".join(mail.events),
    }
    return [f"--{name}={value}" for name, value in options.items() if value]


class CommandClient:
    def __init__(self) -> None:
        self._errors = ErrorMapper("here", caller())
        self._accounted: tuple[str, ...] = ()
        self._cluster_name = ""

    async def cluster_name(self) -> str:
        """Empty if Slurm keeps it to itself."""
        if not self._cluster_name:
            with suppress(RefusedError):
                found = re.search(r"(?m)^ClusterName\s*=\s*(\S+)", await call("scontrol", "show", "config"))
                self._cluster_name = found[1] if found else ""
        return self._cluster_name

    async def versions(self) -> Versions:
        await self.states()
        release = re.search(r"\d+\.\d+\S*", await call("squeue", "--version"))
        return Versions(release[0] if release else "unknown", "commands")

    async def states(self) -> dict[int, str]:
        """Only the caller's jobs."""
        rows = await _own_jobs(("JobId", "State"), "--states=all")
        return {int(row["JobId"]): columns.state(row["State"]) for row in rows}

    async def job(self, job_id: int) -> SlurmJob | None:
        try:
            rows = await squeue(columns.QUEUED, f"--jobs={job_id}", "--states=all")
        except RefusedError as refusal:
            if refusal.number == UNKNOWN_JOB:
                return None
            raise outage(str(refusal)) from refusal
        if not (row := next((row for row in rows if row["JobId"] == str(job_id)), None)):
            raise outage(f"an empty answer about job {job_id}")
        job = columns.queued_job(row, datetime.now(UTC))
        if job.state == "PENDING" and "GRES" in job.reason:
            return replace(job, gpu_limit=await _gpu_limit(row["QOS"]))
        if job.state == "NODE_FAIL":
            return replace(job, failed_node=await _shown("FailedNode", "job", str(job_id)))
        return await job.with_canceller(self)

    async def jobs(self) -> list[SlurmJob]:
        """All of the caller's, in one request. `job` may know more of one that has ended or waits for GPUs."""
        rows = await _own_jobs(columns.QUEUED, "--states=all")
        return [columns.queued_job(row, datetime.now(UTC)) for row in rows]

    async def partitions(self) -> list[str]:
        """Those that are up."""
        with suppress(RefusedError):
            rows = [line.split() for line in (await call("sinfo", "--noheader", "--format=%R %a")).splitlines()]
            return [row[0] for row in rows if row[1:] == ["up"]]
        return []

    async def gpu_minimum(self, account: str | None) -> GpuMinimum:
        return await read_gpu_minimum(caller(), account)

    async def requeue_self(self, job_id: int, *settings: str) -> bool:
        """Only a pending job takes a dependency, so `settings` follow in the time between Slurm's TERM and its KILL."""
        handler = signal.signal(signal.SIGTERM, signal.SIG_IGN)
        try:
            await call("scontrol", "requeue", str(job_id))
            with suppress(OutageError):  # it then only runs too early
                await self.update(job_id, *settings)
            return True
        except RefusedError:
            return False
        finally:
            signal.signal(signal.SIGTERM, handler)

    async def past_jobs(self, job_id: int) -> list[SlurmJob]:
        with suppress(OutageError, RefusedError):  # accounting is optional
            if not self._accounted:
                known = (await call("sacct", "--helpformat")).split()
                self._accounted = (*columns.ACCOUNTED, *(name for name in columns.ACCOUNTED_LATELY if name in known))
            rows = await sacct(self._accounted, f"--jobs={job_id}", "--allocations", "--duplicates")
            jobs = [columns.accounted_job(row, datetime.now(UTC)) for row in rows]
            return [job for job in jobs if job.id == job_id and not job.alive]
        return []

    async def node_address(self, node: str) -> str:
        return await _shown("NodeAddr", "node", node) or node

    async def submit_held(self, request: JobRequest) -> int:
        return await self.submit(request, *_HELD)

    async def submit(self, request: JobRequest, *options: str) -> int:
        """Not held. `options` are further ones of sbatch, such as --dependency or --begin."""
        printed = await self._sbatch(request, "--parsable", *options)
        found = set(map(int, _JOB_ID.findall(printed)))
        if len(found) > 1:  # a wrapper's banner has a number too
            found &= {job.id for job in await self.jobs() if job.name == request.name}
        if not found:
            raise outage("sbatch named no job")
        return max(found)

    async def check(self, request: JobRequest) -> None:
        """Raises what submitting would, and makes no job."""
        await self._sbatch(request, "--test-only")

    async def release(self, job_id: int, time_limit_minutes: int | None) -> None:
        if time_limit_minutes:
            await self.shorten(job_id, time_limit_minutes)
        await self._release(job_id)

    async def release_with_mail(self, job_id: int, address: str) -> None:
        await self._release(job_id, f"MailUser={address}", "MailType=END,FAIL")

    async def shorten(self, job_id: int, time_limit_minutes: int) -> None:
        await self.update(job_id, f"TimeLimit={time_limit_minutes}")

    async def update(self, job_id: int, *settings: str) -> bool:
        """Whether Slurm took these settings of scontrol update. The job may have started or ended."""
        with suppress(RefusedError):
            await call("scontrol", "update", f"JobId={job_id}", *settings)
            return True
        return False

    async def ask_to_stop(self, job_id: int) -> None:
        await _scancel(job_id, "--batch", "--signal=USR2")

    async def cancel(self, job_id: int) -> None:
        await _scancel(job_id)

    async def _release(self, job_id: int, *settings: str) -> None:
        try:
            await call("scontrol", "update", f"JobId={job_id}", *_RELEASED, *settings)
        except RefusedError as refusal:  # it may have been released or cancelled meanwhile
            if (job := await self.job(job_id)) and job.awaits_release:
                problem = (
                    f"Slurm does not let job {job_id} begin ({refusal}). scontrol update has to work for your jobs."
                )
                raise OutageError("SlurmUnreachable", problem) from refusal

    async def _sbatch(self, request: JobRequest, *options: str) -> str:
        """Other users can read a command line, so the script and the variables go through descriptors."""
        warning = [f"--signal=B:USR1@{request.warning_seconds}"] if request.warning_seconds else []
        given = [*sbatch_options(request), *warning, "--chdir=/", "--no-requeue", *options]
        if any("\0" in option for option in given):
            raise RejectedError("JobRejected", "The job's scheduling holds a NUL, which sbatch cannot be given.")
        # sbatch refuses a file with no variable.
        variables = request.environment or {"PATH": os.defpath}
        try:
            with tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as file:
                file.write("".join(f"{name}={value}\0" for name, value in variables.items()).encode())
                file.seek(0)
                # Slurm 26.05 drops the file's variables unless --export is given. With a file, ALL adds none.
                run = partial(call, "sbatch", *given, "--export=ALL", stdin=request.script.encode())
                try:
                    return await run(f"--export-file={file.fileno()}", pass_fds=[file.fileno()])
                except RefusedError as refusal:
                    if "Could not open user environment file" not in str(refusal):
                        raise
                # A site's wrapper has closed the descriptor.
                return await run(f"--export-file=/proc/{os.getpid()}/fd/{file.fileno()}")
        except OSError as error:
            raise outage(f"no temporary file can be written for sbatch: {error.strerror}") from error
        except RefusedError as refusal:
            raise self._rejection(refusal) from refusal

    def _rejection(self, refusal: RefusedError) -> NotedError:
        if refusal.number == AGAINST_POLICY and (limit := _LASTING_LIMIT.search(str(refusal))):
            field = "resources.timeLimit" if "Wall" in limit[0] else "resources"
            cause = f"it does not meet a limit of its QoS or account ({limit[0]})"
            return RejectedError("JobRejected", f"Slurm refused the job: {cause}. Change {field} or scheduling.qos.")
        return self._errors.rejection(refusal)


async def _own_jobs(fields: Sequence[str], *filters: str) -> list[dict[str, str]]:
    try:
        return await squeue(fields, "--me", *filters)
    except RefusedError as refusal:
        raise outage(str(refusal)) from refusal


async def _scancel(job_id: int, *options: str) -> None:
    with suppress(RefusedError):  # the job may have started or ended since it was last seen
        await call("scancel", "--verbose", *options, str(job_id))  # only then does it say that it retries


async def _shown(field: str, kind: str, name: str) -> str:
    with suppress(RefusedError):
        if found := re.search(rf"\s{field}=(\S+)", await call("scontrol", "show", kind, name)):
            return found[1]
    return ""


async def _gpu_limit(qos: str) -> int | None:
    """The most GPUs that one job of the QoS can ever get."""
    rows = await sacctmgr(("Name", "GrpTRES", "MaxTRES", "MaxTRESPU", "MaxTRESPA"), "qos", f"name={qos}")
    caps = [columns.gpu_count(cell) for row in rows for cell in row.values()]
    return min((cap for cap in caps if cap is not None), default=None)
