from dataclasses import replace

import pytest

from slurmtune_api.exits import Exit
from slurmtune_operator.ports import Event
from slurmtune_operator.run.decide import AskToStop, Cancel, Release, Shorten, needs_finalizer
from slurmtune_operator.run.lineage import why_no_parent
from slurmtune_operator.run.observe import is_ours
from slurmtune_operator.run.summary import events
from slurmtune_operator.slurm.protocol import AWAITING_RELEASE, NotYetError, OutageError, RejectedError, SlurmJob
from support.objects import a_run
from support.scenario import FINGERPRINT, Scenario, succeeded, training

OUTAGE = OutageError("SlurmUnreachable", "Slurm does not answer.")


def true_conditions(scenario):
    return {condition.type for condition in scenario.status.conditions if condition.status == "True"}


def test_a_run_goes_through_its_states():
    scenario = Scenario({"gpus": {"pricePerHour": 2, "type": "H200"}}, resources={"gpus": 4})
    assert (scenario.status.state, true_conditions(scenario)) == ("Preparing", {"Reconciling", "SlurmReachable"})
    assert scenario.finishes("train").status.state == "Queued"
    scenario.sees("RUNNING", 900, {"progress": {"step": 3, "totalSteps": 9, "loss": 0.5, "eta": "30m0s"}})
    assert scenario.status.message == "Step 3 of 9, loss 0.5000, about 30m0s left, on 4 H200 GPUs."
    assert (scenario.status.state, scenario.status.gpu_hours) == ("Training", 1)
    assert scenario.finishes("evaluate", 1800).status.state == "Evaluating"
    status = scenario.finishes("done", 1800).status
    assert (status.state, status.gpu_hours, status.cost, status.accuracy) == ("Succeeded", 2.5, 5, 0.8)
    assert status.adapter_path == f"/home/tuner/runs/default/run/{FINGERPRINT}/adapter"
    assert true_conditions(scenario) == {"Ready", "SlurmReachable"}
    assert not needs_finalizer(scenario.run, status)
    assert scenario.after(999).look().status == status


def test_a_slow_run_says_so_in_its_message_and_in_one_event():
    scenario = Scenario().finishes("train")
    before, progress = (
        scenario.status,
        {"step": 3, "totalSteps": 9, "eta": "1m", "gpuUtilization": 0.2, "powerWatts": 90},
    )
    status = scenario.sees("RUNNING", 900, {"progress": progress | {"warning": "It idles."}}).status
    assert status.message.endswith("on 1 GPU. It idles.")
    assert (status.progress.gpu_utilization, status.progress.power_watts) == (0.2, 90)
    assert Event("Warning", "SlowTraining", "It idles.") in events(before, status)
    assert events(status, status) == []


@pytest.mark.parametrize(
    ("facts", "action"),
    [
        pytest.param({"comment": AWAITING_RELEASE}, Release(None), id="held by us"),
        pytest.param({"comment": AWAITING_RELEASE, "time_limit_minutes": None}, Release(1440), id="no time limit"),
        pytest.param({"comment": AWAITING_RELEASE, "time_limit_minutes": 30}, Release(None), id="a short partition"),
        pytest.param({"reason": "JobHeldUser"}, None, id="held by its user"),
        pytest.param({"reason": "QOSMaxGRESPerUser", "gpu_limit": 4}, None, id="at its QoS's cap"),
        pytest.param({"reason": "QOSMaxGRESPerUser", "gpu_limit": 3}, Cancel(), id="above its QoS's cap"),
        pytest.param({"reason": "PartitionTimeLimit"}, Cancel(), id="too long"),
        pytest.param({"reason": "PartitionTimeLimit", "partition": "a,b"}, None, id="too long for one of two"),
        pytest.param({"restarts": 1}, Cancel(), id="requeued by its user"),
    ],
)
def test_a_waiting_job(facts, action):
    assert training(resources={"gpus": 4}).sees("PENDING", **facts).action == action


