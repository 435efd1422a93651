"""model.fromRun, the gate, and the evaluate stage's GPUs, as the operator sees them."""

import pytest

from slurmtune_api.exits import Exit
from support.scenario import FINGERPRINT, SCORES, Scenario, succeeded, training

CHILD = {"task": "dpo", "model": {"fromRun": "parent"}}


def conditions(scenario):
    return {condition.type for condition in scenario.status.conditions if condition.status == "True"} - {
        "SlurmReachable"
    }


@pytest.mark.parametrize(
    ("parent", "words"),
    [
        (lambda: None, "does not exist"),
        (training, "is Queued"),
        (lambda: training().exits(Exit.WRONG_INPUT), "is Failed"),
        (lambda: succeeded(evaluation={"gate": [{"metric": "loss", "max": 0.5}]}), "is Failed"),
        (lambda: succeeded().edit(training={"seed": 1}), "once it has succeeded"),
    ],
    ids=["absent", "training", "failed", "failed its gate", "edited, and not yet looked at"],
)
def test_a_child_waits_for_its_parent_to_succeed(parent, words):
    child = Scenario(parent=parent(), **CHILD)
    assert (child.headline, child.status.jobs) == (("Pending", "WaitingForRun"), [])
    assert words in child.status.message
    child.parent = succeeded()
    assert child.look().job_spec.parent == f"/home/tuner/runs/default/run/{FINGERPRINT}"


def test_a_parent_retrained_marks_the_child_stale_and_starts_nothing_until_a_rerun():
    child = succeeded(parent=succeeded(), **CHILD)
    jobs = len(child.status.jobs)
    child.parent.edit(training={"seed": 1}).look().finishes("done", fingerprint="b" * 16)
    assert (child.look().headline, conditions(child)) == (("Succeeded", "ParentChanged"), {"Ready", "Stale"})
    assert len(child.status.jobs) == jobs

    assert child.edit(evaluation={"prompts": 1}).look().job_spec.parent.endswith(FINGERPRINT)
    child.finishes("done").annotate("rerun", "1").look()
    assert (child.job_spec.parent.endswith("b" * 16), "Stale" in conditions(child)) == (True, False)


def test_a_child_outlives_its_parent():
    child = training(parent=succeeded(), **CHILD)
    child.parent = None
    assert child.finishes("evaluate").finishes("done").headline == ("Succeeded", None)
    assert child.annotate("rerun", "1").look().job_spec.parent.endswith(FINGERPRINT)


def test_a_failed_gate_keeps_the_paths_and_a_milder_one_needs_no_gpu():
    scenario = succeeded(evaluation={"gate": [{"metric": "accuracy", "min": 0.9}]})
    assert (scenario.headline, conditions(scenario)) == (("Failed", "GateFailed"), {"Stalled"})
    assert "accuracy is 0.8, under the minimum of 0.9" in scenario.status.message
    assert scenario.status.adapter_path.endswith(f"{FINGERPRINT}/adapter")
    assert scenario.status.report_path.endswith(f"{FINGERPRINT}/report.html")
    scenario.edit(evaluation={"gate": [{"metric": "accuracy", "min": 0.8}]}).look()
    assert (scenario.job.stage, scenario.job.gpus) == ("prepare", 0)
    assert scenario.finishes("done").headline == ("Succeeded", None)


@pytest.mark.parametrize(("needed", "partitions", "cpus"), [(0, ["cpu"], 2), (1, [], 4), (3, [], 12)])
def test_evaluate_takes_the_gpus_that_it_needs_in_one_task(needed, partitions, cpus):
    scenario = training({"prepare": {"scheduling": {"partitions": ["cpu"]}}}, resources={"gpus": 16})
    job = scenario.finishes("evaluate", scoring_gpus=needed).request
    assert (job.gpus, job.tasks, job.nodes, job.cpus_per_task) == (needed, 1, 1, cpus)
    assert job.scheduling.partitions == partitions


def test_the_merge_follows_the_scores_in_a_job_that_costs_no_hours():
    scenario = training(output={"merge": True}, budget={"gpuHours": 1.5}).finishes("evaluate", 3600)
    scenario.exits(Exit.DONE, 1800, next="evaluate", fingerprint=FINGERPRINT, scores=SCORES, scoring_gpus=0)
    assert (scenario.request.gpus, scenario.status.gpu_hours, scenario.status.model_path) == (0, 1.5, None)
    scenario.exits(Exit.DONE, 3600, next="done", fingerprint=FINGERPRINT, scores=SCORES, files=["adapter", "model"])
    assert (scenario.status.state, scenario.status.gpu_hours) == ("Succeeded", 1.5)
    assert scenario.status.model_path


def test_an_edit_to_the_output_trains_nothing_again():
    scenario = succeeded().edit(output={"merge": True}).look()
    assert (scenario.job_spec.stage, scenario.job_spec.fingerprint, scenario.job_spec.output.merge) == (
        "prepare",
        FINGERPRINT,
        True,
    )
    scenario.exits(Exit.DONE, next="evaluate", fingerprint=FINGERPRINT, scores=SCORES, scoring_gpus=0)
    scenario.exits(Exit.DONE, next="done", fingerprint=FINGERPRINT, scores=SCORES, files=["adapter", "model"])
    assert (scenario.status.model_path.endswith("/model"), scenario.status.history) == (True, [])


def test_a_failed_gate_stays_failed_in_history_once_the_data_is_mended():
    scenario = succeeded(evaluation={"gate": [{"metric": "accuracy", "min": 0.9}]})
    scenario.annotate("rerun", "1").look().finishes("train", fingerprint="b" * 16)
    assert [(outcome.state, outcome.reason) for outcome in scenario.status.history] == [("Failed", "GateFailed")]
