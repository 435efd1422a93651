"""RESULT in scheduling.mail.events, through the real reconciler. The simulation adds crashes and lost replies."""

import pytest

from simulation.history import RUN, History
from slurmtune_api.exits import Exit
from slurmtune_api.meta import RERUN_ANNOTATION
from slurmtune_api.placement import Mail
from slurmtune_operator.mail.due import with_mail_due
from slurmtune_operator.run.names import mail_job_name, origin
from slurmtune_operator.slurm.protocol import NotYetError, RejectedError
from support.objects import a_run, an_endpoint
from support.scenario import Scenario, succeeded, training

RESULT = {"mail": {"user": "me@example.com", "events": ["RESULT"]}}


class Calm(History):
    """One run, with only the mishaps that the test makes."""

    def __init__(self, **spec):
        self._spec, self.refuses = spec, lambda request: None
        super().__init__(0)
        self.world.stormy, submit = False, self.slurm.submit_held

        async def submit_unless_refused(request):
            if refusal := self.refuses(request):
                raise refusal
            return await submit(request)

        self.slurm.submit_held = submit_unless_refused

    def create(self):
        self.kubernetes.create(a_run(**{"scheduling": RESULT} | self._spec))

    def until(self, condition):
        for _ in range(2000):
            self.take_turn()
            if condition():
                return self
            if self.world.random.random() < 0.1:
                self.world.seconds += 5
                self.slurm.tick()
        raise AssertionError(self.subject.status)

    def settles(self):
        return self.until(self._is_over)

    def edit(self, **changes):
        self.kubernetes.edit(RUN, **changes)
        return self

    @property
    def results(self):
        return [name.split("_")[2] for name in self.slurm.mailed]

    @property
    def mail(self):
        return (self.subject.status.mails or [None])[-1]


def test_each_ending_is_mailed_once_and_a_pause_or_an_edit_that_starts_nothing_is_not():
    run = Calm()
    run.until(lambda: run.subject.status.work.checkpoint_step).edit(suspend=True).settles()
    assert (run.subject.status.state, run.results) == ("Suspended", [])
    assert run.edit(suspend=False).settles().results == ["Succeeded"]
    assert run.edit(retries=9).settles().edit(task="wrong").settles().edit(task=None).settles().results == ["Succeeded"]
    run.edit(evaluation={"gate": [{"metric": "accuracy", "min": 0.9}]}).settles()
    run.edit(annotations={RERUN_ANNOTATION: "1"}).settles()
    assert run.results == ["Succeeded", "Failed-GateFailed", "Failed-GateFailed"]
    assert [job.exit_code for job in run.slurm.jobs.values() if job.only_mails] == [0, 1, 1]


def test_a_run_that_had_ended_before_mail_was_asked_for_submits_nothing():
    run = Calm(scheduling={}).settles()
    jobs = len(run.slurm.jobs)
    run.kubernetes.stored_profile.spec.scheduling.mail = Mail(**RESULT["mail"])
    run.edit().settles().edit(scheduling=RESULT).settles()
    assert (len(run.slurm.jobs), run.subject.status.mails) == (jobs, None)


def test_a_run_whose_scheduling_is_refused_is_mailed_without_it_each_time():
    run = Calm(scheduling=RESULT | {"partitions": ["none"]})
    run.refuses = lambda request: request.scheduling.partitions and RejectedError("JobRejected", "No such partition.")
    run.settles().edit(scheduling=RESULT | {"partitions": ["nor-this"]}).settles()
    assert run.results == ["Failed-JobRejected"] * 2


@pytest.mark.parametrize("refusal", [RejectedError("JobRejected", "No."), NotYetError("SubmitLimit", "No.")])
def test_a_mail_that_slurm_does_not_take_is_given_up_and_leaves_the_result_alone(refusal):
    run = Calm()
    run.refuses = lambda request: "Succeeded" in request.name and refusal
    run.until(lambda: run.mail and run.mail.message)
    assert run.subject.is_at_rest
    run.world.seconds += 25 * 3600
    run.settles()
    assert (run.subject.status.state, run.mail.state, run.mail.message) == ("Succeeded", "NotSent", "No.")


def test_a_job_that_is_cancelled_while_held_is_replaced():
    run = Calm()
    run.until(lambda: run.mail and run.mail.job_id)
    run.slurm._end(run.slurm.jobs[run.mail.job_id], "CANCELLED", None)
    assert run.settles().results == ["Succeeded"]


def test_slurms_own_events_still_reach_every_job():
    asked = {"user": "me", "events": ["BEGIN", "RESULT", "END", "FAIL"]}
    assert Scenario(scheduling={"mail": asked}).request.scheduling.mail.events == ["BEGIN", "END", "FAIL"]
    assert Scenario(scheduling={"mail": {"user": "me"}}).request.scheduling.mail.events == ["FAIL"]
    assert Scenario(scheduling=RESULT).request.scheduling.mail is None


def _failed_endpoint():
    endpoint = an_endpoint(model={"source": "org/model"}, scheduling=RESULT, retries=0)
    return Scenario(subject=endpoint).exits(Exit.CRASHED)


@pytest.mark.parametrize(
    ("play", "word"),
    [
        (lambda: succeeded(scheduling=RESULT), "Succeeded"),
        (lambda: succeeded({"scheduling": RESULT}), "Succeeded"),
        (lambda: succeeded({"scheduling": RESULT}, scheduling={"mail": {"user": "me"}}), None),
        (lambda: training(scheduling=RESULT).finishes("done", finished_step=3), "Succeeded-FinishedEarly"),
        (lambda: training(scheduling=RESULT).exits(Exit.CRASHED), None),
        (lambda: training(scheduling=RESULT, retries=0).exits(Exit.CRASHED), "Failed-Crashed"),
        (lambda: training(scheduling=RESULT).sees("PREEMPTED"), None),
        (lambda: training(scheduling=RESULT, budget={"gpuHours": 1}).exits(Exit.BUDGET_SPENT, 3600), None),
        (_failed_endpoint, "endpoint-Failed-Crashed"),
    ],
)
def test_the_name_of_the_job_says_the_result_and_whose_it_is(play, word):
    scenario = play()
    run = scenario.run
    mails = with_mail_due(run, scenario.profile, run.status, True, scenario.now).mails or []
    names = [mail_job_name(run, mail) for mail in mails]
    assert names == ([f"default_{run.metadata.name}_{word}_0123abcd-1"] if word else [])
    assert all(origin(name) == (("default", run.metadata.name, run.kind), "0123abcd", 1, True) for name in names)
