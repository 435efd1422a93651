"""The first stage, with no GPU: pin the inputs, find every mistake that can be found, and say what is left to do."""

import logging
from importlib.util import find_spec
from pathlib import Path

from slurmtune_api.meta import RERUN_ANNOTATION
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.files import size_of
from slurmtune_trainer.core.records import EvalSet, PlanInputs, Prepared, load
from slurmtune_trainer.data.store import TokenizedData
from slurmtune_trainer.hub import model_files
from slurmtune_trainer.hub.fingerprint import fingerprint, inputs_intact
from slurmtune_trainer.metrics.registry import check_gate
from slurmtune_trainer.planning.checks import check_free_space, check_quota, check_scoring_fits, check_training_fits
from slurmtune_trainer.planning.plan import storage_of
from slurmtune_trainer.reporting.push import check_token
from slurmtune_trainer.runtime.tracking.trackers import check_trackers
from slurmtune_trainer.stages import resolve
from slurmtune_trainer.stages.finish import conclude
from slurmtune_trainer.stages.job import Job
from slurmtune_trainer.stages.lineage import continued
from slurmtune_trainer.tasks.base import task_for

log = logging.getLogger(__name__)


def prepare(job: Job) -> None:
    workspace, spec = job.workspace, job.spec
    prepared = pinned = load(Prepared, workspace.recipe_file) if workspace.fingerprint else None
    if not (prepared and (workspace.survey(prepared).next == "done" or inputs_intact(prepared))):
        prepared = _resolve(job, pinned)
    eval_set = load(EvalSet, workspace.eval_set_file) if pinned else None
    if not (eval_set and (eval_set.tokens_intact() or workspace.survey(prepared).next == "done")):
        tokens = TokenizedData(Path(prepared.tokens_path))
        eval_set = resolve.pin_eval_set(spec.evaluation, prepared, tokens, workspace.cache, job.reporter.set_activity)
        workspace.store(workspace.eval_set_file, eval_set)

    next_stage = workspace.survey(prepared).next
    if next_stage != "done":
        _preflight(job, prepared, eval_set, trains=next_stage == "train")
    if next_stage == "train":
        workspace.scratch.mkdir(parents=True, exist_ok=True)  # fails here, not at the first save
        needed = storage_of(prepared, spec)
        check_free_space(needed._replace(cache=0, scratch=max(needed.scratch - size_of(workspace.scratch), 0)), spec)
    log.info("Fingerprint %s. Next: %s", prepared.fingerprint, next_stage)
    conclude(job, prepared)


def _resolve(job: Job, pinned: Prepared | None) -> Prepared:
    spec, workspace, cache = job.spec, job.workspace, job.workspace.cache
    recipe = continued(spec.recipe, spec.parent, cache)
    job.reporter.set_activity("finding the model")
    files = model_files.find(recipe.model, pinned.start.commit if pinned else None)
    inputs, tokens = resolve.plan_inputs_of(recipe, files, cache, job.reporter.set_activity)
    if not resolve.has_weights(recipe, files):  # a download can take an hour, so all that can fail does so first
        eval_set = resolve.pin_eval_set(spec.evaluation, inputs, tokens, cache, job.reporter.set_activity)
        _preflight(job, inputs, eval_set, trains=True)
        check_free_space(storage_of(inputs, spec), spec)

    job.reporter.set_activity("fetching the weights")
    weights = resolve.weights_digest(recipe, files, cache)
    of_task = task_for(recipe).fingerprint_parts() | inputs.shape.fingerprint_parts
    workspace.fingerprint = fingerprint(recipe, tokens.contents.digest, weights, inputs.total_steps, of_task)
    if pinned and workspace.fingerprint != pinned.fingerprint:
        raise InputError(
            "InputsChanged",
            "The model or the data has changed since this run was prepared, and its own copy is gone. Put the "
            f"earlier one back, or train on the new one. Either way, then set the annotation {RERUN_ANNOTATION}.",
        )
    prepared = Prepared(
        **dict(inputs),
        fingerprint=workspace.fingerprint,
        start=resolve.start_of(recipe, files, weights, cache),
        tokens_path=str(tokens.folder),
    )
    workspace.store(workspace.recipe_file, prepared)
    return prepared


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
