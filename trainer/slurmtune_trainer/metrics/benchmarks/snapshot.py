"""A benchmark's folder in the cache: the rows of its tasks, and where they are defined."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from slurmtune_api.base import Model, digest
from slurmtune_trainer.core.files import manifest_damage, read_manifest

_CONTENTS_FILE = "contents.json"


class Definition(Model):
    yaml_files: list[str]
    """The task's, or those of a group and all its members. lm-eval's own are relative to its folder of tasks."""
    own_files: dict[str, str] = {}
    """The checksum of each of the user's YAML and Python files that these read."""


class Contents(Model):
    format: Literal[1] = 1
    definition: Definition
    metric: str


@dataclass(frozen=True)
class Snapshot:
    folder: Path

    @classmethod
    def under(cls, cache: Path, key: str) -> Self:
        return cls(cache.absolute() / "benchmarks" / key)

    def rows_of(self, task: str) -> Path:
        return self.folder / digest(task)

    def contents(self) -> Contents:
        return Contents.model_validate_json((self.folder / _CONTENTS_FILE).read_bytes())

    def write(self, contents: Contents) -> None:
        (self.folder / _CONTENTS_FILE).write_text(contents.model_dump_json(indent=2), encoding="utf-8")

    def is_intact(self) -> bool:
        """A user's definition stays where it is, since its code may need the files around it. So it is checked."""
        if not (manifest := read_manifest(self.folder)) or manifest_damage(self.folder, manifest):
            return False
        own_files = self.contents().definition.own_files
        return all(Path(file).is_file() and checksum(Path(file)) == known for file, known in own_files.items())


def checksum(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()
