"""No operator: passes are made only by the user's commands, and by the controller's jobs when Slurm starts them."""

import json
import re
from dataclasses import dataclass
from math import inf

from simulation.kubernetes import ModelKubernetes
from simulation.operator import Operator
from simulation.slurm import ModelSlurm
from simulation.store import StoredKubernetes
from simulation.world import Turn
from slurmtune_operator.slurm.gpu_minimum import GpuMinimum
from slurmtune_operator.slurm.protocol import NotYetError, SlurmJob
from slurmtune_operator.standalone.__main__ import control
from slurmtune_operator.standalone.controller import Controller
from slurmtune_trainer.launcher.ledger import write_entry

_FIRST_ID, _REQUEUE_SECONDS, _STEPS_IN_A_TURN = 100_000, 120, 4
_UNTIL_THE_NEXT_COMMAND = 120


@dataclass
class ControllerJob:
    id: int
    name: str
    comment: str
    dependency: str
    begin: int
    state: str = "PENDING"


class CommandSlurm(ModelSlurm):
    """With dependencies, begin times and a limit on queued jobs. `jobs` holds only the work."""

    def __init__(self, world, on_release):
        super().__init__(world, on_release)
        self.name, self.controllers, self.starts = "model", {}, 0
        self.max_submit = world.random.choice([inf, inf, 2, 3, 4])
        self.next_command, self.seen_edits = inf, 0

    def live_controllers(self):
        return [job for job in self.controllers.values() if job.state in ("PENDING", "RUNNING")]

    def has_live_jobs(self):
        return super().has_live_jobs() or bool(self.live_controllers()) or self.next_command < inf

    def is_due(self, job):
        def holds(kind, job_id, minutes):
            other, now = self.jobs[int(job_id)], self._world.seconds
            if kind == "afterany":
                return not self.is_alive(other)
            since = other.ended if other.started is None else other.started
            return since is not None and now >= since + 60 * int(minutes)

        terms = re.findall(r"(\w+):(\d+)\+?(\d*)", job.dependency)
        return job.begin <= self._world.seconds and (not terms or any(holds(*term) for term in terms))

    def _check_limit(self):
        if sum(map(self.is_alive, self.jobs.values())) + len(self.live_controllers()) >= self.max_submit:
            raise NotYetError("SubmitLimit", "QOSMaxSubmitJobPerUserLimit")

    def _create(self, request, late):
        self._check_limit()
        return super()._create(request, late)

    def _end(self, job, *how):
        super()._end(job, *how)
        if job.trainer:
            (entry, report), job_spec = self.disk.ledger[job.request.name], job.request.environment["SLURMTUNE_ORDER"]
            write_entry(json.loads(job_spec), 0, entry.seconds, entry.exit_code, report.wire())

    async def listing(self):
        def look():
            now = self._world.now()
            own = [SlurmJob(j.id, j.name, "tuner", j.state, now, comment=j.comment) for j in self.controllers.values()]
            return [*own, *(self._view(job) for job in self.jobs.values() if self._is_held(job))]

        return await self._exchange(look)

    async def submit(self, request, *options):
        def create():
            self._check_limit()
            given = dict(option.removeprefix("--").partition("=")[::2] for option in options)
            job_id, begin = _FIRST_ID + len(self.controllers), self._time(given["begin"])
            job = ControllerJob(job_id, request.name, given["comment"], given.get("dependency", ""), begin)
            self.controllers[job_id] = job
            return job_id

        return await self._exchange(create)

    async def update(self, job_id, *settings):
        return await self._exchange(lambda: self._update(self.controllers[job_id], settings))

    def _update(self, job, settings):
        if job.state == "PENDING":
            given = dict(one.split("=") for one in settings)
            job.dependency = given["Dependency"]
            job.begin = self._time(given["StartTime"]) if "StartTime" in given else job.begin
        return job.state == "PENDING"

    async def requeue_self(self, job_id, *settings):
        def requeue(job):
            self.put_back(job)
            if not self._world.mishap(0.1):  # it was killed in between
                self._update(job, settings)

        await self._exchange(lambda: requeue(self.controllers[job_id]))
        return True

    def put_back(self, job):
        if job.state == "RUNNING":
            job.state, job.begin = "PENDING", self._world.seconds + _REQUEUE_SECONDS

    async def cancel(self, job_id):
        if job_id < _FIRST_ID:
            return await super().cancel(job_id)
        return await self._exchange(lambda: setattr(self.controllers[job_id], "state", "CANCELLED"))

    async def check(self, request):
        await self._exchange(self._check_limit)

    async def partitions(self):
        return []

    async def cluster_name(self):
        return await self._exchange(lambda: self.name)

    async def gpu_minimum(self, account):
        return GpuMinimum()

    def _time(self, text):
        return self._world.seconds + int(text.removeprefix("now+"))


