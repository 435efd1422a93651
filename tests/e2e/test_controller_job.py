"""The controller's job on the real Slurm. Stages are stand-ins here; test_login_node.py has real ones."""

import json
import re
import time
from contextlib import contextmanager, suppress

import pytest

from localcluster.daemons import wait_until
from localcluster.machine import JOB_USER, ClusterError
from slurmtune_api.base import digest
from support.bench import PATIENCE_SECONDS
from support.objects import run_manifest, sweep_manifest


class Site:
    """A profile and a root of one test's own."""

    def __init__(self, user, name):
        self.user, self.slurm, self.folder = user, user.slurm, user.home / name
        self.gate, self.store = self.folder / "gate", self.folder / f".slurmtune-{JOB_USER}"
        self.variables = {"XDG_CONFIG_HOME": str(self.folder)}
        assert user.shell("mkdir", "-p", self.folder / "slurmtune").code == 0
        self.configure()

    def configure(self, seconds_a_stage=0, **spec):
        variables = {"PATH": self.user.cluster.slurm.bin, "GATE": self.gate, "SECONDS_A_STAGE": seconds_a_stage}
        least = {
            "storage": {"root": str(self.folder)},
            "runtime": {"python": str(self.user.home / "faults/quick_job.sh")},
            "env": [{"name": name, "value": str(value)} for name, value in variables.items()],
        }
        (self.folder / "slurmtune/profile.yaml").write_text(json.dumps({"spec": least | spec}))

    def __call__(self, *arguments):
        hostile = {"SBATCH_GRES": "gpu:1", "SBATCH_PARTITION": "paused", "SLURM_MEM_PER_NODE": "1", "MINE": "private"}
        done = self.user(*arguments, **self.variables, **hostile)
        assert done.code == 0, done.err
        return done.err

    def submit(self, *documents):
        return self("submit", "--detach", self.user.write("controlled.yaml", *documents))

    def controllers(self, field="%i", states="PENDING"):
        rows = self.slurm("squeue", "--noheader", "--all", f"--states={states}", f"--format=%j {field}").splitlines()
        name = f"slurmtune-controller-{digest(str(self.store))[:8]}"  # Slurm still lists those of earlier tests
        return [row.partition(" ")[2] for row in rows if row.startswith(name)]

    def states(self):
        """From the store, since a command would move the runs on."""
        files = self.store.glob("finetune*/*/*/current/*")
        found = [json.loads((file.parents[1] / f"{file.name}.json").read_text())["object"] for file in files]
        return [one["status"].get("state") for one in found]

    def ends_unattended(self, count=1, state="Succeeded"):
        self.user.wait_for_an_empty_queue(2 * PATIENCE_SECONDS)
        assert self.states() == [state] * count, (self.store / "controller.log").read_text()

    def allocations(self):
        """Of this test's controllers: the partition, and what each that started was given."""
        rows = self.slurm("sacct", "-aXnPD", "-S", "now-1day", "-o", "JobIDRaw,Partition,AllocTRES").splitlines()
        logged = re.findall(r"(?m)^\S+ \S+ job (\d+): ", (self.store / "controller.log").read_text())
        return [row.split("|")[1:] for row in rows if row.partition("|")[0] in logged]

    @contextmanager
    def changed(self, *entity, **settings):
        def change(values):
            self.slurm("sacctmgr", "--immediate", "modify", *entity, "set", *(f"{k}={v}" for k, v in values.items()))

        change({name: value for name, (value, _) in settings.items()})
        try:
            yield
        finally:
            change({name: earlier for name, (_, earlier) in settings.items()})


@pytest.fixture
def site(user, request):
    yield Site(user, "".join(filter(str.isalnum, request.node.name)))
    user.cluster.slurm.cancel_jobs()


@pytest.mark.extended
def test_a_cancelled_controller_is_replaced_and_takes_a_sweep_through_a_short_queue(site):
    with site.changed("user", JOB_USER, MaxSubmitJobs=(3, -1)):
        site.gate.touch()
        site.submit(sweep_manifest(maxParallel=2))
        site.slurm("scancel", *site.controllers())
        assert "was cancelled. Job " in site("list")
        assert "controller" not in site("list")
        jobs = site.controllers()
        assert 1 <= len(jobs) <= 2
        variables = [path.read_bytes() for path in site.user.cluster.slurm.folder.glob(f"**/job.{jobs[0]}/environment")]
        assert variables and b"private" not in variables[0]
        site.gate.unlink()
        site.ends_unattended(count=3)
    assert {given for _, given in site.allocations()} == {"billing=1,cpu=1,mem=512M,node=1"}


@pytest.mark.extended
def test_with_room_for_two_jobs_the_controller_requeues_itself(site):
    def is_over():
        for job in site.controllers("%i %r %E"):  # Slurm would have it wait two minutes each time
            if "BeginTime" in job and not site.controllers(states="RUNNING"):
                time.sleep(2)  # a node refuses a job in the second in which it ended there
                with suppress(ClusterError):
                    site.slurm("scontrol", "update", f"JobId={job.split()[0]}", "StartTime=now")
            if "afterany" in job and f"job {job.split()[0]}: The queue has no place" in log.read_text():
                waited.add(job.split()[-1])
        return not site.user.queue()

    site.configure(seconds_a_stage=6)
    log, waited = site.store / "controller.log", set()
    with site.changed("user", JOB_USER, MaxSubmitJobs=(2, -1)):
        site.submit(sweep_manifest([1e-4, 2e-4, 3e-4, 4e-4], maxParallel=4))
        assert site.user.shell("touch", log).code == 0
        wait_until(is_over, 3 * PATIENCE_SECONDS, site.user.queue)
    site.ends_unattended(count=5)
    assert log.read_text().count("is requeued") > 5
    assert waited, "a requeued job waits for the work, and does not come back every two minutes"


