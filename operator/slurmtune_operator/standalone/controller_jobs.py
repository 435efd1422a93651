"""The controller's jobs in Slurm: what they run, where they go, and what starts them."""

import os
import sys
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path

from slurmtune_api.base import digest
from slurmtune_api.placement import Placement, Scheduling
from slurmtune_operator.run.jobs import placement_of
from slurmtune_operator.run.waiting import never_starts
from slurmtune_operator.slurm.commands import CommandClient
from slurmtune_operator.slurm.protocol import JobRequest, NotedError, NotYetError, RejectedError, SlurmJob
from slurmtune_operator.standalone.memory import Memory
from slurmtune_operator.standalone.store import Store
from slurmtune_operator.standalone.triggers import Trigger

# Slurm fails a job whose log it cannot open, as on a full disk, so the script opens it.
_SCRIPT = """#!/bin/sh
true 2>/dev/null >>"$SLURMTUNE_STORE/controller.log" && exec >>"$SLURMTUNE_STORE/controller.log" 2>&1
exec "$SLURMTUNE_CONTROLLER_PYTHON" -P -m slurmtune_operator.standalone "$SLURMTUNE_STORE" "$SLURM_JOB_ID"
"""
# What starts this Python and finds Slurm's commands. The caller's other variables may hold secrets.
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")
_VARIABLES = ("HOME", "USER", "PYTHONHOME", "PYTHONUSERBASE", "SLURM_CONF", "SLURM_CONF_SERVER")
_MEMORY_MIB, _MINUTES = 512, 10
GUARD = timedelta(minutes=2)
_HELD = ("JobHeldUser", "JobHeldAdmin", "DependencyNeverSatisfied")
_CLOSED = ("PartitionDown", "PartitionInactive")


def log_path(store: Store) -> Path:
    return store.records.folder / "controller.log"


def job_name(store: Store) -> str:
    return f"slurmtune-controller-{digest(str(store.records.folder))[:8]}"


