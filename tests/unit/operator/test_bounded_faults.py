"""Whatever jobs report, or fail to, a run stops asking for GPUs."""

import json
import math
import random
from itertools import cycle

import pytest

from slurmtune_api.exits import Exit
from slurmtune_api.report import PORTS, read_report
from slurmtune_operator.run.failures import POLICIES
from slurmtune_trainer.core.errors import StageError
from support.objects import an_endpoint
from support.scenario import FINGERPRINT, SCORES, Scenario, training
from support.stages import Stages

MOST_JOBS_WITHOUT_PROGRESS = sum(policy.limit + 1 for policy in POLICIES.values())
NAN = {"progress": {"step": 6, "totalSteps": 6, "holdoutLoss": math.nan}}
STATES = ["FAILED"] * 4 + ["PREEMPTED", "TIMEOUT", "NODE_FAIL", "CANCELLED", None]


def a_fault(chance):
    """One way for a GPU job to go: what it says while it runs, how it ends, and its last words."""
    steps = [{"checkpointStep": chance.randrange(3)} for _ in range(chance.randrange(3))]
    finished = {"next": "evaluate", "fingerprint": FINGERPRINT}
    last = {"final": True} | chance.choice([{}, NAN, finished, finished | {"plan": 1}, {"v": 9}])
    comment = chance.choice([json.dumps(last)] * 3 + ["", "{", "[]", "z:!"])
    return steps, chance.choice(STATES), chance.choice([*Exit, 1, 120]), comment, chance.random() < 0.1


@pytest.mark.parametrize("seed", range(8))
def test_no_cycle_of_faults_holds_gpus_for_ever(seed):
    chance = random.Random(seed)
    for _ in range(25):
        faults = [a_fault(chance) for _ in range(chance.randint(1, 3))]
        scenario, coming, gpu_jobs = training(), cycle(faults), 0
        while not scenario.run.is_at_rest:
            if not scenario.job.open:
                scenario.after(600).look()
            elif scenario.job_spec.recovers:
                scenario.exits(Exit.DONE, **chance.choice([{}, {"recovered": {}}]))
            elif not scenario.job.gpus:
                scenario.finishes("train")
            else:
                steps, state, code, comment, was_requeued = next(coming)
                for report in steps:
                    scenario.sees("RUNNING", report=report)
                if was_requeued:
                    scenario.sees("PENDING", restarts=1).sees("CANCELLED", restarts=1)
                else:
                    scenario.sees(state, exit_code=code, comment=comment) if state else scenario.look(None)
                gpu_jobs += 1
                assert gpu_jobs <= MOST_JOBS_WITHOUT_PROGRESS, faults


def test_a_nan_in_a_report_hides_neither_the_reason_nor_the_rest():
    comment = json.dumps(NAN | {"final": True, "message": "The loss became nan."})
    scenario = training().sees("FAILED", exit_code=Exit.LOSS_NOT_FINITE, comment=comment)
    assert (*scenario.headline, scenario.status.message) == ("Failed", "LossNotFinite", "The loss became nan.")
    assert (len(scenario.status.jobs), scenario.status.progress.step) == (2, 6)


@pytest.mark.parametrize("ledger", [{}, {"recovered": {"seconds": 5}}], ids=["unreadable", "never finished"])
def test_a_job_with_a_known_exit_code_is_never_lost(ledger):
    scenario = training().sees("FAILED", exit_code=Exit.DISK_FULL, comment="{")
    while scenario.job.open:
        assert scenario.job_spec.recovers
        scenario.exits(Exit.DONE, **ledger)
    assert scenario.headline == ("Failed", "DiskFull")


def test_a_report_with_unreadable_scores_does_not_succeed():
    scores = SCORES | {"tuned": {"loss": math.nan, "accuracy": 0.5}}
    comment = json.dumps({"final": True, "next": "done", "fingerprint": FINGERPRINT, "scores": scores})
    assert training().finishes("evaluate").sees("COMPLETED", exit_code=0, comment=comment).status.reason == "NoReport"


def test_a_result_that_keeps_vanishing_is_not_trained_for_ever():
    scenario = training()
    for _ in range(POLICIES["FilesMissing"].limit):
        scenario.finishes("evaluate").exits(Exit.FILES_MISSING).finishes("train")
    assert scenario.finishes("evaluate").exits(Exit.FILES_MISSING).headline == ("Failed", "FilesMissing")


def test_checkpoints_that_keep_vanishing_are_named():
    scenario = training()
    for _ in range(POLICIES["CheckpointsLost"].limit + 2):
        scenario.sees("RUNNING", report={"checkpointStep": 0}).sees("TIMEOUT", report={"checkpointStep": 50})
    assert scenario.headline == ("Failed", "CheckpointsLost")


def test_a_server_that_hangs_once_it_is_ready_is_given_up_on():
    scenario = Scenario(subject=an_endpoint(model={"source": "/m"})).exits(Exit.DONE, next="serve")
    for _ in range(POLICIES["Hung"].limit + 1):
        scenario.exits(Exit.HUNG, port=PORTS.start)
    assert scenario.headline == ("Failed", "Hung")


def test_a_reports_terminal_escapes_reach_status_as_text():
    report = read_report(json.dumps({"message": "No column \x1b[2J\x9b.", "failure": {"node": "nöde", "rank": 1}}))
    assert (report.message, report.failure.node, report.failure.rank) == (r"No column \x1b[2J\x9b.", None, 1)


@pytest.mark.parametrize(("holdout", "words"), [(2, "held-out loss became nan"), (0, "The loss became nan")])
def test_a_last_step_that_breaks_the_model_fails_the_run(tmp_path, model, alpaca, holdout, words):
    training = {"learningRate": 1e30, "maxSteps": 1}
    with pytest.raises(StageError, match=words) as raised:
        Stages(tmp_path, model, alpaca, training=training, data={"holdoutRows": holdout}).train()
    assert raised.value.code == Exit.LOSS_NOT_FINITE
