"""The operator, Slurm and Kubernetes go away in turn. Slurm's own records are the judge."""

import json
import random
import time

import jwt
import pytest

from localcluster.daemons import wait_until
from localcluster.machine import JOB_USER
from slurmtune_operator.slurm.protocol import AWAITING_RELEASE
from support.bench import PATIENCE_SECONDS, condition
from support.proxy import KubernetesProxy

ONE_GPU = {"gpus": 1}


@pytest.mark.xdist_group("busy")
@pytest.mark.extended
def test_no_stage_runs_twice_however_two_replicas_are_killed(bench):
    runs = [bench.apply(f"chaos{n}", resources=ONE_GPU, training={"maxSteps": 5, "batchSize": 2}) for n in range(8)]
    chance, kills = random.Random(0), 0

    while kills < 5 or any(run.get()["status"].get("state") != "Succeeded" for run in runs):
        assert kills < 100
        bench.start_operator()
        bench.start_operator("operator-2")
        name = wait_until(bench.cluster.leader, PATIENCE_SECONDS, "a leader")
        time.sleep(chance.uniform(0, 1.5))
        bench.kill_operator(name)
        kills += 1
    bench.start_operator()
    wait_until(lambda: not bench.queue(), PATIENCE_SECONDS, bench.queue)
    for run in runs:
        run.succeeds()
        assert [job[:2] for job in run.accounted()] == [("prepare", "COMPLETED"), ("train", "COMPLETED")]
        run.assert_true_hours()


def test_a_held_job_that_was_never_recorded_is_cancelled_and_others_are_left_alone(bench):
    run = bench.apply("stray", scheduling={"partitions": ["paused"]})
    name = run.reaches("Preparing", "PartitionDown")["jobs"][0]["name"]
    for comment in (AWAITING_RELEASE, "the user's own"):
        bench.slurm("sbatch", "--hold", f"-J{name}", f"--comment={comment}", "--wrap=true", user=JOB_USER, cwd="/")
    wait_until(lambda: len(bench.queue()) == 2, PATIENCE_SECONDS, bench.queue)
    assert "the user's own" in bench.slurm("squeue", "--all", "--format=%k")
    assert run.reaches("Preparing", "PartitionDown")["jobs"][-1]["name"] == name


@pytest.mark.xdist_group("patient")
def test_outages_and_an_expired_token_fail_nothing(bench):
    def token(seconds):
        claims = {"sun": JOB_USER, "iat": int(time.time()) - 60, "exp": int(time.time()) + seconds}
        bench.secret("user-token", token=jwt.encode(claims, bench.cluster.slurm.jwt_key.read_bytes()) + "\n")

    def reachable(reason):
        run.until(lambda status: condition(status, "SlurmReachable")["reason"] == reason)

    token(3600)
    reference = {"namespace": "default", "name": "user-token", "key": "token"}
    profile = bench.profile("by-token", slurm={"url": bench.cluster.slurm.url, "tokenSecretRef": reference})
    run = bench.apply(
        "outages", switches=["slow"], profile=profile, resources=ONE_GPU, training={"maxSteps": 900, "batchSize": 1}
    )
    run.trains()
    operator = bench.cluster.daemons.pid("operator")

    token(-10)
    reachable("SlurmTokenRejected")
    token(3600)
    reachable("Answered")

    bench.cluster.daemons.stop("slurmctld")
    reachable("SlurmUnreachable")
    assert run.last["state"] == "Training"
    bench.cluster.pods["operator"].check_liveness()
    bench.cluster.slurm.start()
    reachable("Answered")

    bench.cluster.daemons.stop("kube-apiserver", how=9)
    wait_until(lambda: "Lost the Lease" in bench.cluster.daemons.log("operator").read_text()[-2000:])
    bench.cluster.pods["operator"].check_liveness()
    bench.cluster.kubernetes.start()
    bench.apply("afterwards", suspend=True).reaches("Suspended")

    bench.kubectl("delete", "slurmprofile", profile)  # the job's record knows the way without it
    run.succeeds()
    assert [job[:2] for job in run.accounted()] == [("prepare", "COMPLETED"), ("train", "COMPLETED")]
    assert bench.cluster.daemons.pid("operator") == operator


def test_a_deletion_waits_for_slurm_and_has_a_way_out(bench):
    run = bench.apply("abandoned", scheduling={"partitions": ["paused"]})
    run.reaches("Preparing", "PartitionDown")
    bench.cluster.daemons.stop("slurmrestd")
    run.kubectl("delete", "--wait=false")
    run.until(lambda status: "slurmtune.dev/abandon" in status["message"])
    run.kubectl("annotate", "slurmtune.dev/abandon=true")
    wait_until(lambda: not run.kubectl("get", "--ignore-not-found"))


def test_a_forged_status_cannot_redirect_the_operators_token(bench):
    run = bench.apply("forged", scheduling={"partitions": ["paused"]})
    run.reaches("Preparing", "PartitionDown")
    elsewhere = bench.cluster.slurm.url_without_accounting
    for url, reason in [(elsewhere, "UnknownConnection"), (bench.cluster.slurm.url, "PartitionDown")]:
        patch = [{"op": "replace", "path": "/status/jobs/0/open/connection/slurm/url", "value": url}]
        run.kubectl("patch", "--subresource=status", "--type=json", f"--patch={json.dumps(patch)}")
        run.reaches("Preparing", reason)


@pytest.mark.xdist_group("patient")
@pytest.mark.extended
def test_new_runs_are_seen_after_a_401_and_after_a_watch_goes_silent(bench):
    bench.cluster.daemons.stop("operator")
    with KubernetesProxy(bench.cluster) as proxy:
        bench.start_operator("operator-2", api_port=proxy.port)
        bench.apply("before", suspend=True).reaches("Suspended")
        proxy.silence_watches_and_refuse_the_next()
        bench.apply("after", suspend=True).reaches("Suspended")
        assert proxy.refusals == 1
        bench.cluster.daemons.stop("operator-2")


def test_a_budget_holds_and_hours_are_true_though_jobs_age_out_while_the_operator_is_dead(bench):
    slurm, budget = bench.cluster.slurm, 75 / 3600
    key = bench.cluster.profile()["spec"]["slurm"]["jwtKeySecretRef"]
    bare = bench.profile("no-accounting", slurm={"url": slurm.url_without_accounting, "jwtKeySecretRef": key})
    spec = {"switches": ["slow"], "resources": ONE_GPU, "budget": {"gpuHours": budget}}
    runs = [bench.apply("accounted", **spec), bench.apply("unaccounted", profile=bare, **spec)]
    for run in runs:
        run.trains()
    bench.kill_operator()
    try:
        slurm.configure(min_job_age=2)
        bench.slurm("scontrol", "reconfigure")
        wait_until(lambda: not bench.slurm("squeue", "-h", "--states=all"), PATIENCE_SECONDS, "the jobs to age out")
    finally:
        slurm.configure()
        bench.slurm("scontrol", "reconfigure")
    bench.start_operator()

    for run, state in zip(runs, ["FAILED", "LOST"], strict=True):
        status = run.reaches("Suspended", "BudgetSpent")
        assert (status["jobs"][1]["state"], run.outcomes(), len(run.checkpoints())) == (state, ["BudgetSpent"], 1)
        assert run.accounted_hours() <= budget * 1.02
        assert status["cost"] == pytest.approx(2 * status["gpuHours"], rel=1e-3)
        run.assert_true_hours()
        run.switch_off("slow")
        run.edit(budget={"gpuHours": 1})
    for run in runs:
        run.succeeds()
        assert "Resuming from step" in run.logs("train")
