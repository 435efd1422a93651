"""The first stage of a prediction, with no GPU: pin the model and the prompts, and say whether work is left."""

import logging
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

from slurmtune_api.job_spec import JobSpec
from slurmtune_api.meta import RERUN_ANNOTATION
from slurmtune_api.recipe import Dataset, Recipe
from slurmtune_api.report import Report
from slurmtune_api.results import DataSummary, Plan, Progress
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.prediction_record import finished
from slurmtune_trainer.core.records import PlanInputs, Prepared, load
from slurmtune_trainer.data.prompt_store import FIELDS_FILE, PromptStore
from slurmtune_trainer.data.sources.dataset import items_of
from slurmtune_trainer.data.sources.findings import Findings
from slurmtune_trainer.data.tokenize.prompt_cache import is_whole, prompts_of
from slurmtune_trainer.hub import model_files
from slurmtune_trainer.hub.fingerprint import fingerprint, weights_intact
from slurmtune_trainer.planning.checks import check_free_space, check_quota
from slurmtune_trainer.planning.plan import Storage, storage_of
from slurmtune_trainer.planning.prediction import at_full_length, check_copy_fits, prediction_plan
from slurmtune_trainer.runtime.predictions import PreparedPrediction
from slurmtune_trainer.runtime.result_files import ResultAt
from slurmtune_trainer.stages import resolve
from slurmtune_trainer.stages.job import Job
from slurmtune_trainer.stages.lineage import continued
from slurmtune_trainer.stages.scored_rows import SetActivity

log = logging.getLogger(__name__)
DEFAULT_MAX_NEW_TOKENS = 1024  # permanent, like every default


def prepare(job: Job) -> None:
    workspace, spec = job.workspace, job.spec
    pinned = load(PreparedPrediction, workspace.recipe_file) if workspace.fingerprint else None
    prepared = pinned = pinned if pinned and pinned.max_new_tokens == _max_new_tokens(spec) else None
    if not (prepared and (finished(workspace.results) or inputs_intact(prepared))):
        prepared = _resolve(job, pinned)
    planned = at_full_length(prepared, prepared.max_new_tokens)
    if not finished(workspace.results):
        _preflight(planned, spec)
        workspace.scratch.mkdir(parents=True, exist_ok=True)  # fails here, not at the first save
        copied_fields = Path(prepared.tokens_path, FIELDS_FILE).stat().st_size
        check_free_space(Storage(cache=0, scratch=0, results=copied_fields), spec)
    report = survey(prepared, workspace.results)
    report.plan = prediction_plan(planned, spec)
    for warning in report.warnings or []:
        log.info("Warning: %s", warning)
    log.info("Fingerprint %s. Next: %s", prepared.fingerprint, report.next)
    job.reporter.report(report)


def survey(prepared: PreparedPrediction, results: Path) -> Report:
    """What is done, and which stage comes next."""
    record, warnings = finished(results), _warnings(prepared)
    if record and record.capped:
        cut = f"{record.capped} answers were cut off at the limit on their length, and details.jsonl names them."
        warnings.insert(0, f"{cut} evaluation.maxNewTokens is {prepared.max_new_tokens}.")
    return Report(
        next="done" if record else "train",
        fingerprint=prepared.fingerprint,
        data=prepared.sizes.summary,
        progress=Progress(step=prepared.total_steps if record else 0, total_steps=prepared.total_steps),
        warnings=warnings,
        files=["predictions.jsonl"] if record else [],
        scoring_gpus=0,
    )


def inputs_intact(prepared: Prepared) -> bool:
    return is_whole(Path(prepared.tokens_path)) and weights_intact(prepared.start)


def preview(spec: JobSpec, show: int) -> tuple[DataSummary, Plan, list[str], list[str]]:
    """For `slurmtune plan`: the data, the plan, the first prompts and the warnings. It fetches no weights."""
    files = model_files.find(spec.recipe.model)
    inputs, store = _plan_inputs(spec.recipe, files, Path(spec.cache), log.info)
    _preflight(planned := at_full_length(inputs, _max_new_tokens(spec)), spec)
    shown = []
    if show:
        tokenizer = store.tokenizer(spec.recipe.model.trust_remote_code)
        asked = (prompt for prompt in store.prompts(range(store.row_count)) if not prompt.skipped)
        shown = [str(tokenizer.decode(prompt.tokens.tolist())) for prompt in islice(asked, show)]
    return inputs.sizes.summary, prediction_plan(planned, spec), shown, _warnings(inputs)