class ControllerJobs:
    def __init__(self, store: Store, slurm: CommandClient, memory: Memory, own_id: int | None) -> None:
        """`own_id` is that of the job that this process is."""
        self._store, self._slurm, self._memory, self._own_id = store, slurm, memory, own_id
        self.pending: list[int] = []
        self.is_running = self.has_submitted = self.must_requeue = False
        self.troubles: list[str] = []
        """What had become of earlier jobs."""
        self.notices: list[str] = []

    def pending_among(self, listed: Iterable[SlurmJob]) -> list[int]:
        return [job.id for job in listed if (job.name, job.state) == (job_name(self._store), "PENDING")]

    async def survey(self, listed: Iterable[SlurmJob]) -> None:
        """Cancels those that are of no use."""
        memory, name = self._memory, job_name(self._store)
        jobs = {job.id: job for job in listed if job.name == name and job.id != self._own_id}
        memory.jobs.pop(self._own_id or 0, None)
        for job_id in [known for known in memory.jobs if not (known in jobs and jobs[known].alive)]:
            self.troubles.append(self._ending(job_id, jobs.get(job_id)))
            del memory.jobs[job_id]
        self.pending = self.pending_among(jobs.values())
        self.is_running = any(job.alive and job.state != "PENDING" for job in jobs.values())
        launch = digest([self._python(), repr(self._first_request())])
        for job in [jobs[job_id] for job_id in self.pending]:
            is_misplaced = job.reason in _CLOSED or bool(never_starts(job))
            if is_misplaced or job.reason in _HELD or " held" in job.reason:
                self.troubles.append(f"The controller's job {job.id} could not start ({job.reason}).")
                memory.avoided += [job.comment] * is_misplaced
            elif launch == memory.launch:
                continue
            await self._cancel(job.id)
        if launch != memory.launch:
            memory.launch, memory.avoided = launch, []

    async def guard(self, at: datetime) -> None:
        """Before the work: a job that makes up for a pass that is cut short, and keeps a place in a limited queue."""
        at, given = max(at, self._store.clock() + GUARD), [self._memory.jobs.get(one) for one in self.pending]
        if not any(trigger and trigger.covers(Trigger(at=at)) for trigger in given):
            with suppress(NotYetError, RejectedError):  # `arrange` tries again, and says so
                await self._set(self.pending[0] if self.pending else None, Trigger(at=at))

    async def make_room(self, keep: int) -> bool:
        spare = self.pending[keep:]
        for job_id in spare:
            await self._cancel(job_id)
        return bool(spare)

    async def arrange(self, wanted: list[Trigger]) -> None:
        """Leaves one pending job for each trigger, as far as Slurm takes them."""
        spare, unmet = list(self.pending), []
        for trigger in wanted:
            given = {job_id: self._memory.jobs.get(job_id) for job_id in spare}
            if fit := next((job_id for job_id, one in given.items() if one and one.covers(trigger)), None):
                spare.remove(fit)
            else:
                unmet.append(trigger)
        for trigger in unmet:
            try:
                await self._set(spare.pop(0) if spare else None, trigger)
            except (NotYetError, RejectedError) as refusal:
                if not self.pending:
                    await self._do_without(wanted, refusal)
                elif trigger is wanted[0]:
                    await self.arrange(wanted[:1])
                return
        for job_id in spare:
            await self._cancel(job_id)

    async def submit(self, trigger: Trigger) -> int:
        refusals: list[NotedError] = []
        options = [f"--begin={trigger.begin(self._store.clock())}", "--requeue"]
        options += [f"--dependency={trigger.dependency}"] * bool(trigger.dependency)
        async for request in self._requests(refusals):
            try:
                job_id = await self._slurm.submit(request, *options, f"--comment={_placement(request)}")
            except (NotYetError, RejectedError) as refusal:
                refusals.append(refusal)
                if "Submit" in str(refusal):  # a limit on queued jobs, which the work has to share
                    raise
                continue
            if request.gpus and not self._store.profile.spec.min_gpus:
                self.notices.append(
                    "No partition takes a job without a GPU, so the controller's job briefly holds one."
                )
            return job_id
        self._memory.avoided = []
        raise refusals[0] if refusals else RejectedError("JobRejected", "It can start in no partition.")

    async def check(self) -> JobRequest:
        """The request that Slurm would take. Raises its first refusal if there is none."""
        refusals: list[NotedError] = []
        async for request in self._requests(refusals):
            try:
                await self._slurm.check(request)
                return request
            except (NotYetError, RejectedError) as refusal:
                refusals.append(refusal)
        raise refusals[0] if refusals else RejectedError("JobRejected", "It can start in no partition.")

    async def _set(self, job_id: int | None, trigger: Trigger) -> None:
        settings = f"Dependency={trigger.dependency}", f"StartTime={trigger.begin(self._store.clock())}"
        if job_id and not await self._slurm.update(job_id, *settings):
            self.pending.remove(job_id)  # it has started, or was cancelled
            job_id = None
        if not job_id:
            self.pending.append(job_id := await self.submit(trigger))
            self.has_submitted = True
        self._memory.jobs[job_id] = trigger

    async def _do_without(self, wanted: list[Trigger], refusal: NotedError) -> None:
        if self._own_id:  # it has a place in the queue, and keeps it. Slurm delays a requeued job by two minutes
            watch = next((trigger for trigger in wanted[:1] if trigger.ends), Trigger(at=self._store.clock()))
            await self._slurm.update(self._own_id, f"Dependency={watch.dependency}")
            self._memory.jobs[self._own_id], self.must_requeue = watch, True
        elif not self.is_running:
            self.notices.append(
                f"The controller's job cannot be queued. {str(refusal).removesuffix(' The run will try again.')} "
                "Until it can, runs move on only while a slurmtune command runs. The profile's controller.scheduling "
                "says where it goes."
            )

    async def _cancel(self, job_id: int) -> None:
        await self._slurm.cancel(job_id)
        self.pending.remove(job_id)
        self._memory.jobs.pop(job_id, None)

    async def _requests(self, refusals: list[NotedError]) -> AsyncIterator[JobRequest]:
        """To try in turn. One with a GPU comes last, and not while a refusal may pass."""
        first, spec, tried = self._first_request(), self._store.profile.spec, list(self._memory.avoided)

        async def candidates() -> AsyncIterator[JobRequest]:
            yield first
            if not spec.controller.scheduling:
                anywhere = Scheduling(exclude=spec.scheduling.exclude)
                yield replace(first, scheduling=anywhere)
                for partition in await self._slurm.partitions():
                    for base in (first.scheduling, anywhere):
                        yield replace(first, scheduling=base.model_copy(update={"partitions": [partition]}))
            if not any(isinstance(refusal, NotYetError) for refusal in refusals[:1]):
                yield replace(first, gpus=1)

        async for request in candidates():
            if _placement(request) not in tried:
                tried.append(_placement(request))
                yield replace(request, environment=self._environment())

    def _first_request(self) -> JobRequest:
        spec = self._store.profile.spec
        scheduling = spec.controller.scheduling or placement_of(Placement(), spec, "prepare")[1]
        accounts = [spec.tenant("default").account, *(tenant.account for tenant in spec.tenants)]
        return JobRequest(
            name=job_name(self._store),
            script=_SCRIPT,
            environment={},
            log_pattern="/dev/null",
            account=next(filter(None, accounts), None),
            gpus=0 if spec.controller.scheduling else spec.min_gpus,
            nodes=1,
            tasks=1,
            cpus_per_task=1,
            memory_per_cpu_mib=_MEMORY_MIB,
            time_limit_minutes=_MINUTES,
            warning_seconds=None,
            scheduling=scheduling.model_copy(update={"mail": None}),
        )

    def _python(self) -> str:
        chosen = self._store.profile.spec.controller.python
        return chosen.replace("{user}", self._store.profile.user) if chosen else sys.executable

    def _environment(self) -> dict[str, str]:
        environment = {name: os.environ[name] for name in (*_SEARCH_PATHS, *_VARIABLES) if os.getenv(name)}
        for name in environment.keys() & _SEARCH_PATHS:  # the job starts in another folder
            environment[name] = ":".join(str(Path(one).absolute()) for one in environment[name].split(":") if one)
        if self._python() != sys.executable:
            environment = {name: value for name, value in environment.items() if not name.startswith("PYTHON")}
        own = {"SLURMTUNE_STORE": str(self._store.records.folder), "SLURMTUNE_CONTROLLER_PYTHON": self._python()}
        return environment | own

    def _ending(self, job_id: int, job: SlurmJob | None) -> str:
        if job and job.state == "CANCELLED":
            return f"The controller's job {job_id} was cancelled."
        if job and job.state == "FAILED":
            advice = f"The nodes must be able to run {self._python()}, or set controller.python in the profile"
            return f"The controller's job {job_id} failed. {advice}. Its log is {log_path(self._store)}."
        how = f"ended as {job.state}" if job else "was cancelled, or failed,"
        return f"The controller's job {job_id} {how} before it did its work. Its log is {log_path(self._store)}."


def _placement(request: JobRequest) -> str:
    return digest([request.scheduling.choices(), request.gpus])
