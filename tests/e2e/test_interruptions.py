"""Each run here is broken again and again, and must end with the weights of an unbroken one."""

import os
import re
import signal

import pytest

from localcluster.daemons import birth, wait_until
from localcluster.machine import JOB_USER
from support.bench import PATIENCE_SECONDS, STEPS
from support.tiny import assert_same_weights


def assert_no_step_was_repeated(run):
    assert [int(step) for step in re.findall(r"Step (\d+)/", run.logs("train"))] == [*range(1, STEPS + 1)]


@pytest.mark.xdist_group("patient")
def test_preemption_suspend_and_scancel_lose_no_step(bench, unbroken):
    run = bench.apply("preempted", switches=["slow"], scheduling={"qos": "low"}, retries=0)
    run.trains()
    run.switch_on("slow-save")
    rival = ["--qos=high", "--nodes=2", "--exclusive", "--gres=gpu:8", "--output=/dev/null", "--wrap=true"]
    bench.slurm("sbatch", *rival, user=JOB_USER, cwd="/")
    wait_until((run.switches / "saving").exists, PATIENCE_SECONDS, "the save")
    assert run.until(lambda _: run.job["state"] == "COMPLETING")["jobs"][-1]["attempt"] == 1
    run.switch_off("slow-save")

    run.trains(attempt=2)
    run.edit(suspend=True)
    step = int(run.reaches("Suspended") and run.checkpoints()[-1].name.removeprefix("step-"))
    assert (f"at step {step}" in run.last["message"], bench.queue()) == (True, [])
    run.edit(suspend=False)

    run.trains(attempt=3)
    bench.slurm("scancel", run.job["id"])
    run.reaches("Failed", "Cancelled")
    run.switch_off("slow")
    run.kubectl("annotate", "slurmtune.dev/rerun=1")
    run.until(lambda status: status["state"] == "Succeeded", may_fail=True)

    assert run.outcomes() == ["Preempted", "Stopped", "Cancelled", "Completed"]
    assert_no_step_was_repeated(run)
    assert_same_weights(run.last["adapterPath"], unbroken, exactly=True)
    run.assert_true_hours()


@pytest.mark.xdist_group("patient")
@pytest.mark.extended
def test_the_time_limit_loses_no_step_and_the_next_attempt_may_have_other_gpus(bench, unbroken):
    # Long enough for a busy machine to reach the first step, and too short for all the slowed steps.
    run = bench.apply("time-limit", switches=["slow"], resources={"gpus": 1, "timeLimit": "2m"}, retries=0)
    run.until(lambda status: "progress" in status and status["state"] == "Training")
    wait_until(lambda: "Comment={" in bench.slurm("scontrol", "show", "job", run.job["id"]))
    bench.slurm("scancel", "--signal=USR1", "--batch", run.job["id"])  # Slurm's warning, before the first step
    run.trains(attempt=2)
    run.edit(resources={"gpus": 3, "nodes": 2, "cpusPerGpu": 1, "timeLimit": "1h"})
    run.until(lambda _: run.outcomes()[1])
    status = run.succeeds()
    assert run.outcomes() == ["TimeLimit", "TimeLimit", "Completed"]
    assert [job["gpus"] for job in status["jobs"][1:]] == [1, 1, 3]
    assert_no_step_was_repeated(run)
    assert_same_weights(status["adapterPath"], unbroken, exactly=False)
    run.assert_true_hours()


@pytest.mark.xdist_group("busy")
@pytest.mark.extended
def test_a_crash_a_kill_in_mid_save_and_a_hang_each_name_their_rank(bench, unbroken):
    bench.secret("crash-token", key="hf_very_secret")
    token = {"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "crash-token", "key": "key"}}}
    profile = bench.profile("impatient", hangTimeout="60s")
    run = bench.apply("crashes", switches=["slow", "crash-1"], profile=profile, checkpoint={"every": 3}, env=[token])
    failure = run.until(lambda status: "failure" in status)["failure"]
    assert (failure["rank"], failure["node"], failure["exception"]) == (
        1,
        "node2",
        "RuntimeError: planted fault, with ***",
    )

    run.until(lambda _: run.checkpoints())
    run.switch_on("slow-save")
    wait_until((run.switches / "saving").exists, PATIENCE_SECONDS, "the save")
    os.kill(run.pid(0), signal.SIGKILL)
    failure = run.until(lambda _: run.outcomes()[1])["failure"]
    assert (failure["rank"], failure["node"], failure["exception"]) == (0, "node1", "Killed")
    run.switch_off("slow-save")

    run.switch_on("hang-1")
    assert run.until(lambda _: "Hung" in run.outcomes())["failure"]["rank"] == 1
    status = run.succeeds()  # node2 now has two strikes, but the run cannot do without it
    assert [end for end in run.outcomes() if end != "Stopped"] == ["Crashed", "Crashed", "Hung", "Completed"]
    assert ("never finished" in run.logs(), "in after_step" in run.logs()) == (True, True)
    assert_same_weights(status["adapterPath"], unbroken, exactly=True)
    run.assert_true_hours()
    public = [run.logs(), bench.slurm("scontrol", "show", "jobs"), bench.kubectl("get", "events,ftr", "-o=yaml")]
    assert "hf_very_secret" not in "".join(public) + bench.cluster.daemons.log("operator").read_text()


@pytest.mark.xdist_group("patient")
@pytest.mark.extended
def test_a_node_that_fails_its_prolog_and_then_dies_is_left_out(bench, unbroken):
    run = bench.apply("nodes", switches=["slow"], resources={"gpus": 1}, checkpoint={"every": 2}, suspend=True)
    bench.slurm("scontrol", "update", "NodeName=node2", "State=DRAIN", "Reason=test")
    (bench.cluster.slurm.folder / "fail-next-prolog").touch()
    run.edit(suspend=False)
    assert run.until(lambda status: "failure" in status)["failure"]["node"] == "node1"
    bench.slurm("scontrol", "update", "NodeName=node1", "State=RESUME")

    run.until(lambda _: run.checkpoints())
    survivor = run.pid(0)
    bench.cluster.daemons.stop("node1", signal.SIGKILL)  # its rank lives on, as on a node that only lost its network
    bench.slurm("scontrol", "update", "NodeName=node1", "State=DOWN", "Reason=test")
    bench.slurm("scontrol", "update", "NodeName=node2", "State=RESUME")
    run.trains(attempt=2)
    assert "ExcNodeList=node1" in bench.slurm("scontrol", "show", "job", run.job["id"])
    wait_until(lambda: not birth(survivor), PATIENCE_SECONDS, "the old job to give way")
    status = run.succeeds()
    bench.cluster.slurm.start()
    bench.slurm("scontrol", "update", "NodeName=node1", "State=IDLE")

    assert (run.outcomes("prepare"), run.outcomes()) == (["PrologFailure", "Completed"], ["NodeFailure", "Completed"])
    assert_same_weights(status["adapterPath"], unbroken, exactly=False)
    run.assert_true_hours()
