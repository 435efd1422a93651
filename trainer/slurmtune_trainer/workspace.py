"""A run's folders. What is in them is the truth about the work done; docs/architecture.md has the layout."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal, TypeVar

from slurmtune_api.base import Model, digest
from slurmtune_api.exits import Exit
from slurmtune_api.order import Order
from slurmtune_api.recipe import Recipe
from slurmtune_api.report import Report
from slurmtune_api.results import DataSummary, Metrics, Progress, Scores
from slurmtune_trainer.errors import StageError
from slurmtune_trainer.files import Ownership, publishing
from slurmtune_trainer.fingerprint import stamp

Side = Literal["base", "tuned"]
Stored = TypeVar("Stored", bound=Model)


class Prepared(Model):
    """recipe.json: the inputs that prepare pinned."""

    format: Literal[1] = 1
    fingerprint: str
    recipe: Recipe
    model_path: str
    model_commit: str | None = None
    model_stamp: str
    tokens_path: str
    data: DataSummary
    total_steps: int

    def inputs_intact(self) -> bool:
        return Path(self.tokens_path).exists() and stamp(Path(self.model_path)) == self.model_stamp


class Trained(Model):
    """training.json"""

    format: Literal[1] = 1
    losses: list[float]


class Answer(Model):
    prompt: str
    reference: str
    answer: str


class Scored(Model):
    """scores/<key>/base.json and tuned.json"""

    format: Literal[1] = 1
    metrics: Metrics
    answers: list[Answer]


class Workspace:
    def __init__(self, order: Order) -> None:
        self._order = order
        self.fingerprint = order.fingerprint
        self.cache = Path(order.cache)
        self.ownership = Ownership(Path(order.directory), order.job)

    @property
    def results(self) -> Path:
        assert self.fingerprint
        return Path(self._order.directory, self.fingerprint)

    @property
    def checkpoints(self) -> Path:
        return Path(self._order.scratch, self.results.name, "checkpoints")

    @property
    def adapter(self) -> Path:
        return self.results / "adapter"

    @property
    def recipe_file(self) -> Path:
        return self.results / "recipe.json"

    @property
    def training_file(self) -> Path:
        return self.results / "training.json"

    def scores_file(self, side: Side) -> Path:
        return self.results / "scores" / digest(self._order.evaluation.choices()) / f"{side}.json"

    def publishing(self, target: Path) -> AbstractContextManager[Path]:
        return publishing(target, self.ownership.check)

    def store(self, target: Path, record: Model) -> None:
        with self.publishing(target) as draft:
            draft.write_text(record.model_dump_json(indent=2, exclude_none=True), encoding="utf-8")

    def pinned(self) -> Prepared:
        """The inputs for a GPU stage, which must be just as prepare left them."""
        prepared = load(Prepared, self.recipe_file)
        if not (prepared and prepared.inputs_intact()):
            raise StageError(Exit.FILES_MISSING, "The model or the tokenised data has changed or gone since prepare.")
        return prepared

    def survey(self, prepared: Prepared) -> Report:
        """What is done, and which stage comes next."""
        progress = Progress(total_steps=prepared.total_steps)
        report = Report(next="train", fingerprint=prepared.fingerprint, data=prepared.data, progress=progress)
        if not self.adapter.exists():
            return report
        progress.step = prepared.total_steps
        if trained := load(Trained, self.training_file):
            progress.loss = round(trained.losses[-1], 4)
        base, tuned = load(Scored, self.scores_file("base")), load(Scored, self.scores_file("tuned"))
        if base and tuned:
            report.scores = Scores(
                base=base.metrics, tuned=tuned.metrics, rows=prepared.data.holdout_rows, prompts=len(tuned.answers)
            )
        report.next = "done" if report.scores or not prepared.data.holdout_rows else "evaluate"
        return report


def load(kind: type[Stored], path: Path) -> Stored | None:
    return kind.model_validate_json(path.read_bytes()) if path.exists() else None
