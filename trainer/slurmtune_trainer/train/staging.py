"""Copies the tokens to each node's own disk, since shuffled reads are slow on shared storage."""

import logging
import os
import shutil
from pathlib import Path

from slurmtune_api.base import digest
from slurmtune_trainer.data.store import ROWS_FILE, Tokens
from slurmtune_trainer.job import Job
from slurmtune_trainer.train.ranks import Ranks

log = logging.getLogger(__name__)


def staged_tokens(job: Job, ranks: Ranks, folder: Path) -> Tokens:
    if not job.order.node_local:
        return Tokens(folder)
    copy = Path(job.order.node_local, f"slurmtune-{digest([job.order.job, os.getenv('SLURMD_NODENAME')])}.arrow")
    copies = job.seat.local_rank == 0
    job.busy("copying the data to the nodes")
    try:
        if copies:
            _copy(folder / ROWS_FILE, copy)
        ranks.total(0)
        tokens = Tokens(folder, copy if copy.exists() else None)
        ranks.total(0)
    finally:
        # All ranks have it mapped. With no name, it goes with the last of them, however the job ends.
        if copies and copy.exists():
            copy.unlink()
    return tokens


def _copy(source: Path, copy: Path) -> None:
    try:
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.touch(0o600)
        shutil.copyfile(source, copy)
        log.info("Staged the tokens in %s", copy.parent)
    except OSError as error:
        log.warning("Reading the tokens from shared storage, since %s failed: %s", copy.parent, error.strerror)
        if copy.exists():
            copy.unlink()
