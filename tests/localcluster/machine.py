"""What the local cluster needs from this machine, and what it installs there."""

import fcntl
import hashlib
import ipaddress
import os
import platform
import pwd
import shutil
import socket
import stat
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
# Not in the checkout: jobs run as another user, who may be unable to enter it.
HOME = Path(os.getenv("SLURMTUNE_LOCAL", "/opt/slurmtune-local"))
KUBERNETES_BIN = HOME / "kubernetes/bin"
APPTAINER_BIN = HOME / "apptainer/bin"
TOOLS = HOME / "tools"
JOBS_PYTHON = HOME / "jobs-env/bin/python"
JOB_USER = "slurmtune-job"
OTHER_USER = "slurmtune.other@corp.example"  # named as a directory names its users
REST_USER = "slurmtune-rest"
# Debian 12's own Slurm predates the API that slurmtune speaks, so newer suites supply it.
SUITES = {"24.11": "trixie", "26.05": "forky"}

_HOST_PACKAGES = [
    "mariadb-server-core",
    "mariadb-client-core",
    "patchelf",
    "openssl",
    "python3-venv",
    "openssh-client",
    "libwrap0",
]
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_SLURM_PACKAGES = ["slurmctld", "slurmd", "slurmdbd", "slurmrestd", "slurm-client", "munge"]
_SLURM_PLUGINS = ["slurm-wlm-jwt-plugin", "slurm-wlm-mysql-plugin"]
_SLURM_DAEMONS = ["munged", "slurmctld-wlm", "slurmd-wlm", "slurmstepd-wlm", "slurmdbd", "slurmrestd"]
_SLURM_COMMANDS = ["sacct", "sacctmgr", "sbatch", "scancel", "scontrol", "sdiag", "sinfo", "squeue", "srun"]


class ClusterError(Exception):
    pass


def run(*command, **options):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    if done.returncode:
        raise ClusterError(f"{' '.join(map(str, command))[:200]} failed:\n{(done.stdout + done.stderr)[-3000:]}")
    return done.stdout


def host_address():
    """Slurm's daemons listen on whatever the host's name resolves to."""
    try:
        return socket.gethostbyname(socket.gethostname())
    except OSError:
        return None


def obstacle():
    """One message with all that keeps the cluster from starting here, or None."""
    is_debian = sys.platform == "linux" and Path("/etc/debian_version").exists()
    needs = {
        "Debian 12 or later": is_debian and platform.freedesktop_os_release()["ID"] == "debian",
        "root, with the right to mount (CAP_SYS_ADMIN, in a container)": os.geteuid() == 0 and _can_mount(),
        "a checkout that other users can read": (PROJECT / "pyproject.toml").stat().st_mode & stat.S_IROTH,
        "micromamba on PATH": KUBERNETES_BIN.exists() or shutil.which("micromamba"),
        "a host name that resolves to loopback": ipaddress.ip_address(host_address() or "0.0.0.0").is_loopback,
    }
    missing = [need for need, met in needs.items() if not met]
    return f"The local cluster cannot start here. It needs {', and '.join(missing)}." if missing else None


def _can_mount():
    with suppress(ClusterError, OSError):
        run("unshare", "--mount", "--uts", "true")
        return True
    return False


def slurm_home(release):
    return HOME / f"slurm-{release}"


