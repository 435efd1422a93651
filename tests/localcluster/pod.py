"""The kubelet's part: starts a Pod of the chart's Deployment as a process, and asks its probes."""

import json
import shutil
import time
from contextlib import closing, suppress
from functools import reduce
from http.client import HTTPConnection
from operator import getitem

from localcluster.daemons import wait_until
from localcluster.machine import ClusterError
from localcluster.sandbox import sandboxed

NAMESPACE = "slurmtune"
# Pods share this machine's network, so each replica listens on a loopback address of its own.
REPLICAS = {"operator": "127.0.0.1", "operator-2": "127.0.0.2"}


class OperatorPod:
    def __init__(self, cluster, name):
        self._kubernetes, self._daemons, self._ports = cluster.kubernetes, cluster.daemons, cluster.ports
        self._name, self._address, self.folder = name, REPLICAS[name], cluster.folder / "pods" / name

    def start(self, image, options=(), api_port=None):
        """Returns once it is ready. `options` follow the chart's own arguments."""
        command = [] if self._daemons.pid(self._name) else self.create(image, options, api_port)
        self._daemons.start(self._name, command, lambda: self.probe("startup") and self.probe("readiness"))
        self.check_liveness()

    def check_liveness(self):
        """Raises ClusterError where the kubelet would restart the container."""
        probe = self._probe_spec("liveness")
        for _ in range(probe["failureThreshold"] - 1):
            with suppress(ClusterError):
                return self.probe("liveness")
            if self._daemons.pid(self._name):
                time.sleep(probe["periodSeconds"])
        return self.probe("liveness")

    def probe(self, kind):
        """Raises ClusterError where the kubelet would count a failure."""
        probe = self._probe_spec(kind)
        path, port = probe["httpGet"]["path"], self._ports[probe["httpGet"]["port"]]
        try:
            with closing(HTTPConnection(self._address, port, timeout=probe["timeoutSeconds"])) as server:
                server.request("GET", path)
                answer = server.getresponse().status
        except OSError as error:
            answer = error
        if answer not in range(200, 400):
            raise ClusterError(f"The {kind} probe of {self._name} got {answer}. See {self._daemons.log(self._name)}.")
        return True

    def create(self, image, options=(), api_port=None):
        """Writes the Pod's files, and returns the command that starts its container."""
        pod = self._admit()
        (container,) = pod["spec"]["containers"]
        shutil.rmtree(self.folder, ignore_errors=True)
        (self.folder / "root").mkdir(parents=True)
        self.folder.chmod(0o700)  # it holds the token
        (self.folder / "pod.json").write_text(json.dumps(pod))
        (self.folder / "hosts").write_text(f"127.0.0.1 localhost\n{self._address} {self._name}\n")
        volumes = {volume["name"]: self._volume(volume, pod) for volume in pod["spec"]["volumes"]}
        mounts = {"/": self.folder / "root"} | image.mounts | {"/etc/hosts": self.folder / "hosts"}
        mounts |= {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}

        env = {"HOME": "/", "HOSTNAME": self._name} | image.env  # HOME is / for a user with no passwd entry
        env |= {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": api_port or self._ports["apiserver"]}
        for one in container.get("env", []):
            env[one["name"]] = _field(pod, one["valueFrom"]) if "valueFrom" in one else one.get("value", "")
        arguments = [self._on_loopback(argument, container["ports"]) for argument in container["args"]]
        security = pod["spec"]["securityContext"] | container["securityContext"]
        return sandboxed(
            [*container.get("command", image.entrypoint), *arguments, *options],
            env=env,
            mounts=mounts,
            writable=[mount["mountPath"] for mount in container["volumeMounts"] if not mount.get("readOnly")],
            user=security["runAsUser"],
            group=security["runAsGroup"],
            hostname=self._name,
        )

    def _probe_spec(self, kind):
        return json.loads((self.folder / "pod.json").read_text())["spec"]["containers"][0][f"{kind}Probe"]

    def _admit(self):
        """The API server fills in the defaults, and adds the service account's volume."""
        template = self._kubernetes.get(f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments/slurmtune")["spec"][
            "template"
        ]
        metadata = template["metadata"] | {"name": self._name, "namespace": NAMESPACE}
        pod = json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]})
        admitted = self._kubernetes.kubectl("create", "--dry-run=server", "--output=json", "--filename=-", input=pod)
        return json.loads(admitted) | {"status": {"podIP": self._address}}

    def _volume(self, volume, pod):
        (folder := self.folder / "volumes" / volume["name"]).mkdir(parents=True)
        if "emptyDir" in volume:
            folder.chmod(0o777)
        elif "projected" in volume:
            for source in volume["projected"]["sources"]:
                for name, text in self._project(source, pod).items():
                    (folder / name).write_text(text)
        else:
            raise ClusterError(f"The local cluster has only emptyDir and projected volumes, not {volume}.")
        return folder

    def _project(self, source, pod):
        match source:
            case {"serviceAccountToken": {"path": path}}:
                account = [pod["spec"]["serviceAccountName"], f"--namespace={NAMESPACE}"]
                # For a year, since nothing here renews it.
                return {path: self._kubernetes.kubectl("create", "token", *account, "--duration=8760h").strip()}
            case {"configMap": {"name": name, "items": items}}:
                path = f"/api/v1/namespaces/{NAMESPACE}/configmaps/{name}"
                data = wait_until(lambda: self._kubernetes.get(path).get("data"), what=f"the ConfigMap {name}")
                return {item["path"]: data[item["key"]] for item in items}
            case {"downwardAPI": {"items": items}}:
                return {item["path"]: _field(pod, item) for item in items}
        raise ClusterError(f"The local cluster cannot project {source}.")

    def _on_loopback(self, argument, ports):
        for port in ports:
            argument = argument.replace(
                f"0.0.0.0:{port['containerPort']}", f"{self._address}:{self._ports[port['name']]}"
            )
        if "0.0.0.0" in argument:
            raise ClusterError(f"{argument} names none of the container's ports.")
        return argument


def _field(pod, source):
    if "fieldRef" not in source:
        raise ClusterError(f"The local cluster resolves only fieldRef, not {source}.")
    return reduce(getitem, source["fieldRef"]["fieldPath"].split("."), pod)
