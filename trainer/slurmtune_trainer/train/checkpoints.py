"""Checkpoints: written by all ranks, readable by any number, whole or absent, and checked before they are trusted."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import ValidationError
from torch.distributed import checkpoint

from slurmtune_api.base import Model
from slurmtune_api.exits import Exit
from slurmtune_api.units import format_size
from slurmtune_trainer.errors import StageError, is_disk_full
from slurmtune_trainer.files import PARTIAL, remove
from slurmtune_trainer.records import Trained, load
from slurmtune_trainer.train.ranks import Ranks
from slurmtune_trainer.train.snapshot import Snapshot, sha256
from slurmtune_trainer.workspace import Workspace

log = logging.getLogger(__name__)
_MANIFEST = "manifest.json"


class Manifest(Model):
    format: Literal[1] = 1
    history: Trained
    sha256: dict[str, str]


class _Save(NamedTuple):
    history: Trained
    written: Future[tuple[dict[str, str], float]]
    """The checksums of this rank's files, and the seconds that the save took."""


class Checkpoints:
    """Every rank calls every method. Ranks talk only here, never from the thread that writes."""

    def __init__(self, workspace: Workspace, ranks: Ranks, keep: int, size_bytes: float) -> None:
        self._workspace, self._ranks, self._keep, self._size_bytes = workspace, ranks, keep, size_bytes
        self._folder = workspace.scratch
        self._writer = ThreadPoolExecutor(1)
        self._save: _Save | None = None

    @property
    def is_begun(self) -> bool:
        return self._save is not None

    @property
    def is_writing(self) -> bool:
        return self._save is not None and not self._save.written.done()

    def begin(self, state: dict[str, Any], history: Trained) -> None:
        """Training may go on once this returns."""
        began, draft = time.monotonic(), self._draft(history)
        with self._discarding_on_error(draft):
            snapshot = Snapshot(state, draft, self._ranks.rank, self._size_bytes / self._ranks.count)
        written = self._writer.submit(lambda: (snapshot.write(), time.monotonic() - began))
        self._save = _Save(history.model_copy(deep=True), written)

    def finish(self) -> tuple[int, float]:
        """Wait for the files, and make them a checkpoint. Returns its step, and the seconds that it took."""
        assert self._save
        (history, written), self._save, ranks = self._save, None, self._ranks
        step = len(history.losses)
        with self._discarding_on_error(self._draft(history)):
            if error := next(filter(None, ranks.gathered(written.exception())), None):
                raise error
            own, seconds = written.result()
            digests = {name: digest for part in ranks.gathered(own) for name, digest in part.items()}
            if ranks.is_first:
                with self._workspace.publishing(self._path(step)) as draft:
                    (draft / _MANIFEST).write_bytes(
                        Manifest(history=history, sha256=digests).model_dump_json().encode()
                    )
        if ranks.is_first:
            for old in self._steps()[: -self._keep]:
                self._writer.submit(remove, self._path(old))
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
                f"A checkpoint needs {format_size(self._size_bytes)} in {self._folder}, which is full. Earlier "
                "checkpoints are intact. Free some space.",
            ) from error

    def _draft(self, history: Trained) -> Path:
        return self._workspace.draft_of(self._path(len(history.losses)))

    def newest_whole(self) -> int:
        """The step to resume from, or 0. What is partial or damaged is removed, to make room for its successor."""
        ranks = self._ranks
        if ranks.is_first:
            self._workspace.ownership.check()
            for partial in self._folder.glob(f"{PARTIAL}*"):
                log.warning("Removing %s, which was never finished", partial)
                remove(partial)
        for step in reversed(ranks.gathered(self._steps())[0]):
            if not ranks.total(not self._own_part_is_whole(step)):
                log.info("Resuming from step %d", step)
                return step
            if ranks.is_first:
                log.warning("Removing the checkpoint of step %d, which is damaged", step)
                remove(self._path(step))
        log.info("No complete checkpoint: starting from step 0")
        return 0

    def load_into(self, state: dict[str, Any], step: int) -> Trained:
        self._ranks.total(0)  # a rank that hung before this is then told from those that wait for it
        checkpoint.load(state, checkpoint_id=self._path(step))  # type: ignore[attr-defined]
        return Manifest.model_validate_json((self._path(step) / _MANIFEST).read_bytes()).history

    def _own_part_is_whole(self, step: int) -> bool:
        folder = self._path(step)
        try:
            if not (manifest := load(Manifest, folder / _MANIFEST)):
                return False
            own = sorted(manifest.sha256)[self._ranks.rank :: self._ranks.count]
            return all(sha256(folder / name) == manifest.sha256[name] for name in own)
        except (FileNotFoundError, ValidationError):
            return False

    def _steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self._folder.glob("step-*"))
        return sorted(int(name) for name in names if name.isdigit())

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step:08d}"
