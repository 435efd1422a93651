"""What the client over Slurm's commands must do beyond the contract, against the real Slurm."""

import asyncio
import os
import pickle
from contextlib import suppress
from dataclasses import replace

import pytest

from localcluster.daemons import wait_until
from localcluster.machine import JOB_USER, JOBS_PYTHON, PROJECT, ClusterError
from slurmtune_api.placement import Scheduling
from slurmtune_operator.slurm.commands import CommandClient
from slurmtune_operator.slurm.protocol import JobRequest, NotYetError, OutageError, RejectedError

HOSTILE = {
    "SBATCH_PARTITION": "paused",
    "SBATCH_GPUS": "64",
    "SBATCH_WAIT": "1",
    "SBATCH_EXPORT": "NONE",
    "SQUEUE_PARTITION": "small",
    "SQUEUE_FORMAT2": "Name",
    "SACCT_FORMAT": "JobName",
    "SCANCEL_STATE": "SUSPENDED",
    "SLURM_CLUSTERS": "elsewhere",
    "SLURM_TIME_FORMAT": "relative",
    "SLURM_JWT": "expired",
    "SLURM_MEM_PER_NODE": "1",
    "TZ": "Pacific/Chatham",
    "LC_ALL": "de_DE.UTF-8",
    "BASH_FUNC_module%%": "() { :\n}",
    "PRIVATE": "the caller's",
}
SUBMITTING = """
import asyncio, pickle, sys
from slurmtune_operator.slurm.commands import CommandClient
print(asyncio.run(CommandClient().submit(pickle.loads(bytes.fromhex(sys.argv[1])))))
"""


class Site:
    def __init__(self, cluster):
        self.cluster, self.slurm, self.client = cluster, cluster.slurm.command, CommandClient()
        shape = {"gpus": 0, "nodes": 1, "tasks": 1, "cpus_per_task": 1, "memory_per_cpu_mib": 100}
        shape |= {"time_limit_minutes": 5, "warning_seconds": None, "scheduling": Scheduling()}
        variables = {"PATH": f"{cluster.slurm.bin}:/usr/bin:/bin"}
        self.request = JobRequest("own", "#!/bin/sh\nsleep 99", variables, f"{cluster.storage}/%j.log", None, **shape)

    def __getattr__(self, name):
        return lambda *arguments: asyncio.run(getattr(self.client, name)(*arguments))

    def start(self, **changes):
        self.release(number := self.submit_held(replace(self.request, **changes)), None)
        return number

    def when(self, number, holds):
        return wait_until(lambda: holds(found := self.job(number)) and found, 90, lambda: self.job(number))

    def log(self, number):
        assert self.when(number, lambda job: not job.alive).state == "COMPLETED"
        return (self.cluster.storage / f"{number}.log").read_text()


@pytest.fixture
def site(cluster, monkeypatch):
    monkeypatch.setenv("PATH", str(cluster.slurm.commands_as(JOB_USER)), prepend=":")
    yield Site(cluster)
    cluster.slurm.cancel_jobs()


