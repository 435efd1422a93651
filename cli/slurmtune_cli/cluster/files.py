"""The cluster's files, through ssh or kubectl exec, as the profile's `access` says."""

import json
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from slurmtune_api.kinds import Workload
from slurmtune_api.status import Note
from slurmtune_api.tenancy import PodAccess
from slurmtune_cli.cluster.kubectl import CommandError, Kubectl
from slurmtune_operator.run.site import Site
from slurmtune_trainer.core.errors import InputError


def site_of(kubectl: Kubectl, profile: str) -> Site:
    site = Site.named(kubectl.namespace, "any", profile, kubectl.profile(profile))
    if isinstance(site, Note):
        raise InputError(site.reason, site.message)
    return site


def _pod_name(kubectl: Kubectl, pod: PodAccess) -> str:
    if not pod.selector:
        return str(pod.name)
    selector = ",".join(f"{key}={value}" for key, value in pod.selector.items())
    try:
        listed = kubectl("get", "pods", f"--namespace={pod.namespace}", f"--selector={selector}", "--output=json")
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


class Files:
    def __init__(self, kubectl: Kubectl, site: Site) -> None:
        if not (access := site.access):
            raise CommandError("the profile has no access, so its files are out of reach. Ask its admin to set one")
        self._host = access.ssh and access.ssh.replace("{user}", site.tenant.user)
        self._route = f"ssh {self._host}"
        self._exec: list[str] = []
        if pod := access.pod:
            name = _pod_name(kubectl, pod)
            self._route = f"the Pod {pod.namespace}/{name}"
            self._exec = [*kubectl.command, "exec", "--stdin", f"--namespace={pod.namespace}", name]
            self._exec += [*([f"--container={pod.container}"] if pod.container else []), "--"]
            self._exec += ["chroot", f"--userspec={site.tenant.user}", pod.root] if pod.root else []

    @classmethod
    def of(cls, kubectl: Kubectl, run: Workload) -> "Files":
        return cls(kubectl, site_of(kubectl, run.spec.profile))

    def command(self, script: str, *arguments: str) -> list[str]:
        """Scripts are constants. Paths reach them as $1 and so on, never as text to be run."""
        shell = ["sh", "-c", script, "slurmtune", *arguments]
        if self._host:
            return ["ssh", "-T", "-o", "ConnectTimeout=20", "--", self._host, shlex.join(shell)]
        return [*self._exec, *shell]

    def output(self, script: str, *arguments: str) -> bytes:
        with self.open(script, *arguments) as (_, output):
            return output.read()

    def is_folder(self, path: str) -> bool:
        return self.output('[ ! -d "$1" ] || echo there', path).strip().endswith(b"there")

    @contextmanager
    def open(self, script: str, *arguments: str, writes: bool = False) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
        """The script's input and output. If it fails, that is the cause of whatever went wrong with them."""
        with tempfile.TemporaryFile() as errors, self.start(script, *arguments, errors=errors) as process:
            assert process.stdin and process.stdout
            try:
                if not writes:
                    process.stdin.close()
                yield process.stdin, process.stdout
                process.stdin.close()
                process.stdout.read()
                process.wait()
            finally:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(2)
                code = process.poll()
                process.kill()
                with suppress(BrokenPipeError):
                    process.stdin.close()
                if code and code > 0:
                    errors.seek(0)
                    stderr = errors.read().decode(errors="replace").strip().splitlines()
                    lines = [line for line in stderr if not line.startswith(("command terminated", "Warning: "))]
                    raise CommandError(f"through {self._route}: {lines[0] if lines else f'exit status {code}'}")

    def start(self, script: str, *arguments: str, errors: IO[bytes] | int) -> subprocess.Popen[bytes]:
        command, pipe = self.command(script, *arguments), subprocess.PIPE
        try:
            return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors)
        except FileNotFoundError:
            raise CommandError(f"this needs {command[0]} on PATH") from None


class LocalFiles(Files):
    """This machine's own."""

    def __init__(self) -> None:
        self._host, self._route, self._exec = None, "this machine's shell", []
