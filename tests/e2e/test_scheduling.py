import json

from localcluster.daemons import wait_until
from localcluster.machine import JOB_USER
from support.bench import PATIENCE_SECONDS


def test_scheduling_reaches_slurm_for_each_stage(bench):
    reservation = ["ReservationName=ours", "StartTime=now", "Duration=60", "Nodes=node2", f"Users={JOB_USER}"]
    bench.slurm("scontrol", "create", "reservation", *reservation)
    scheduling = {
        "partitions": ["short"],
        "constraint": "even",
        "reservation": "ours",
        "mail": {"user": "me@example.com", "events": ["END"]},
    }
    profile = bench.profile(
        "shared",
        scheduling={"qos": "low", "exclude": ["node1"]},
        prepare={"scheduling": {"qos": "high"}, "resources": {"timeLimit": "7m"}},
    )
    resources = {"gpus": 0, "cpusPerGpu": 3, "memoryPerGpu": "3Gi"}
    run = bench.apply("placed", profile=profile, scheduling=scheduling, resources=resources, training={"maxSteps": 2})
    try:
        status = run.succeeds()
        prepare, train = (set(bench.slurm("scontrol", "show", "job", job["id"]).split()) for job in status["jobs"])
    finally:
        bench.cluster.slurm.cancel_jobs()
        bench.slurm("scontrol", "delete", "ReservationName=ours")
    both = {"Partition=short", "Features=even", "Reservation=ours", "ExcNodeList=node1", "Requeue=0", "CPUs/Task=3"}
    assert both | {"QOS=high", "TimeLimit=00:07:00"} <= prepare
    assert both | {"QOS=low", "TimeLimit=00:30:00", "MinMemoryCPU=1G"} <= train
    assert status["gpuHours"] == 0
    mail = bench.cluster.slurm.folder / "mail.log"
    wait_until(lambda: mail.exists() and "me@example.com" in mail.read_text(), PATIENCE_SECONDS, "the mail")


def test_a_job_that_can_never_start_fails_with_the_limit_that_it_broke(bench):
    cases = {
        "partition": ({"partitions": ["none"]}, {}, "scheduling.partitions"),
        "qos": ({"qos": "none"}, {}, "scheduling.qos"),
        "too-long": ({"partitions": ["short"]}, {"timeLimit": "2h"}, "timeLimit"),
        "qos-too-long": ({"qos": "capped"}, {"timeLimit": "2h"}, "timeLimit"),
        "denied": ({"qos": "strict"}, {"timeLimit": "2h"}, "allows 60 minutes"),
        "qos-too-large": ({"qos": "capped"}, {"gpus": 4}, "needs 4 GPUs and its QoS allows 2"),
        "small-worker": ({"partitions": ["small"]}, {"cpusPerGpu": 4, "memoryPerGpu": "16Gi"}, "resources"),
        "too-large": ({}, {"gpus": 24}, "resources"),
    }
    runs = {name: bench.apply(name, scheduling=case[0], resources=case[1]) for name, case in cases.items()}
    for name, run in runs.items():
        assert cases[name][2] in run.reaches("Failed")["message"]
        assert run.accounted_hours() == 0
    assert bench.queue() == []

    runs["qos"].edit(scheduling={"qos": "normal"})
    runs["qos"].reaches("Queued")


def test_a_queued_run_says_why_and_until_when_and_is_left_alone(bench):
    maintenance = ["ReservationName=maintenance", "StartTime=now+1hour", "Duration=60", "Flags=MAINT", "Nodes=ALL"]
    bench.slurm("scontrol", "create", "reservation", *maintenance, "Users=root")
    try:
        profile = bench.profile("quick-prepare", prepare={"resources": {"timeLimit": "5m"}})
        run = bench.apply("queued", switches=["slow"], profile=profile, resources={"gpus": 1})
        status = run.until(lambda status: "expects it to start" in status["message"] and "reason" in status)
        assert (status["state"], status["reason"]) == ("Queued", "ReqNodeNotAvail")
        assert "TimeLimit=1-00:00:00" in bench.slurm("scontrol", "show", "job", run.job["id"])

        bench.cluster.daemons.stop("operator")
        bench.start_operator()
        bench.apply("witness", suspend=True).reaches("Suspended")
        assert json.dumps(run.get()["status"]["jobs"]) == json.dumps(status["jobs"])

        run.edit(resources={"timeLimit": "10m"})
        run.trains(attempt=2)
    finally:
        bench.slurm("scontrol", "delete", "ReservationName=maintenance")
