"""Which checkpoints a run has on disk, and which are still needed. It reads no tensor, so prepare can use it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from slurmtune_api.base import Model
from slurmtune_trainer.core.files import remove
from slurmtune_trainer.core.records import LossHistory, load

MANIFEST = "manifest.json"


class Manifest(Model):
    format: Literal[1] = 1
    history: LossHistory
    sha256: dict[str, str]


@dataclass(frozen=True)
class CheckpointFolder:
    path: Path
    selects_best: bool

    def of_step(self, step: int) -> Path:
        return self.path / f"step-{step:08d}"

    def steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self.path.glob("step-*"))
        return sorted(int(name) for name in names if name.isdigit())

    def manifest(self, step: int) -> Manifest | None:
        try:
            return load(Manifest, self.of_step(step) / MANIFEST)
        except ValidationError:
            return None

    def needed_from(self, step: int) -> set[int]:
        """The checkpoints that a run needs to go on from this one: itself, and that of the best step until then."""
        manifest = self.manifest(step) if self.selects_best else None
        return {step, (manifest and manifest.history.best_step()) or step}

    def newest_step(self, at_most: int) -> int:
        """Of those with all their files, or 0. Only training reads the files, to verify them."""
        candidates = (step for step in reversed(self.steps()) if step <= at_most)
        return next((step for step in candidates if all(map(self._has_its_files, self.needed_from(step)))), 0)

    def all_but_newest(self, count: int) -> list[Path]:
        steps = self.steps()
        needed = {step for kept in steps[-count:] for step in self.needed_from(kept)}
        return [self.of_step(step) for step in steps if step not in needed]

    def keep_only_newest(self) -> None:
        for path in self.all_but_newest(1):
            remove(path)

    def _has_its_files(self, step: int) -> bool:
        manifest = self.manifest(step)
        return manifest is not None and all((self.of_step(step) / name).exists() for name in manifest.sha256)