class Client:
    """The model's `jobs` is its table, and a client's is a request."""

    def __init__(self, slurm):
        self._slurm, self.jobs = slurm, slurm.listing

    def __getattr__(self, name):
        return getattr(self._slurm, name)


class Host:
    """It runs commands and the controller's jobs."""

    def __init__(self, history):
        self._world, self._slurm, self._kubernetes = history.world, history.slurm, history.kubernetes
        self._network, self._processes = history.network, []

    def kill(self):
        for job, store, work in self._processes:
            store.records.is_killed = True
            work.close()
            if job and job.state == "RUNNING" and self._world.random.random() < 0.5:  # preempted
                self._slurm.put_back(job)
            elif job and job.state == "RUNNING":
                job.state = "FAILED"
            if not (job and self._slurm.live_controllers()):
                self._come_back()

    def on_event(self, key, found, is_gone):
        pass

    def take_turn(self):
        world, slurm, edits = self._world, self._slurm, self._kubernetes.user.edits
        if edits != slurm.seen_edits or world.seconds >= slurm.next_command or world.mishap(0.01):
            slurm.next_command = inf if world.seconds >= slurm.next_command else slurm.next_command
            self._start(None, has_edited=edits != slurm.seen_edits)
            slurm.seen_edits = edits
        for job in slurm.live_controllers():
            if world.mishap(0.005):
                job.state = "CANCELLED"
                self._come_back()
            elif job.state == "PENDING" and slurm.is_due(job):
                job.state, job.dependency, slurm.starts = "RUNNING", "", slurm.starts + 1
                self._start(job)
        for _ in range(_STEPS_IN_A_TURN):
            for process in list(self._processes):
                self._step(process)

    def _start(self, job, has_edited=False):
        store = self._kubernetes.open()
        store.edits, client = int(has_edited), Client(self._slurm)
        controller = Controller(store, client, self._network, self._sleep, job and job.id)
        work = control(controller, client, job.id, self._sleep) if job else self._command(controller)
        self._processes.append((job, store, work))

    async def _command(self, controller):
        await controller.make_pass()
        if not controller.is_secured:
            self._come_back()

    def _step(self, process):
        job, _, work = process
        try:
            if not job or job.state == "RUNNING":
                return work.send(None)
            work.close()
        except StopIteration:
            if job and job.state == "RUNNING":
                job.state = "COMPLETED"
        return self._processes.remove(process)

    def _come_back(self):
        """Only after what no controller can survive does the user run a command with no edit."""
        self._slurm.next_command = self._world.seconds + _UNTIL_THE_NEXT_COMMAND

    async def _sleep(self, seconds):
        until = self._world.seconds + seconds
        while self._world.seconds < until:
            await Turn()


WORLDS = {
    "kubernetes": (ModelKubernetes, ModelSlurm, Operator),
    "store": (StoredKubernetes, ModelSlurm, Operator),
    "standalone": (StoredKubernetes, CommandSlurm, Host),
}
