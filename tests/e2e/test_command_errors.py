"""Commands that meet an unreadable object, another kind, the longest name or few rights work, or give the cause."""

import json
from argparse import Namespace

import pytest

from localcluster.machine import KUBERNETES_BIN
from slurmtune_api.crd import _drop_rules, definitions
from slurmtune_api.run import FineTuneRun
from slurmtune_api.sweep import SWEEP_LABEL
from slurmtune_cli.cluster.errors import CommandError
from slurmtune_cli.cluster.kubectl import Kubectl
from support.commands import slurmtune
from support.objects import endpoint_manifest, profile_manifest, run_manifest, sweep_manifest
from support.planes import control_plane
from support.schemas import schema_of

pytestmark = pytest.mark.xdist_group("chart")
LONGEST = "n" * 253
# There is no kubelet. This runs what `kubectl exec` is given.
KUBECTL = """#!/bin/sh
[ "$1" = exec ] || exec {real} "$@"
while [ "$1" != -- ]; do shift; done; shift; exec "$@"
"""


@pytest.fixture(scope="module")
def plane():
    yield from control_plane("test-commands")


@pytest.fixture(scope="module")
def objects(plane):
    """Under CRDs with no rules, the API server stores what pydantic refuses."""
    for definition in definitions().values():
        _drop_rules(schema_of(definition))
        plane.apply(definition)
    plane.kubectl("wait", "--for=condition=Established", "crd", "--all")
    runs = [run_manifest("rates-good"), run_manifest("rates-bad", scheduling={"qos": "a b"})]
    for run in runs:
        run["metadata"]["labels"] = {SWEEP_LABEL: "rates"}
    profile = profile_manifest(access={"pod": {"namespace": "slurm", "name": "login"}})
    broken = profile_manifest(storage={"root": "relative"}) | {"metadata": {"name": "broken"}}
    plane.apply(*runs, run_manifest(LONGEST), sweep_manifest(name="rates"), endpoint_manifest("chat"), profile, broken)
    set_status(plane, "fts/rates", leaderboard=[{"name": "rates-good", "values": {}}])


@pytest.fixture(autouse=True)
def _as_a_user(plane, objects, tmp_path, monkeypatch):
    (tmp_path / "kubectl").write_text(KUBECTL.format(real=KUBERNETES_BIN / "kubectl"))
    (tmp_path / "kubectl").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    monkeypatch.setenv("KUBECONFIG", str(plane.kubernetes.kubeconfig))
    monkeypatch.chdir(tmp_path)


def set_status(plane, name, **status):
    plane.kubectl("patch", name, "--subresource=status", "--type=merge", f"--patch={json.dumps({'status': status})}")


def kubectl(kubeconfig=None):
    return Kubectl(Namespace(context=None, kubeconfig=kubeconfig, namespace="default"))


@pytest.mark.parametrize(
    ("command", "code", "words"),
    [
        ("status rates-bad", 1, "the run rates-bad is unreadable (spec.scheduling.qos: must be one name"),
        ("logs rates-bad", 1, "kubectl edit finetuneruns rates-bad"),
        ("push kubectl --profile broken", 1, "the profile broken is unreadable (spec.storage.root: "),
        ("status unknown", 2, "rates-bad, rates-good"),
        ("gc --delete", 1, "rates-bad"),
        ("report rates", 0, "Skipped: the run rates-bad is unreadable"),
        ("logs rates", 2, "takes a run or endpoint, not the sweep rates. Its runs: rates-bad, rates-good"),
        ("pull chat", 2, "takes a run or sweep, not the endpoint chat"),
    ],
)
def test_one_line_gives_the_cause(command, code, words):
    done = slurmtune(*command.split())
    assert (done.code, done.err.count("\n")) == (code, 1), done
    assert words in done.err


def test_a_list_refuses_an_unreadable_object_unless_asked_to_skip_it():
    with pytest.raises(CommandError, match="rates-bad is unreadable"):
        kubectl().all(FineTuneRun)
    assert [run.metadata.name for run in kubectl().all(FineTuneRun, skip_unreadable=True)] == [LONGEST, "rates-good"]
    assert slurmtune("status", "rates-good").code == 0


def test_pull_takes_the_longest_name_and_says_why_a_folder_cannot_be_made(plane, tmp_path):
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/weights").write_text("learned")
    set_status(plane, f"ftr/{LONGEST}", adapterPath=str(tmp_path / "adapter"))
    assert slurmtune("pull", LONGEST).code == 0
    assert (tmp_path / LONGEST / "weights").read_text() == "learned"
    for target, cause in [("n" * 256, "File name too long"), ("kubectl/a/b", "Not a directory")]:
        done = slurmtune("pull", LONGEST, "--to", target)
        assert (done.code, cause in done.err) == (2, True), done
    assert {path.name for path in tmp_path.iterdir()} == {"adapter", "kubectl", LONGEST}


def test_whoever_may_not_list_pods_gets_the_named_one(plane, tmp_path):
    pod = {"namespace": "slurm", "selector": {"role": "login"}}
    for name, more in {"both": {"name": "login-0"}, "labels": {}}.items():
        plane.apply(profile_manifest(access={"pod": pod | more}) | {"metadata": {"name": name}})
    config = json.loads(plane.kubernetes.kubeconfig.read_text())
    config["users"][0]["user"]["token"] = plane.kubectl("create", "token", "default").strip()
    (tmp_path / "few-rights").write_text(json.dumps(config))
    user = kubectl(tmp_path / "few-rights")
    assert "login-0" in user.files(kubectl().site("both")).command("true")
    with pytest.raises(CommandError, match='cannot list resource "pods"'):
        user.files(kubectl().site("labels"))
