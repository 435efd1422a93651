"""The controller's jobs in Slurm: finding, guarding, placing and cancelling them."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from typing import TypeVar

from slurmtune_api.base import digest
from slurmtune_operator.run.waiting import never_starts
from slurmtune_operator.slurm.commands import CommandClient
from slurmtune_operator.slurm.protocol import JobRequest, NotedError, NotYetError, RejectedError, SlurmJob
from slurmtune_operator.standalone.controller_request import (
    controller_python,
    controller_request,
    job_name,
    log_path,
    placements,
)
from slurmtune_operator.standalone.memory import Memory
from slurmtune_operator.standalone.store import Store
from slurmtune_operator.standalone.triggers import Trigger

GUARD = timedelta(minutes=2)
_HELD = ("JobHeldUser", "JobHeldAdmin", "DependencyNeverSatisfied")
_CLOSED = ("PartitionDown", "PartitionInactive")
_LOG_NOT_WRITTEN = 120  # Python's exit code when it cannot flush its output
_ADVICE = "Meanwhile runs move on only while a slurmtune command runs. See controller.scheduling in the profile."
_Result = TypeVar("_Result")


class ControllerJobs:
    def __init__(self, store: Store, slurm: CommandClient, memory: Memory, own_id: int | None) -> None:
        """`own_id` is that of the job that this process is."""
        self._store, self._slurm, self._memory, self._own_id = store, slurm, memory, own_id
        self.pending: list[int] = []
        self.is_running = self.has_submitted = False
        self.requeue_with: list[str] = []
        """If this job has to be its own successor: the settings that say when."""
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
        launch = digest([controller_python(self._store), repr(controller_request(self._store))])
        for job in [jobs[job_id] for job_id in self.pending]:
            is_misplaced = job.reason in _CLOSED or bool(never_starts(job))
            if is_misplaced or job.reason in _HELD or " held" in job.reason:
                self.troubles.append(f"The controller's job {job.id} could not start ({job.reason}).")
                if is_misplaced and not job.comment:  # no better place is known
                    self.notices.append(f"{self.troubles.pop()} {_ADVICE}")
                    continue
                memory.avoided += [job.comment] * is_misplaced
                await self._cancel(job.id)
        for job_id in list(self.pending):  # a dependency hides the other one's reason
            if launch != memory.launch or jobs[job_id].comment in memory.avoided:
                await self._cancel(job_id)
        if launch != memory.launch:
            memory.launch, memory.avoided = launch, []

    async def guard(self, at: datetime) -> None:
        """Before the work: a job that makes up for a pass that is cut short, and keeps a place in a limited queue."""
        at, given = max(at, self._store.clock() + GUARD), [self._memory.jobs.get(one) for one in self.pending]
        if not any(trigger and trigger.covers(Trigger(at=at)) for trigger in given):
            with suppress(NotYetError, RejectedError):  # `arrange` tries again, and says so
                await self._set(self.pending[0] if self.pending else None, Trigger(at=at))

    async def blames_this_node(self, refusal: RejectedError) -> bool:
        """Whether a login node may get the same job through. A partition's AllocNodes has these words, and a site's
        own rule shows in that it would refuse this very job too."""
        if not self._own_id or "Access/permission denied" in str(refusal):
            return bool(self._own_id)
        try:
            await self.check()
        except (NotYetError, RejectedError) as own:
            return isinstance(own, RejectedError)
        return False

    async def has_the_last_place(self) -> bool:
        """Otherwise the work is refused for another cause, and cancelling this job would gain nothing."""
        try:
            if self.pending:
                await self.check()
        except (NotYetError, RejectedError) as refusal:
            return _is_queue_limit(refusal)
        return False

    async def step_aside(self) -> bool:
        """A limit on queued jobs may be that of one QoS or partition. If Slurm has room elsewhere, this goes there."""
        if not ((self.has_submitted or self._own_id) and self._label(controller_request(self._store))):
            return False
        full: list[str] = []
        async for request in placements(self._store, self._slurm):
            with suppress(NotYetError, RejectedError):
                if self._label(request) and (request.gpus or not await self.needs_gpu(request)):
                    await self._slurm.check(request)
                    if full:
                        self._memory.avoided += full
                        await self.make_room(keep=0)
                        await self.guard(self._store.clock())
                    return bool(full)
            full += filter(None, [self._label(request)])
        return False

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
        if not wanted:
            self._memory.avoided, self._memory.gpu_minimum = [], None

    async def check(self) -> JobRequest:
        """The request that Slurm would take. Raises its first refusal if there is none."""
        return (await self._place(self._slurm.check))[0]

    async def needs_gpu(self, request: JobRequest) -> bool:
        """As far as can be known before it is submitted."""
        if not self._memory.gpu_minimum:
            self._memory.gpu_minimum = await self._slurm.gpu_minimum(request.account)
        return self._memory.gpu_minimum.applies_to(request.scheduling)

    async def _submit(self, trigger: Trigger) -> int:
        options = [f"--begin={trigger.begin(self._store.clock())}", "--requeue"]
        options += [f"--dependency={trigger.dependency}"] * bool(trigger.dependency)
        request, job_id = await self._place(
            lambda request: self._slurm.submit(request, *options, f"--comment={self._label(request)}")
        )
        if request.gpus and not self._store.profile.spec.min_gpus:
            self.notices.append("Slurm starts no job there without a GPU, so the controller's job briefly holds one.")
        return job_id

    async def _place(self, attempt: Callable[[JobRequest], Awaitable[_Result]]) -> tuple[JobRequest, _Result]:
        """Without a GPU anywhere, or else with one. The last resort is a place where it could not start before."""
        refusals: list[NotedError] = []
        first = controller_request(self._store)

        async def candidates() -> AsyncIterator[JobRequest]:
            async for request in placements(self._store, self._slurm):
                if self._label(request) and (request.gpus or not await self.needs_gpu(request)):
                    yield request
            if self._label(first) and not any(isinstance(refusal, NotYetError) for refusal in refusals):
                yield replace(first, gpus=1)
            if not self._label(first):
                yield first

        async for request in candidates():
            try:
                return request, await attempt(request)
            except (NotYetError, RejectedError) as refusal:
                if _is_queue_limit(refusal):
                    raise
                refusals.append(refusal)
        raise refusals[0]

    def _label(self, request: JobRequest) -> str:
        """The job's Comment, which says where it was placed. Empty for the last resort."""
        return "" if (label := digest(request.scheduling.choices())) in self._memory.avoided else label

    async def _set(self, job_id: int | None, trigger: Trigger) -> None:
        settings = f"Dependency={trigger.dependency}", f"StartTime={trigger.begin(self._store.clock())}"
        if job_id and not await self._slurm.update(job_id, *settings):
            self.pending.remove(job_id)  # it has started, or was cancelled
            job_id = None
        if not job_id:
            self.pending.append(job_id := await self._submit(trigger))
            self.has_submitted = True
        self._memory.jobs[job_id] = trigger

    async def _do_without(self, wanted: list[Trigger], refusal: NotedError) -> None:
        if self._own_id:  # it has a place in the queue, and keeps it
            trigger, now = wanted[0], self._store.clock()
            self._memory.jobs[self._own_id], self.requeue_with = trigger, [f"Dependency={trigger.dependency}"]
            if trigger.at and not trigger.ends and trigger.at > now + GUARD:  # Slurm itself delays it by two minutes
                self.requeue_with.append(f"StartTime={trigger.begin(now)}")
        elif not self.is_running:
            cause = str(refusal).removesuffix(" The run will try again.")
            self.notices.append(f"The controller's job cannot be queued. {cause} {_ADVICE}")

    async def _cancel(self, job_id: int) -> None:
        await self._slurm.cancel(job_id)
        self.pending.remove(job_id)
        self._memory.jobs.pop(job_id, None)

    def _ending(self, job_id: int, job: SlurmJob | None) -> str:
        if job and job.state == "CANCELLED":
            return f"The controller's job {job_id} was cancelled."
        if job and (job.state == "COMPLETED" or job.exit_code == _LOG_NOT_WRITTEN):
            return f"The controller's job {job_id} could not write to the store, as on a full disk."
        if job and job.state == "FAILED" and not job.signal:
            python = controller_python(self._store)
            advice = f"If the nodes cannot run {python}, set controller.python in the profile"
            return f"The controller's job {job_id} failed. {advice}. Its log is {log_path(self._store)}."
        how = f"ended as {job.state}" if job else "was cancelled, or failed,"
        return f"The controller's job {job_id} {how} before it did its work. Its log is {log_path(self._store)}."


def _is_queue_limit(refusal: NotedError) -> bool:
    return "Submit" in str(refusal)
