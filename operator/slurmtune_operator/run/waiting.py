"""Slurm's reasons for a pending job: what they mean, and which of them mean that it can never start."""

import re

from slurmtune_api.status import JobRecord, Note
from slurmtune_operator.slurm.protocol import SlurmJob

_WAITS = {
    "Priority": "jobs of higher priority come first",
    "Resources": "the nodes that it needs are busy",
    "JobHeldUser": "its user holds it; scontrol release lets it go",
    "JobHeldAdmin": "an admin holds it",
    "Reservation": "its reservation has not begun, or is full",
    "ReqNodeNotAvail": "nodes that it needs are down, or reserved before it would end; a shorter timeLimit may fit",
    "NodeDown": "a node that it needs is down",
    "Partition(Down|Inactive)": "its partition is paused",
    "Prolog": "its nodes are being checked",
    "(QOS|Assoc)?(Max|Grp).*Minutes.*|.*GrpWall.*": "its user or account has used up its allowance of time",
    "(QOS|Assoc)?(Max|Grp).*GRES.*": "other jobs of its user or account hold all the GPUs that they may",
    "(QOS|Assoc)?(Max|Grp).*|(QOS|Association).*Limit": "other jobs of its user or account are at a limit",
}
_NEVER = {
    "PartitionTimeLimit": "its time limit is longer than the partition allows. Lower resources.timeLimit",
    "PartitionNodeLimit": "the partition does not allow that many nodes. Change resources or scheduling.partitions",
    "PartitionConfig": "the partition has no nodes that fit it. Change resources or scheduling.partitions",
    "BadConstraints": "no set of nodes fits it. Change resources or scheduling.constraint",
    ".*MaxWallDurationPerJob.*": "its time limit is longer than its QoS or account allows. Lower resources.timeLimit",
    "(QOS|Assoc)Max.*Per(Job|Node).*": "it is larger than its QoS or account allows for one job. Lower resources",
    "MaxMemPerLimit": "it needs more memory than the partition allows. Lower resources.memoryPerGpu",
    "QOSMin.*": "it is smaller than its QoS requires. Change resources or scheduling.qos",
    "(Invalid|.*NotAllowed)(Account|QOS)?": "its account or QoS may not run there. Change scheduling",
    "Reservation(Deleted|Invalid)": "its reservation is gone. Change scheduling.reservation",
}
_OF_ONE_PARTITION = "Partition.*|.*NotAllowed|BadConstraints|MaxMemPerLimit"


def _look_up(table: dict[str, str], reason: str) -> str | None:
    return next((words for pattern, words in table.items() if re.fullmatch(pattern, reason)), None)


def why_waiting(job: JobRecord) -> str:
    cause = _look_up(_WAITS, job.reason or "") or job.reason
    at = job.expected_start_time
    start = f" Slurm expects it to start at {at:%Y-%m-%d %H:%M} UTC." if at else ""
    return f"The {job.stage} job {job.id} waits in Slurm's queue{f': {cause}' if cause else ''}.{start}"


def never_starts(seen: SlurmJob) -> str | None:
    """The cause, if a pending job's reason is one that will not pass."""
    # With several partitions, Slurm shows the reason of one while another may still take the job.
    of_one_partition = "," in seen.partition and re.fullmatch(_OF_ONE_PARTITION, seen.reason)
    return None if of_one_partition else _look_up(_NEVER, seen.reason)


def why_never(job: JobRecord, seen: SlurmJob) -> Note | None:
    if seen.state != "PENDING":
        return None
    cause = never_starts(seen)
    if seen.gpu_limit is not None and job.gpus > seen.gpu_limit:
        cause = f"it needs {job.gpus} GPUs and its QoS allows {seen.gpu_limit}. Lower resources.gpus or change the QoS"
    return Note(reason=seen.reason, message=f"The {job.stage} job can never start: {cause}.") if cause else None
