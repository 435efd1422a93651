"""Kubernetes through kubectl, which the user already has, with whatever login it needs."""

import argparse
import json
import subprocess
from base64 import b64decode

from slurmtune_api.base import GROUP, Json
from slurmtune_api.meta import Resource
from slurmtune_api.profile import SlurmProfile
from slurmtune_api.sweep import SWEEP_LABEL
from slurmtune_api.tenancy import PodAccess
from slurmtune_cli.cluster.base import Cluster
from slurmtune_cli.cluster.errors import CommandError, UnreachableError
from slurmtune_cli.cluster.files import Files, SshFiles
from slurmtune_operator.run.site import Site
from slurmtune_trainer.core.errors import InputError

_NO_CONNECTION = ["Unable to connect", "connection refused", "was refused", "no such host", "deadline exceeded"]
_NO_CONNECTION += ["connection reset", "unexpected EOF", "ServiceUnavailable", "TooManyRequests"]


def _last_error(stderr: str) -> str:
    """Log lines may come before it, and its details after."""
    lines = stderr.strip().splitlines()
    starts = [place for place, line in enumerate(lines) if line.startswith(("error: ", "Error from server", "The "))]
    return " ".join(lines[starts[-1] if starts else -1 :])


class Kubectl(Cluster):
    where_profiles_go = "It is the admin's, and kubectl apply takes it."

    def __init__(self, arguments: argparse.Namespace) -> None:
        given = {name: getattr(arguments, name) for name in ("context", "kubeconfig")}
        self.command = ["kubectl", *(f"--{name}={value}" for name, value in given.items() if value)]
        super().__init__(arguments.namespace, self.command[1:])

    def stored(self, kind: type[Resource], name: str) -> Json | None:
        found = self("get", f"{kind.plural()}.{GROUP}", "--ignore-not-found", "--output=json", "--", name)
        return dict(json.loads(found)) if found else None

    def documents(self, kind: type[Resource], sweep: str | None = None) -> list[Json]:
        only = [f"--selector={SWEEP_LABEL}={sweep}"] if sweep else []
        return list(json.loads(self("get", f"{kind.plural()}.{GROUP}", *only, "--output=json"))["items"])

    def apply(self, document: Json, *, dry_run: bool = False) -> None:
        self("apply", *["--dry-run=server"] * dry_run, "--filename=-", text=json.dumps(document, default=str))

    def replace_spec(self, kind: type[Resource], name: str, spec: Json) -> None:
        self._patch(kind, name, "json", [{"op": "replace", "path": "/spec", "value": spec}])

    def edit(self, subject: Resource, changes: Json) -> None:
        self._patch(type(subject), subject.metadata.name, "merge", changes)

    def _patch(self, kind: type[Resource], name: str, how: str, patch: object) -> None:
        # Through a pipe, since other users of this machine can read a command line.
        flags = [f"--type={how}", "--patch-file=/dev/stdin"]
        self("patch", f"{kind.plural()}.{GROUP}", *flags, "--", name, text=json.dumps(patch, default=str))

    def delete(self, kind: type[Resource], name: str) -> None:
        self("delete", f"{kind.plural()}.{GROUP}", "--ignore-not-found", "--wait=false", "--", name)

    def secret(self, name: str, key: str) -> str:
        found = json.loads(self("get", "secret", "--ignore-not-found", "--output=json", "--", name) or "{}")
        if key not in found.get("data", {}):
            raise CommandError(f"there is no Secret {name} with the key {key} in the namespace {self.namespace}")
        return b64decode(found["data"][key]).decode(errors="replace")

    def profile(self, name: str) -> SlurmProfile:
        if not (found := self.get(SlurmProfile, name)):
            raise InputError("ProfileNotFound", f"there is no SlurmProfile {name}. See kubectl get slurmprofiles")
        return found

    def files(self, site: Site) -> Files:
        """Through ssh or kubectl exec, as the profile's `access` says."""
        if not (access := site.access):
            raise CommandError("the profile has no access, so its files are out of reach. Ask its admin to set one")
        if not (pod := access.pod):
            return SshFiles(str(access.ssh).replace("{user}", site.tenant.user))
        name = self._pod_name(pod)
        prefix = [*self.command, "exec", "--stdin", f"--namespace={pod.namespace}", name]
        prefix += [*([f"--container={pod.container}"] if pod.container else []), "--"]
        prefix += ["chroot", f"--userspec={site.tenant.user}", pod.root] if pod.root else []
        return Files(f"the Pod {pod.namespace}/{name}", prefix)

    def reaches_files(self, site: Site) -> bool:
        return bool(site.access)

    def advance(self) -> None:
        """The operator does."""

    def _default_namespace(self) -> str:
        return self._output("config", "view", "--minify", "--output=jsonpath={..namespace}") or "default"

    def _how_to_repair(self, kind: type[Resource], name: str) -> str:
        return f"Correct it with kubectl edit {kind.plural()} {name}, or upgrade this command if the operator is newer"

    def _pod_name(self, pod: PodAccess) -> str:
        if not pod.selector:
            return str(pod.name)
        selector = ",".join(f"{key}={value}" for key, value in pod.selector.items())
        try:
            listed = self("get", "pods", f"--namespace={pod.namespace}", f"--selector={selector}", "--output=json")
        except CommandError as error:
            if pod.name and "Forbidden" in str(error):
                return pod.name
            raise
        for found in json.loads(listed)["items"]:
            conditions = {one["type"]: one["status"] for one in found["status"].get("conditions", [])}
            if conditions.get("Ready") == "True" and "deletionTimestamp" not in found["metadata"]:
                return str(found["metadata"]["name"])
        command = f"kubectl get pods -n {pod.namespace} -l {selector}"
        raise CommandError(f"the profile's access leads to no Pod that is ready. See {command}")

    def __call__(self, *arguments: str, text: str | None = None) -> str:
        return self._output(f"--namespace={self.namespace}", "--request-timeout=30s", *arguments, text=text)

    def _output(self, *arguments: str, text: str | None = None) -> str:
        try:
            done = subprocess.run([*self.command, *arguments], input=text, capture_output=True, encoding="utf-8")
        except FileNotFoundError:
            raise CommandError("this needs kubectl on PATH. On a login node, run slurmtune init first") from None
        if not done.returncode:
            return done.stdout
        error = _last_error(done.stderr) or f"kubectl exited with {done.returncode}"
        if "doesn't have a resource type" in error:
            raise CommandError("slurmtune is not installed on this cluster. Check kubectl's context")
        if "current-context must exist" in error:
            raise CommandError("kubectl has no current context. Set one, or on a login node run slurmtune init first")
        if any(words in error for words in _NO_CONNECTION):
            raise UnreachableError(f"cannot reach Kubernetes: {error.removeprefix('error: ')}")
        raise CommandError(f"kubectl: {error.removeprefix('error: ')}")
