import asyncio

from slurmtune_operator.poller import Followed, Poller
from slurmtune_operator.slurm.protocol import OutageError


class Slurm:
    """Counts requests, which the real one cannot be made to do for a single client."""

    def __init__(self, states):
        self.known, self.looked_up = states, []

    async def states(self):
        if self.known is None:
            raise OutageError("SlurmUnreachable", "down")
        return self.known

    async def job(self, job_id):
        self.looked_up.append(job_id)


def rounds(slurm, followed, count):
    """The runs that each round wakes."""
    woken = []
    poller = Poller(slurm, None, lambda key: woken[-1].append(key), None)
    poller.followed = {job_id: Followed(job_id, state) for job_id, state in followed.items()}
    for _ in range(count):
        woken.append([])
        asyncio.run(poller.poll())
    return woken


def test_changed_and_running_jobs_wake_their_runs_at_once_and_queued_ones_in_turn():
    queued = dict.fromkeys(range(100, 200), "PENDING")
    woken = rounds(
        Slurm(queued | {1: "RUNNING", 2: "RUNNING"}), queued | {1: "PENDING", 2: "RUNNING", 3: "RUNNING"}, 10
    )
    assert all({1, 2, 3} <= set(keys) and len(keys) == 13 for keys in woken)
    assert set(queued) <= set().union(*woken)


def test_an_outage_wakes_every_run_once_and_then_a_few_in_turn():
    first, *later = rounds(Slurm(None), dict.fromkeys(range(30), "PENDING"), 4)
    assert first == sorted(key for keys in later for key in keys) == [*range(30)]


def test_other_users_jobs_are_looked_at_once_and_only_so_many_a_round():
    slurm = Slurm(dict.fromkeys(range(50), "PENDING"))
    rounds(slurm, {}, 1)
    assert slurm.looked_up == [*range(49, 29, -1)]
    slurm.looked_up.clear()
    rounds(slurm, {}, 5)
    assert sorted(slurm.looked_up) == [*range(50)]
