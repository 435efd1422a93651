"""A run's folders. What is in them is the truth about the work done; docs/architecture.md has the layout."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal

from slurmtune_api.base import Model, digest
from slurmtune_api.exits import Exit
from slurmtune_api.order import Order
from slurmtune_api.report import Report
from slurmtune_api.results import Progress, Scores
from slurmtune_trainer.errors import StageError
from slurmtune_trainer.files import PARTIAL, Ownership, discard, draft_of, publishing, remove
from slurmtune_trainer.integrity import is_whole
from slurmtune_trainer.planning.memory import scoring_gpus
from slurmtune_trainer.planning.plan import plan_of
from slurmtune_trainer.records import Exam, Prepared, Scored, Trained, load

Side = Literal["base", "tuned"]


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
    def scratch(self) -> Path:
        """All that is needed only until training ends."""
        return Path(self._order.scratch, self.results.name, "checkpoints")

    @property
    def adapter(self) -> Path:
        return self.results / "adapter"

    @property
    def model(self) -> Path:
        return self.results / "model"

    @property
    def recipe_file(self) -> Path:
        return self.results / "recipe.json"

    @property
    def training_file(self) -> Path:
        return self.results / "training.json"

    @property
    def report_file(self) -> Path:
        return self.results / "report.html"

    @property
    def exam_file(self) -> Path:
        settings = self._order.evaluation.choices()
        settings.pop("gate", None)  # judges the scores, and changes none
        return self.results / "exams" / f"{digest(settings)}.json"

    @property
    def pushed_file(self) -> Path:
        """Names what this run last pushed to its repository, under whichever fingerprint."""
        assert self._order.output.hub
        return Path(self._order.directory, "pushed", digest(self._order.output.hub.repo))

    def scores_file(self, exam: Exam, side: Side) -> Path:
        return self.results / "scores" / exam.key / f"{side}.json"

    def publishing(self, target: Path) -> AbstractContextManager[Path]:
        """A killed job may have left a draft of the same, as large as a model. That goes first."""
        for draft in set(target.parent.glob(f"{PARTIAL}*-{target.name}")) - {self.draft_of(target)}:
            self.ownership.check()
            remove(draft)
        return publishing(target, self.ownership.check, self._order.job, with_manifest=True)

    def draft_of(self, target: Path) -> Path:
        """Where the first rank's `publishing` has that target, for the other ranks to write into."""
        return draft_of(target, self._order.job)

    def write(self, target: Path, text: str) -> None:
        with self.publishing(target) as draft:
            draft.write_text(text, encoding="utf-8")

    def store(self, target: Path, record: Model) -> None:
        self.write(target, record.model_dump_json(indent=2, exclude_none=True))

    def pinned(self) -> Prepared:
        """The inputs for a GPU stage, which must be just as prepare left them."""
        prepared = load(Prepared, self.recipe_file)
        if not (prepared and prepared.inputs_intact()):
            raise StageError(Exit.FILES_MISSING, "The model or the tokenised data has changed or gone since prepare.")
        return prepared

    def whole_weights(self) -> list[Literal["adapter", "model"]]:
        return [kind for kind in ("adapter", "model") if is_whole(self.results / kind, kind)]

    def is_trained(self, prepared: Prepared) -> bool:
        recipe = prepared.recipe
        return recipe.task == "evaluate" or ("model" if recipe.tuning == "full" else "adapter") in self.whole_weights()

    def discard_derived(self) -> None:
        """Remove what came from earlier weights. On GPUs, training again does not give the very same ones."""
        self.ownership.check()
        for mark in Path(self._order.directory).glob("pushed/*"):
            if Path(mark.read_text(encoding="utf-8")).parent == self.results:
                remove(mark)
        for path in (self.results / "scores", self.model, self.report_file):
            discard(path)

    def tuned_adapter(self, prepared: Prepared) -> Path | None:
        """The adapter that the run is about: its own, or for the task evaluate the one given."""
        if prepared.recipe.task == "evaluate":
            return Path(prepared.start.adapter) if prepared.start.adapter else None
        return None if prepared.recipe.tuning == "full" else self.adapter

    def scored(self) -> tuple[Scored, Scored] | None:
        if not (exam := load(Exam, self.exam_file)):
            return None
        base, tuned = load(Scored, self.scores_file(exam, "base")), load(Scored, self.scores_file(exam, "tuned"))
        return (base, tuned) if base and tuned else None

    def scores(self) -> Scores | None:
        if not (both := self.scored()):
            return None
        base, tuned = both
        samples = {str(metric): count for metric, count in tuned.samples.items()}
        return Scores(
            base=base.metrics, tuned=tuned.metrics, rows=samples["loss"], prompts=len(tuned.answers), samples=samples
        )

    def must_merge(self, prepared: Prepared) -> bool:
        return self._order.output.merge and bool(self.tuned_adapter(prepared)) and not is_whole(self.model, "model")

    def to_push(self, prepared: Prepared) -> Path | None:
        """The folder that belongs on the Hub and is not there."""
        order = self._order
        if not order.output.hub or order.evaluation.breaches(self.scores()):
            return None
        folder = self.model if order.output.merge or prepared.recipe.tuning == "full" else self.adapter
        is_there = self.pushed_file.exists() and self.pushed_file.read_text(encoding="utf-8") == str(folder)
        return None if is_there else folder

    def survey(self, prepared: Prepared) -> Report:
        """What is done, and which stage comes next."""
        progress = Progress(total_steps=prepared.total_steps)
        report = Report(
            next="train",
            fingerprint=prepared.fingerprint,
            data=prepared.sizes.summary,
            plan=plan_of(prepared, self._order) if self._order.stage == "prepare" else None,  # training has its own
            progress=progress,
        )
        if not self.is_trained(prepared):
            return report
        progress.step = prepared.total_steps
        if trained := load(Trained, self.training_file):
            progress.loss, progress.holdout_loss = trained.latest()
            progress.curve, progress.holdout_curve = trained.curve(), trained.holdout_curve()
        exam, report.scores = load(Exam, self.exam_file), self.scores()
        must_score = not exam or bool(exam.rows and not report.scores)
        report.next = "evaluate" if must_score or self.must_merge(prepared) or self.to_push(prepared) else "done"
        # Merging and pushing need no GPU.
        scored = exam.sized(prepared) if exam else prepared
        report.scoring_gpus = scoring_gpus(scored, self._order.hardware) if must_score else 0
        report.files = [*self.whole_weights()]
        if self.report_file.exists():
            report.files.append("report.html")
        return report
