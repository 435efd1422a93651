"""Runs on the local cluster, seen as a user sees them: through kubectl, sacct and the files."""

import json
import signal
import subprocess
from pathlib import Path

import pytest

from localcluster.daemons import wait_until
from support.commands import Done
from support.objects import run_manifest

STEPS = 300
PATIENCE_SECONDS = 420


class Bench:
    def __init__(self, cluster, operator):
        self.cluster, self._operator = cluster, operator
        self.kubectl, self.slurm, self.storage = cluster.kubectl, cluster.slurm.command, cluster.storage

    def start_operator(self, name="operator", **options):
        flags = ["--poll-seconds=1", "--lease-seconds=4"]
        flags += [f"--metrics=127.0.0.1:{self.cluster.ports['metrics']}"] if name == "operator" else []
        self.cluster.start_operator(*flags, name=name, program=self._operator, **options)

    def kill_operator(self, name="operator"):
        self.cluster.daemons.stop(name, signal.SIGKILL)

    def apply(self, name, namespace="default", switches=(), **spec):
        """The standard run: two ranks on two nodes, with no hold-out and so no evaluate stage."""
        run = Run(self, name, namespace)
        run.switches.mkdir(parents=True, exist_ok=True)
        run.switches.chmod(0o777)
        run.switch_on(*switches)
        faults = {"PYTHONPATH": str(self.storage / "faults"), "FAULTS": str(run.switches)}
        standard = {
            "model": {"source": str(self.storage / "model")},
            "datasets": [{"source": str(self.storage / "alpaca.jsonl")}],
            "data": {"holdoutRows": 0},
            "training": {"maxSteps": STEPS, "batchSize": 2, "learningRate": 3e-4},
            "resources": {"gpus": 2, "nodes": 2},
        }
        env = [{"name": key, "value": value} for key, value in faults.items()] + spec.pop("env", [])
        self.cluster.apply(run_manifest(name, namespace, **standard | spec, env=env))
        return run

    def profile(self, name, **changes):
        self.cluster.apply(self.cluster.profile(name, **changes))
        return name

    def secret(self, name, **data):
        self.cluster.apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data})

    def cli(self, *arguments, before_path="", timeout=800, **options):
        """The installed command, as a user with kubectl and ssh has it."""
        path = f"{before_path}:{self._operator.parent}:{self.cluster.path}:/usr/sbin:/usr/bin:/bin".lstrip(":")
        environment = {
            "PATH": path,
            "KUBECONFIG": str(self.cluster.kubernetes.kubeconfig),
            "HOME": str(self.cluster.folder),
        }
        command = ["kubectl", "finetune", *map(str, arguments)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout, **options)
        return Done(done.returncode, done.stdout, done.stderr)

    def queue(self):
        return self.slurm("squeue", "--noheader", "--all", "--format=%j %T").splitlines()

    def tidy(self):
        """Whatever a test broke or left running, the next one finds a whole and idle cluster."""
        self.cluster.daemons.stop("operator-2")
        self.cluster.kubernetes.start()
        self.cluster.slurm.start()
        self.start_operator()
        self.kubectl("delete", "fts,fte,ftr", "--all", "--all-namespaces", "--wait=false")
        self.cluster.slurm.cancel_jobs()
        self.kubectl("delete", "fte,ftr", "--all", "--all-namespaces", "--timeout=120s")


