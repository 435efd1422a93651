"""What reading a source finds besides its examples: their formats, the fields left out, and the rows to skip."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath

from slurmtune_api.recipe import Dataset
from slurmtune_api.text import escape_controls
from slurmtune_trainer.core.redact import public_name

log = logging.getLogger(__name__)
_MAX_NAMES = 40


def _log_skip(location: str, cause: str) -> None:
    log.warning("%s: skipped, because %s.", location, cause)


class Findings:
    def __init__(self, dataset: Dataset, on_skip: Callable[[str, str], None] = _log_skip) -> None:
        """`on_skip` gets the location and the cause of each row that gives no example."""
        self.on_skip = on_skip
        self.notes: Iterable[str] = ()
        self._formats: Counter[str] = Counter()
        self._name = PurePosixPath(public_name(dataset.source)).name[-40:]
        self._left_out: dict[str, None] = {}

    def add_row(self, format: str, left_out: list[str]) -> None:
        self._formats[format] += 1
        if left_out and len(self._left_out) <= _MAX_NAMES:  # rows may each have names of their own
            self._left_out.update(dict.fromkeys(left_out))

    @property
    def format(self) -> str:
        return "+".join(name for name, _ in self._formats.most_common()) or "none"

    def warnings(self) -> list[str]:
        names = [name[:50] for name in self._left_out]
        listed = ", ".join(names[:_MAX_NAMES]) + (" and more" if len(names) > _MAX_NAMES else "")
        sentences = [*self.notes, *([f"fields left out: {listed}"] if names else [])]
        return [escape_controls(f"{self._name}: {sentence}.") for sentence in sentences]


def warnings_of(findings: Iterable[Findings]) -> list[str]:
    return list(dict.fromkeys(warning for found in findings for warning in found.warnings()))
