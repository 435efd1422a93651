"""A run's folders. What is in them is the truth about the work done; docs/architecture.md has the layout."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal, NamedTuple

from slurmtune_api.base import Model, digest
from slurmtune_api.exits import Exit
from slurmtune_api.job_spec import JobSpec
from slurmtune_api.report import Report
from slurmtune_api.results import Progress, Scores
from slurmtune_trainer.core.errors import StageError
from slurmtune_trainer.core.files import PARTIAL, Ownership, atomic_write, discard, remove, temporary_path
from slurmtune_trainer.core.integrity import is_intact
from slurmtune_trainer.core.records import LossHistory, PlanInputs, Prepared, load
from slurmtune_trainer.hub.fingerprint import inputs_intact
from slurmtune_trainer.metrics.records import Assessment, EvalSet, ModelScores
from slurmtune_trainer.planning.advice import batch_warnings
from slurmtune_trainer.planning.checks import context_warnings
from slurmtune_trainer.planning.memory import scoring_gpus
from slurmtune_trainer.planning.plan import plan_of
from slurmtune_trainer.runtime.checkpoint_folder import CheckpointFolder
from slurmtune_trainer.runtime.result_files import SIDES, ResultFiles, Side


class Scored(NamedTuple):
    assessment: Assessment
    base: ModelScores
    tuned: ModelScores


class Workspace(ResultFiles):
    def __init__(self, spec: JobSpec) -> None:
        self._spec = spec
        self.fingerprint = spec.fingerprint
        self.cache = Path(spec.cache)
        self.ownership = Ownership(Path(spec.directory), spec.job)

    def of(self, other: Prepared) -> "Workspace":
        """The folders of another recipe of this run."""
        return Workspace(self._spec.model_copy(update={"fingerprint": other.fingerprint}))

    @property
    def results(self) -> Path:
        assert self.fingerprint
        return Path(self._spec.directory, self.fingerprint)

    @property
    def scratch(self) -> Path:
        """The folder for checkpoints, and all else that is needed only until training ends."""
        return Path(self._spec.scratch, self.results.name, "checkpoints")

    def checkpoints(self, prepared: Prepared) -> CheckpointFolder:
        """Of this recipe, or of another of the run."""
        return CheckpointFolder(self.of(prepared).scratch, prepared.recipe.training.select == "best")

    def snapshot(self, step: int) -> Path:
        return self.results / "snapshots" / f"step-{step}"

    def snapshots(self) -> dict[int, Path]:
        found = {path.name.removeprefix("step-"): path for path in self.results.glob("snapshots/step-*")}
        return {int(step): path for step, path in found.items() if step.isdigit()}

    @property
    def adapter(self) -> Path:
        return self.results / "adapter"

    @property
    def model(self) -> Path:
        return self.results / "model"

    @property
    def training_file(self) -> Path:
        return self.results / "training.json"

    @property
    def report_file(self) -> Path:
        return self.results / "report.html"

    @property
    def answers_file(self) -> Path:
        return self.results / "answers.jsonl"

    @property
    def eval_set_file(self) -> Path:
        settings = self._spec.evaluation.choices()
        for field in ("gate", "objective"):  # these read the scores, and change none
            settings.pop(field, None)
        return self.eval_sets_folder / f"{digest(settings)}.json"

    @property
    def pushed_file(self) -> Path:
        """Names what this run last pushed to its repository, under whichever fingerprint."""
        assert self._spec.output.hub
        return Path(self._spec.directory, "pushed", digest(self._spec.output.hub.repo))

    def atomic_write(self, target: Path) -> AbstractContextManager[Path]:
        """Writes `target` atomically, through a draft. First removes the drafts of killed jobs, as large as a model."""
        for draft in set(target.parent.glob(f"{PARTIAL}*-{target.name}")) - {self.temporary_path(target)}:
            self.ownership.check()
            remove(draft)
        return atomic_write(target, self.ownership.check, self._spec.job, with_manifest=True)

    def temporary_path(self, target: Path) -> Path:
        """The temporary path of rank 0's `atomic_write`, for the other ranks to write into."""
        return temporary_path(target, self._spec.job)

    def write(self, target: Path, text: str) -> None:
        with self.atomic_write(target) as draft:
            draft.write_text(text, encoding="utf-8")

    def store(self, target: Path, record: Model) -> None:
        self.write(target, record.model_dump_json(indent=2, exclude_none=True))

    def load_prepared(self) -> Prepared:
        """The inputs for a GPU stage, which must be just as prepare left them."""
        prepared = load(Prepared, self.recipe_file)
        if not (prepared and inputs_intact(prepared)):
            raise StageError(Exit.FILES_MISSING, "The model or the tokenised data has changed or gone since prepare.")
        return prepared

    def intact_weights(self) -> list[Literal["adapter", "model"]]:
        return [kind for kind in ("adapter", "model") if is_intact(self.results / kind, kind)]

    def is_trained(self, prepared: Prepared) -> bool:
        recipe = prepared.recipe
        return not recipe.trains or ("model" if recipe.tuning == "full" else "adapter") in self.intact_weights()

    def discard_derived(self) -> None:
        """Remove what came from earlier weights. On GPUs, training again does not give the very same ones."""
        self.ownership.check()
        for mark in Path(self._spec.directory).glob("pushed/*"):
            if Path(mark.read_text(encoding="utf-8")).parent == self.results:
                remove(mark)
        for path in (self.scores_folder, self.model, self.report_file, self.answers_file, self.all_scores_file):
            discard(path)

    def tuned_adapter(self, prepared: Prepared) -> Path | None:
        """The adapter that the run is about: its own, or for the task evaluate the one given."""
        if not prepared.recipe.trains:
            return Path(prepared.start.adapter) if prepared.start.adapter else None
        return None if prepared.recipe.tuning == "full" else self.adapter

    def eval_set(self) -> EvalSet | None:
        return load(EvalSet, self.eval_set_file)

    def needs_the_models(self, eval_set: EvalSet) -> bool:
        """Whether answers are missing. Grading the stored ones needs no GPU."""
        sides: list[Side] = [*SIDES, "teacher"] if eval_set.has_teacher else [*SIDES]
        has_benchmarks = all(len(self.benchmark_results(eval_set, side)) == len(eval_set.benchmarks) for side in sides)
        has_answers = all(load(ModelScores, self.scores_file(eval_set.key, side)) for side in sides)
        return not (eval_set.parts and has_benchmarks and has_answers)

    def teachers_scores(self, eval_set: EvalSet) -> ModelScores | None:
        return load(ModelScores, self.scores_file(eval_set.key, "teacher")) if eval_set.has_teacher else None

    def scored(self) -> Scored | None:
        if not (eval_set := self.eval_set()):
            return None
        assessment = load(Assessment, self.assessment_file(eval_set))
        if assessment and (both := self.model_scores(eval_set.key)):
            return Scored(assessment, *both)
        return self._scored_by_first_release(eval_set.released_key if eval_set.parts else eval_set.key)

    def _scored_by_first_release(self, key: str | None) -> Scored | None:
        """A finished run is not scored again, unless its gate now asks for what 0.1.0 did not measure."""
        if not (key and (both := self.model_scores(key))):
            return None
        (base, tuned), evaluation = both, self._spec.evaluation
        samples = {str(metric): count for metric, count in tuned.samples.items()}
        if any(rule.better for rule in evaluation.gate) or any(
            name not in samples for _, name in evaluation.required_scores
        ):
            return None
        sizes = {"rows": samples["loss"], "prompts": len(tuned.answers), "samples": samples}
        return Scored(Assessment(scores=Scores(base=base.metrics, tuned=tuned.metrics, **sizes)), base, tuned)

    def scores(self) -> Scores | None:
        return scored.assessment.scores if (scored := self.scored()) else None

    def must_merge(self, prepared: Prepared) -> bool:
        return self._spec.output.merge and bool(self.tuned_adapter(prepared)) and not is_intact(self.model, "model")

    def to_push(self, prepared: Prepared) -> Path | None:
        """The folder that belongs on the Hub and is not there."""
        spec = self._spec
        if not spec.output.hub or spec.evaluation.breaches(self.scores()):
            return None
        folder = self.model if spec.output.merge or prepared.recipe.tuning == "full" else self.adapter
        is_there = self.pushed_file.exists() and self.pushed_file.read_text(encoding="utf-8") == str(folder)
        return None if is_there else folder

    def survey(self, prepared: Prepared) -> Report:
        """What is done, and which stage comes next."""
        progress, eval_set = Progress(step=prepared.first_step, total_steps=prepared.total_steps), self.eval_set()
        advice = batch_warnings(prepared, self._spec.hardware) if self._spec.stage == "prepare" else []
        report = Report(
            next="train",
            fingerprint=prepared.fingerprint,
            finished_step=prepared.finished.step if prepared.finished else None,
            data=prepared.sizes.summary,
            plan=plan_of(prepared, self._spec) if self._spec.stage == "prepare" else None,  # training has its own
            warnings=None if self._spec.stage == "train" else warnings_of(prepared, eval_set) + advice,
            progress=progress,
        )
        if not self.is_trained(prepared):
            return report
        progress.step = prepared.last_step
        if trained := load(LossHistory, self.training_file):
            report.progress = trained.progress(prepared.total_steps)
            report.selected_step = trained.best_step() if prepared.recipe.training.select == "best" else None
        if scored := self.scored():
            report.scores, report.warnings = (
                scored.assessment.scores,
                warnings_of(prepared, eval_set, scored.assessment),
            )
        must_score = not eval_set or bool(eval_set.rows and not scored)
        report.next = "evaluate" if must_score or self.must_merge(prepared) or self.to_push(prepared) else "done"
        # Grading, merging and pushing need no GPU.
        needs_gpus = must_score and (not eval_set or self.needs_the_models(eval_set))
        inputs = eval_set.plan_inputs(prepared) if eval_set else prepared
        report.scoring_gpus = scoring_gpus(inputs, self._spec.hardware) if needs_gpus else 0
        report.files = [*self.intact_weights()]
        report.files += [name for name in ("report.html", "answers.jsonl") if (self.results / name).exists()]
        return report


def warnings_of(inputs: PlanInputs, eval_set: EvalSet | None, assessment: Assessment | None = None) -> list[str]:
    """The gravest first, since a job's report may have no room for the last."""
    longest = max(inputs.sizes, eval_set.sizes if eval_set else inputs.sizes, key=lambda sizes: sizes.longest)
    of_training = [*inputs.shape.warnings, *context_warnings(inputs.shape, longest), *inputs.sizes.warnings]
    if isinstance(inputs, Prepared) and inputs.starts_over:
        of_training.insert(0, inputs.starts_over)
    return [*(assessment.warnings if assessment else []), *of_training, *(eval_set.sizes.warnings if eval_set else [])]