def test_the_callers_variables_change_nothing_and_no_secret_is_on_a_command_line(site, monkeypatch, tmp_path):
    real = site.cluster.slurm.commands_as(JOB_USER)
    (tmp_path / "sbatch").write_text(f'#!/bin/sh\necho "$@" >{tmp_path}/line; echo Hello 7; exec {real}/sbatch "$@"')
    (tmp_path / "sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    plain = site.job(site.submit_held(site.request))
    for name, value in HOSTILE.items():
        monkeypatch.setenv(name, value)
    secret = "hunter2 $(id) 'é',a=b\n" + "x" * 100_000
    script = '#!/bin/sh\nprintf %s "$TOKEN"; echo; env -u TOKEN\n'
    number = site.start(script=script, environment=site.request.environment | {"TOKEN": secret})
    log = site.log(number)
    assert log.startswith(f"{secret}\n") and "hunter2" not in (tmp_path / "line").read_text()
    assert not [name for name in HOSTILE if f"\n{name}=" in log] and "SLURM_RLIMIT" not in log
    assert site.job(plain.id) == plain and site.states()[plain.id] == "PENDING"
    (past,) = wait_until(lambda: site.past_jobs(number))
    assert past.submit_time == site.job(number).submit_time
    site.cancel(plain.id)
    assert site.job(plain.id).state == "CANCELLED"


def test_a_release_that_the_site_refuses_is_named(site, monkeypatch, tmp_path):
    held, released = site.submit_held(site.request), site.start()
    (tmp_path / "scontrol").write_text("#!/bin/sh\necho No changes here >&2; exit 1")
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    site.release(released, None)
    with pytest.raises(OutageError, match="No changes here"):
        site.release(held, None)


def test_any_name_and_comment_are_read_back(site):
    number = site.submit(replace(site.request, scheduling=Scheduling(partitions=["paused"])))
    text = b"a|b|\n7|RUNNING|\r %s\t\x1b[0m JobState=FAILED \xff\xfe \xc3\xa9 " + b"|" * 900
    site.slurm("scontrol", "update", f"JobId={number}", os.fsdecode(b"Comment=" + text), "Name=x|\ny z")
    job = site.job(number)
    assert (job.comment, job.name, job.state) == (text.decode(errors="replace"), "x|\ny z", "PENDING")
    site.ask_to_stop(number)  # scancel would try for minutes
    site.cancel(number)
    assert [past.name for past in wait_until(lambda: site.past_jobs(number))] == ["x|\ny z"]


def test_a_job_submits_a_job_that_inherits_nothing_from_it(site):
    child = replace(site.request, script="#!/bin/sh\nsrun env\n", cpus_per_task=3)
    variables = {"PYTHONPATH": f"{PROJECT}/crds:{PROJECT}/operator", "CODE": SUBMITTING, "PARENT": "1"}
    script = f'#!/bin/sh\n{JOBS_PYTHON} -c "$CODE" {pickle.dumps(child).hex()}\n'
    parent = site.start(script=script, environment=site.request.environment | variables, gpus=2, tasks=2, nodes=2)
    seen = site.log(int(site.log(parent))).splitlines()
    assert seen.count("SLURM_CPUS_PER_TASK=3") == 1 and "SLURM_JOB_NUM_NODES=1" in seen
    assert not [line for line in seen if line.startswith(("PARENT", "SLURM_GPUS", "SLURM_JOB_GPUS"))]


def test_limits_on_queued_jobs_pass_and_those_on_a_job_last(site):
    limits = ["MaxSubmitJobsPerUser=1", "MinTRESPerJob=gres/gpu=1"]
    site.slurm("sacctmgr", "--immediate", "modify", "qos", "strict", "set", *limits)
    strict = replace(site.request, gpus=1, scheduling=Scheduling(qos="strict"))
    try:
        for changes, cause in [({"time_limit_minutes": 61}, r"resources\.timeLimit"), ({"gpus": 0}, "QOSMinGRES")]:
            for call in (site.check, site.submit_held):
                with pytest.raises(RejectedError, match=cause):
                    call(replace(strict, **changes))
        site.submit_held(strict)
        with pytest.raises(NotYetError, match="MaxSubmitJob"):
            site.submit_held(strict)
    finally:
        lifted = ["MaxSubmitJobsPerUser=-1", "MinTRESPerJob=gres/gpu=-1"]
        site.slurm("sacctmgr", "--immediate", "modify", "qos", "strict", "set", *lifted)
    capped = site.start(gpus=4, scheduling=Scheduling(qos="capped"))
    assert site.when(capped, lambda job: "GRES" in job.reason).gpu_limit == 2


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"scheduling": Scheduling(qos="none")}, r"scheduling\.qos"),
        ({"scheduling": Scheduling(constraint="a\nb")}, r"scheduling\.constraint"),
        ({"scheduling": Scheduling(exclude=["node9"])}, r"scheduling\.exclude"),
        ({"scheduling": Scheduling(reservation="none")}, r"scheduling\.reservation"),
        ({"scheduling": Scheduling(constraint="\0")}, "NUL"),
        ({"gpus": 9}, "what the nodes have"),
    ],
)
def test_a_refusal_says_what_to_check(site, changes, advice):
    with pytest.raises(RejectedError, match=advice):
        site.submit_held(replace(site.request, **changes))


