import pytest

from slurmtune_api.exits import Exit
from slurmtune_operator.run.failures import POLICIES
from slurmtune_operator.slurm.protocol import AWAITING_RELEASE, RejectedError
from support.scenario import training

LAST_WORDS = {"report": {"final": True}}


def exit_with(code):
    return {"state": "FAILED", "exit_code": code} | LAST_WORDS


@pytest.mark.parametrize(
    ("end", "outcome", "then"),
    [
        ({"state": "PREEMPTED", "exit_code": 0}, "Preempted", "train"),
        ({"state": "TIMEOUT"}, "TimeLimit", "train"),
        (exit_with(Exit.TIME_LIMIT), "TimeLimit", "train"),
        ({"state": "NODE_FAIL"}, "NodeFailure", "train"),
        ({"state": "CANCELLED"}, "PrologFailure", "train"),
        ({"state": "CANCELLED", "comment": AWAITING_RELEASE, "nodes": ""}, "Interrupted", "train"),
        (exit_with(Exit.STOPPED), "Interrupted", "train"),
        (exit_with(Exit.HUNG), "Hung", "train"),
        (exit_with(Exit.FILES_MISSING), "FilesMissing", "prepare"),
        (exit_with(Exit.DONE), "NoReport", "prepare"),
        (exit_with(Exit.CRASHED), "Crashed", "back off"),
        ({"state": "FAILED", "signal": 9}, "Crashed", "back off"),
        ({"state": "CANCELLED", "report": {}}, "Cancelled", "fail"),
        ({"state": "CANCELLED", "nodes": ""}, "Cancelled", "fail"),
        ({"state": "CANCELLED", "from_accounting": True, "cancelled_by_user": True}, "Cancelled", "fail"),
        ({"state": "CANCELLED", "from_accounting": True, "seconds": 3600}, "Cancelled", "fail"),
        ({"state": "OUT_OF_MEMORY"}, "HostOutOfMemory", "fail"),
        ({"state": "FAILED", "signal": 53}, "StorageNotWritable", "fail"),
        (exit_with(Exit.GPU_OUT_OF_MEMORY), "GpuOutOfMemory", "fail"),
        (exit_with(Exit.LOSS_NOT_FINITE), "LossNotFinite", "fail"),
        (exit_with(Exit.DISK_FULL), "DiskFull", "fail"),
        (exit_with(Exit.WRONG_INPUT), "WrongInput", "fail"),
        (exit_with(Exit.NO_GPU), "NoGpu", "fail"),
    ],
)
def test_each_end_has_its_reason_and_policy(end, outcome, then):
    scenario = training().sees(**end)
    status = scenario.status
    assert (status.jobs[1].outcome, status.reason, status.failure.stage) == (outcome, outcome, "train")
    assert then == (scenario.action.stage if scenario.action else "fail" if status.state == "Failed" else "back off")


def test_crashes_spend_retries_with_a_growing_pause_whatever_the_progress():
    scenario = training(retries=2)
    for step, pause in [(1, 10), (2, 20)]:
        scenario.exits(Exit.CRASHED, checkpointStep=step)
        assert scenario.after(pause - 1).look().action is None
        assert scenario.after(1).look().action
    scenario.exits(Exit.CRASHED, failure={"rank": 3, "node": "node2", "exception": "ValueError: no"})
    assert scenario.headline == ("Failed", "Crashed")
    assert "(rank 3 on node2: ValueError: no). No retries are left." in scenario.status.message


def test_interruptions_are_free_after_progress_and_capped_without():
    scenario = training(retries=0)
    for step in range(1, 60):
        scenario.sees("PREEMPTED", report={"checkpointStep": step})
    for _ in range(POLICIES["Preempted"].limit - 1):
        assert scenario.sees("PREEMPTED").status.state == "Queued"
    assert scenario.sees("PREEMPTED").headline == ("Failed", "Preempted")


def test_progress_counts_anew_after_checkpoints_were_lost():
    scenario = training().sees("RUNNING", report={"checkpointStep": 1000})
    for step in range(0, 900, 100):
        assert scenario.sees("TIMEOUT", report={"checkpointStep": step}).status.state == "Queued"


def test_a_job_preempted_in_its_last_second_has_finished():
    report = {"next": "evaluate", "fingerprint": "a" * 16}
    assert training().sees("PREEMPTED", report=report).job_spec.stage == "evaluate"


def test_a_node_that_keeps_killing_a_run_is_left_out_unless_the_job_needs_it():
    scenario, death = training(), {"state": "NODE_FAIL", "nodes": "node[1-2]", "failed_node": "node2"}
    assert scenario.sees(**death).request.scheduling.exclude == []
    assert scenario.sees(**death).request.scheduling.exclude == ["node2"]
    scenario.sees("PREEMPTED", refusal=RejectedError("JobRejected", "No such nodes."))
    assert (scenario.look().request.scheduling.exclude, scenario.status.state) == ([], "Queued")
