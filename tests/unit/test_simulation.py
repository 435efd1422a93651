import pytest

from simulation.history import History
from slurmtune_operator.reconciler import Reconciler
from slurmtune_operator.slurm.protocol import OutageError


@pytest.mark.parametrize("first", range(0, 300, 50))
def test_every_history_keeps_the_invariants(first):
    runs = [History(seed).play().kubernetes.stored for seed in range(first, first + 50)]
    assert {run and run.status.state for run in runs} >= {"Succeeded", "Suspended", None}


class ReleasesBeforeRecording(Reconciler):
    async def _submit(self, run, decision, submit):
        run, decision = await super()._submit(run, decision, submit)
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


@pytest.mark.parametrize(
    ("bug", "violation"),
    [
        (ReleasesBeforeRecording, "a job runs that no status names"),
        (TakesAnOutageForNoSuchJob, "two jobs of one run are alive"),
        (NeverStopsAJob, "the run never ends"),
    ],
)
def test_a_planted_bug_is_caught(bug, violation):
    with pytest.raises(AssertionError, match=violation):
        for seed in range(100):
            History(seed, bug).play()
