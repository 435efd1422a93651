"""An unprivileged user on the local Slurm, with no Kubernetes: they install the wheel, and type commands."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from ruamel.yaml import YAML

from localcluster import machine
from localcluster.daemons import wait_until
from localcluster.machine import JOB_USER
from support.commands import Done

_FOR_PIP = ("PIP_", "SSL_CERT_", "REQUESTS_CA_BUNDLE", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


class LoginNode:
    def __init__(self, cluster):
        self.cluster, self.home, self.slurm = cluster, cluster.storage / "home", cluster.slurm.command
        self.root, self.profile = self.home / "runs", self.home / ".config/slurmtune/profile.yaml"
        self.environment = {key: value for key, value in os.environ.items() if key.upper().startswith(_FOR_PIP)} | {
            "HOME": str(self.home),
            "PATH": f"{self.home}/env/bin:{cluster.slurm.bin}:/usr/bin:/bin",
            "SLURM_CONF": str(cluster.slurm.conf),
            "LOGIN": str(self.home),  # marks the processes of this login
        }

    def install(self):
        """With no extra."""
        self.home.mkdir()
        shutil.chown(self.home, JOB_USER, JOB_USER)
        machine.run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", self.home, machine.PROJECT)
        for command in (["python3", "-m", "venv", "env"], ["pip", "install", *self.home.glob("*.whl")]):
            assert (done := self.shell(*command)).code == 0, done.err

    def init(self):
        """The nodes' GPUs are not real, and the jobs' Python is there already."""
        assert (done := self("init", "--root", self.root)).code == 0, done.err
        profile = YAML(typ="safe").load(self.profile)
        profile["spec"]["runtime"] = {"python": str(machine.JOBS_PYTHON)}
        profile["spec"]["gpus"]["emulated"] = True
        profile["spec"]["resources"] = {"cpusPerGpu": 2}
        profile["spec"].setdefault("env", []).append({"name": "GLOO_SOCKET_IFNAME", "value": "lo"})
        self.profile.write_text(json.dumps(profile))

    def shell(self, *command, **variables):
        identity = {"user": JOB_USER, "group": JOB_USER, "extra_groups": [], "env": self.environment | variables}
        options = {"cwd": self.home, "stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 800}
        done = subprocess.run(list(map(str, command)), **identity, **options)
        return Done(done.returncode, done.stdout, done.stderr)

    def __call__(self, *arguments, **variables):
        done = self.shell("slurmtune", *arguments, **variables)
        assert "Traceback" not in done.err and "kubectl" not in done.out + done.err, done.out + done.err
        return done

    def write(self, name, *documents):
        (self.home / name).write_text("\n---\n".join(map(json.dumps, documents)))
        return name

    def statuses(self):
        """Read from the store's files, since a command would make a pass."""
        markers = self.root.glob(".slurmtune-*/finetune*/default/*/current/*")
        stored = [json.loads((one.parents[1] / f"{one.name}.json").read_text())["object"] for one in markers]
        return {one["metadata"]["name"]: one["status"] for one in stored}

    def queue(self):
        return self.slurm("squeue", "--noheader", "--all", "--format=%i %j %T").splitlines()

    def wait_for_an_empty_queue(self, seconds=600):
        wait_until(lambda: not self.queue(), seconds, lambda: f"the queue to empty: {self.queue()}")

    def processes(self):
        """Those that a command of this login has left behind. All nodes are one machine, so jobs are told apart."""
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                variables = path.read_bytes()
                if f"LOGIN={self.home}\0".encode() in variables and b"SLURM_JOB_ID=" not in variables:
                    found.append(path.with_name("cmdline").read_text())
        return found
