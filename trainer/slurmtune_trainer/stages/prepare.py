"""The first stage, with no GPU: pin the inputs, find every mistake that can be found, and say what is left to do."""

import logging
import shutil
from importlib.util import find_spec
from pathlib import Path

from slurmtune_api.meta import RERUN_ANNOTATION
from slurmtune_api.recipe import Recipe
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.files import discard, size_of
from slurmtune_trainer.core.records import PlanInputs, Prepared, load
from slurmtune_trainer.data.store import SKIPPED_FILE, TokenizedData
from slurmtune_trainer.hub import model_files
from slurmtune_trainer.hub.fingerprint import fingerprint, inputs_intact
from slurmtune_trainer.metrics.records import EvalSet
from slurmtune_trainer.metrics.rewards import check_unchanged, rewards_digest
from slurmtune_trainer.planning.advice import batch_warnings
from slurmtune_trainer.planning.checks import check_free_space, check_quota, check_scoring_fits, check_training_fits
from slurmtune_trainer.planning.plan import storage_of
from slurmtune_trainer.reporting.push import check_token
from slurmtune_trainer.runtime.tracking.trackers import check_trackers
from slurmtune_trainer.runtime.workspace import Workspace, warnings_of
from slurmtune_trainer.stages import resolve
from slurmtune_trainer.stages.continuation import cut_short, extended
from slurmtune_trainer.stages.eval_set import check_gate, check_graders, pin_eval_set, without_rewards
from slurmtune_trainer.stages.finish import conclude
from slurmtune_trainer.stages.job import Job
from slurmtune_trainer.stages.lineage import continued
from slurmtune_trainer.stages.reward_checks import RewardChecks
from slurmtune_trainer.stages.teacher import compare_tokenizers, find_teacher, has_weights, pin_teacher, with_teacher
from slurmtune_trainer.tasks.base import task_for

log = logging.getLogger(__name__)


def prepare(job: Job) -> None:
    workspace, spec = job.workspace, job.spec
    pinned = _pinned(job)
    prepared = _as_asked(job, pinned if pinned and _is_usable(workspace, pinned) else _resolve(job, pinned))
    if not (pinned and (eval_set := _still_usable(job, prepared))):
        if spec.evaluation.graders and _lacks_columns(prepared):
            # Graders read the rows' other columns, which 0.1.0 did not keep.
            prepared = _as_asked(job, _resolve(job, prepared))
        eval_set = _pin_eval_set(job, prepared, TokenizedData(Path(prepared.tokens_path)))
        workspace.store(workspace.eval_set_file, eval_set)
        _list_skipped_rows(workspace, prepared, eval_set)
    if (scored := workspace.scored()) and scored.assessment.has_failed_marks and inputs_intact(prepared):
        discard(workspace.assessment_file(eval_set))  # the judge may be back

    next_stage = workspace.survey(prepared).next
    if next_stage != "done":
        _preflight(job, prepared, eval_set, trains=next_stage == "train")
    if next_stage == "train":
        check_unchanged(task_for(prepared.recipe).rewards, prepared.rewards_digest)
        workspace.scratch.mkdir(parents=True, exist_ok=True)  # fails here, not at the first save
        needed = storage_of(prepared, spec)
        check_free_space(needed._replace(cache=0, scratch=max(needed.scratch - size_of(workspace.scratch), 0)), spec)
    for warning in warnings_of(prepared, eval_set) + batch_warnings(prepared, job.spec.hardware):
        log.info("Warning: %s", warning)
    log.info("Fingerprint %s. Next: %s", prepared.fingerprint, next_stage)
    conclude(job, prepared)


def _pinned(job: Job) -> Prepared | None:
    """The whole run's recipe, unless it was cut short, is still to be, and has its result."""
    workspace = job.workspace
    pinned = load(Prepared, workspace.recipe_file) if workspace.fingerprint else None
    if not (pinned and pinned.finished) or (job.spec.finish and workspace.is_trained(pinned)):
        return pinned
    workspace.fingerprint = pinned.finished.whole
    return load(Prepared, workspace.recipe_file)


def _is_usable(workspace: Workspace, pinned: Prepared) -> bool:
    return workspace.survey(pinned).next == "done" or inputs_intact(pinned)


def _as_asked(job: Job, prepared: Prepared) -> Prepared:
    is_cut_short = job.spec.finish and not job.workspace.is_trained(prepared)
    return cut_short(prepared, job.workspace) if is_cut_short else prepared


def _still_usable(job: Job, prepared: Prepared) -> EvalSet | None:
    workspace, eval_set = job.workspace, job.workspace.eval_set()
    is_usable = eval_set and (eval_set.is_intact(workspace.cache) or workspace.survey(prepared).next == "done")
    return eval_set if is_usable else None


