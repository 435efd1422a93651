"""What Slurm hands to its MailProg, for RESULT in scheduling.mail.events."""

import re

import pytest

from localcluster.daemons import wait_until
from support.bench import PATIENCE_SECONDS

_SUBJECT = r"-s Slurm Job_id=\d+ Name=default_{0}_([\w-]+)_\w+-\d+ (\w+), Run time [\d:]+, (\w+).* {0}@example.com"


def scheduling(name, **more):
    return {"mail": {"user": f"{name}@example.com", "events": ["RESULT"]}} | more


def mails(bench, run, count):
    """Of every mail to the run's address: the result, and Slurm's words for the event and for the job's state."""
    run.until(lambda status: [mail["state"] for mail in status.get("mails", [])] == ["Sent"] * count, may_fail=True)
    wait_until(lambda: not run.get()["metadata"].get("finalizers"), PATIENCE_SECONDS, "the finalizer to go")

    def lines():
        found = (bench.cluster.slurm.folder / "mail.log").read_text().splitlines()
        own = [line for line in found if line.endswith(f" {run.name}@example.com")]
        return len(own) >= count and own

    found = wait_until(lines, PATIENCE_SECONDS, "the mail")
    return [re.fullmatch(_SUBJECT.format(run.name), line).groups() for line in found]


def test_a_run_that_slurm_refuses_is_mailed_and_again_once_it_succeeds(bench):
    small = {"resources": {"gpus": 0}, "training": {"maxSteps": 2}}
    run = bench.apply("mailed", scheduling=scheduling("mailed", partitions=["none"]), **small)
    assert mails(bench, run, 1) == [("Failed-JobRejected", "Failed", "FAILED")]
    run.edit(scheduling={"partitions": None})
    assert mails(bench, run, 2)[1:] == [("Succeeded", "Ended", "COMPLETED")]
    assert bench.queue() == []


@pytest.mark.extended
def test_a_mail_waits_for_no_node(bench):
    run = bench.apply(
        "paused", scheduling=scheduling("paused", partitions=["paused"]), resources={"gpus": 99, "nodes": 1}
    )
    assert mails(bench, run, 1) == [("Failed-JobRejected", "Ended", "CANCELLED")]


@pytest.mark.extended
def test_stops_and_a_killed_operator_add_no_mail_and_a_failed_gate_is_one(bench):
    evaluation = {"prompts": 0, "gate": [{"metric": "accuracy", "min": 0.999}]}
    spec = {"resources": {"gpus": 1}, "data": {"holdoutRows": 4}, "evaluation": evaluation}
    run = bench.apply("gated", switches=["slow"], scheduling=scheduling("gated"), **spec)
    run.trains()
    run.edit(suspend=True)
    run.reaches("Suspended")
    run.edit(suspend=False)
    run.trains(attempt=2)
    run.switch_off("slow")
    run.reaches("Failed", "GateFailed")
    bench.kill_operator()
    bench.start_operator()
    assert [result for result, *_ in mails(bench, run, 1)] == ["Failed-GateFailed"]
