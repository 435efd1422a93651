"""Asynchronous, atomic, checksummed checkpoints. All ranks write one, and any number of ranks can resume from it."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch.distributed import checkpoint

from slurmtune_api.exits import Exit
from slurmtune_api.units import format_size
from slurmtune_trainer.core.errors import StageError, is_disk_full
from slurmtune_trainer.core.files import PARTIAL, remove
from slurmtune_trainer.core.records import LossHistory, Prepared
from slurmtune_trainer.planning.memory import state_bytes
from slurmtune_trainer.runtime.checkpoint_folder import MANIFEST, Manifest
from slurmtune_trainer.runtime.workspace import Workspace
from slurmtune_trainer.training.distributed import ProcessGroup
from slurmtune_trainer.training.snapshot import Snapshot, sha256

log = logging.getLogger(__name__)


class _PendingSave(NamedTuple):
    history: LossHistory
    written: Future[tuple[dict[str, str], float]]
    """The checksums of this rank's files, and the seconds that the save took."""


class Checkpoints:
    """Every rank calls every method. Collectives run only in these, never in the writer thread."""

    def __init__(self, workspace: Workspace, prepared: Prepared, group: ProcessGroup, keep: int) -> None:
        self._workspace, self._group, self._keep, self._size_bytes = workspace, group, keep, state_bytes(prepared)
        self._folder = workspace.checkpoints(prepared)
        self._writer = ThreadPoolExecutor(1)
        self._save: _PendingSave | None = None

    @property
    def has_pending_save(self) -> bool:
        return self._save is not None

    @property
    def is_writing(self) -> bool:
        return self._save is not None and not self._save.written.done()

    def begin(self, state: dict[str, Any], history: LossHistory) -> None:
        """Snapshots the state, and starts to write it in the background."""
        began, draft = time.monotonic(), self._draft(history)
        with self._discarding_on_error(draft):
            snapshot = Snapshot(state, draft, self._group, self._size_bytes / self._group.world_size)
        written = self._writer.submit(lambda: (snapshot.write(), time.monotonic() - began))
        self._save = _PendingSave(history.model_copy(deep=True), written)

    def finish(self) -> tuple[int, float]:
        """Wait for the files, and commit them as a checkpoint. Returns its step, and the seconds that it took."""
        assert self._save
        (history, written), self._save, group = self._save, None, self._group
        step = len(history.losses)
        with self._discarding_on_error(self._draft(history)):
            if error := next(filter(None, group.all_gather(written.exception())), None):
                raise error
            own, seconds = written.result()
            digests = {name: digest for part in group.all_gather(own) for name, digest in part.items()}
            if group.is_main:
                manifest = Manifest(history=history, sha256=digests)
                with self._workspace.atomic_write(self._folder.of_step(step)) as draft:
                    (draft / MANIFEST).write_bytes(manifest.model_dump_json().encode())
        if group.is_main:
            for old in self._folder.all_but_newest(self._keep):
                self._writer.submit(remove, old)
        log.info("Saved step %d in %.1f s", step, seconds)
        return step, seconds

    def close(self) -> None:
        """Wait until nothing is being written or removed."""
        self._writer.shutdown()

    @contextmanager
    def _discarding_on_error(self, draft: Path) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            remove(draft)
            if not is_disk_full(error):
                raise
            raise StageError(
                Exit.DISK_FULL,
                f"A checkpoint needs {format_size(self._size_bytes)} in {self._folder.path}, which is full. Earlier "
                "checkpoints are intact. Free some space.",
            ) from error

    def _draft(self, history: LossHistory) -> Path:
        return self._workspace.temporary_path(self._folder.of_step(len(history.losses)))

    def latest_valid_step(self) -> int:
        """The step to resume from, or 0. What is partial or damaged is removed, to make room for its successor."""
        group = self._group
        if group.is_main:
            self._workspace.ownership.check()
            for partial in self._folder.path.glob(f"{PARTIAL}*"):
                log.warning("Removing %s, which was never finished", partial)
                remove(partial)
        for step in reversed(group.all_gather(self._folder.steps())[0]):
            if all(map(self.is_valid, sorted(group.all_gather(self._folder.needed_from(step))[0]))):
                log.info("Resuming from step %d", step)
                return step
            if group.is_main:
                log.warning("Removing the checkpoint of step %d, which is damaged or needs one that is", step)
                remove(self._folder.of_step(step))
        log.info("No complete checkpoint: starting from step 0")
        return 0

    def load_into(self, state: dict[str, Any], step: int) -> LossHistory:
        self._group.barrier()  # so the watchdog can tell a rank that hung earlier from those that wait for it
        folder = self._folder.of_step(step)
        checkpoint.load(state, checkpoint_id=folder, process_group=self._group.host_group)  # type: ignore[attr-defined]
        return Manifest.model_validate_json((folder / MANIFEST).read_bytes()).history

    def is_valid(self, step: int) -> bool:
        return not self._group.any_rank(not self._checksums_match(step))

    def _checksums_match(self, step: int) -> bool:
        """Of this rank's share of the files."""
        if not (manifest := self._folder.manifest(step)):
            return False
        own = sorted(manifest.sha256)[self._group.rank :: self._group.world_size]
        try:
            return all(sha256(self._folder.of_step(step) / name) == manifest.sha256[name] for name in own)
        except FileNotFoundError:
            return False
