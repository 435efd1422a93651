"""One history: a storm of crashes, edits and outages, then calm, with the invariants checked throughout."""

from collections import Counter, defaultdict

from simulation.kubernetes import ModelKubernetes
from simulation.network import ModelNetwork
from simulation.operator import Operator
from simulation.slurm import ModelSlurm
from simulation.world import World
from slurmtune_api.meta import RERUN_ANNOTATION
from slurmtune_api.placement import Mail
from slurmtune_operator.ports import Key
from slurmtune_operator.reconciler import Reconciler
from slurmtune_operator.run.names import origin
from support.objects import a_run

RUN = Key("default", "run")
_STORM_SECONDS, _CALM_SECONDS = 700, 4000
_QUIET_ROUNDS = 6  # in which a sweep hears of its last run


class History:
    """Of one run. Those of the other kinds change `KEY`, what is created and edited, and what else is checked."""

    KEY, BUDGETS = RUN, (None, 0.03, 0.09)
    BREAKABLE = "task"  # a field in which a wrong value makes the spec unreadable

    def __init__(self, seed, reconciler=Reconciler, parts=(ModelKubernetes, ModelSlurm, Operator)):
        self.world, self.reconciler = World(seed), reconciler
        kubernetes, slurm, self._operator = parts
        self.kubernetes = kubernetes(self.world, self._tell_operators)
        self.slurm = slurm(self.world, self._check_release)
        self.network = ModelNetwork(self.world, self.slurm)
        self.budget = self.world.random.choice(self.BUDGETS)
        self._operators = [self._operator(self) for _ in range(self.world.random.choice([1, 1, 2]))]
        self._dead_until, self._last_seen_hours = 0, {}
        self._wants_mail, self._states, self._endings = seed % 2, {}, defaultdict(list)
        if self._wants_mail:
            self.kubernetes.stored_profile.spec.scheduling.mail = Mail(user="me", events=["RESULT"])
        self.create()

    @property
    def subject(self):
        return self.kubernetes.stored.get(self.KEY)

    def play(self):
        world, quiet_rounds = self.world, 0
        while world.stormy or quiet_rounds < _QUIET_ROUNDS:
            assert world.seconds < _STORM_SECONDS + _CALM_SECONDS, "the run never ends, or a job is orphaned"
            world.seconds += world.random.randint(1, 20)
            world.stormy = world.seconds < _STORM_SECONDS
            self.slurm.tick()
            if world.mishap(0.01):
                self._dead_until = world.seconds + world.random.randint(60, 400)
                self._operators = list(map(self._restarted, self._operators))
            for _ in range(world.random.randint(0, 14) if world.seconds > self._dead_until else 0):
                self.take_turn()
            if world.mishap(0.08):
                self.meddle()
            self.check_meanwhile()
            quiet_rounds = quiet_rounds + 1 if self._is_over() and world.seconds > self._dead_until else 0
        self.check_the_end()
        self._check_mail()
        return self

    def create(self):
        self.kubernetes.create(a_run(resources={"gpus": 2}, budget={"gpuHours": self.budget}, retries=2))

    def edits(self, pick):
        return [
            {"training": {"seed": pick([1, 2, 42])}},
            {"evaluation": pick([{"prompts": 200}, {"prompts": 10, "graders": [{"name": "same", "type": "exact"}]}])},
            {"output": {"merge": pick([True, True, False])}},
            {"resources": {"gpus": pick([1, 2, 4]), "timeLimit": pick(["1m", "1h"])}},
            {"finish": pick([True, True, False])},
        ]

    def meddle(self):
        if not self.subject:
            return self.create()
        pick, rerun = self.world.random.choice, {"annotations": {RERUN_ANNOTATION: str(self.world.seconds)}}
        self.budget = self.budget and self.budget + pick([0, 0, 0.03])
        if (edit := pick([*self.edits(pick), {"suspend": True}, rerun, {}, None])) is None:
            return self.kubernetes.delete(self.KEY)
        usual = {"budget": {"gpuHours": self.budget}, "suspend": False, self.BREAKABLE: pick([*[None] * 5, "wrong"])}
        return self.kubernetes.edit(self.KEY, **usual | edit)

    def account_of(self, job):
        """What the job's hours count towards, if it is a budget of `KEY`."""
        return origin(job.request.name).uid, job.trainer.whole

    def hours_of(self, job):
        """Slurm's, unless Slurm forgot the job and three jobs in turn failed to report its ledger."""
        return self._last_seen_hours.get(job.id, self.slurm.gpu_hours(job))

    def check_meanwhile(self):
        spent = Counter()
        for job in self.slurm.jobs.values():
            if job.trainer and (account := self.account_of(job)):
                spent[account] += self.hours_of(job)
        assert not self.budget or max(spent.values(), default=0) <= self.budget * 1.02, "the budget is overspent"

    def check_the_end(self):
        jobs = self.slurm.jobs.values()
        done = Counter(j.trainer.fingerprint for j in jobs if j.state == "COMPLETED" and "_train-" in j.request.name)
        assert max(done.values(), default=0) <= 1, "finished training was paid for again"
        for key, subject in self.kubernetes.stored.items():
            status = subject.status
            is_excused = status.reason in ("Crashed", "Unreadable", "NothingToFinish")
            assert status.state != "Failed" or is_excused, f"failed: {status.message}"
            assert (status.reason == "Unreadable") == bool(subject.unreadable), "status does not say what is unreadable"
            if key.kind != "FineTuneSweep" and not subject.unreadable:  # or no job can read the ledger
                own = [job for job in jobs if origin(job.request.name).uid == subject.metadata.uid]
                true = sum(map(self.hours_of, own))
                assert abs(status.total_gpu_hours - true) <= true * 0.02, "the hours are wrong"
            if key.kind == "FineTuneRun" and status.state == "Succeeded":
                assert status.fingerprint in self.slurm.disk.adapters, "no adapter"
                assert (status.finished_step or 0) == int(status.fingerprint[-2:]), "a part passes for the whole"
                assert subject.spec.finish or not status.finished_step, "training did not go on"
                assert status.fingerprint in self.slurm.disk.merged or not subject.spec.output.merge, "no merged model"

    def take_turn(self):
        index = self.world.random.randrange(len(self._operators))
        if self.world.mishap(0.02):
            self._operators[index] = self._restarted(self._operators[index])
        if self.kubernetes.served_stale:  # a stale cache is followed by the event that refreshes it
            self.kubernetes.served_stale = set()
            for operator in self._operators:
                for key in self.kubernetes.stored:
                    operator.wake(key)
        self._operators[index].take_turn()

    def _restarted(self, operator):
        operator.kill()
        return self._operator(self)

    def _tell_operators(self, subject, is_gone):
        found, jobs = subject.wire(), getattr(subject.status, "jobs", [])
        for job in (job for job in jobs if job.state == "LOST"):
            tries = [one.outcome for one in jobs if one.sequence > job.sequence and one.outcome != "Interrupted"]
            if tries[:3] == ["NoReport"] * 3:
                self._last_seen_hours[job.id] = job.gpu_hours
        self._note_ending(subject)
        for operator in self._operators:
            operator.on_event(Key.of(subject), found, is_gone)

    def _note_ending(self, subject):
        """By the state that a user sees, which is not what the operator goes by."""
        uid, state, ends = subject.metadata.uid, subject.status.state, ("Succeeded", "Failed")
        if subject.kind == "FineTuneSweep" or subject.status.reason == "Unreadable":
            return
        if self._wants_mail and state in ends and self._states.get(uid) not in ends:
            self._endings[uid].append(state)
        self._states[uid] = state

    def _check_mail(self):
        mailed = defaultdict(list)
        for name in self.slurm.mailed:
            mailed[origin(name).uid].append(name.split("_")[2].removeprefix("endpoint-").partition("-")[0])
        existing = {subject.metadata.uid for subject in self.kubernetes.stored.values()}
        for uid in mailed.keys() | self._endings.keys():
            # A deletion drops the mails that have no job yet.
            wanted = self._endings[uid] if uid in existing else self._endings[uid][: len(mailed[uid])]
            assert mailed[uid] == wanted, "the mails are not one for each ending"

    def _is_over(self):
        def is_settled(subject):
            return subject.is_at_rest and not (subject.metadata.finalizers or subject.metadata.deletion_timestamp)

        has_jobs = self.slurm.has_live_jobs()
        return all(map(is_settled, self.kubernetes.stored.values())) and not has_jobs

    def _check_release(self, job):
        key = origin(job.request.name).run
        subject = self.kubernetes.stored.get(key)
        if job.only_mails:
            assert subject and job.id in [mail.job_id for mail in subject.status.mails], (
                "a job runs that no status names"
            )
            return
        assert subject and job.id in [record.id for record in subject.status.jobs], "a job runs that no status names"
        running = [other for other in self.slurm.jobs.values() if other.released and self.slurm.is_alive(other)]
        assert [other for other in running if origin(other.request.name).run == key and not other.only_mails] == [
            job
        ], "two jobs of one run are alive"
        assert job.limit_minutes, "a job has no time limit"
