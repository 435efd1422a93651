"""Checkpoints: whole or absent, and checked before they are trusted."""

import hashlib
import io
import json
import logging
from pathlib import Path
from typing import Any

import torch

from slurmtune_api.exits import Exit
from slurmtune_api.units import format_size
from slurmtune_trainer.errors import StageError, is_disk_full
from slurmtune_trainer.files import PARTIAL, remove
from slurmtune_trainer.workspace import Workspace

log = logging.getLogger(__name__)


class Checkpoints:
    def __init__(self, workspace: Workspace, keep: int) -> None:
        self._workspace = workspace
        self._folder = workspace.checkpoints
        self._keep = keep

    def save(self, step: int, state: dict[str, Any]) -> None:
        # Through memory: torch's own writer hides why a write failed, and the digest needs the bytes anyway.
        buffer = io.BytesIO()
        torch.save(state, buffer)
        content = buffer.getbuffer()
        manifest = {"format": 1, "step": step, "sha256": hashlib.sha256(content).hexdigest()}
        try:
            with self._workspace.publishing(self._path(step)) as draft:
                draft.mkdir()
                (draft / "state.pt").write_bytes(content)
                (draft / "manifest.json").write_text(json.dumps(manifest))
        except OSError as error:
            if not is_disk_full(error):
                raise
            raise StageError(
                Exit.DISK_FULL,
                f"A checkpoint needs {format_size(len(content))} in {self._folder}, which is full. Earlier "
                "checkpoints are intact. Free some space.",
            ) from error
        for old in self._steps()[: -self._keep]:
            remove(self._path(old))
        log.info("Saved step %d", step)

    def newest_whole(self) -> int:
        """The step to resume from, or 0. What is partial or damaged is removed, to make room for its successor."""
        self._workspace.ownership.check()
        for partial in self._folder.glob(f"{PARTIAL}*"):
            log.warning("Removing %s, which was never finished", partial)
            remove(partial)
        for step in reversed(self._steps()):
            if self._is_whole(step):
                log.info("Resuming from step %d", step)
                return step
            log.warning("Removing the checkpoint of step %d, which is damaged", step)
            remove(self._path(step))
        log.info("No complete checkpoint: starting from step 0")
        return 0

    def load(self, step: int) -> dict[str, Any]:
        state: dict[str, Any] = torch.load(self._path(step) / "state.pt", map_location="cpu", weights_only=True)
        return state

    def clear(self) -> None:
        remove(self._folder)

    def _is_whole(self, step: int) -> bool:
        try:
            expected = json.loads((self._path(step) / "manifest.json").read_bytes())["sha256"]
            with (self._path(step) / "state.pt").open("rb") as file:
                return bool(hashlib.file_digest(file, "sha256").hexdigest() == expected)
        except (FileNotFoundError, ValueError):
            return False

    def _steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self._folder.glob("step-*"))
        return sorted(int(name) for name in names if name.isdigit())

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step:08d}"
