"""A login node: sshd on loopback, run as the jobs' user, and an `ssh` that knows it as the host `login`."""

import shutil
import socket

from localcluster.machine import JOB_USER, TOOLS, run


class Login:
    def __init__(self, folder, ports, daemons):
        self._folder, self._port, self._daemons = folder / "login", ports["sshd"], daemons
        self.bin = self._folder / "bin"

    def start(self):
        folder = self._folder
        if not self.bin.exists():
            self._create()
        settings = {"ListenAddress": f"127.0.0.1:{self._port}", "HostKey": folder / "host", "PidFile": "none"}
        settings |= {"AuthorizedKeysFile": folder / "user.pub", "PasswordAuthentication": "no", "StrictModes": "no"}
        if (session := TOOLS / "usr/lib/openssh/sshd-session").exists():  # apart from sshd since OpenSSH 9.8
            settings |= {"SshdSessionPath": session, "SshdAuthPath": session.with_name("sshd-auth")}
        command = [
            TOOLS / "usr/sbin/sshd",
            "-De",
            "-f/dev/null",
            *(f"-o{key}={value}" for key, value in settings.items()),
        ]
        self._daemons.start("sshd", command, self._listens, user=JOB_USER, group=JOB_USER, extra_groups=[])

    def _listens(self):
        socket.create_connection(("127.0.0.1", self._port), 1).close()
        return True

    def _create(self):
        folder = self._folder
        self.bin.mkdir(parents=True)
        for key in ("host", "user"):
            run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
        shutil.chown(folder / "host", JOB_USER)
        (folder / "known").write_text(f"* {(folder / 'host.pub').read_text()}")
        settings = {"HostName": "127.0.0.1", "Port": self._port, "User": JOB_USER, "IdentityFile": folder / "user"}
        settings |= {"UserKnownHostsFile": folder / "known", "BatchMode": "yes"}
        (folder / "config").write_text("".join(f"{key} {value}\n" for key, value in settings.items()))
        (self.bin / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/config "$@"\n')
        (self.bin / "ssh").chmod(0o755)