class Run:
    """Or a sweep, or an endpoint."""

    def __init__(self, bench, name, namespace="default", kind="run"):
        self._bench, self.name, self._namespace, self._plural = bench, name, namespace, f"finetune{kind}s"
        self.switches = bench.storage / "switches" / name
        self.last = {}

    def kubectl(self, verb, *arguments):
        return self._bench.kubectl(verb, self._plural, self.name, f"--namespace={self._namespace}", *arguments)

    def get(self):
        path = f"/apis/slurmtune.dev/v1alpha1/namespaces/{self._namespace}/{self._plural}/{self.name}"
        return self._bench.cluster.kubernetes.get(path)

    def edit(self, **spec):
        self.kubectl("patch", "--type=merge", f"--patch={json.dumps({'spec': spec})}")

    def switch_on(self, *names):
        for name in names:
            (self.switches / name).touch()

    def switch_off(self, name):
        (self.switches / name).unlink()

    def pid(self, rank):
        return int(wait_until((self.switches / f"pid-{rank}").read_text))

    def until(self, condition, may_fail=False):
        """The first status of the current spec that meets the condition."""

        def met():
            run = self.get()
            self.last = status = run["status"]
            if status["observedGeneration"] != run["metadata"]["generation"]:
                return False
            holds = condition(status)
            assert holds or may_fail or status["state"] != "Failed", self._describe()
            return holds

        wait_until(met, PATIENCE_SECONDS, self._describe)
        return self.last

    def reaches(self, state, reason=None):
        return self.until(lambda status: status["state"] == state and reason in (None, status.get("reason")))

    def succeeds(self):
        (self.switches / "slow").unlink(missing_ok=True)
        return self.reaches("Succeeded")

    def trains(self, attempt=1):
        """Waits until that attempt has taken a step."""

        def has_stepped(status):
            running = status["state"] == "Training" and status["jobs"][-1]["attempt"] == attempt
            return running and "eta" in status["progress"]

        return self.until(has_stepped)

    @property
    def job(self):
        return self.last["jobs"][-1]

    def outcomes(self, stage="train"):
        return [job.get("outcome") for job in self.last["jobs"] if job["stage"] == stage]

    def logs(self, stage="*"):
        folder = self._bench.storage / "runs" / self._namespace / self.name / "logs"
        files = sorted(folder.glob(f"{stage}-*.log"), key=lambda path: int(path.stem.rpartition("-")[2]))
        return "".join(path.read_text() for path in files)

    def checkpoints(self):
        return sorted(self._bench.storage.glob(f"scratch/{self._namespace}/{self.name}/*/checkpoints/step-*"))

    def accounted(self):
        """(stage, state, GPU seconds) of each job that Slurm's accounting has for this name and that got nodes."""
        fields = "--format=JobName%200,State,ElapsedRaw,AllocTRES%200"

        def settled_records():
            lines = self._bench.slurm("sacct", "--allusers", "-X", "-S", "now-1day", "--parsable2", "-n", fields)
            ours = [
                line.split("|") for line in lines.splitlines() if line.startswith(f"{self._namespace}_{self.name}_")
            ]
            return all(state not in ("RUNNING", "PENDING") for _, state, *_ in ours) and [ours]

        return [
            (name.split("_")[2].partition("-")[0], state.split()[0], int(seconds) * _gpus(resources))
            for name, state, seconds, resources in wait_until(settled_records, 90, "accounting")[0]
            if resources
        ]

    def accounted_hours(self):
        return sum(seconds for *_, seconds in self.accounted()) / 3600

    def assert_true_hours(self):
        assert self.last["totalGpuHours"] == pytest.approx(self.accounted_hours(), rel=0.02)
        assert self.last["totalGpuHours"] > 0

    def _describe(self):
        log = Path(self.last.get("logPath", "/nowhere"))
        operator = self._bench.cluster.daemons.log("operator").read_text()[-1500:]
        shown = {key: self.last.get(key) for key in ("state", "reason", "message", "failure")}
        jobs = [(job["id"], job["stage"], job["state"], job.get("outcome")) for job in self.last.get("jobs", [])]
        return f"{self.name}: {shown} {jobs}\n{log.read_text()[-2000:] if log.exists() else ''}\n{operator}"


def _gpus(resources):
    return int(dict(item.split("=") for item in resources.split(",")).get("gres/gpu", 0))


def condition(resource_status, kind):
    return next((found for found in resource_status.get("conditions", []) if found["type"] == kind), {})