def _list_skipped_rows(workspace: Workspace, prepared: Prepared, eval_set: EvalSet) -> None:
    scored = [part.tokens_path for part in eval_set.parts]
    folders = dict.fromkeys(filter(None, [prepared.tokens_path, prepared.validation_path, *scored]))
    lists = [file for folder in folders if (file := Path(folder, SKIPPED_FILE)).exists() and file.stat().st_size]
    if not lists:
        discard(workspace.results / SKIPPED_FILE)
        return
    with workspace.atomic_write(workspace.results / SKIPPED_FILE) as draft, draft.open("wb") as joined:
        for file in lists:
            with file.open("rb") as part:
                shutil.copyfileobj(part, joined)


def _lacks_columns(prepared: Prepared) -> bool:
    return TokenizedData(Path(prepared.tokens_path)).holdout_prompt_keys() is None


def _pin_eval_set(job: Job, inputs: PlanInputs, tokens: TokenizedData) -> EvalSet:
    spec, cache, reporter = job.spec, job.workspace.cache, job.reporter
    eval_set = pin_eval_set(spec.evaluation, inputs, tokens, cache, reporter.set_activity)
    graded, secrets = without_rewards(spec.evaluation, inputs.recipe), spec.secret_variables
    eval_set.sizes.warnings[:0] = RewardChecks(inputs, cache, reporter, secrets).run(tokens, eval_set)
    eval_set.sizes.warnings += check_graders(graded, eval_set, cache, reporter, secrets)
    return eval_set


def _resolve(job: Job, pinned: Prepared | None) -> Prepared:
    spec, workspace, cache = job.spec, job.workspace, job.workspace.cache
    recipe = continued(spec.recipe, spec.parent, cache)
    job.reporter.set_activity("finding the model")
    files = model_files.find(recipe.model, pinned.start.commit if pinned else None)
    commit = pinned.teacher_weights.commit if pinned and pinned.teacher_weights else None
    teacher = find_teacher(recipe, files, spec.teacher, commit, cache)
    inputs, tokens = resolve.plan_inputs_of(recipe, files, cache, job.reporter.set_activity)
    teacher = teacher and compare_tokenizers(teacher, recipe, files, tokens)
    if not (resolve.has_weights(recipe, files) and has_weights(teacher)):
        _check_before_download(job, with_teacher(inputs, teacher, cache), tokens)

    job.reporter.set_activity("fetching the weights")
    weights = resolve.weights_digest(recipe, files, cache)
    # An adapter from the Hub has only now brought its weights, whose names are part of the shape.
    inputs = inputs.model_copy(update={"shape": resolve.shape_of(recipe, files, cache)})
    of_task = task_for(recipe).fingerprint_parts() | inputs.shape.fingerprint_parts
    teacher_weights = None
    if teacher:
        teacher_weights, of_task["teacher"] = pin_teacher(teacher, recipe, files, weights, cache)
        inputs = with_teacher(inputs, teacher, cache)
    if inputs.validation_path:
        of_task["validation"] = TokenizedData(Path(inputs.validation_path)).contents.digest

    def fingerprint_of(recipe: Recipe, steps: int) -> str:
        return fingerprint(recipe, tokens.contents.digest, weights, steps, of_task)

    workspace.fingerprint = fingerprint_of(recipe, inputs.total_steps)
    if pinned and workspace.fingerprint != (pinned.finished.whole if pinned.finished else pinned.fingerprint):
        raise InputError(
            "InputsChanged",
            "The model or the data has changed since this run was prepared, and its own copy is gone. Put the "
            f"earlier one back, or train on the new one. Either way, then set the annotation {RERUN_ANNOTATION}.",
        )
    prepared = Prepared(
        **dict(inputs),
        fingerprint=workspace.fingerprint,
        start=resolve.start_of(recipe, files, weights, cache),
        teacher_weights=teacher_weights,
        tokens_path=str(tokens.folder),
        rewards_digest=rewards_digest(task_for(recipe).rewards),
    )
    prepared = extended(prepared, workspace, fingerprint_of)
    workspace.store(workspace.recipe_file, prepared)
    return prepared


def _check_before_download(job: Job, inputs: PlanInputs, tokens: TokenizedData) -> None:
    """A download can take an hour, so all that can fail does so first."""
    _preflight(job, inputs, _pin_eval_set(job, inputs, tokens), trains=True)
    check_free_space(storage_of(inputs, job.spec), job.spec)


def _preflight(job: Job, inputs: PlanInputs, eval_set: EvalSet, *, trains: bool) -> None:
    """Checks what would otherwise fail on the GPUs, or after them."""
    spec = job.spec
    if trains or not inputs.recipe.trains:
        check_training_fits(inputs, spec.hardware)
        check_quota(inputs, spec)
    check_scoring_fits(eval_set.plan_inputs(inputs), spec.hardware)
    recipe = inputs.recipe
    if (recipe.tuning == "qlora" or recipe.training.optimizer == "adamw8bit") and not find_spec("bitsandbytes"):
        raise InputError("PackageMissing", "qlora and adamw8bit need bitsandbytes. Install it in the jobs' Python.")
    check_gate(spec.evaluation, eval_set, recipe.model)
    check_trackers(spec.tracking)
    if spec.output.hub:
        check_token(spec.output.hub)
