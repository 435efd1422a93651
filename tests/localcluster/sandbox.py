"""The container runtime's part: a mount namespace with a read-only root, and a user with no privileges."""

import shlex
from pathlib import Path

_DEVICES = ["/dev/null", "/dev/zero", "/dev/random", "/dev/urandom"]


def sandboxed(command, *, env, mounts, writable, user, group, hostname):
    """The command that runs `command` with only `mounts` in sight. Each step execs the next, so the pid stays."""
    mounts = mounts | {path: Path(path) for path in [*_DEVICES, "/etc/resolv.conf"] if Path(path).exists()}
    root = mounts.pop("/")
    steps = [["hostname", hostname], ["mount", "--bind", root, root]]
    for path, source in sorted(mounts.items()):  # parents first
        target = _inside(root, path)
        steps += [["mkdir", "-p", target]] if source.is_dir() else [["install", "-D", "/dev/null", target]]
        steps.append(["mount", "--bind", "--rw" if path in writable else "--read-only", source, target])
    steps.append(["mount", "--mkdir", "--types=proc", "proc", root / "proc"])
    steps.append(["mount", "--options=remount,bind,ro", root])
    identity = [f"--reuid={user}", f"--regid={group}", "--clear-groups"]
    setpriv = ["setpriv", *identity, "--no-new-privs", "--inh-caps=-all", "--bounding-set=-all"]
    variables = [f"{name}={value}" for name, value in env.items()]
    steps.append(["exec", "unshare", f"--root={root}", *setpriv, "env", "-i", *variables, *command])
    return ["unshare", "--mount", "--uts", "sh", "-ec", "\n".join(shlex.join(map(str, step)) for step in steps)]


def _inside(root, path):
    """An image's /var/run links to /run, which must not lead to this machine's."""
    found = root
    for part in Path(path).parts[1:]:
        found /= part
        if found.is_symlink():
            found = _inside(root, Path("/", found.parent.relative_to(root), found.readlink()))
    return found
