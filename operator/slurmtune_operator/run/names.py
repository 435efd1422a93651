"""Job names, and orphans: held jobs that no status names, left by a crash, a lost reply or a second leader.

A name says whose job it is, so an orphan can be traced.
"""

import re
from datetime import timedelta
from typing import NamedTuple

from slurmtune_api.endpoint import FineTuneEndpoint
from slurmtune_api.kinds import Workload
from slurmtune_api.results import Stage
from slurmtune_api.status import ResultMail
from slurmtune_operator.ports import Key
from slurmtune_operator.run.workloads import EndpointBehavior, behavior_of
from slurmtune_operator.slurm.protocol import SlurmJob

_NAME = re.compile(
    r"(?P<namespace>[a-z0-9-]+)_(?P<name>[a-z0-9.-]+)_"
    r"((?P<stage>[a-z]+)-\d+|(?P<endpoint>endpoint-)?(Succeeded|Failed)(-[A-Za-z]+)?)_(?P<uid>\w+)-(?P<sequence>\d+)"
)
_LONGEST_RUN_NAME = 120  # the name is also a file's
_ORPHAN_GRACE = timedelta(seconds=60)  # longer than a submit and its status write can take


class Origin(NamedTuple):
    run: Key
    uid: str
    sequence: int
    is_mail: bool


def short_uid(run: Workload) -> str:
    return run.metadata.uid[:8]


def job_name(run: Workload, stage: Stage, attempt: int, sequence: int) -> str:
    name = run.metadata.name[:_LONGEST_RUN_NAME]
    word = behavior_of(run).stages_in_job_names.get(stage, stage)
    return f"{run.metadata.namespace}_{name}_{word}-{attempt}_{short_uid(run)}-{sequence}"


def mail_job_name(run: Workload, mail: ResultMail) -> str:
    """It is all that Slurm lets a mail's subject say."""
    name, kind = run.metadata.name[:_LONGEST_RUN_NAME], "endpoint-" if isinstance(run, FineTuneEndpoint) else ""
    return f"{run.metadata.namespace}_{name}_{kind}{mail.result}_{short_uid(run)}-{mail.sequence}"


def origin(name: str) -> Origin | None:
    if not (found := _NAME.fullmatch(name)):
        return None
    is_endpoint = found["endpoint"] or found["stage"] in EndpointBehavior.stages_in_job_names.values()
    key = Key(found["namespace"], found["name"], *[FineTuneEndpoint.__name__] if is_endpoint else [])
    return Origin(key, found["uid"], int(found["sequence"]), is_mail=not found["stage"])


def is_orphan(job: SlurmJob, run: Workload | None, known_for: timedelta) -> bool:
    """`run` is the one that the job's name points to, read after the job."""
    source = origin(job.name)
    if not (source and job.awaits_release):
        return False
    status = run.status if run and short_uid(run) == source.uid else None
    if source.is_mail:
        mails = status.mails or [] if status else []
        is_recorded = any((mail.job_id, mail.state) == (job.id, "Sending") for mail in mails)
        return not is_recorded and known_for > _ORPHAN_GRACE
    records = status.jobs if status else []
    if any((record.id, record.name) == (job.id, job.name) and record.open for record in records):
        return False
    # Each place in the sequence is written once, so a job whose place is taken will never be recorded.
    return any(record.sequence >= source.sequence for record in records) or known_for > _ORPHAN_GRACE
