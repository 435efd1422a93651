"""One history: a storm of crashes, edits and outages, then calm, with the invariants checked throughout."""

from collections import Counter

from simulation.kubernetes import ModelKubernetes
from simulation.slurm import ModelSlurm
from simulation.world import World
from slurmtune_api.run import RERUN_ANNOTATION
from slurmtune_operator.poller import Followed, Poller
from slurmtune_operator.ports import ConflictError, RunKey
from slurmtune_operator.reconciler import Reconciler
from slurmtune_operator.run.names import origin
from slurmtune_operator.slurm.protocol import OutageError

KEY = RunKey("default", "run")
_STORM_SECONDS, _CALM_SECONDS = 700, 3000


class Operator:
    """One process, woken only as the real one is. Dropping it is kill -9."""

    def __init__(self, history):
        self._world, self._slurm = history.world, history.slurm
        self._reconciler = history.reconciler(history.kubernetes, self, self._world.now)
        self._poller = Poller(self._slurm, history.kubernetes, self.wake, self._world.now)
        self._pass = self._poll = None
        self._due, self._next_poll = 0, 0

    def wake(self, _key=None):
        self._due = 0

    def client(self, connection):
        return self._slurm

    async def seal(self, connection, namespace):
        return "sealed"

    def follow(self, key, connection, job_id, state):
        self._poller.followed = {key: Followed(job_id, state)} if job_id else {}

    def take_turn(self):
        now = self._world.seconds
        if not self._pass and self._due <= now:
            self._pass, self._due = self._reconciler.reconcile(KEY), float("inf")
        if not self._poll and self._next_poll <= now:
            self._poll, self._next_poll = self._poller.poll(), now + 5
        if self._poll:
            try:
                self._poll.send(None)
            except StopIteration:
                self._poll = None
        if self._pass:
            try:
                self._pass.send(None)
            except StopIteration as done:
                self._pass, self._due = None, min(self._due, float("inf") if done.value is None else now + done.value)
            except (ConflictError, ConnectionError, OutageError):
                self._pass, self._due = None, 0


class History:
    def __init__(self, seed, reconciler=Reconciler):
        self.world, self.reconciler = World(seed), reconciler
        self.kubernetes = ModelKubernetes(self.world)
        self.slurm = ModelSlurm(self.world, self._check_release)
        self._budget = self.world.random.choice([None, 0.03, 0.09])
        self._operators = [Operator(self) for _ in range(self.world.random.choice([1, 1, 2]))]
        self._dead_until = 0
        self._create()

    def play(self):
        world = self.world
        while world.stormy or not self._is_over():
            assert world.seconds < _STORM_SECONDS + _CALM_SECONDS, "the run never ends, or a job is orphaned"
            world.seconds += world.random.randint(1, 20)
            world.stormy = world.seconds < _STORM_SECONDS
            self.slurm.tick()
            if world.mishap(0.01):
                self._dead_until = world.seconds + world.random.randint(60, 400)
                self._operators = [Operator(self) for _ in self._operators]
            for _ in range(world.random.randint(0, 14) if world.seconds > self._dead_until else 0):
                self._take_turn()
            if world.mishap(0.08):
                self._meddle()
            self._check_spending()
        self._check_the_end()
        return self

    def _take_turn(self):
        index = self.world.random.randrange(len(self._operators))
        if self.world.mishap(0.02):
            self._operators[index] = Operator(self)
        if self.kubernetes.served_stale:  # a stale cache is followed by the event that refreshes it
            self.kubernetes.served_stale = False
            self._announce()
        self._operators[index].take_turn()

    def _create(self):
        self.kubernetes.create(resources={"gpus": 2}, budget={"gpuHours": self._budget}, retries=2)

    def _meddle(self):
        kubernetes, pick = self.kubernetes, self.world.random.choice
        if not kubernetes.stored:
            self._create()
        else:
            self._budget = self._budget and self._budget + pick([0, 0, 0.03])
            edits = [
                {"training": {"seed": pick([1, 2, 42])}},
                {"evaluation": {"prompts": pick([10, 200])}},
                {"resources": {"gpus": pick([1, 2, 4]), "timeLimit": pick(["1m", "1h"])}},
                {"suspend": True},
                {"annotations": {RERUN_ANNOTATION: str(self.world.seconds)}},
                {},
            ]
            always = {"budget": {"gpuHours": self._budget}, "suspend": False}
            edit = pick([*edits, None])
            kubernetes.delete() if edit is None else kubernetes.edit(**always | edit)
        self._announce()

    def _announce(self):
        for operator in self._operators:
            operator.wake()

    def _is_over(self):
        run = self.kubernetes.stored
        at_rest = not run or (
            run.status.state in ("Succeeded", "Failed", "Suspended")
            and run.status.observed_generation == run.metadata.generation
            and not (run.metadata.finalizers or run.metadata.deletion_timestamp)
        )
        return at_rest and not any(map(self.slurm.is_alive, self.slurm.jobs.values()))

    def _check_release(self, job):
        run = self.kubernetes.stored
        assert run and job.id in [record.id for record in run.status.jobs], "a job runs that no status names"
        running = [other for other in self.slurm.jobs.values() if other.released and self.slurm.is_alive(other)]
        assert running == [job], "two jobs of one run are alive"
        assert job.limit_minutes, "a job has no time limit"

    def _check_spending(self):
        spent = Counter()
        for job in self.slurm.jobs.values():
            if job.trainer:
                spent[origin(job.request.name).uid, job.trainer.fingerprint] += self.slurm.gpu_hours(job)
        assert not self._budget or max(spent.values(), default=0) <= self._budget * 1.02, "the budget is overspent"

    def _check_the_end(self):
        jobs = self.slurm.jobs.values()
        done = Counter(j.trainer.fingerprint for j in jobs if j.state == "COMPLETED" and "_train-" in j.request.name)
        assert max(done.values(), default=0) <= 1, "finished training was paid for again"
        if run := self.kubernetes.stored:
            true = sum(self.slurm.gpu_hours(job) for job in jobs if origin(job.request.name).uid == run.metadata.uid)
            assert abs(run.status.total_gpu_hours - true) <= true * 0.02, "the hours are wrong"
            assert run.status.state != "Failed" or run.status.reason == "Crashed", f"failed: {run.status.message}"
            assert run.status.state != "Succeeded" or run.status.fingerprint in self.slurm.disk.adapters, "no adapter"
