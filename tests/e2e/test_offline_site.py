"""A site whose Slurm and jobs have a network of their own, with no way out. Only `fetch` runs outside it."""

import json
import os
import shutil
import subprocess
from functools import partial
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from localcluster import machine
from localcluster.daemons import wait_until
from localcluster.machine import JOB_USER, JOBS_PYTHON
from support.bench import PATIENCE_SECONDS
from support.benchmark_tasks import CHOICE, question_rows, write_task
from support.clusters import new_cluster
from support.commands import Done
from support.hub import hub_handler, serving
from support.login_node import LoginNode
from support.objects import run_manifest
from support.registry import MARKER, registry_handler
from support.tiny import weights_of

pytestmark = [pytest.mark.extended, pytest.mark.timeout(2400)]
WORDS = 'it\'s $(text), `a`="b"\nc'


class OfflineSite(LoginNode):
    def shell(self, *command, **variables):
        if command[0] != "slurmtune" or command[1] == "fetch":
            return super().shell(*command, **variables)
        become = [*self.cluster.slurm.inside, "setpriv", f"--reuid={JOB_USER}", f"--regid={JOB_USER}", "--clear-groups"]
        options = {"cwd": self.home, "env": self.environment | variables, "capture_output": True, "text": True}
        done = subprocess.run([*become, *map(str, command)], stdin=subprocess.DEVNULL, **options)
        return Done(done.returncode, done.stdout, done.stderr)

    def configure(self, **changes):
        profile = json.loads(self.profile.read_text())
        self.profile.write_text(json.dumps(profile | {"spec": profile["spec"] | changes}))

    def outcome(self, name, **spec):
        assert (done := self("submit", "--detach", self.write("run.yaml", run_manifest(name, **spec)))).code == 0, done
        return self.ending(name)

    def ending(self, name):
        self.wait_for_an_empty_queue(1200)
        return self.statuses()[name]


@pytest.fixture(scope="module")
def user(worker_id):
    with new_cluster(f"{worker_id}-offline", accounting=False) as cluster:
        machine.install_apptainer()
        cluster.slurm.cut_off()
        cluster.start_slurm()
        (user := OfflineSite(cluster)).install()
        user.environment["PATH"] += f":{machine.APPTAINER_BIN}"
        user.init()
        yield user


@pytest.fixture(scope="module")
def spec(user, model, alpaca):
    """A run with a gated model, rows and a benchmark on the Hub, and rows behind a URL."""
    questions = "".join(f"{json.dumps(row)}\n" for row in question_rows()).encode()
    repositories = {
        "org/model": {file.name: file.read_bytes() for file in model.iterdir()},
        "org/rows": {"train.jsonl": alpaca.read_bytes()},
        "org/questions": {"test.jsonl": questions},
    }
    task = write_task(user.home, **CHOICE, dataset_path="org/questions", dataset_kwargs=None)
    with (
        serving(hub_handler(repositories, {"org/model": "hf_opens_it"})) as hub,
        serving(partial(SimpleHTTPRequestHandler, directory=alpaca.parent)) as files,
    ):
        variables = json.loads(user.profile.read_text())["spec"]["env"]
        user.configure(env=[*variables, {"name": "HF_ENDPOINT", "value": hub}])
        yield {
            "model": {"source": "org/model"},
            "datasets": [{"source": "org/rows", "split": "train[:40]"}, {"source": f"{files}/{alpaca.name}?key=a"}],
            "training": {"maxSteps": 4, "batchSize": 2},
            "evaluation": {"prompts": 1, "benchmarks": [{"task": "trips", "source": str(task)}]},
            "retries": 0,
        }


def test_a_job_that_finds_no_network_names_fetch(user, spec):
    user.configure(runtime={"python": str(JOBS_PYTHON)}, offline=False)
    status = user.outcome("online", **spec | {"evaluation": {}})
    assert status["reason"] == "HubUnreachable" and "slurmtune fetch" in status["message"], status
    user.configure(offline=True)
    status = user.outcome("unfetched", **spec | {"evaluation": {}})
    assert status["reason"] == "NotFetched" and "org/model" in status["message"], status


