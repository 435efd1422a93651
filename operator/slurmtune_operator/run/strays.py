"""Held jobs that no status names: what a crash, a lost reply or a second leader leaves behind."""

from datetime import timedelta

from slurmtune_api.kinds import Workload
from slurmtune_operator.run.names import origin, short_uid
from slurmtune_operator.slurm.protocol import SlurmJob

# Longer than a submit and its status write can take.
PATIENCE = timedelta(seconds=60)


def is_stray(job: SlurmJob, run: Workload | None, known_for: timedelta) -> bool:
    """`run` is the one that the job's name points to, read after the job."""
    source = origin(job.name)
    if not (source and job.awaits_release):
        return False
    records = run.status.jobs if run and short_uid(run) == source.uid else []
    if any((record.id, record.name) == (job.id, job.name) and record.open for record in records):
        return False
    # Each place in the sequence is written once, so a job whose place is taken will never be recorded.
    return any(record.sequence >= source.sequence for record in records) or known_for > PATIENCE
