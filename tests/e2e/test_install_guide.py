"""The shell blocks of docs/install.md, unedited, against an API server that holds what Soperator would create."""

import json
import re
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from localcluster.daemons import wait_until
from localcluster.machine import KUBERNETES_BIN, PROJECT, ClusterError, run
from support.planes import control_plane

pytestmark = pytest.mark.xdist_group("chart")
GUIDE = (PROJECT / "docs/install.md").read_text()
# There is no kubelet, and no jail. This records each exec, and answers as a node with one data volume would.
KUBECTL = """#!/bin/sh
case " $* " in *" exec "*) echo "$*" >> "$HOME/execs" ;; *) exec {real} "$@" ;; esac
case "$*" in *mountpoint*" $VOLUME") ;; *mountpoint*) exit 32 ;; *) echo there ;; esac
"""


def blocks(*headings):
    sections = [re.search(rf"^#+ {re.escape(one)}.*?(?=^##)", GUIDE, re.DOTALL | re.MULTILINE)[0] for one in headings]
    return re.findall(r"```sh\n(.*?)```", "".join(sections), re.DOTALL)


def definition(group, version, kind):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": f"{kind.lower()}s"}}
    spec["versions"] = [{"name": version, "served": True, "storage": True, "schema": schema}]
    return manifest("apiextensions.k8s.io/v1", "CustomResourceDefinition", f"{kind.lower()}s.{group}", spec=spec)


def manifest(api_version, kind, name, namespace=None, labels=None, **parts):
    metadata = {"name": name, "namespace": namespace, "labels": labels or {}}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **parts}


@pytest.fixture(scope="module")
def plane():
    yield from control_plane("test-guide")


@pytest.fixture(scope="module")
def soperator(plane):
    """A cluster `gpu` in the namespace `hpc`, so that the chart's defaults cannot pass for it."""
    alerting = [definition("operator.victoriametrics.com", "v1beta1", kind) for kind in ("VMAlert", "VMAlertmanager")]
    namespaces = [manifest("v1", "Namespace", name) for name in ("hpc", "monitoring-system")]
    plane.apply(definition("slurm.nebius.ai", "v1", "SlurmCluster"), *alerting, *namespaces)
    plane.kubectl("wait", "--for=condition=Established", "crd", "--all")
    metrics = ["vmsingle-metrics-victoria-metrics-k8s-stack", "monitoring-system"]
    plane.apply(
        manifest("slurm.nebius.ai/v1", "SlurmCluster", "gpu", "hpc"),
        manifest("v1", "Service", *metrics, spec={"ports": [{"port": 8429}]}),
    )
    wait_until(lambda: plane.kubectl("get", "serviceaccount", "default", "--namespace=hpc"))
    add_pod(plane, "controller-0", component="controller")
    add_pod(plane, "another-login-0", cluster="another")
    return plane


def add_pod(plane, name, component="login", cluster="gpu"):
    labels = {"name": "slurmcluster", "instance": cluster, "component": component}
    labels = {f"app.kubernetes.io/{key}": value for key, value in labels.items()}
    plane.apply(manifest("v1", "Pod", name, "hpc", labels, spec={"containers": [{"name": "sshd", "image": "none"}]}))
    set_ready(plane, name, "True")


def set_ready(plane, name, ready):
    patch = json.dumps({"status": {"conditions": [{"type": "Ready", "status": ready}]}})
    plane.kubectl("patch", "pod", name, "--namespace=hpc", "--subresource=status", f"--patch={patch}")


@pytest.fixture
def bash(soperator, tmp_path):
    """Runs blocks in one shell, and gives its output and the arguments of each `kubectl exec`."""
    (tmp_path / "kubectl").write_text(KUBECTL.format(real=KUBERNETES_BIN / "kubectl"))
    (tmp_path / "kubectl").chmod(0o755)
    (tmp_path / "charts").symlink_to(PROJECT / "charts")
    for name in ("train.jsonl", "alertmanager.yaml"):
        (tmp_path / name).write_text("{}\n")
    environment = {"HOME": str(tmp_path), "KUBECONFIG": str(soperator.kubernetes.kubeconfig)}
    environment["PATH"] = f"{tmp_path}:{Path(sys.executable).parent}:{KUBERNETES_BIN}:/usr/bin:/bin"

    def bash(*scripts, volume="/data"):
        options = {"input": "a token\n", "cwd": tmp_path, "env": environment | {"VOLUME": volume}}
        return run("bash", "-eu", "-c", "".join(scripts), **options), (tmp_path / "execs").read_text().splitlines()

    yield bash
    soperator.kubectl("delete", "pods", "--namespace=hpc", "--ignore-not-found", "login-0", "gpu-login-0")


@pytest.mark.parametrize(("login", "volume"), [("login-0", "/mnt/data"), ("gpu-login-0", "/data")], ids=["4", "5"])
def test_the_user_gets_no_sudo_and_a_folder_on_the_data_volume(soperator, bash, login, volume):
    add_pod(soperator, login)
    _, execs = bash(*blocks("3. "), volume=volume)
    jail = f"exec --namespace hpc pod/{login} --container sshd -- chroot /mnt/jail "
    assert [line.removeprefix(jail) for line in execs[-3:]] == [
        "createuser trainer --without-sudo --without-docker --without-external-ssh",
        f"mkdir -p {volume}/trainer",
        f"chown trainer: {volume}/trainer",
    ]


def test_the_chart_installs_and_push_takes_a_ready_login_pod_under_either_name(soperator, bash):
    pods, push = ["gpu-login-0", "login-0"], blocks("For a user")[0]
    for pod in pods:
        add_pod(soperator, pod)
    bash(blocks("2. ")[0], *blocks("3. ", "4. ", "Alerts"))
    check_release(soperator)
    for pod in pods:
        path, execs = bash(push)
        assert path.startswith("/data/trainer/slurmtune/default/.data/")
        assert f"--namespace=hpc {pod} --container=sshd -- chroot --userspec=trainer /mnt/jail" in execs[-1]
        set_ready(soperator, pod, "False")
    with pytest.raises(ClusterError, match=r"no Pod that is ready\. See kubectl get pods -n hpc -l "):
        bash(push)


def check_release(plane):
    def get(*what):
        return json.loads(plane.kubectl("get", *what, "--namespace=slurmtune", "--output=json"))["spec"]

    assert get("slurmprofile", "default")["slurm"]["url"] == "http://gpu-rest-svc.hpc.svc:6820"
    pod = get("deployment", "slurmtune")["template"]["spec"]
    assert pod["containers"][0]["image"].startswith("registry.example.com/team/slurmtune-operator:")
    secret = plane.kubectl("get", "secret", pod["imagePullSecrets"][0]["name"], "--namespace=slurmtune")
    assert "dockerconfigjson" in secret

    chart = plane.kubernetes.helm("template", PROJECT / "charts/slurmtune", values={"alerts": {"enabled": True}})
    (rules,) = [one for one in YAML(typ="safe").load_all(chart) if one and one["kind"] == "PrometheusRule"]
    vmalert = get("vmalert", "slurmtune")
    assert vmalert["ruleSelector"]["matchLabels"].items() <= rules["metadata"]["labels"].items()
    assert vmalert["datasource"]["url"].endswith(".monitoring-system.svc:8429")