@pytest.mark.extended
def test_with_room_for_one_job_in_a_qos_the_controller_goes_to_another(site):
    site.configure(scheduling={"qos": "low"}, seconds_a_stage=2)
    with site.changed("qos", "low", MaxSubmitJobsPerUser=(1, -1)):
        site.gate.touch()
        assert "cannot be queued" not in site.submit(run_manifest())
        assert set(site.controllers("%q")) == {"normal"}
        site.gate.unlink()
        site.ends_unattended()


@pytest.mark.extended
@pytest.mark.parametrize("flags", ["DenyOnLimit", "NoDecay"])
def test_a_partition_that_demands_a_gpu_is_left_to_the_work(site, flags):
    site.slurm("sacctmgr", "--immediate", "add", "qos", flags.lower(), "MinTRESPerJob=gres/gpu=1", f"Flags={flags}")
    site.slurm("scontrol", "create", "PartitionName=gpus", "Nodes=ALL", f"QOS={flags.lower()}")
    try:
        site.configure(scheduling={"partitions": ["gpus"]})
        site.gate.touch()
        assert "prepare.scheduling.partitions" in site.submit(run_manifest())
        site.gate.unlink()
        site.ends_unattended()
    finally:
        site.user.cluster.slurm.cancel_jobs()
        site.slurm("scontrol", "delete", "PartitionName=gpus")
    assert {(partition, "gpu" in given) for partition, given in site.allocations()} == {("main", False)}


@pytest.mark.extended
def test_where_every_job_needs_a_gpu_the_controller_holds_one_and_says_so(site):
    with site.changed("qos", "normal", MinTRESPerJob=("gres/gpu=1", "gres/gpu=-1")):
        site.gate.touch()
        assert "the controller's job briefly holds one" in site.submit(run_manifest())
        site.gate.unlink()
        site.ends_unattended()


@pytest.mark.extended
def test_a_controller_that_cannot_start_is_named_and_replaced(site):
    site.configure(controller={"python": "/login/only/python"}, seconds_a_stage=3)
    site.submit(run_manifest())
    wait_until(lambda: site.controllers(states="FAILED"), PATIENCE_SECONDS)
    assert "set controller.python" in site("list")

    site.gate.touch()
    site.configure(prepare={"scheduling": {"partitions": ["paused"]}})
    said = site.submit(run_manifest("other"))  # it makes two passes, and Slurm may give its reason between them
    wait_until(lambda: "could not start (PartitionDown)" in said + site("list"), PATIENCE_SECONDS)
    assert set(site.controllers("%P")) == {"main"}
    site.slurm("scontrol", "hold", ",".join(site.controllers()))
    assert "could not start (JobHeldAdmin)" in site("list")
    assert "JobHeldAdmin" not in site.controllers("%r")


@pytest.mark.extended
def test_the_chain_outlives_a_controller_that_is_killed_in_its_pass(site):
    (folder := site.folder / "bin").mkdir()
    (folder / "sbatch").write_text(
        f'#!/bin/sh\ncase "$*" in *_train-1*) mkdir {site.folder}/killed && kill -9 $PPID;; esac\n'
        f'exec {site.user.cluster.slurm.bin}/sbatch "$@"\n'
    )
    (folder / "sbatch").chmod(0o755)
    site.gate.touch()
    site.variables["PATH"] = f"{folder}:{site.user.environment['PATH']}"
    site.submit(run_manifest())
    site.gate.unlink()
    site.ends_unattended()
    assert (site.folder / "killed").exists()


@pytest.mark.extended
def test_a_wrapper_with_a_banner_that_closes_descriptors_and_serves_only_login_nodes(site):
    (folder := site.folder / "bin").mkdir()
    (folder / "sbatch").write_text(
        "#!/usr/bin/python3\nimport os, subprocess, sys\n"
        "if 'ENVIRONMENT' in os.environ: sys.exit('Use a login node')\n"
        "print('Hours left:\\n120000', flush=True)\n"
        f"sys.exit(subprocess.call(['{site.user.cluster.slurm.bin}/sbatch', *sys.argv[1:]]))\n"
    )
    (folder / "sbatch").chmod(0o755)
    site.variables["PATH"] = f"{folder}:{site.user.environment['PATH']}"
    site.gate.touch()
    site.submit(run_manifest())
    site.gate.unlink()
    site.ends_unattended(state="Pending")
    assert "has waited for this command" in site("list")
    site.ends_unattended()
    assert "bad is Failed. Slurm refused" in site.submit(run_manifest("bad", scheduling={"qos": "none"}))


@pytest.mark.extended
def test_a_job_that_will_not_stop_is_cancelled_after_its_grace(site):
    site.configure(stopGrace="20s")
    site.gate.touch()
    site.submit(run_manifest())
    wait_until(lambda: any("_prepare-" in job and "RUNNING" in job for job in site.user.queue()))
    site("suspend", "run")
    assert len(site.controllers()) == 1
    site.ends_unattended(state="Suspended")