def test_status_gives_slurms_reason_in_words_and_the_expected_start():
    scenario = training()
    scenario.sees("PENDING", reason="ReqNodeNotAvail", start_time=scenario.now.replace(hour=9, second=5))
    assert scenario.headline == ("Queued", "ReqNodeNotAvail")
    assert "a shorter timeLimit may fit. Slurm expects it to start at 2030-01-01 09:00 UTC" in scenario.status.message


def test_a_completing_job_is_still_alive():
    scenario = training().sees("COMPLETING", 60)
    assert (len(scenario.status.jobs), scenario.action) == (2, None)


@pytest.mark.parametrize(
    ("refusal", "headline"),
    [
        (OUTAGE, ("Queued", "SlurmUnreachable")),
        (NotYetError("SecretNotFound", "No Secret."), ("Pending", "SecretNotFound")),
        (RejectedError("JobRejected", "No such QoS."), ("Failed", "JobRejected")),
    ],
)
def test_a_submit_that_does_not_go_through(refusal, headline):
    scenario = Scenario().finishes("train", refusal=refusal)
    assert (scenario.headline, len(scenario.status.jobs)) == (headline, 1)
    assert scenario.after(5).look(None, refusal).status == scenario.after(5).look(None, refusal).status


def test_an_outage_is_a_condition_and_changes_nothing_else():
    scenario = training().sees("RUNNING", 3600)
    jobs = scenario.status.jobs
    scenario.look(OUTAGE)
    assert (scenario.headline, scenario.status.jobs) == (("Training", "SlurmUnreachable"), jobs)
    assert true_conditions(scenario) == {"Reconciling"}


@pytest.mark.parametrize(("profile", "grace"), [({}, 300), ({"stopGrace": "10s"}, 10)])
def test_deleting_asks_first_and_cancels_after_the_grace(profile, grace):
    scenario = training(profile)
    scenario.run.metadata.deletion_timestamp = scenario.now
    assert scenario.sees("RUNNING").action == AskToStop()
    assert scenario.after(grace + 1).sees("RUNNING").action == Cancel()
    assert "slurmtune.dev/abandon" in scenario.look(OUTAGE).status.message
    assert needs_finalizer(scenario.run, scenario.status)
    assert not needs_finalizer(scenario.annotate("abandon", "true").run, scenario.status)


def test_a_job_is_known_by_its_user_and_its_name_or_submit_time():
    job = training().sees("RUNNING").job
    seen, later = SlurmJob(job.id, job.name, job.user, "RUNNING", job.submit_time), job.submit_time.replace(year=2031)
    assert is_ours(job, replace(seen, name="renamed"))
    assert is_ours(job, replace(seen, user=""))
    assert not is_ours(job, replace(seen, user="other"))
    assert not is_ours(job, replace(seen, name="another of the same user", submit_time=later))


# Edits


def test_a_recipe_edit_stops_the_job_and_starts_again_with_a_history():
    scenario = training().edit(training={"seed": 1}).sees("RUNNING", 3000)
    assert (scenario.action, scenario.headline) == (AskToStop(), ("Training", "Stopping"))
    status = scenario.exits(Exit.STOPPED, 3600).status
    assert (scenario.job_spec.stage, scenario.job_spec.fingerprint) == ("prepare", None)
    assert (status.gpu_hours, status.total_gpu_hours, status.fingerprint) == (0, 1, None)
    assert [(old.fingerprint, old.gpu_hours, old.reason) for old in status.history] == [(FINGERPRINT, 1, "Superseded")]


def test_reverting_an_edit_brings_back_the_outcome_and_its_hours():
    scenario = succeeded()
    before = scenario.status
    scenario.edit(training={"seed": 1}).look().finishes("train", fingerprint="b" * 16)
    status = scenario.edit(training={}).sees("PENDING").sees("CANCELLED").finishes("done").status
    assert (status.state, status.adapter_path, status.gpu_hours) == ("Succeeded", before.adapter_path, before.gpu_hours)
    assert [old.fingerprint for old in status.history] == ["b" * 16]


def test_history_and_jobs_are_bounded():
    scenario = succeeded()
    for seed in range(25):
        scenario.edit(training={"seed": seed}).look().finishes("done", fingerprint=f"{seed:016d}")
    assert (len(scenario.status.history), len(scenario.status.jobs), scenario.job.sequence) == (5, 20, 28)


