"""The first stage, with no GPU: pin the inputs, find every mistake that can be found, and say what is left to do."""

import logging
from importlib.util import find_spec
from pathlib import Path

from slurmtune_api.meta import RERUN_ANNOTATION
from slurmtune_trainer import fingerprint, inputs, origin
from slurmtune_trainer.data.store import Tokens
from slurmtune_trainer.errors import InputError
from slurmtune_trainer.evaluate.exam import check_gate, set_exam
from slurmtune_trainer.files import size_of
from slurmtune_trainer.job import Job
from slurmtune_trainer.lineage import continued
from slurmtune_trainer.planning.limits import check_free_space, check_quota, check_scoring_fits, check_training_fits
from slurmtune_trainer.planning.plan import storage_of
from slurmtune_trainer.planning.study import Study
from slurmtune_trainer.publish.conclusion import conclude
from slurmtune_trainer.publish.push import check_token
from slurmtune_trainer.records import Exam, Prepared, load
from slurmtune_trainer.tracking import check_trackers

log = logging.getLogger(__name__)


def prepare(job: Job) -> None:
    workspace, order = job.workspace, job.order
    prepared = pinned = load(Prepared, workspace.recipe_file) if workspace.fingerprint else None
    if not (prepared and (workspace.survey(prepared).next == "done" or prepared.inputs_intact())):
        prepared = _resolve(job, pinned)
    exam = load(Exam, workspace.exam_file) if pinned else None
    if not (exam and (exam.tokens_intact() or workspace.survey(prepared).next == "done")):
        exam = set_exam(order.evaluation, prepared, Tokens(Path(prepared.tokens_path)), workspace.cache, job.busy)
        workspace.store(workspace.exam_file, exam)

    following = workspace.survey(prepared).next
    if following != "done":
        _check_ahead(job, prepared, exam, trains=following == "train")
    if following == "train":
        workspace.scratch.mkdir(parents=True, exist_ok=True)  # fails here, not at the first save
        needed = storage_of(prepared, order)
        check_free_space(needed._replace(cache=0, scratch=max(needed.scratch - size_of(workspace.scratch), 0)), order)
    log.info("Fingerprint %s. Next: %s", prepared.fingerprint, following)
    conclude(job, prepared)


def _resolve(job: Job, pinned: Prepared | None) -> Prepared:
    order, workspace, cache = job.order, job.workspace, job.workspace.cache
    recipe = continued(order.recipe, order.parent, cache)
    job.busy("finding the model")
    files = origin.find(recipe.model, pinned.start.commit if pinned else None)
    study, tokens = inputs.study_of(recipe, files, cache, job.busy)
    if not inputs.has_weights(recipe, files):  # a download can take an hour, so all that can fail does so first
        _check_ahead(job, study, set_exam(order.evaluation, study, tokens, cache, job.busy), trains=True)
        check_free_space(storage_of(study, order), order)

    job.busy("fetching the weights")
    weights = inputs.weights_digest(recipe, files, cache)
    workspace.fingerprint = fingerprint.fingerprint(recipe, tokens.contents.digest, weights, study.total_steps)
    if pinned and workspace.fingerprint != pinned.fingerprint:
        raise InputError(
            "InputsChanged",
            "The model or the data has changed since this run was prepared, and its own copy is gone. Put the "
            f"earlier one back, or train on the new one. Either way, then set the annotation {RERUN_ANNOTATION}.",
        )
    prepared = Prepared(
        **dict(study),
        fingerprint=workspace.fingerprint,
        start=inputs.start_of(recipe, files, weights, cache),
        tokens_path=str(tokens.folder),
    )
    workspace.store(workspace.recipe_file, prepared)
    return prepared


def _check_ahead(job: Job, study: Study, exam: Exam, *, trains: bool) -> None:
    """What would otherwise fail on the GPUs, or after them."""
    order = job.order
    if trains or study.recipe.task == "evaluate":
        check_training_fits(study, order.hardware)
        check_quota(study, order)
    check_scoring_fits(exam.sized(study), order.hardware)
    recipe = study.recipe
    if (recipe.tuning == "qlora" or recipe.training.optimizer == "adamw8bit") and not find_spec("bitsandbytes"):
        raise InputError("PackageMissing", "qlora and adamw8bit need bitsandbytes. Install it in the jobs' Python.")
    check_gate(order.evaluation, exam, recipe.model)
    check_trackers(order.tracking)
    if order.output.hub:
        check_token(order.output.hub)
