"""A Slurm that preempts, loses nodes and replies, goes down, garbles reports, forgets jobs, and reuses their ids."""

import json
import math
from dataclasses import dataclass, replace

from simulation.trainer import Disk, ModelTrainer
from simulation.world import Turn
from slurmtune_api.exits import Exit
from slurmtune_api.job_spec import JobSpec
from slurmtune_operator.slurm.protocol import AWAITING_RELEASE, JobRequest, OutageError, SlurmJob

_MIN_JOB_AGE = 120
_ACCIDENTS = ["PREEMPTED", "PREEMPTED", "NODE_FAIL", "FAILED"]


@dataclass
class ModelJob:
    id: int
    request: JobRequest
    submitted: int
    appears: int
    limit_minutes: int | None
    state: str = "PENDING"
    comment: str = AWAITING_RELEASE
    released: bool = False
    trainer: ModelTrainer | None = None
    started: int | None = None
    ended: int | None = None
    completing_until: int = -1
    exit_code: int = 0
    cancelled: bool = False
    mail_to: str | None = None

    @property
    def only_mails(self):
        return "SLURMTUNE_ORDER" not in self.request.environment


class ModelSlurm:
    def __init__(self, world, on_release):
        self._world, self._on_release = world, on_release
        self._has_accounting = world.random.random() < 0.5
        self._down_until = -1
        self.disk = Disk()
        self.jobs = {}
        self.mailed = []  # the names of the jobs

    def is_alive(self, job):
        return job.ended is None or self._world.seconds <= job.completing_until

    def has_live_jobs(self):
        return any(map(self.is_alive, self.jobs.values()))

    def gpu_hours(self, job):
        held = 0 if job.started is None else (self._world.seconds if job.ended is None else job.ended) - job.started
        return job.request.gpus * held / 3600

    def tick(self):
        if self._world.mishap(0.02):
            self._down_until = self._world.seconds + self._world.random.randint(5, 200)
        for job in self.jobs.values():
            if job.state == "RUNNING":
                self._run(job)
            elif job.state == "PENDING" and job.released and self._world.random.random() < 0.7:
                self._start(job)

    def _start(self, job):
        job.started = self._world.seconds
        if self._world.mishap(0.05):
            return self._end(job, "CANCELLED", None)  # its prolog failed
        if job.only_mails:
            code = int(job.request.script.split()[-1])
            return self._end(job, "FAILED" if code else "COMPLETED", code)
        job_spec = JobSpec.model_validate_json(job.request.environment["SLURMTUNE_ORDER"])
        job.state, job.trainer = "RUNNING", ModelTrainer(job_spec, self.disk, job.id)
        job.trainer.write_ledger(0, None)
        job.comment = self._comment(job.trainer.report)
        return None

    def _run(self, job):
        age = min(self._world.seconds - job.started, job.limit_minutes * 60)
        if end := job.trainer.run_until(age):
            self._end(job, "FAILED" if end[0] else "COMPLETED", end[0], job.started + end[1])
        elif age == job.limit_minutes * 60:
            self._end(job, "TIMEOUT", job.trainer.stop(Exit.STOPPED), job.started + age)
        elif self._world.mishap(0.08):
            state = self._world.random.choice(_ACCIDENTS)
            code = job.trainer.stop(Exit.STOPPED) if state == "PREEMPTED" else Exit.CRASHED
            self._end(job, state, None if state == "NODE_FAIL" else code)
        else:
            job.trainer.write_ledger(age, None)
            job.comment = self._comment(job.trainer.report)

    def _end(self, job, state, code, when=None):
        job.state, job.exit_code, job.ended = state, code or 0, self._world.seconds if when is None else when
        if job.mail_to or job.request.scheduling.mail:
            self.mailed.append(job.request.name)
        if job.trainer:
            job.trainer.write_ledger(job.ended - job.started, code)
            if state not in ("COMPLETED", "FAILED"):
                job.completing_until = job.ended + self._world.random.randint(0, 30)
            elif not self._world.mishap(0.1):
                job.comment = self._comment(job.trainer.report)

    def _comment(self, report):
        text = report.model_dump_json()
        if not self._world.mishap(0.1):
            return text
        invalid = [{"progress": {"loss": math.nan}}, {"failure": {"node": "a b"}}, {"v": 2}]
        return self._world.random.choice([text[:-9], *(json.dumps(json.loads(text) | part) for part in invalid)])

    def _view(self, job):
        world = self._world
        return SlurmJob(
            id=job.id,
            name=job.request.name,
            user="tuner",
            state="COMPLETING" if job.ended is not None and self.is_alive(job) else job.state,
            submit_time=world.time(job.submitted),
            comment=job.comment,
            start_time=world.time(job.started),
            end_time=world.time(job.ended),
            run_seconds=0 if job.started is None else (job.ended or world.seconds) - job.started,
            time_limit_minutes=job.limit_minutes,
            nodes="" if job.started is None else "node[1-2]",
            exit_code=job.exit_code,
        )

    def _is_held(self, job):
        """Whether the controller holds the job."""
        return job.appears <= self._world.seconds and (
            job.ended is None or self._world.seconds < job.ended + _MIN_JOB_AGE
        )

    async def _exchange(self, effect):
        await Turn()
        if self._world.seconds <= self._down_until:
            raise OutageError("SlurmUnreachable", "down")
        result = effect()
        await Turn()
        if self._world.mishap(0.04):
            raise OutageError("SlurmUnreachable", "the reply was lost")
        return result

    async def states(self):
        return await self._exchange(lambda: {j.id: self._view(j).state for j in self.jobs.values() if self._is_held(j)})

    async def job(self, job_id):
        def look():
            job = self.jobs[job_id]
            if self._is_held(job):
                return self._view(job)
            strangers = replace(self._view(job), user="other", state="RUNNING", run_seconds=1e6)
            return strangers if job_id % 2 else None

        return await self._exchange(look)

    async def past_jobs(self, job_id):
        job = self.jobs[job_id]
        record = replace(self._view(job), comment="", from_accounting=True, cancelled_by_user=job.cancelled)
        return await self._exchange(lambda: [record] if self._has_accounting else [])

    async def node_address(self, node):
        return await self._exchange(lambda: node)

    async def submit_held(self, request):
        late = self._world.mishap(0.04)
        job_id = await self._exchange(lambda: self._create(request, late))
        if late:
            raise OutageError("SlurmUnreachable", "timed out, and the job shows up later")
        return job_id

    def _create(self, request, late):
        now = self._world.seconds
        job = ModelJob(len(self.jobs) + 1, request, now, now + 50 * late, request.time_limit_minutes)
        self.jobs[job.id] = job
        return job.id

    async def release(self, job_id, time_limit_minutes):
        def release(job):
            if job.state == "PENDING":
                job.released, job.comment = True, ""
                job.limit_minutes = time_limit_minutes or job.limit_minutes
                self._on_release(job)

        await self._exchange(lambda: release(self.jobs[job_id]))

    async def release_with_mail(self, job_id, address):
        def release(job):
            if job.state == "PENDING":
                job.released, job.comment, job.mail_to = True, "", address
                self._on_release(job)

        await self._exchange(lambda: release(self.jobs[job_id]))

    async def shorten(self, job_id, time_limit_minutes):
        await self._exchange(lambda: setattr(self.jobs[job_id], "limit_minutes", time_limit_minutes))

    async def ask_to_stop(self, job_id):
        job = self.jobs[job_id]
        await self._exchange(
            lambda: job.state == "RUNNING" and self._end(job, "FAILED", job.trainer.stop(Exit.STOPPED))
        )

    async def cancel(self, job_id):
        def cancel(job):
            if job.ended is None:
                job.cancelled = True
                self._end(job, "CANCELLED", job.trainer and job.trainer.stop(Exit.STOPPED))

        await self._exchange(lambda: cancel(self.jobs[job_id]))
