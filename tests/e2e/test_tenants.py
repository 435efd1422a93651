"""Two teams on one cluster."""

import json
import shutil
from pathlib import Path

import pytest

from localcluster.machine import JOB_USER, OTHER_USER, ClusterError
from slurmtune_api.report import Report

PAUSED = {"partitions": ["paused"]}


def test_a_run_is_its_tenants_user_keeps_its_secrets_and_can_forge_nothing(bench):
    secret, theirs = "s3cret-of-the-guests", "s3cret-of-another-team"
    bench.kubectl("create", "namespace", "guests")
    bench.kubectl("create", "secret", "generic", "own", "--namespace=guests", f"--from-literal=key={secret}")
    bench.secret("own", key=theirs)
    (home := bench.storage / "homes" / OTHER_USER).mkdir(parents=True)
    shutil.chown(home, OTHER_USER)
    tenants = [
        {"namespace": "default", "user": JOB_USER},
        {"namespace": "guests", "user": OTHER_USER, "account": "guests"},
    ]
    profile = bench.profile("teams", tenants=tenants, storage={"root": f"{bench.storage}/homes/{{user}}"})
    own = {"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "own", "key": "key"}}}
    for spec in [
        {"user": JOB_USER},
        {"env": [own | {"valueFrom": {"secretKeyRef": {"namespace": "default", "name": "own", "key": "key"}}}]},
    ]:
        with pytest.raises(ClusterError, match="not declared in schema"):
            bench.apply("guest", "guests", profile=profile, **spec)

    wishes = [{"name": name, "value": JOB_USER} for name in ("USER", "SLURM_JOB_USER", "SBATCH_ACCOUNT")]
    run = bench.apply(
        "guest", "guests", ["slow"], profile=profile, env=[own, *wishes], resources={"gpus": 1}, retries=0
    )
    run.trains()
    job = str(run.job["id"])
    assert bench.slurm("squeue", "--noheader", f"--job={job}", "--format=%u %a").split() == [OTHER_USER, "guests"]
    environment = Path(f"/proc/{run.pid(0)}/environ").read_text()
    assert secret in environment
    assert theirs not in environment and "SLURM_JWT" not in environment
    script = bench.slurm("scontrol", "write", "batch_script", job, "-")

    run.switch_on("crash-0")  # with the Secret in its exception
    status = run.reaches("Failed")
    assert "planted fault, with ***" in status["message"]
    run.assert_true_hours()
    seen = [
        script,
        json.dumps(status),
        bench.kubectl("events", "--namespace=guests"),
        bench.slurm("scontrol", "show", "jobs"),
    ]
    seen += [bench.cluster.daemons.log("operator").read_text()]
    seen += [path.read_text(errors="replace") for path in home.rglob("*") if path.is_file()]
    assert not any(secret in text for text in seen)

    forger = bench.apply("forger", "guests", profile=profile, scheduling=PAUSED)
    forger.reaches("Preparing", "PartitionDown")
    forged = Report(final=True, next="done", fingerprint="f" * 16, files=["adapter"]).wire()
    forged |= {"adapterPath": "/etc", "gpuHours": 99, "recovered": {"seconds": 10**6}}
    for command in (
        ["scontrol", "update", f"JobId={forger.job['id']}", f"Comment={json.dumps(forged)}"],
        ["scancel", forger.job["id"]],
    ):
        bench.slurm(*command, user=OTHER_USER)
    status = forger.reaches("Succeeded")
    assert (status["adapterPath"], status["totalGpuHours"]) == (f"{home}/guests/forger/{'f' * 16}/adapter", 0)


def test_a_tenants_runs_wait_for_its_limits_oldest_first_across_a_restart(bench):
    limits = {"maxJobs": 1, "maxGpus": 2, "qos": ["low"]}
    profile = bench.profile("limited", tenants=[{"namespace": "default", "user": JOB_USER, "limits": limits}])
    first = bench.apply("turn-1", profile=profile, scheduling=PAUSED)
    first.reaches("Preparing", "PartitionDown")
    assert bench.slurm("squeue", "--noheader", "--all", "--format=%q").split() == ["low"]
    bench.kill_operator()
    second, third = (bench.apply(f"turn-{number}", profile=profile, scheduling=PAUSED) for number in (2, 3))
    greedy = [
        bench.apply("large", profile=profile, resources={"gpus": 4}),
        bench.apply("high", profile=profile, scheduling={"qos": "high"}),
    ]
    bench.start_operator()
    for run in greedy:
        run.reaches("Failed", "OverTenantLimit")
    for run in (second, third):
        run.reaches("Pending", "TenantLimit")
    first.kubectl("delete")
    second.reaches("Preparing", "PartitionDown")
    assert len(bench.queue()) == 1
