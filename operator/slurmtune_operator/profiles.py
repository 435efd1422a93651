"""A profile's status: whether Slurm accepts its credentials."""

from datetime import datetime

from slurmtune_api.kinds import UNREADABLE
from slurmtune_api.meta import condition
from slurmtune_api.profile import Connection, ProfileStatus, SlurmProfile
from slurmtune_operator.ports import Clusters, Kubernetes
from slurmtune_operator.slurm.protocol import OutageError

_SECONDS_WHILE_READY, _SECONDS_WHILE_NOT = 60, 10


async def check_profile(name: str, kubernetes: Kubernetes, clusters: Clusters, now: datetime) -> float | None:
    """Returns in how many seconds to check again."""
    if not (profile := await kubernetes.get(SlurmProfile, "", name)):
        return None
    status = ProfileStatus(observed_generation=profile.metadata.generation)
    ready, reason, message = False, "NoTenants", "No namespace may use this profile. List some in tenants."
    if profile.unreadable:  # its placeholder has no tenants
        reason, message = UNREADABLE, profile.unreadable
    try:
        for tenant in profile.spec.tenants[:1]:
            versions = await clusters.client(Connection(slurm=profile.spec.slurm, user=tenant.user)).versions()
            status.slurm_version, status.api_version = versions.slurm, versions.api
            ready, reason, message = True, "Answered", f"Slurm answers to {tenant.user}."
    except OutageError as outage:
        reason, message = outage.note.reason, outage.note.message
    status.conditions = [condition("Ready", ready, reason, message, profile.status.conditions, now)]
    if status.wire() != profile.status.wire():
        await kubernetes.write_status(profile, status)
    return _SECONDS_WHILE_READY if ready else _SECONDS_WHILE_NOT
