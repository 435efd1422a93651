"""The two halves together, with the chart and the operator."""

import base64
import json
import os
import shutil
import socket
import sys
from pathlib import Path

from localcluster import control_plane, images, machine, slurm
from localcluster.daemons import Daemons
from localcluster.login import Login
from localcluster.pod import REPLICAS, OperatorPod

_PORTS = ["apiserver", "etcd", "etcd-peers", "mariadb", "slurmdbd", "slurmctld", "slurmrestd", "slurmrestd-bare"]
_PORTS += ["sshd", "metrics", "health", "prometheus"]
# What jobs need to reach the Hub and the package index from wherever this machine is.
_NETWORK_VARIABLES = (
    "HF_HUB_",
    "HF_ENDPOINT",
    "SSL_CERT_",
    "REQUESTS_CA_BUNDLE",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
    "PIP_",
)


class Cluster:
    def __init__(self, name, release="24.11", accounting=True):
        self.folder = machine.HOME / "clusters" / name
        self.storage = self.folder / "storage"
        settings_file = self.folder / "settings.json"
        with machine.exclusively():
            self.folder.mkdir(parents=True, exist_ok=True)
            if not settings_file.exists():
                settings_file.write_text(json.dumps({"release": release, "ports": _free_ports(_PORTS + slurm.NODES)}))
        settings = json.loads(settings_file.read_text())
        self.release, self.ports = settings["release"], settings["ports"]
        self.daemons = Daemons(self.folder)
        self.kubernetes = control_plane.ControlPlane(self.folder, self.ports, self.daemons)
        self.slurm = slurm.Slurm(self.folder, self.ports, self.daemons, self.release, accounting)
        self.login = Login(self.folder, self.ports, self.daemons)
        self.path = f"{Path(sys.executable).parent}:{self.login.bin}:{machine.KUBERNETES_BIN}:{self.slurm.bin}"
        self.kubectl = self.kubernetes.kubectl
        self.pods = {name: OperatorPod(self, name) for name in REPLICAS}

    def start_slurm(self, rest=False):
        """Alone, it is a site with no Kubernetes and no slurmrestd."""
        machine.install(self.release)
        self.slurm.start(rest)
        self.storage.mkdir(exist_ok=True)
        shutil.chown(self.storage, machine.JOB_USER, machine.JOB_USER)

    def up(self):
        self.start_slurm(rest=True)
        self.kubernetes.start()
        self.login.start()
        key = {"key": base64.b64encode(self.slurm.jwt_key.read_bytes()).decode()}
        self.apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "slurm-jwt"}, "data": key})
        self.install_chart()
        (self.folder / "env").write_text(
            f"export KUBECONFIG={self.kubernetes.kubeconfig} SLURM_CONF={self.slurm.conf}\n"
            f'export PATH="{self.path}:$PATH"\n'
        )

    def install_chart(self, checkout=machine.PROJECT, **values):
        spec = self.profile()["spec"]
        values |= {"tenants": spec.pop("tenants"), "profile": {"spec": spec}}
        self.kubernetes.install_chart(values, chart=checkout / "charts/slurmtune")

    def start_operator(self, *options, name="operator", program=None, api_port=None):
        """As a Pod of the installed chart. If it already runs, this only asks its probes."""
        image = images.from_installed(program or Path(sys.executable).with_name("slurmtune-operator"))
        self.pods[name].start(image, options, api_port)

    def leader(self):
        """The name of the running replica that holds the Lease, or None."""
        lease = self.kubernetes.get("/apis/coordination.k8s.io/v1/namespaces/slurmtune/leases/slurmtune-operator")
        holder = lease.get("spec", {}).get("holderIdentity")
        return next((name for name in self.pods if holder == f"{name}-{self.daemons.pid(name)}"), None)

    def down(self):
        for record in self.folder.glob("pids/operator*"):
            self.daemons.stop(record.name)
        self.slurm.cancel_jobs()
        for name in ["sshd", "prometheus", *slurm.DAEMONS, *control_plane.DAEMONS]:
            self.daemons.stop(name)

    def destroy(self):
        self.down()
        shutil.rmtree(self.folder)

    def apply(self, *documents):
        return self.kubectl("apply", "--server-side", "-f", "-", input="\n".join(map(json.dumps, documents)))

    def profile(self, name="default", **changes):
        environment = {key: value for key, value in os.environ.items() if key.upper().startswith(_NETWORK_VARIABLES)}
        environment |= {"PATH": f"{self.slurm.bin}:/usr/bin:/bin", "GLOO_SOCKET_IFNAME": "lo"}
        key = {"namespace": "default", "name": "slurm-jwt", "key": "key"}
        spec = {
            "slurm": {"url": self.slurm.url, "jwtKeySecretRef": key},
            "tenants": [{"namespace": "default", "user": machine.JOB_USER}],
            "storage": {"root": f"{self.storage}/runs", "scratch": f"{self.storage}/scratch"},
            "runtime": {"python": str(machine.JOBS_PYTHON)},
            "gpus": {"perNode": 8, "emulated": True, "pricePerHour": 2},
            "resources": {"cpusPerGpu": 2},
            "access": {"ssh": "login"},
            "env": [{"name": key, "value": value} for key, value in environment.items()],
        }
        identity = {"apiVersion": "slurmtune.dev/v1alpha1", "kind": "SlurmProfile", "metadata": {"name": name}}
        return identity | {"spec": spec | changes}


def _free_ports(names):
    """Below the range that Linux hands to outgoing connections, so that they stay free across a restart."""
    settings = [json.loads(path.read_text()) for path in machine.HOME.glob("clusters/*/settings.json")]
    taken = {port for cluster in settings for port in cluster["ports"].values()}
    return dict(
        zip(names, (port for port in range(21000, 32000) if port not in taken and _is_free(port)), strict=False)
    )


def _is_free(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0
