"""Walks a sweep through `decide`. Each of its runs is a Scenario, which the test moves on."""

from datetime import UTC, datetime

from slurmtune_api.exits import Exit
from slurmtune_operator.sweep.decide import decide
from support.objects import a_sweep
from support.scenario import FINGERPRINT, SCORES, Scenario


class Sweep:
    def __init__(self, *arguments, taken=(), **spec):
        self.subject, self.runs, self._taken = a_sweep(*arguments, **spec), {}, taken
        self.look()

    @property
    def status(self):
        return self.subject.status

    @property
    def headline(self):
        return self.status.state, self.status.reason

    @property
    def active(self):
        return [scenario for scenario in self.runs.values() if not scenario.run.is_at_rest]

    def __getitem__(self, index):
        return list(self.runs.values())[index]

    def look(self):
        """Passes, until one changes no run. A run with no job sees its edit at once."""
        while True:
            runs = [scenario.run for scenario in self.runs.values()]
            decision = decide(self.subject, runs, self._taken, datetime(2030, 1, 1, tzinfo=UTC))
            self.subject.status = decision.status
            for run in decision.deletions:
                del self.runs[run.metadata.name]
            for run in decision.writes:
                self._store(run)
            if not (decision.writes or decision.deletions):
                return self

    def _store(self, run):
        run.metadata.uid, run.metadata.generation = run.metadata.name, run.metadata.generation + 1
        if not (scenario := self.runs.get(run.metadata.name)):
            self.runs[run.metadata.name] = Scenario(subject=run)
            return
        scenario.run = run.model_copy(update={"status": scenario.status})
        if not (scenario.status.jobs and scenario.job.open):
            scenario.look()

    def edit(self, **changes):
        self.subject.spec = self.subject.spec.model_validate(self.subject.spec.wire() | changes)
        self.subject.metadata.generation += 1
        return self.look()

    def prepares(self):
        while preparing := [scenario for scenario in self.active if scenario.job.stage == "prepare"]:
            for scenario in preparing:
                scenario.finishes("train")
            self.look()
        return self

    def finishes(self, scenario, loss=1, hours=1):
        scores = SCORES | {"tuned": {"loss": loss, "accuracy": 1 / (1 + loss)}}
        scenario.finishes("evaluate", 3600 * hours).exits(
            Exit.DONE, next="done", fingerprint=FINGERPRINT, scores=scores
        )
        return self.look().prepares()

    def completes(self):
        while self.prepares().active:
            self.finishes(self.active[0])
        return self
