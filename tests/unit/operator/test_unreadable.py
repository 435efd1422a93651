"""Stored objects that are not valid, and inputs that a pass must leave as they are."""

from datetime import UTC, datetime

import pytest

from simulation.history import RUN, History
from slurmtune_api.exits import Exit
from slurmtune_api.kinds import KINDS, read_stored
from slurmtune_api.run import FineTuneRun
from slurmtune_operator.run.decide import AskToStop, decide
from slurmtune_operator.run.observe import live_job
from slurmtune_operator.sweep.decide import decide as decide_sweep
from support.objects import a_profile, a_run, profile_manifest
from support.refusals import REFUSALS
from support.scenario import succeeded, training
from support.sweeps import Sweep

NOW = datetime(2030, 1, 1, tzinfo=UTC)


def stored_with(subject, **spec):
    found = subject.wire()
    return read_stored(type(subject), found | {"spec": found["spec"] | spec})


@pytest.mark.parametrize(("manifest", "words"), REFUSALS.values(), ids=REFUSALS)
def test_whatever_is_stored_is_read_and_says_what_is_wrong(manifest, words):
    assert words in read_stored(KINDS[manifest["kind"]], manifest).unreadable


def test_the_job_of_an_unreadable_run_goes_on_until_the_run_is_deleted():
    scenario = training()
    scenario.run = stored_with(scenario.run, task="dream")
    assert (scenario.sees("RUNNING", 3600).action, *scenario.headline) == (None, "Training", "Unreadable")
    scenario.run.metadata.deletion_timestamp = NOW
    assert (scenario.sees("RUNNING", 3600).action, scenario.status.gpu_hours) == (AskToStop(), 1)


def test_a_result_outlasts_an_unreadable_spec():
    scenario = succeeded()
    spec, before = scenario.run.spec, scenario.status
    scenario.run = stored_with(scenario.run, task="dream")
    assert scenario.look().headline == ("Failed", "Unreadable")
    scenario.run = FineTuneRun(metadata=scenario.run.metadata, spec=spec, status=scenario.status)
    assert scenario.look().status == before


def test_a_status_loses_only_what_is_invalid():
    found = training().sees("RUNNING").run.wire()
    found["status"] |= {"state": "Dreaming", "progress": {"step": -1, "totalSteps": 9}}
    run = read_stored(FineTuneRun, found)
    assert (run.unreadable, run.status.progress.total_steps, live_job(run.status).stage) == (None, 9, "train")


def test_a_run_names_its_unreadable_profile():
    profile = read_stored(KINDS["SlurmProfile"], profile_manifest(stopGrace="soon"))
    status = decide(a_run(), profile, None, NOW, {}).status
    assert (status.state, status.reason) == ("Pending", "Unreadable")
    assert "SlurmProfile: spec.stopGrace" in status.message


def test_an_unreadable_sweep_can_still_be_suspended():
    sweep = Sweep().prepares()
    sweep.subject = stored_with(sweep.subject, search="dream", suspend=True)
    assert sweep.look().headline == ("Failed", "Unreadable")
    assert [scenario.run.spec.suspend for scenario in sweep.runs.values()] == [True, True]


@pytest.mark.parametrize("values", [[1e-4, 2e-4], [2e-4]], ids=["still wanted", "removed"])
def test_a_sweep_counts_the_lost_job_of_an_unreadable_run_before_it_spends_more(values):
    sweep = Sweep([1e-4, 2e-4], budget={"gpuHours": 4}).prepares()
    lost = sweep[0].sees("RUNNING", 360)
    share, lost.run = lost.run.spec.budget.gpu_hours, stored_with(lost.run, task="dream")
    assert lost.look(None).headline == ("Failed", "Unreadable")
    sweep.subject.spec.parameters[0].values = values
    decision = decide_sweep(sweep.subject, [one.run for one in sweep.runs.values()], (), NOW)
    (written,) = decision.writes
    assert (decision.deletions, written.spec.suspend, written.spec.budget.gpu_hours) == ([], True, share)
    lost.run = written.model_copy(update={"status": lost.status})
    lost.look().after(3600).exits(Exit.DONE, recovered={"seconds": 3600})
    assert sweep.look().status.gpu_hours == 1


def test_a_qos_that_no_run_could_have_is_an_invalid_sweep():
    sweep = Sweep(qos={"very high": 0.5, "low": 0.5})
    assert (*sweep.headline, sweep.runs) == ("Failed", "InvalidSweep", {})
    assert "'very high'" in sweep.status.message


@pytest.mark.parametrize("length", [1, 2, 3, 5])
def test_a_cycle_of_from_run_is_named(length):
    history, names = History(0), [f"run-{number}" for number in range(length)]
    for name, parent in zip(names, [*names[1:], names[0]], strict=True):
        history.kubernetes.create(a_run(name=name, model={"fromRun": parent}))
    while history.world.seconds < 100:
        history.world.stormy, history.world.seconds = False, history.world.seconds + 1
        history.take_turn()
    statuses = [run.status for key, run in history.kubernetes.stored.items() if key != RUN]
    assert {status.reason for status in statuses} == {"FromRunCycle"}
    assert " -> ".join([*names, names[0]]) in statuses[0].message


def test_a_new_secret_in_the_profile_is_stored_with_the_live_job():
    history = History(0)
    history.world.stormy = False
    while not live_job(history.subject.status):
        history.take_turn()
    slurm = {"url": "http://127.0.0.1:1", "jwtKeySecretRef": {"namespace": "slurm", "name": "rotated", "key": "key"}}
    history.kubernetes.stored_profile = a_profile(slurm=slurm)
    history.kubernetes.edit(RUN)
    for _ in range(50):
        history.take_turn()
    assert live_job(history.subject.status).open.connection.slurm.jwt_key_secret_ref.name == "rotated"
