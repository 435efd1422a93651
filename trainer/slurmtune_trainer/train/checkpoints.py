"""Checkpoints: written by all ranks, readable by any number, whole or absent, and checked before they are trusted."""

import hashlib
import logging
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError
from torch.distributed import checkpoint
from torch.distributed.checkpoint.filesystem import FileSystemWriter

from slurmtune_api.base import Model
from slurmtune_api.exits import Exit
from slurmtune_api.units import GIB, format_size
from slurmtune_trainer.errors import StageError, is_disk_full
from slurmtune_trainer.files import PARTIAL, remove
from slurmtune_trainer.records import Trained, load
from slurmtune_trainer.train.ranks import Ranks
from slurmtune_trainer.workspace import Workspace

log = logging.getLogger(__name__)
warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")
_MANIFEST = "manifest.json"
_MOST_BYTES_IN_ONE_FILE = 2 * GIB  # torch keeps a copy of all of a file's tensors on the host until it is closed


class Manifest(Model):
    format: Literal[1] = 1
    history: Trained
    sha256: dict[str, str]


class Checkpoints:
    """Every rank calls every method."""

    def __init__(self, workspace: Workspace, ranks: Ranks, keep: int, size_bytes: float) -> None:
        self._workspace, self._ranks, self._keep, self._size_bytes = workspace, ranks, keep, size_bytes
        self._folder = workspace.scratch

    def save(self, state: dict[str, Any], history: Trained) -> None:
        step, ranks = len(history.losses), self._ranks
        draft = self._workspace.draft_of(self._path(step))
        try:
            with self._workspace.publishing(self._path(step)) if ranks.is_first else nullcontext():
                _write(state, draft, in_one_file=self._size_bytes / ranks.count < _MOST_BYTES_IN_ONE_FILE)
                own = [*draft.glob(f"__{ranks.rank}_*"), *([draft / ".metadata"] if ranks.is_first else [])]
                digests = ranks.gathered({path.name: _sha256(path) for path in own})
                if ranks.is_first:
                    manifest = Manifest(history=history, sha256={k: v for part in digests for k, v in part.items()})
                    (draft / _MANIFEST).write_bytes(manifest.model_dump_json().encode())
        except Exception as error:
            if not is_disk_full(error):
                raise
            raise StageError(
                Exit.DISK_FULL,
                f"A checkpoint needs {format_size(self._size_bytes)} in {self._folder}, which is full. Earlier "
                "checkpoints are intact. Free some space.",
            ) from error
        if ranks.is_first:
            for old in self._steps()[: -self._keep]:
                remove(self._path(old))
        log.info("Saved step %d", step)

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
            return all(_sha256(folder / name) == manifest.sha256[name] for name in own)
        except (FileNotFoundError, ValidationError):
            return False

    def _steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self._folder.glob("step-*"))
        return sorted(int(name) for name in names if name.isdigit())

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step:08d}"


def _write(state: dict[str, Any], folder: Path, *, in_one_file: bool) -> None:
    try:
        writer = FileSystemWriter(folder, single_file_per_rank=in_one_file)
        checkpoint.save(state, storage_writer=writer)  # type: ignore[attr-defined]
    except checkpoint.CheckpointException as failed:  # type: ignore[attr-defined]
        # It is no Exception, and only wraps that of the rank that failed.
        raise next(iter(failed.failures.values()))[0] from None


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
