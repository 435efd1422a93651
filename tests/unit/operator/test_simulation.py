import pytest

from simulation.history import History
from simulation.kinds import KINDS
from simulation.standalone import WORLDS
from slurmtune_operator.reconciler import Reconciler
from slurmtune_operator.slurm.protocol import OutageError
from slurmtune_operator.standalone import one_pass
from slurmtune_operator.sweep import budgets

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("kind", "count"), [("run", 100), ("sweep", 40), ("endpoint", 30)])
def test_every_history_keeps_the_invariants(kind, count):
    subjects = [KINDS[kind](seed).play().subject for seed in range(count)]
    reasons = {subject and (subject.status.reason or subject.status.state) for subject in subjects}
    assert reasons >= {"Idle" if kind == "endpoint" else "Succeeded", "Suspended", "BudgetSpent", "Unreadable", None}


@pytest.mark.parametrize("world", ["store", "standalone"])
@pytest.mark.parametrize(("kind", "count"), [("run", 8), ("sweep", 3), ("endpoint", 3)])
def test_so_do_those_over_the_store_on_files(kind, count, world):
    for seed in range(count):
        assert KINDS[kind](seed, parts=WORLDS[world]).play().slurm.jobs


def test_a_controller_that_waits_for_no_job_is_caught(monkeypatch):
    monkeypatch.setattr(one_pass, "triggers", lambda *_: [])
    with pytest.raises(AssertionError, match="the run never ends"):
        for seed in range(100):
            History(seed, parts=WORLDS["standalone"]).play()


def test_a_sweep_that_hands_out_its_budget_twice_is_caught(monkeypatch):
    monkeypatch.setattr(budgets, "unspent", lambda _: 0)
    with pytest.raises(AssertionError, match="overspent"):
        for seed in range(100):
            KINDS["sweep"](seed).play()


class ReleasesBeforeRecording(Reconciler):
    def __init__(self, *parts):
        super().__init__(*parts)
        self._submit, self._submitter.submit = self._submitter.submit, self._submit_and_release

    async def _submit_and_release(self, run, decision, submit):
        run, decision = await self._submit(run, decision, submit)
        if len(decision.status.jobs) > len(run.status.jobs):
            await self._clusters.client(submit.site.connection).release(decision.status.jobs[-1].id, 60)
        return run, decision


class TakesAnOutageForNoSuchJob(Reconciler):
    async def _observe(self, run, profile):
        seen = await super()._observe(run, profile)
        return None if isinstance(seen, OutageError) else seen


class NeverStopsAJob(Reconciler):
    async def _act(self, job, action):
        return await super()._act(job, action) if type(action).__name__ == "Release" else 1


class AsksForMailBeforeRecording(Reconciler):
    def __init__(self, kubernetes, clusters, *parts):
        super().__init__(kubernetes, clusters, *parts)
        self._store, self._mailer._store = self._mailer._store, self._ask_and_store

    async def _ask_and_store(self, run, mail, **changes):
        if job_id := changes.get("job_id"):
            self._clusters.client(None).jobs[job_id].mail_to = mail.user
        return await self._store(run, mail, **changes)


@pytest.mark.parametrize(
    ("bug", "violation"),
    [
        (ReleasesBeforeRecording, "a job runs that no status names"),
        (TakesAnOutageForNoSuchJob, "two jobs of one run are alive"),
        (NeverStopsAJob, "the run never ends"),
        (AsksForMailBeforeRecording, "not one for each ending"),
    ],
)
def test_a_planted_bug_is_caught(bug, violation):
    with pytest.raises(AssertionError, match=violation):
        for seed in range(100):
            History(seed, bug).play()
