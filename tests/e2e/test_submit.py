"""submit and its neighbours against a real API server. The tests write status, so each moment can be held still."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import slurmtune as api
from localcluster.machine import KUBERNETES_BIN
from slurmtune_api.crd import definitions
from slurmtune_api.meta import RERUN_ANNOTATION
from slurmtune_cli.cluster import base
from support.commands import slurmtune
from support.objects import endpoint_manifest, profile_manifest, run_manifest, sweep_manifest
from support.planes import control_plane

pytestmark = pytest.mark.xdist_group("chart")
# There is no kubelet. This runs what `kubectl exec` is given.
KUBECTL = """#!/bin/sh
[ "$1" = exec ] || exec {real} "$@"
while [ "$1" != -- ]; do shift; done; shift; exec "$@"
"""
ROWS = [{"source": "rows.jsonl"}]


class User:
    def __init__(self, plane, folder):
        self.plane, self.folder = plane, folder

    def submit(self, *documents, flags=("--detach",)):
        (self.folder / "file.yaml").write_text("\n---\n".join(map(json.dumps, documents)))
        return slurmtune("submit", self.folder / "file.yaml", *flags)

    def get(self, name):
        return self.plane.kubernetes.get(f"/apis/slurmtune.dev/v1alpha1/namespaces/default/finetuneruns/{name}")

    def report(self, name, **status):
        """As the operator would, of the current spec."""
        patch = json.dumps({"status": status | {"observedGeneration": self.get(name)["metadata"]["generation"]}})
        self.plane.kubectl("patch", f"ftr/{name}", "--subresource=status", "--type=merge", f"--patch={patch}")


@pytest.fixture(scope="module")
def plane():
    yield from control_plane("test-submit")


@pytest.fixture(scope="module")
def storage(plane, tmp_path_factory):
    plane.apply(*definitions().values())
    plane.kubectl("wait", "--for=condition=Established", "crd", "--all")
    root = tmp_path_factory.mktemp("storage")
    plane.apply(profile_manifest(access={"pod": {"namespace": "slurm", "name": "login"}}, storage={"root": str(root)}))
    return root


@pytest.fixture
def user(plane, storage, tmp_path, monkeypatch):
    (tmp_path / "kubectl").write_text(KUBECTL.format(real=KUBERNETES_BIN / "kubectl"))
    (tmp_path / "kubectl").chmod(0o755)
    (tmp_path / "rows.jsonl").write_text("{}\n")
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    monkeypatch.setenv("KUBECONFIG", str(plane.kubernetes.kubeconfig))
    monkeypatch.setattr(base, "POLL_SECONDS", 0.1)
    monkeypatch.chdir(tmp_path)
    return User(plane, tmp_path)


def test_an_unchanged_file_has_its_result_and_a_changed_one_never_the_earlier(user):
    first = run_manifest("first", datasets=ROWS)
    assert "Pushed rows.jsonl" in user.submit(first).err
    assert Path(user.get("first")["spec"]["datasets"][0]["source"]).read_text() == "{}\n"
    user.report("first", state="Succeeded", message="The old result.")
    done = user.submit(first, flags=["-o", "json"])
    assert (done.code, done.json["observedGeneration"], "Pushed" in done.err) == (0, 1, False)

    (user.folder / "rows.jsonl").write_text("{}\n{}\n")
    command = [sys.executable, "-c", "from slurmtune_cli.main import main; exit(main())", "submit", "file.yaml"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as following:
        assert any("first: Pending" in line for line in following.stderr)
        os.killpg(following.pid, signal.SIGINT)
        said = following.stderr.read() + following.stdout.read()
    assert (following.returncode, "goes on" in said, "slurmtune status first" in said) == (1, True, True), said
    assert "old result" not in said and "Succeeded" not in slurmtune("list").out

    handle = api.get("first")
    with pytest.raises(TimeoutError, match="still Pending"):
        handle.wait(0)
    user.report("first", state="Failed", reason="InvalidData", message="No rows.")
    with pytest.raises(api.RunError, match="No rows"):
        handle.wait()
    done = user.submit(first, flags=[])
    assert (done.code, "slurmtune rerun first" in done.err) == (1, True)


@pytest.mark.extended
def test_the_spec_becomes_the_files_and_only_a_new_recipe_drops_finish(user):
    user.plane.apply(run_manifest("second", lora={"rank": 4}, suspend=True))
    assert "no step yet" in slurmtune("finish", "second").err
    user.submit(run_manifest("second"))
    assert user.get("second")["spec"] == run_manifest(suspend=True)["spec"]
    user.report("second", state="Suspended", progress={"step": 3, "totalSteps": 9})
    assert slurmtune("finish", "second").code == 0
    user.submit(run_manifest("second", output={"merge": True}))
    assert user.get("second")["spec"]["finish"]
    assert "once it is resumed" in slurmtune("finish", "second", "--undo").out
    assert "finish" not in user.get("second")["spec"]
    slurmtune("finish", "second")
    assert "no longer told to finish" in user.submit(run_manifest("second", training={"epochs": 2})).err
    assert "finish" not in user.get("second")["spec"]


def test_suspend_resume_and_delete(user):
    user.submit(run_manifest("fourth"))
    assert (slurmtune("suspend", "fourth").code, user.get("fourth")["spec"]["suspend"]) == (0, True)
    assert (slurmtune("resume", "fourth").code, "suspend" in user.get("fourth")["spec"]) == (0, False)
    user.report("fourth", state="Suspended", reason="BudgetSpent", message="Raise the budget.")
    done = slurmtune("resume", "fourth")
    assert (done.code, "Raise the budget" in done.err) == (1, True)
    user.plane.kubectl("patch", "ftr/fourth", "--type=merge", '--patch={"metadata": {"finalizers": ["a.dev/job"]}}')
    assert slurmtune("delete", "--no-wait", "--abandon", "fourth").code == 0
    metadata = user.get("fourth")["metadata"]
    assert metadata["deletionTimestamp"] and metadata["annotations"]["slurmtune.dev/abandon"] == "true"
    user.submit(run_manifest("fifth"))
    assert (slurmtune("delete", "fifth").code, "spec" in user.get("fifth")) == (0, False)


@pytest.mark.extended
def test_a_child_follows_its_parent_and_is_not_waited_for_once_that_has_failed(user):
    child = run_manifest("child", model={"fromRun": "parent"})
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "token"}, "stringData": {"key": "x"}}
    assert user.submit(child, run_manifest("parent"), secret, profile_manifest(storage={"root": "/other"})).code == 0
    assert "/other" not in user.plane.kubectl("get", "secret/token", "slurmprofile/default", "--output=json")
    user.report("parent", state="Failed")
    user.report("child", state="Pending", reason="WaitingForRun")
    done = user.submit(child, run_manifest("parent"), flags=["-o", "json"])
    assert (done.code, list(done.json)) == (1, ["parent", "child"])
    with pytest.raises(api.RunError):
        api.get("child").wait()
    assert RERUN_ANNOTATION not in user.get("child")["metadata"]["annotations"]
    user.submit(child, run_manifest("parent", training={"seed": 1}))
    assert RERUN_ANNOTATION in user.get("child")["metadata"]["annotations"]


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (run_manifest("wrong", training={"learning_rate": 1}), "learningRate"),
        (run_manifest("wrong", profile="other"), "no SlurmProfile other"),
        (run_manifest("good"), "two documents of one kind and name"),
        (run_manifest("wrong", model={"fromRun": "wrong"}), "in a circle"),
        (sweep_manifest(["fast"]), "the sweep sweep is wrong"),
        (endpoint_manifest() | {"kind": "FinetuneEndpoint"}, "FinetuneEndpoint"),
    ],
)
def test_one_wrong_document_keeps_all_back(user, document, words):
    done = user.submit(run_manifest("good"), document)
    assert done.code and words in done.err and "spec" not in user.get("good"), done


def test_pull_takes_an_earlier_result_or_a_snapshot(user, storage):
    folder, (forgotten, old, new) = storage / "default/third", (letter * 16 for letter in "abc")
    for name in (f"{forgotten}/adapter", f"{old}/adapter", f"{new}/snapshots/step-5"):
        (folder / name).mkdir(parents=True)
        (folder / name / "weights").write_text(name)
    third = api.submit(run_manifest()["spec"], name="third")
    history = [{"state": "Succeeded", "fingerprint": old, "adapterPath": str(folder / old / "adapter")}]
    user.report("third", state="Training", fingerprint=new, history=history)
    assert "third@bbbbbbbb" in slurmtune("status", "third").out
    assert "It is Training. The result before is third@bbbbbbbb" in slurmtune("pull", "third").err
    assert slurmtune("pull", "third@b").out == f"{user.folder}/third@bbbbbbbb\n"
    pulled = [user.folder / "third@bbbbbbbb", third.pull(fingerprint="aa"), third.pull(step=5)]
    assert [(one / "weights").read_text()[14:] for one in pulled] == ["bb/adapter", "aa/adapter", "cc/snapshots/step-5"]
    assert "It has 5" in slurmtune("pull", "third", "--step", 4).err
    assert f"third@{forgotten}" in slurmtune("pull", "third@f").err
