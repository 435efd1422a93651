"""Copies the tokens to each node's own disk, since shuffled reads are slow on shared storage."""

import logging
import os
import shutil
from pathlib import Path

from slurmtune_api.base import digest
from slurmtune_api.job_spec import JobSpec
from slurmtune_trainer.data.store import ROWS_FILE, TokenizedData
from slurmtune_trainer.runtime.reporter import Reporter
from slurmtune_trainer.training.distributed import ProcessGroup

log = logging.getLogger(__name__)


def staged_tokens(folder: Path, spec: JobSpec, group: ProcessGroup, reporter: Reporter) -> TokenizedData:
    if not spec.node_local:
        return TokenizedData(folder)
    copy = Path(spec.node_local, f"slurmtune-{digest([spec.job, os.getenv('SLURMD_NODENAME')])}.arrow")
    is_local_main = group.rank_info.local_rank == 0
    reporter.set_activity("copying the data to the nodes")
    try:
        if is_local_main:
            _copy(folder / ROWS_FILE, copy)
        group.barrier()
        tokens = TokenizedData(folder, copy if copy.exists() else None)
        group.barrier()
    finally:
        # All ranks have mapped it. Once unlinked, it is freed when the last one exits, however the job ends.
        if is_local_main and copy.exists():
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
