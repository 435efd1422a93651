"""What the commands decide by themselves. tests/e2e/test_without_ssh.py runs them on a cluster."""

import io
import json
import tarfile
from types import SimpleNamespace

import pytest
from rich.console import Console

from slurmtune_api.status import Parent
from slurmtune_cli.cluster.errors import CommandError
from slurmtune_cli.cluster.gc import Folder, why_needed
from slurmtune_cli.cluster.kubectl import Kubectl
from slurmtune_cli.cluster.pull import _unpack
from slurmtune_cli.cluster.views import view
from slurmtune_operator.run.site import Site
from slurmtune_trainer.launcher.venvs import _torch_arguments
from support.commands import slurmtune
from support.objects import a_profile, a_run, profile_manifest, run_manifest
from support.scenario import FINGERPRINT, Scenario, succeeded, training

EARLIER = "b" * 16


def failed():
    return training().exits(74)


def other(**spec):
    run = a_run(**spec)
    run.metadata.name = "other"
    return run


def finished_child_of(fingerprint):
    run = succeeded().run
    run.metadata.name, run.status.work.parent = "other", Parent(directory="/r/run", fingerprint=fingerprint)
    return run


GC = {
    "training": ([training().run], FINGERPRINT, False, "is Queued"),
    "an earlier recipe of a run that trains": ([training().run], EARLIER, False, None),
    "any of a run that prepares": ([Scenario().run], EARLIER, False, "is Preparing"),
    "any of a run whose edit is unseen": ([succeeded().edit(training={"seed": 1}).run], EARLIER, False, "is Succeeded"),
    "failed": ([failed().run], FINGERPRINT, False, None),
    "failed, and asked to rerun": ([failed().annotate("rerun", "1").run], FINGERPRINT, False, "is Failed"),
    "deleted": ([], FINGERPRINT, False, None),
    "the result in status": ([succeeded().run], FINGERPRINT, True, "delete that run first"),
    "an earlier result": ([succeeded().run], EARLIER, True, None),
    "a parent's result": ([other(model={"fromRun": "run"})], EARLIER, True, "other starts from it"),
    "what a finished run started from": ([finished_child_of(EARLIER)], EARLIER, True, "other starts from it"),
    "another result of that parent": ([finished_child_of(FINGERPRINT)], EARLIER, True, None),
    "a result named by path": ([other(model={"source": f"/r/run/{EARLIER}/model"})], EARLIER, True, "other starts"),
}


@pytest.mark.parametrize(("runs", "fingerprint", "is_result", "why"), GC.values(), ids=GC)
def test_what_gc_keeps(runs, fingerprint, is_result, why):
    found = why_needed(Folder(f"/r/run/{fingerprint}", "run", fingerprint, 0, is_result), runs, is_busy=False)
    assert why in found if why else found is None


def test_gc_keeps_what_a_job_without_a_run_writes_to():
    assert why_needed(Folder("/r/run/a", "run", FINGERPRINT, 0, False), [], is_busy=True)


@pytest.mark.parametrize(
    ("name", "kind"), [("../up", tarfile.REGTYPE), ("/root", tarfile.REGTYPE), ("link", tarfile.SYMTYPE)]
)
def test_pull_writes_nothing_outside_its_folder(tmp_path, name, kind):
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        (member := tarfile.TarInfo(name)).type = kind
        tar.addfile(member)
    with pytest.raises(CommandError, match="no plain file"):
        _unpack(io.BytesIO(archive.getvalue()), tmp_path / "to")
    assert [path.name for path in tmp_path.rglob("*")] == ["to"]


def test_status_draws_the_curve_and_takes_no_message_for_markup():
    progress = {
        "step": 3,
        "totalSteps": 9,
        "eta": "1m",
        "curve": [4, 2, 1],
        "warning": "[/bold] [red]",
        "powerWatts": 90,
    }
    console = Console(file=io.StringIO(), width=100)
    console.print(view(training().sees("RUNNING", 900, {"progress": progress}).run))
    for words in ["Training", "[/bold] [red]", "3/9, 1m left", "max 4 ██", "min 1 ████▁▁", "90 W"]:
        assert words in console.file.getvalue()


def test_status_shows_a_terminal_escape_in_a_stored_message_as_text():
    run, console = a_run(), Console(file=io.StringIO(), width=100)
    run.status.message = "no column \x1b[2J"
    console.print(view(run))
    assert r"no column \x1b[2J" in console.file.getvalue()


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"scheduling": {"constraint": "a\nreboot"}}, "control character"),
        ({"model": {"fromRun": "a"}}, "model.adapter"),
        ({"resources": {"gpus": 9, "nodes": 1}}, "do not fit"),
        ({"scheduling": {"mail": {"user": "me", "events": ["RESULT"]}}}, "RESULT in scheduling.mail.events needs"),
    ],
)
def test_render_refuses(tmp_path, spec, words):
    (tmp_path / "both.yaml").write_text("\n---\n".join(map(json.dumps, [run_manifest(**spec), profile_manifest()])))
    done = slurmtune("render", tmp_path / "both.yaml")
    assert (done.code, done.out) == (2, "")
    assert words in done.err


def test_render_takes_the_profile_of_a_login_node(tmp_path):
    profile = {"kind": "SlurmProfile", "spec": {"storage": {"root": "/data/{user}"}, "account": "lab", "minGpus": 1}}
    (tmp_path / "both.yaml").write_text("\n---\n".join(map(json.dumps, [run_manifest(), profile])))
    done = slurmtune("render", tmp_path / "both.yaml", "--user", "ada")
    assert all(words in done.out for words in ("--account=lab", "/data/ada/", "gpu")), done.err


def test_torchs_build_follows_cuda():
    pins = [_torch_arguments("torch==2.13.0", {"cuda": cuda})[0] for cuda in ("13.0", "12.6", "cpu")]
    assert pins == ["torch===2.13.0", "torch==2.13.0+cu126", "torch==2.13.0+cpu"]
    assert _torch_arguments("torch==2.13.0", {"cuda": "cpu", "torchWheels": "/wheels"})[1] == "--find-links=/wheels"


def test_a_tenants_own_access_comes_before_the_profiles():
    pod = {"namespace": "slurm", "name": "login-0", "container": "sshd", "root": "/jail"}
    tenants = [{"namespace": "default", "user": "ada", "access": {"pod": pod}}]
    site = Site.of(a_run(), a_profile(tenants=tenants, access={"ssh": "login"}))
    command = " ".join(
        Kubectl(SimpleNamespace(namespace=None, context=None, kubeconfig=None)).files(site).command("true")
    )
    assert command.startswith(
        "kubectl exec --stdin --namespace=slurm login-0 --container=sshd -- chroot --userspec=ada"
    )