def test_an_evaluation_edit_keeps_the_fingerprint_and_never_stops_training():
    assert training().edit(evaluation={"prompts": 5}).sees("RUNNING").action is None
    scenario = succeeded().edit(evaluation={"prompts": 5}).look()
    assert (scenario.job_spec.stage, scenario.job_spec.fingerprint, scenario.status.history) == (
        "prepare",
        FINGERPRINT,
        [],
    )
    assert scenario.finishes("evaluate").job_spec.evaluation.prompts == 5


def test_a_placement_edit_resubmits_a_queued_job_retries_a_failed_run_and_otherwise_waits():
    more = {"resources": {"gpus": 2}}
    assert training().edit(**more).sees("PENDING").sees("CANCELLED").request.gpus == 2
    assert training().exits(Exit.HOST_OUT_OF_MEMORY).edit(**more).look().request.gpus == 2
    assert training().edit(**more).sees("RUNNING").action is None
    assert succeeded().edit(**more).look().action is None


def test_an_edit_made_before_a_cancel_does_not_undo_it():
    scenario = training().edit(retries=9).sees("RUNNING").sees("CANCELLED", report={})
    assert scenario.look().headline == ("Failed", "Cancelled")
    assert scenario.edit(retries=8).look().status.state == "Queued"


def test_spelling_out_a_default_is_no_edit():
    assert (
        succeeded().edit(task="sft", lora={"rank": 16, "alpha": 32}, evaluation={"prompts": 200}).look().action is None
    )


def test_rerun_reads_the_inputs_again_once_for_each_value():
    scenario = succeeded().annotate("rerun", "1").look()
    assert scenario.job_spec.fingerprint is None
    assert (scenario.finishes("done").status.history, scenario.look().action) == ([], None)
    scenario.run.metadata.annotations.clear()
    assert scenario.look().action is None
    status = scenario.annotate("rerun", "2").look().finishes("train", fingerprint="b" * 16).status
    assert (status.adapter_path, status.gpu_hours, status.history[0].accuracy) == (None, 0, 0.8)


def test_a_job_keeps_its_endpoint_when_the_profile_changes_and_the_next_prepares_anew():
    scenario = training()
    connection = scenario.job.open.connection.model_copy(deep=True)
    scenario.profile = scenario.profile.model_copy(deep=True)
    scenario.profile.spec.slurm.url = "http://127.0.0.1:2"
    assert scenario.sees("RUNNING").job.open.connection == connection
    assert scenario.finishes("evaluate").job_spec.stage == "prepare"


# Budget and suspend


def test_what_is_left_of_the_budget_bounds_each_job():
    scenario = training(resources={"gpus": 2, "timeLimit": "10h"}, budget={"gpuHours": 3}).sees("PREEMPTED", 1800)
    assert (scenario.job_spec.budget_seconds, scenario.request.time_limit_minutes) == (3600, 60)


def test_a_spent_budget_suspends_until_it_is_raised():
    scenario = training(budget={"gpuHours": 1}).exits(Exit.BUDGET_SPENT, 3560, checkpointStep=7)
    assert scenario.headline == ("Suspended", "BudgetSpent")
    assert true_conditions(scenario) == {"Stalled", "Suspended", "SlurmReachable"}
    assert scenario.edit(retries=9).look().action is None
    assert scenario.edit(budget={"gpuHours": 2}).look().job_spec.budget_seconds == pytest.approx(3640, abs=0.01)


def test_a_lowered_budget_reaches_a_running_job():
    scenario = training().edit(budget={"gpuHours": 1})
    assert scenario.sees("RUNNING", 600).action == Shorten(59)
    assert scenario.sees("TIMEOUT", 3570).headline == ("Suspended", "BudgetSpent")
    scenario = training(budget={"gpuHours": 9}).edit(budget={"gpuHours": 1})
    assert scenario.sees("RUNNING", 3590).action == AskToStop()
    assert scenario.exits(Exit.STOPPED, 3592).headline == ("Suspended", "BudgetSpent")