def test_a_held_job_may_name_a_reservation_that_ends_before_its_hold(site):
    reservation = ["Reservation=soon", "StartTime=now", "Duration=60", f"Users={JOB_USER}", "Nodes=node2"]
    site.slurm("scontrol", "create", *reservation)
    try:
        number = site.submit_held(
            replace(site.request, script="#!/bin/sh\necho in", scheduling=Scheduling(reservation="soon"))
        )
        site.log(site.start(script="#!/bin/sh\n"))  # so the scheduler has been round
        assert site.job(number).awaits_release
        site.release(number, None)
        assert site.log(number) == "in\n"
    finally:
        site.cluster.slurm.cancel_jobs()
        site.slurm("scontrol", "delete", "Reservation=soon")


def test_a_signal_and_a_persons_cancel_are_told_apart(site):
    killed = site.when(site.start(script="#!/bin/sh\nkill -KILL $$"), lambda job: not job.alive)
    assert (killed.state, killed.exit_code, killed.signal) == ("FAILED", None, 9)
    site.when(number := site.start(), lambda job: job.state == "RUNNING")
    site.cancel(number)
    assert site.when(number, lambda job: job.cancelled_by_user).state == "CANCELLED"


@pytest.mark.extended
def test_a_failed_node_is_named(site):
    site.when(number := site.start(nodes=2, tasks=2), lambda job: job.state == "RUNNING")
    site.slurm("scontrol", "update", "NodeName=node2", "State=DOWN", "Reason=test")
    try:
        job = site.when(number, lambda job: not job.alive)
        assert (job.state, job.failed_node) == ("NODE_FAIL", "node2")
    finally:
        with suppress(ClusterError):  # it may be back by itself
            site.slurm("scontrol", "update", "NodeName=node2", "State=RESUME")


@pytest.mark.extended
def test_a_controller_that_is_down_is_an_outage_for_every_call(site):
    number = site.submit_held(site.request)
    site.cluster.daemons.stop("slurmctld")
    client = site.client

    async def all_calls():
        reads = [client.states(), client.job(number), client.node_address("node1"), client.submit_held(site.request)]
        changes = [client.release(number, None), client.cancel(number), client.ask_to_stop(number)]
        return await asyncio.gather(*reads, *changes, return_exceptions=True)

    try:
        assert [type(result) for result in asyncio.run(all_calls())] == [OutageError] * 7
    finally:
        site.cluster.slurm.start()
    assert site.job(number).awaits_release


@pytest.mark.extended
def test_a_full_queue_is_not_yet(cluster_without_accounting, monkeypatch):
    cluster = cluster_without_accounting
    monkeypatch.setenv("PATH", str(cluster.slurm.commands_as(JOB_USER)), prepend=":")
    site, settings = Site(cluster), cluster.slurm.conf.read_text()

    def restart(text):
        cluster.daemons.stop("slurmctld")
        cluster.slurm.conf.write_text(text)
        cluster.slurm.start(rest=False)

    restart(settings.replace("MaxJobCount=20000", "MaxJobCount=20"))
    try:
        with pytest.raises(NotYetError):
            for _ in range(21):
                site.submit_held(site.request)
    finally:
        restart(settings)
        cluster.slurm.cancel_jobs()


def test_commands_that_are_missing_are_an_outage(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(OutageError, match="PATH"):
        asyncio.run(CommandClient().job(1))
    assert asyncio.run(CommandClient().past_jobs(1)) == []
