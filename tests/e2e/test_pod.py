"""The operator under the limits that the chart puts on its Pod."""

import json
import os
import re
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from localcluster import images, machine
from localcluster.cluster import Cluster
from localcluster.daemons import wait_until
from localcluster.machine import ClusterError, run

pytestmark = pytest.mark.xdist_group("chart")
PROGRAM = Path(sys.executable).with_name("slurmtune-operator")
VALUES = {"profile": {"create": False}, "leaseSeconds": 4}
LOOK_AROUND = """
import json, os, pathlib, pwd
mounts = [line.split()[1] for line in open("/proc/mounts")]
print(json.dumps({
    "env": pathlib.Path("/proc/self/environ").read_text().strip("\\0").split("\\0"),
    "ids": [os.getuid(), os.getgid(), *os.getgroups()],
    "named": [user.pw_uid for user in pwd.getpwall()],
    "status": pathlib.Path("/proc/self/status").read_text(),
    "writable": [path for path in mounts if not os.statvfs(path).f_flag & os.ST_RDONLY],
    "account": sorted(os.listdir("/var/run/secrets/kubernetes.io/serviceaccount")),
}))
"""


@pytest.fixture(scope="module")
def _plane():
    if problem := machine.obstacle():
        (pytest.fail if os.getenv("CI") else pytest.skip)(problem)
    machine.install("24.11")
    Cluster("test-pod").destroy()
    cluster = Cluster("test-pod")
    try:
        cluster.kubernetes.start()
        yield cluster
    finally:
        cluster.down()


@pytest.fixture
def plane(_plane):
    yield _plane
    for name in _plane.pods:
        _plane.daemons.stop(name, signal.SIGKILL)


def test_the_container_has_only_what_the_deployment_and_the_image_give_it(plane):
    name = {"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}
    plane.kubernetes.install_chart(VALUES | {"env": [name]})
    image = replace(images.from_installed(PROGRAM), entrypoint=[sys.executable, "-c", LOOK_AROUND])
    seen = json.loads(run(*plane.pods["operator"].create(image)))

    env = dict(setting.split("=", 1) for setting in seen["env"])
    assert env.pop("PATH").startswith("/opt/slurmtune/bin:")
    assert env == {
        "HOME": "/",
        "HOSTNAME": "operator",
        "KUBERNETES_SERVICE_HOST": "127.0.0.1",
        "KUBERNETES_SERVICE_PORT": str(plane.ports["apiserver"]),
        "POD": "operator",
        "PYTHONUNBUFFERED": "1",
    }
    assert seen["ids"] == [65532, 65532] and 65532 not in seen["named"]
    assert "NoNewPrivs:\t1" in seen["status"] and set(re.findall(r"Cap\w+:\t(\w+)", seen["status"])) == {"0" * 16}
    assert (sorted(seen["writable"]), seen["account"]) == (["/proc", "/tmp"], ["ca.crt", "namespace", "token"])


def test_a_user_with_no_name_leads_and_a_standby_is_ready_to_take_over(plane):
    plane.kubernetes.install_chart(VALUES)
    plane.start_operator()
    assert wait_until(plane.leader) == "operator"
    plane.start_operator(name="operator-2")
    plane.daemons.stop("operator")
    assert wait_until(plane.leader) == "operator-2"
    with pytest.raises(ClusterError, match="liveness probe"):
        plane.pods["operator"].check_liveness()


@pytest.mark.extended
def test_without_its_rights_it_says_so_is_not_ready_and_can_be_stopped(plane, tmp_path):
    plane.kubernetes.install_chart(VALUES | {"rbac": {"create": False}})
    pod, log = plane.pods["operator"], tmp_path / "log"
    # As the first process of its namespace, to which Linux delivers only the signals that it handles.
    command = ["unshare", "--pid", "--kill-child", *pod.create(images.from_installed(PROGRAM))]
    with log.open("w") as output, subprocess.Popen(command, stderr=output) as parent:
        try:
            wait_until(lambda: "is forbidden" in log.read_text(), what=log.read_text)
            with pytest.raises(ClusterError, match="readiness probe"):
                pod.probe("readiness")
            os.kill(int(run("ps", "--ppid", parent.pid, "--format=pid=")), signal.SIGTERM)
            assert parent.wait(60) == 0
        finally:
            parent.kill()


@pytest.mark.extended
def test_outside_a_cluster_it_follows_kubeconfig(plane):
    plane.kubernetes.install_chart(VALUES)
    plane.kubernetes.admit_operator()
    plane.daemons.start("operator", [PROGRAM], env={"KUBECONFIG": str(plane.kubernetes.operator_kubeconfig)})
    holder = ["get", "leases", "--namespace=slurmtune", "--output=jsonpath={..holderIdentity}"]
    assert wait_until(lambda: plane.kubectl(*holder).endswith(f"-{plane.daemons.pid('operator')}"))