def test_suspend_stops_at_a_checkpoint_and_spends_no_retry():
    scenario = training(retries=0).edit(suspend=True).sees("RUNNING").exits(Exit.STOPPED, checkpointStep=4)
    assert (scenario.headline, scenario.status.failure) == (("Suspended", "Suspended"), None)
    assert "at step 4" in scenario.status.message
    assert scenario.edit(suspend=False).look().job_spec.stage == "train"
    assert Scenario(suspend=True).status.jobs == []


# Jobs that Slurm has forgotten


def test_a_lost_job_is_settled_from_the_ledger():
    scenario = training(resources={"gpus": 2})
    lost = scenario.job.name
    assert scenario.after(7200).look(None).job_spec.recovers == lost
    scenario.finishes("evaluate", recovered={"seconds": 1800, "exitCode": 0})
    assert (scenario.status.gpu_hours, scenario.job_spec.stage) == (1, "evaluate")


@pytest.mark.parametrize(("claimed", "hours"), [(0, 0.5), (10**6, 1)])
def test_a_forged_ledger_is_bounded_by_what_was_seen_and_possible(claimed, hours):
    scenario = training().sees("RUNNING", 1800).after(3600).look(None).exits(Exit.DONE, recovered={"seconds": claimed})
    assert scenario.status.gpu_hours == hours


def test_a_ledger_that_cannot_be_read_is_given_up_on():
    scenario = training().look(None).exits(Exit.NO_PYTHON).exits(Exit.NO_PYTHON).exits(Exit.NO_PYTHON)
    assert (scenario.status.jobs[1].outcome, scenario.job_spec.stage, scenario.job_spec.recovers) == (
        "JobLost",
        "prepare",
        None,
    )


def test_recovery_gives_up_even_if_its_own_jobs_keep_getting_lost():
    scenario = training()
    assert "JobLost" in [scenario.look(None).status.reason for _ in range(13)]


def test_a_job_that_its_user_requeued_is_charged_from_the_ledger():
    scenario = training().after(7200).sees("FAILED", 0, exit_code=Exit.STOPPED, restarts=1)
    scenario.exits(Exit.DONE, recovered={"seconds": 3600, "exitCode": Exit.STOPPED})
    assert (scenario.status.gpu_hours, scenario.job_spec.stage) == (1, "train")


def test_a_report_cannot_choose_a_path():
    forged = '{"final": true, "next": "done", "fingerprint": "../../../etc"}'
    assert Scenario().sees("COMPLETED", exit_code=0, comment=forged).status.fingerprint is None
    assert FINGERPRINT in training().finishes("evaluate", fingerprint="b" * 16).status.adapter_path


def test_a_student_waits_for_its_teacher_pins_it_and_notices_its_retraining():
    teacher = training()
    student = Scenario(parent=teacher, name="student", task="distill", distill={"teacher": {"fromRun": "run"}})
    assert (student.headline, student.status.jobs) == (("Pending", "WaitingForRun"), [])
    teacher.finishes("evaluate").finishes("done")
    teacher.status.observed_generation = teacher.run.metadata.generation
    job_spec = student.look().job_spec
    assert (job_spec.parent, job_spec.teacher) == (None, f"/home/tuner/runs/default/run/{FINGERPRINT}")
    student.finishes("train").finishes("evaluate").finishes("done")
    teacher.status.fingerprint = "b" * 16
    assert "Stale" in true_conditions(student.look())


def test_a_cycle_through_a_teacher_is_named_though_the_parent_is_only_late():
    student = a_run(name="a", task="distill", model={"fromRun": "late"}, distill={"teacher": {"fromRun": "b"}})
    runs = {"a": student, "b": a_run(name="b", model={"fromRun": "a"}), "late": a_run(name="late")}
    note = why_no_parent(student, runs, student.status.work)
    assert (note.reason, "a -> b -> a" in note.message) == ("FromRunCycle", True)
    runs["b"] = a_run(name="b", model={"fromRun": "late"})  # two ways to one run are no cycle
    assert why_no_parent(student, runs, student.status.work).reason == "WaitingForRun"
