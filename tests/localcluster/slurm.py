"""Slurm with accounting, slurmrestd, and two nodes whose GPUs are make-believe."""

import os
import re
import secrets
import socket
from contextlib import suppress
from itertools import product
from pathlib import Path
from string import Template

from localcluster.daemons import wait_until
from localcluster.machine import JOB_USER, OTHER_USER, REST_USER, ClusterError, host_address, run, slurm_home

NODES = ["node1", "node2"]
DAEMONS = ["slurmrestd", "slurmrestd-bare", *NODES, "slurmctld", "slurmdbd", "mariadb", "munged", "network"]
_ACCOUNTING = [
    ("cluster", "local"),
    ("qos", "low", "Priority=1"),
    ("qos", "high", "Priority=100", "Preempt=low"),
    ("qos", "capped", "MaxWall=60"),
    ("qos", "strict", "MaxWall=60", "Flags=DenyOnLimit"),
    ("account", "tuning"),
    ("user", JOB_USER, "Account=tuning", "QOS=normal,low,high,capped,strict", "DefaultQOS=normal"),
    ("account", "guests"),
    ("user", OTHER_USER, "Account=guests", "QOS=normal,low", "DefaultQOS=normal"),
]


class Slurm:
    def __init__(self, folder, ports, daemons, release, accounting=True):
        self.folder, self._ports, self._daemons = folder / "slurm", ports, daemons
        self._home, self.accounting = slurm_home(release), accounting
        self.bin = self._home / "bin"
        self.conf, self.jwt_key = self.folder / "slurm.conf", self.folder / "jwt.key"
        self.url = f"http://127.0.0.1:{ports['slurmrestd']}"
        self.url_without_accounting = f"http://127.0.0.1:{ports['slurmrestd-bare']}"
        self._environment = {"PATH": f"{self.bin}:/usr/sbin:/usr/bin:/sbin:/bin", "SLURM_CONF": str(self.conf)}

    def cut_off(self):
        """Before `start`, with no accounting: Slurm and its jobs get a network that has only its own loopback."""

        def has_begun():
            return Path(f"/proc/{self._daemons.pid('network')}/comm").read_text() == "sleep\n"

        # With only 127.0.0.1, the C library resolves no name for Slurm.
        setup = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && exec sleep infinity"
        command = ["unshare", "--net", "sh", "-c", setup]
        self._daemons.start("network", command, has_begun)

    @property
    def inside(self):
        """What goes before a command that has to reach Slurm."""
        return ["/usr/bin/nsenter", f"--net=/proc/{pid}/ns/net"] if (pid := self._daemons.pid("network")) else []

    def command(self, name, *arguments, **options):
        return run(*self.inside, self.bin / name, *arguments, env=self._environment, **options)

    def commands_as(self, user=JOB_USER):
        """A folder for PATH, whose commands reach this cluster as that user."""
        folder = self.folder / f"as-{user}"
        folder.mkdir(exist_ok=True)
        become = f"/usr/bin/setpriv --reuid={user} --regid={user} --clear-groups"
        for program in self.bin.glob("s*"):
            (folder / program.name).write_text(f'#!/bin/sh\nSLURM_CONF={self.conf} exec {become} {program} "$@"\n')
            (folder / program.name).chmod(0o755)
        return folder

    def start(self, rest=True):
        if not self.conf.exists():
            self._create()
        files = {"socket": "munge.socket", "key-file": "munge.key", "pid-file": "munge.pid", "seed-file": "munge.seed"}
        munge = [f"--{flag}={self.folder / name}" for flag, name in files.items()]
        self._launch("munged", ["munged", "--foreground", "--force", *munge], (self.folder / "munge.socket").exists)
        if self.accounting:
            self._start_accounting()
        self._launch("slurmctld", ["slurmctld", "-D"], lambda: self.command("scontrol", "ping"))
        for node in NODES:
            self._launch(node, ["slurmd", "-D", "-N", node, "-d", self.bin / "slurmstepd"])
        wait_until(self._nodes_respond, 90, "the nodes to register")
        if self.accounting:  # it learns that there are GPUs only from the controller
            self.command("sacctmgr", "--immediate", "modify", "qos", "capped", "set", "MaxTRESPerUser=gres/gpu=2")
        if rest:
            self._start_rest("slurmrestd")
            self._start_rest("slurmrestd-bare", "-s", "slurmctld")

    def cancel_jobs(self):
        """Before the daemons stop, since a job's processes would outlive them."""
        if self._daemons.pid("slurmctld"):
            with suppress(ClusterError, TimeoutError):
                for how, user in product((["--signal=KILL", "--full"], []), (JOB_USER, OTHER_USER)):
                    self.command("scancel", "--quiet", *how, f"--user={user}")
                wait_until(lambda: not self.command("squeue", "--noheader"), 70)

    def configure(self, min_job_age=3600):
        values = {name.replace("-", "_"): port for name, port in self._ports.items()} | {
            "host": socket.gethostname().partition(".")[0],
            "address": host_address(),
            "folder": self.folder,
            "min_job_age": min_job_age,
        }
        template = Template(Path(__file__).with_name("slurm.conf").read_text())
        settings = template.substitute(values)
        if not self.accounting:
            settings = re.sub(r"(?m)^(Accounting|Priority|Preempt).*\n", "", settings)
        self.conf.write_text(self._common_settings() + settings)

    def _common_settings(self):
        return _settings(
            SlurmUser="root",
            PluginDir=self._home / "plugins",
            AuthInfo=f"socket={self.folder}/munge.socket",
            AuthAltTypes="auth/jwt",
            AuthAltParameters=f"jwt_key={self.jwt_key}",
            CommunicationParameters="NoInAddrAny,NoCtldInAddrAny",
        )

    def _create(self):
        for name in ("controller", "gpus", *NODES):
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        for gpu in range(8):  # Slurm asks only that a GPU's device file exist
            (self.folder / "gpus" / str(gpu)).symlink_to(os.devnull)
        database = _settings(
            DbdHost=socket.gethostname().partition(".")[0],
            DbdPort=self._ports["slurmdbd"],
            PidFile=self.folder / "slurmdbd.pid",
            StorageType="accounting_storage/mysql",
            StorageHost="127.0.0.1",
            StoragePort=self._ports["mariadb"],
            StorageUser="slurm",
            StoragePass=secrets.token_hex(),
        )
        broken = self.folder / "fail-next-prolog"
        for name, mode, content in [
            ("munge.key", 0o600, secrets.token_hex()),
            ("jwt.key", 0o600, secrets.token_hex(16)),
            ("slurmdbd.conf", 0o600, self._common_settings() + database),
            ("gres.conf", 0o644, f"Name=gpu File={self.folder}/gpus/[0-7]\n"),
            ("cgroup.conf", 0o644, "CgroupPlugin=disabled\n"),
            ("prolog", 0o755, f"#!/bin/sh\n! /bin/rm {broken} 2>/dev/null\n"),
            ("mail", 0o755, f'#!/bin/sh\necho "$@" >>{self.folder}/mail.log\n'),
        ]:
            (self.folder / name).touch(mode)
            (self.folder / name).write_text(content)
        self.configure()

    def _start_accounting(self):
        data, local_socket = self.folder / "database", f"--socket={self.folder}/mariadb.socket"
        server = ["--no-defaults", "--user=root", f"--datadir={data}", "--innodb-log-file-size=8M"]
        # A server that starts deletes every temporary table in its tmpdir, another cluster's too.
        server.append(f"--tmpdir={self.folder}")
        if not data.exists():
            run("mariadb-install-db", *server, "--skip-test-db", "--skip-name-resolve", env=self._environment)
        password = (self.folder / "slurmdbd.conf").read_text().rpartition("StoragePass=")[2].strip()
        grant = f"GRANT ALL ON slurm_acct_db.* TO slurm@'127.0.0.1' IDENTIFIED BY '{password}'; SELECT 1"
        listen = ["--bind-address=127.0.0.1", f"--port={self._ports['mariadb']}", "--skip-name-resolve"]
        self._launch(
            "mariadb",
            ["mariadbd", *server, local_socket, *listen],
            lambda: run("mariadb", "--no-defaults", local_socket, input=grant),
        )
        self._launch("slurmdbd", ["slurmdbd", "-D"], lambda: self.command("sacctmgr", "show", "cluster"))
        for kind, name, *settings in _ACCOUNTING:
            if not self.command("sacctmgr", "--noheader", "show", kind, name):
                self.command("sacctmgr", "--immediate", "add", kind, name, *settings)

    def _start_rest(self, name, *options):
        def listens():
            socket.create_connection(("127.0.0.1", self._ports[name]), 1).close()
            return True

        # It refuses to run as root. SLURM_JWT=daemon makes it pass on each caller's own token.
        command = ["slurmrestd", "-a", "rest_auth/jwt", *options, f"127.0.0.1:{self._ports[name]}"]
        identity = {"user": REST_USER, "group": REST_USER, "extra_groups": []}
        self._daemons.start(name, command, listens, env=self._environment | {"SLURM_JWT": "daemon"}, **identity)

    def _launch(self, name, command, ready=lambda: True):
        self._daemons.start(name, [*self.inside, *command], ready, env=self._environment)

    def _nodes_respond(self):
        states = self.command("sinfo", "--noheader", "--Node", "--partition=main", "--format=%t").split()
        return not any(state.endswith("*") or state.startswith("unk") for state in states)


def _settings(**values):
    return "".join(f"{name}={value}\n" for name, value in values.items())