@contextmanager
def exclusively():
    os.umask(0o022)  # jobs must be able to read all of it
    HOME.mkdir(parents=True, exist_ok=True)
    with (HOME / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def install(release):
    with exclusively(), ThreadPoolExecutor() as pool:
        locked = hashlib.sha256(
            (PROJECT / "trainer/slurmtune_trainer/launcher/requirements.txt").read_bytes()
        ).hexdigest()
        _once("host", " ".join(_HOST_PACKAGES), _install_host_packages)
        steps = [
            pool.submit(_once, "jobs-env", locked, _install_jobs_python),
            pool.submit(install_kubernetes),
            pool.submit(_once, "tools", "1", _unpack_tools),
            pool.submit(_once, f"slurm-{release}", "1", lambda: _unpack_slurm(release)),
        ]
        for step in steps:
            step.result()
        for user in {JOB_USER, OTHER_USER, REST_USER} - {entry.pw_name for entry in pwd.getpwall()}:
            home = ["--create-home", "--home-dir", HOME / user]
            run("useradd", "--system", "--badname", *home, "--shell", "/usr/sbin/nologin", user)
        run("usermod", "--shell", "/bin/sh", JOB_USER)  # for the cluster's own sshd. It has no password


def _once(name, version, action):
    mark = HOME / f".{name}"
    if not (mark.exists() and mark.read_text() == version):
        print(f"Installing {name} under {HOME}" if name != "host" else f"Installing {version}", file=sys.stderr)
        shutil.rmtree(HOME / name, ignore_errors=True)
        action()
        mark.write_text(version)


def _install_host_packages():
    quiet = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
    run("apt-get", "update")
    run("apt-get", "install", "-y", "--no-install-recommends", *_HOST_PACKAGES, "debian-archive-keyring", env=quiet)


def _install_jobs_python():
    """The trainer's dependencies without slurmtune itself, as on a real cluster: the operator ships that."""
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    wanted = ["pydantic", *project["optional-dependencies"]["trainer"]]
    packages = [package for package in wanted if not package.startswith(("wandb", "mlflow"))]  # no job here uses them
    run("/usr/bin/python3", "-m", "venv", JOBS_PYTHON.parents[1])
    run(JOBS_PYTHON, "-m", "pip", "install", "--constraint", PROJECT / "requirements.lock", *packages)


def install_kubernetes():
    packages = ["kubernetes-server", "kubernetes-client", "kubernetes-helm", "etcd", "actionlint"]
    create = ["micromamba", "create", "--yes", "--prefix", KUBERNETES_BIN.parent, "--channel", "conda-forge"]
    _once("kubernetes", "3", lambda: run(*create, *packages))


def install_apptainer():
    """Only its tests need it."""
    create = ["micromamba", "create", "--yes", "--prefix", APPTAINER_BIN.parent, "--channel", "conda-forge"]
    with exclusively():
        _once("apptainer", "1", lambda: run(*create, "apptainer"))


def _unpack_tools():
    """Not installed, which would start their services."""
    TOOLS.mkdir()
    apart = run("apt-cache", "search", "--names-only", "^promtool$").split()[:1]  # from Debian 13 on
    run("apt-get", "download", "openssh-server", "lua5.1", "prometheus", *apart, cwd=TOOLS)
    for package in TOOLS.glob("*.deb"):
        run("dpkg-deb", "--extract", package, TOOLS)
        package.unlink()


def _unpack_slurm(release):
    """Unpack Slurm with every library that it needs, libc too, and leave the machine's own packages alone."""
    home = slurm_home(release)
    for package in _download(SUITES[release], home / "apt"):
        run("dpkg-deb", "--extract", package, home / "root")
    shutil.rmtree(home / "apt")

    libraries = home / f"root/usr/lib/{platform.machine()}-linux-gnu"
    (home / "plugins").symlink_to(libraries / "slurm-wlm")
    (home / "bin").mkdir()
    search_path = ":".join(str(libraries / folder) for folder in (".", "slurm-wlm", "systemd"))
    loader = next(libraries.glob("ld-linux*"))
    programs = [home / "root/usr/sbin" / name for name in _SLURM_DAEMONS]
    for program in programs + [home / "root/usr/bin" / name for name in _SLURM_COMMANDS]:
        run("patchelf", "--set-interpreter", loader, "--force-rpath", "--set-rpath", search_path, program)
        (home / "bin" / program.name.removesuffix("-wlm")).symlink_to(program)
    # Plugins must inherit that search path, and must use the machine's MariaDB client, which needs no TLS.
    plugins = [path for path in (libraries / "slurm-wlm").rglob("*.so") if not path.is_symlink()]
    run("patchelf", "--remove-rpath", *plugins)
    run("rm", "-r", *libraries.glob("libmariadb*"))


def _download(suite, folder):
    mirrors = run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()
    if not mirrors:
        raise ClusterError("apt knows no Debian mirror. Run apt-get update.")
    for name in ("lists/partial", "archives/partial", "none"):
        (folder / name).mkdir(parents=True)
    (folder / "status").touch()
    (folder / "sources.list").write_text(f"deb [signed-by={_KEYRING}] {mirrors[0]} {suite} main\n")
    places = {
        "Etc::SourceList": "sources.list",
        "Etc::SourceParts": "none",
        "State": ".",
        "State::status": "status",
        "Cache": ".",
    }
    apt = ["apt-get", *(f"-oDir::{setting}={folder / name}" for setting, name in places.items())]
    run(*apt, "update", "--error-on=any")
    run(*apt, "install", "-y", "--download-only", "--no-install-recommends", *_SLURM_PACKAGES, *_SLURM_PLUGINS)
    return sorted((folder / "archives").glob("*.deb"))
