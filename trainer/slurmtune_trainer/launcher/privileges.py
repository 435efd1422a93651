"""Whether the job's user can become root. The launcher finds out for doctor, since a container would hide it."""

import grp
import os
import subprocess
from contextlib import suppress

VARIABLE = "SLURMTUNE_ROOT_ACCESS"
_ROOT_GROUPS = ("sudo", "wheel", "docker")


def root_access() -> str:
    """How the user can become root, as a phrase that follows their name. Empty if they cannot."""
    if os.getuid() == 0:
        return "is root"
    groups = []
    for name in _ROOT_GROUPS:
        with suppress(KeyError):
            groups += [name] * (grp.getgrnam(name).gr_gid in {os.getgid(), *os.getgroups()})
    if groups:
        return f"is in the group {' and '.join(groups)}"
    with suppress(OSError, subprocess.SubprocessError):
        # This runs nothing as root. It lists the user's rules, and fails if that needs a password.
        listed = subprocess.run(["sudo", "-n", "-l"], capture_output=True, timeout=20, check=True)
        if b"not allowed" not in listed.stdout:
            return "can sudo"
    return ""