def test_after_fetch_every_stage_runs_in_the_managed_environment(user, spec):
    managed = {"cuda": "cpu"} | ({"torchWheels": links} if (links := os.getenv("PIP_FIND_LINKS")) else {})
    user.configure(runtime={"managed": managed}, offline=True)
    status = user.outcome("managed", **spec)
    assert status["reason"] == "NotFetched" and "slurmtune fetch" in status["message"], status
    refused = user("fetch", "run.yaml")
    assert refused.code == 2 and "org/model is gated" in refused.err, refused
    done = user("fetch", "run.yaml", HF_TOKEN="hf_opens_it", HF_HOME=str(user.home / "elsewhere"))
    assert done.code == 0 and "Building" not in done.err, done
    assert user("rerun", "managed").code == 0
    status = user.ending("managed")
    assert status["state"] == "Succeeded", status
    assert weights_of(Path(status["adapterPath"])) and "trips" in json.dumps(status["scores"])


def test_an_image_is_pulled_once_on_the_login_node_and_its_job_saves_when_told_to_stop(user, spec):
    image, requests = {"PATH": f"{JOBS_PYTHON.parent}:/usr/bin", "PYTHONPATH": "/its-own", "WORDS": "its own"}, []
    shutil.copytree(Path(__file__).with_name("faults"), faults := user.home / "faults")
    (switches := faults / "switches").mkdir()
    switches.chmod(0o777)
    (switches / "slow").touch()
    variables = {"PYTHONPATH": str(faults), "FAULTS": str(switches), "WORDS": WORDS}
    own = spec | {"env": [{"name": name, "value": value} for name, value in variables.items()]}
    own |= {"evaluation": {"prompts": 1}, "training": {"maxSteps": 60, "batchSize": 2}, "resources": {"gpus": 2}}
    with serving(registry_handler(image, requests)) as url:
        reference = f"{url.removeprefix('http://')}#team/trainer:1"
        mounts = ["/usr", str(JOBS_PYTHON.parents[1]), str(faults)]
        user.configure(runtime={"image": reference, "mounts": mounts}, offline=True)
        assert user.outcome("contained", **own)["reason"] == "NotFetched"
        assert (done := user("fetch", "run.yaml", HF_TOKEN="hf_opens_it")).code == 0, done
        pulled = len(requests)
        assert user("fetch").code == 0 and 0 < pulled == len(requests)

    user("rerun", "contained")
    wait_until((switches / "pid-1").exists, 2 * PATIENCE_SECONDS, user.statuses)
    rank = Path("/proc", wait_until((switches / "pid-1").read_text))
    assert (rank / "root" / MARKER).is_dir() and "fuse" not in (rank / "mounts").read_text().partition("\n")[0]
    assert f"\0WORDS={WORDS}\0" in (rank / "environ").read_text()
    user("suspend", "contained")
    status = user.ending("contained")
    assert status["state"] == "Suspended" and list(user.root.glob("default/contained/*/checkpoints/step-*")), status
    (switches / "slow").unlink()
    user("resume", "contained")
    status = user.ending("contained")
    assert status["state"] == "Succeeded" and weights_of(Path(status["adapterPath"])), status


def test_a_sif_is_unpacked_by_prepare(user, model, alpaca):
    with serving(registry_handler({"PATH": f"{JOBS_PYTHON.parent}:/usr/bin"}, [])) as url:
        reference = f"docker{url.removeprefix('http')}/team/trainer:1"
        done = user.shell("apptainer", "pull", "--no-https", "trainer.sif", reference)
        assert done.code == 0, done
    runtime = {"image": str(user.home / "trainer.sif"), "mounts": ["/usr", str(JOBS_PYTHON.parents[1])]}
    shutil.copytree(model, user.home / "model").chmod(0o755)
    shutil.copyfile(alpaca, user.home / "rows.jsonl")
    local = {"model": {"source": str(user.home / "model")}, "datasets": [{"source": "./rows.jsonl"}]}
    local |= {"data": {"holdoutRows": 0}, "training": {"maxSteps": 2}}
    user.configure(runtime=runtime | {"image": "/nowhere/trainer.sif"}, offline=True)
    assert user.outcome("lost", **local)["reason"] == "ImageNotFound"
    user.configure(runtime=runtime)
    assert (status := user.outcome("sif", **local))["state"] == "Succeeded", status