def asked_like(recipe: Recipe, parent: Recipe) -> Recipe:
    """A model must be asked as it was taught. So a source that does not say how to read it is read as the parent's."""
    first, *others = ({"template": dataset.template, "columns": dataset.columns} for dataset in parent.datasets)
    if any(other != first for other in others) or not any(first.values()):
        return recipe

    def inherited(own: Dataset) -> Dataset:
        if own.template or own.columns or own.format:
            return own
        like_parent = own.model_copy(update=first)
        try:
            next(items_of(like_parent, need_answer=False, findings=Findings(like_parent)))
        except InputError:  # it lacks the parent's columns
            return own
        return like_parent

    return recipe.model_copy(update={"datasets": list(map(inherited, recipe.datasets))})


def _resolve(job: Job, pinned: PreparedPrediction | None) -> PreparedPrediction:
    spec, workspace, cache, limit = job.spec, job.workspace, job.workspace.cache, _max_new_tokens(job.spec)
    recipe = continued(spec.recipe, spec.parent, cache)
    if spec.parent and (parent := load(Prepared, ResultAt(Path(spec.parent)).recipe_file)):
        recipe = asked_like(recipe, parent.recipe)
    job.reporter.set_activity("finding the model")
    files = model_files.find(recipe.model, pinned.start.commit if pinned else None)
    inputs, store = _plan_inputs(recipe, files, cache, job.reporter.set_activity)
    if recipe.datasets != spec.recipe.datasets:
        inputs.sizes.warnings.append(f"Rows are read with the template and columns of {spec.recipe.model.from_run}.")
    if not resolve.has_weights(recipe, files):  # a download can take an hour, so all that can fail does so first
        _preflight(planned := at_full_length(inputs, limit), spec)
        check_free_space(storage_of(planned, spec), spec)

    job.reporter.set_activity("fetching the weights")
    weights = resolve.weights_digest(recipe, files, cache)
    workspace.fingerprint = fingerprint(recipe, store.contents.digest, weights, 0, {"maxNewTokens": limit})
    if pinned and workspace.fingerprint != pinned.fingerprint:
        raise InputError(
            "InputsChanged",
            "The model or the rows have changed since this run was prepared, and its own copy is gone. Put the "
            f"earlier ones back, or answer the new ones. Either way, then set the annotation {RERUN_ANNOTATION}.",
        )
    prepared = PreparedPrediction(
        **dict(inputs),
        fingerprint=workspace.fingerprint,
        start=resolve.start_of(recipe, files, weights, cache),
        tokens_path=str(store.folder),
        max_new_tokens=limit,
    )
    workspace.store(workspace.recipe_file, prepared)
    return prepared


def _plan_inputs(
    recipe: Recipe, files: model_files.ModelFiles, cache: Path, set_activity: SetActivity
) -> tuple[PlanInputs, PromptStore]:
    cache.mkdir(parents=True, exist_ok=True)
    set_activity("checking the model")
    shape = resolve.shape_of(recipe, files, cache)
    store = prompts_of(recipe, files, shape.positions, cache, set_activity)
    if (largest := store.contents.largest_token) >= shape.vocabulary:
        message = f"The tokenizer gives token {largest}, and the model has only {shape.vocabulary} embeddings."
        raise InputError("InvalidModel", f"{message} Use the tokenizer that belongs to the model.")
    return PlanInputs(recipe=recipe, shape=shape, sizes=store.sizes, total_steps=store.row_count), store


def _preflight(planned: PlanInputs, spec: JobSpec) -> None:
    check_copy_fits(planned, spec.hardware)
    check_quota(planned, spec)
    if planned.recipe.tuning == "qlora" and not find_spec("bitsandbytes"):
        raise InputError("PackageMissing", "qlora needs bitsandbytes. Install it in the jobs' Python.")


def _max_new_tokens(spec: JobSpec) -> int:
    return spec.evaluation.max_new_tokens or DEFAULT_MAX_NEW_TOKENS


def _warnings(inputs: PlanInputs) -> list[str]:
    return [*inputs.sizes.warnings, *inputs.shape.warnings]
