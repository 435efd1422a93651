"""Maps the status of a profile, and of doctor's test run, to doctor's checks."""

from slurmtune_api.checks import failed, ok
from slurmtune_api.profile import SlurmProfile
from slurmtune_api.results import Check
from slurmtune_api.run import FineTuneRun
from slurmtune_api.status import Note
from slurmtune_operator.run.site import Site

_SLURM_CHECKS = ("operator", "url", "token", "user", "account", "partition")
_NODE_CHECKS = ("storage", "caches", "sudo", "runtime", "hub", "gpus", "compiler", "all-reduce", "network")
CHECKS = (*_SLURM_CHECKS, *_NODE_CHECKS, "access")
# Nobody but the user can start a job there, so their rights are no risk.
LOGIN_NODE_CHECKS = ("slurm", "controller", "account", "partition", *(one for one in _NODE_CHECKS if one != "sudo"))
_NO_OPERATOR = "No operator has looked at it. See kubectl logs -n slurmtune deployment/slurmtune, and what it watches."
_NO_PASS = "No pass has looked at the test run. The lines above say why."
_STAND_INS = {"url": "slurm", "token": "slurm", "user": "account"}
_BY_REASON = {
    "SlurmUnreachable": "url",
    "NoTenants": "user",
    "NamespaceNotAllowed": "user",
    "SlurmTokenRejected": "user",  # the profile's first user got through
    "SubmitLimit": "account",
    "TenantLimit": "account",
    "StorageNotWritable": "storage",
    "DiskFull": "storage",
    "FilesMissing": "storage",
    "SourceFileNotFound": "runtime",
    **dict.fromkeys(("NoGpu", "DriverTooOld", "GpuNotSupported"), "gpus"),  # another node's may have passed
    "RendezvousFailed": "all-reduce",
}
_URL_ADVICE = (
    " On Soperator, set slurmNodes.rest.enabled and slurmNodes.accounting.enabled, and check the cluster's name."
)


def of_profile(profile: SlurmProfile) -> dict[str, Check]:
    status = profile.status
    if status.observed_generation != profile.metadata.generation:
        return {"operator": failed(_NO_OPERATOR)}
    ready, checks = status.conditions[0], {"operator": ok("running")}
    if ready.status == "True":
        url = ok(f"Slurm {status.slurm_version}, API {status.api_version}")
        return checks | {"url": url, "token": ok(ready.message)}
    name = {"SlurmUnreachable": "url", "NoTenants": "user"}.get(ready.reason, "token")
    return checks | {name: failed(ready.message + (_URL_ADVICE if name == "url" else ""))}


def on_a_login_node(checks: dict[str, Check]) -> dict[str, Check]:
    """Moves a failure to the check that stands for it there."""
    moved = {new: checks[old] for old, new in _STAND_INS.items() if old in checks and not checks[old].passed}
    return checks | moved | ({"controller": failed(_NO_PASS)} if "operator" in checks else {})


def of_run(run: FineTuneRun, site: Site | Note) -> dict[str, Check]:
    status, checks = run.status, dict[str, Check]()
    if status.jobs and isinstance(site, Site):
        checks["user"] = ok(site.tenant.user)
        checks["account"] = ok(site.tenant.account or "the user's default")
        checks["partition"] = ok(", ".join(site.profile.scheduling.partitions) or "the cluster's default")
    checks |= status.checks or {}
    if status.state == "Succeeded":
        return checks
    if not status.state:
        return {"operator": failed(_NO_OPERATOR)}
    name = _failed_check(run)
    advice = " On a cluster of one node, use --nodes 1." if name == "gpus" and status.reason == "JobRejected" else ""
    waited = "" if status.state in ("Failed", "Pending") else "Gave up waiting; raise --timeout. "
    log = f" The log is {status.log_path}." if status.failure else ""
    return checks | {name: failed(f"{waited}{status.message}{advice}{log}")}


def _failed_check(run: FineTuneRun) -> str:
    status, reached = run.status, run.status.checks or {}
    if name := _BY_REASON.get(status.reason or ""):
        return name
    if status.reason == "JobRejected" and "account" in str(status.message):
        return "account"
    if "gpus" in reached:
        return "all-reduce"
    if "runtime" in reached or "resources.gpus" in str(status.message):
        return "gpus"
    has_started = any(job.start_time for job in status.jobs)
    return "runtime" if has_started or str(status.reason).startswith("Secret") else "partition"
