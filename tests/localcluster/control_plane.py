"""etcd, the API server and the controller manager. There is no kubelet: pod.py stands in for one."""

import json
import os
import secrets
import ssl
from contextlib import closing
from http.client import HTTPSConnection

from localcluster.machine import KUBERNETES_BIN, PROJECT, run

DAEMONS = ["kube-controller-manager", "kube-apiserver", "etcd"]


class ControlPlane:
    def __init__(self, folder, ports, daemons):
        self._folder, self._ports, self._daemons = folder / "kubernetes", ports, daemons
        self.kubeconfig = self._folder / "kubeconfig"
        self.operator_kubeconfig = self._folder / "operator-kubeconfig"
        self.certificate, self.key = self._folder / "server.crt", self._folder / "server.key"
        self._url = f"https://127.0.0.1:{ports['apiserver']}"

    def kubectl(self, *arguments, **options):
        return run(KUBERNETES_BIN / "kubectl", f"--kubeconfig={self.kubeconfig}", *arguments, **options)

    def helm(self, *arguments, values=None):
        given = [] if values is None else ["--values=-"]
        command = [KUBERNETES_BIN / "helm", f"--kubeconfig={self.kubeconfig}", *arguments, *given]
        return run(*command, input=json.dumps(values), env={"HOME": str(self._folder)})

    def install_chart(self, values=None, *options, chart=PROJECT / "charts/slurmtune"):
        place = ["--namespace=slurmtune", "--create-namespace"]
        return self.helm("upgrade", "--install", "slurmtune", chart, *place, *options, values=values or {})

    def get(self, path):
        """For polling, since starting kubectl twice a second would take much of a core."""
        token = json.loads(self.kubeconfig.read_text())["users"][0]["user"]["token"]
        context = ssl.create_default_context(cafile=self.certificate)
        with closing(HTTPSConnection("127.0.0.1", self._ports["apiserver"], context=context, timeout=60)) as server:
            server.request("GET", path, headers={"Authorization": f"Bearer {token}"})
            return json.load(server.getresponse())

    def start(self):
        if not self.kubeconfig.exists():
            self._make_credentials()
        clients, peers = (f"http://127.0.0.1:{self._ports[name]}" for name in ("etcd", "etcd-peers"))
        self._launch(
            "etcd",
            lambda: True,
            data_dir=self._folder / "etcd",
            listen_client_urls=clients,
            advertise_client_urls=clients,
            listen_peer_urls=peers,
            initial_advertise_peer_urls=peers,
            unsafe_no_fsync="true",
            initial_cluster=f"default={peers}",
        )
        self._launch(
            "kube-apiserver",
            lambda: self.kubectl("get", "--raw=/readyz"),
            etcd_servers=clients,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=self._ports["apiserver"],
            endpoint_reconciler_type="none",  # it would refuse a loopback address
            service_cluster_ip_range="10.96.0.0/24",
            tls_cert_file=self.certificate,
            tls_private_key_file=self.key,
            authorization_mode="RBAC",
            token_auth_file=self._folder / "tokens.csv",
            service_account_issuer=self._url,
            service_account_key_file=self.key,
            service_account_signing_key_file=self.key,
        )
        self._launch(
            "kube-controller-manager",
            lambda: self.kubectl("get", "serviceaccount", "default"),
            kubeconfig=self.kubeconfig,
            secure_port=0,
            leader_elect="false",
            root_ca_file=self.certificate,
            service_account_private_key_file=self.key,
        )

    def _launch(self, name, ready, **flags):
        arguments = [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()]
        # Go's collector would take a good part of the few cores.
        self._daemons.start(name, [KUBERNETES_BIN / name, *arguments], ready, env=os.environ | {"GOGC": "400"})

    def _make_credentials(self):
        self._folder.mkdir(mode=0o700, exist_ok=True)
        subject = ["-subj", "/CN=slurmtune-local", "-addext", "subjectAltName=IP:127.0.0.1"]
        files = ["-keyout", self.key, "-out", self.certificate]
        run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-noenc", "-days", "3650", *subject, *files)
        token = secrets.token_hex()
        (self._folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        self.kubeconfig.write_text(json.dumps(self._config(token)))
        self.kubeconfig.chmod(0o600)

    def admit_operator(self):
        """For an operator outside the cluster: a kubeconfig with only the rights that the chart gives it."""
        token = self.kubectl("create", "token", "slurmtune", "--namespace=slurmtune", "--duration=8760h").strip()
        self.operator_kubeconfig.write_text(json.dumps(self._config(token, "slurmtune")))

    def _config(self, token, namespace="default"):
        cluster = {"server": self._url, "certificate-authority": str(self.certificate)}
        return {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "local", "cluster": cluster}],
            "users": [{"name": "user", "user": {"token": token}}],
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": "user", "namespace": namespace}}],
            "current-context": "local",
        }
