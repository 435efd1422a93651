"""The histories of a sweep, and of an endpoint with its run."""

from simulation.history import RUN, History
from slurmtune_operator.ports import Key
from slurmtune_operator.run.names import origin
from support.objects import a_run, a_sweep, an_endpoint, run_manifest

_RATES = [1e-4, 2e-4, 3e-4, 4e-4]


class SweepHistory(History):
    KEY, BUDGETS = Key("default", "sweep", "FineTuneSweep"), (None, 0.05, 0.15, 0.4)
    BREAKABLE = "search"

    def create(self):
        self._owners = getattr(self, "_owners", {})
        settings = {"maxParallel": 2, "earlyStopping": self.world.random.random() < 0.5, "qos": {"a": 0.5, "b": 0.5}}
        self.kubernetes.create(
            a_sweep(_RATES[:3], {"resources": {"gpus": 2}}, budget={"gpuHours": self.budget}, **settings)
        )

    def edits(self, pick):
        if (runs := [key for key in self.kubernetes.stored if key != self.KEY]) and pick([True, False, False, False]):
            self.kubernetes.edit(pick(runs), task="wrong")
        return [
            {"parameters": [{"path": "training.learningRate", "values": pick([_RATES, _RATES[1:], _RATES[:2]])}]},
            {"template": run_manifest(**pick([edit for edit in super().edits(pick) if "finish" not in edit]))["spec"]},
            {"earlyStopping": pick([True, False])},
        ]

    def account_of(self, job):
        return self._owners.get(origin(job.request.name).uid)

    def check_meanwhile(self):
        runs = [run for run in self.kubernetes.stored.values() if run.kind == "FineTuneRun"]
        self._owners |= {run.metadata.uid: run.metadata.owner_references[0].uid for run in runs}
        super().check_meanwhile()
        running = [job for job in self.slurm.jobs.values() if job.state == "RUNNING"]
        own = [job for job in running if self.subject and self.account_of(job) == self.subject.metadata.uid]
        assert len(own) <= 2, "more runs than maxParallel"

    def check_the_end(self):
        super().check_the_end()
        if self.subject and (status := self.subject.status).state == "Succeeded":
            runs = {key.name: run for key, run in self.kubernetes.stored.items() if key != self.KEY}
            assert len(runs) == status.runs.total, "a run is missing, or left over"
            assert runs[status.best].status.state == "Succeeded", "the best run has no result"
            jobs = [job for job in self.slurm.jobs.values() if self.account_of(job) == self.subject.metadata.uid]
            true = sum(map(self.hours_of, jobs))
            assert abs(status.gpu_hours - true) <= true * 0.02, "the sweep's hours are wrong"


class EndpointHistory(History):
    KEY = Key("default", "run", "FineTuneEndpoint")  # the same name as its run
    BREAKABLE = "engine"

    def create(self):
        self._lag = 0
        if RUN not in self.kubernetes.stored:
            self.kubernetes.create(a_run(retries=9))
        self.kubernetes.create(an_endpoint(name="run", idleTimeout="5m", budget={"gpuHours": self.budget}))

    def edits(self, pick):
        if pick([True, False, False, False]):
            self.kubernetes.edit(RUN, training={"seed": pick([1, 2])})
        return [{"engineArgs": pick([[], ["--x"]])}, {"resources": {"timeLimit": pick(["2m", "1h"])}}]

    def account_of(self, job):
        return origin(job.request.name).run == self.KEY and origin(job.request.name).uid

    def check_meanwhile(self):
        super().check_meanwhile()
        answering = list(self.network.listening().values())
        if self.subject and not self.world.stormy:
            shown = [str(address) for address in answering] == list(filter(None, [self.subject.status.address]))
            is_current = shown and answering == list(filter(None, [self.network.leads_to]))
            self._lag = 0 if is_current else self._lag + 1
            assert self._lag < 60, "the Service or the status does not follow the job"

    def check_the_end(self):
        super().check_the_end()
        if self.subject and (served := self.subject.status.work.served.get("run")):
            assert served.fingerprint in self.slurm.disk.adapters, "what is served was never trained"


KINDS = {"run": History, "sweep": SweepHistory, "endpoint": EndpointHistory}
