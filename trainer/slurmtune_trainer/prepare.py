"""The first stage, with no GPU: pin the inputs, find every mistake that can be found, and say what is left to do."""

import logging
import tempfile
from importlib.metadata import version
from pathlib import Path

from slurmtune_api.base import digest
from slurmtune_api.run import RERUN_ANNOTATION
from slurmtune_trainer import fingerprint, hub
from slurmtune_trainer.checks import Capacity, check_whole
from slurmtune_trainer.data.build import tokenise
from slurmtune_trainer.data.spool import spool_conversations
from slurmtune_trainer.errors import InputError
from slurmtune_trainer.files import write_text
from slurmtune_trainer.job import Job
from slurmtune_trainer.train.batches import total_steps
from slurmtune_trainer.workspace import Prepared, load

log = logging.getLogger(__name__)


def prepare(job: Job) -> None:
    workspace = job.workspace
    prepared = pinned = load(Prepared, workspace.recipe_file) if workspace.fingerprint else None
    if not (prepared and (workspace.survey(prepared).next == "done" or prepared.inputs_intact())):
        prepared = _resolve(job, pinned.model_commit if pinned else None)
        if pinned and prepared.fingerprint != pinned.fingerprint:
            raise InputError(
                "InputsChanged",
                "The model or the data has changed since this run was prepared, and its own copy is gone. Put the "
                f"earlier one back, or train on the new one. Either way, then set the annotation {RERUN_ANNOTATION}.",
            )
        workspace.fingerprint = prepared.fingerprint
        workspace.store(workspace.recipe_file, prepared)
    report = workspace.survey(prepared)
    if report.next == "train":
        workspace.checkpoints.mkdir(parents=True, exist_ok=True)  # fails here, not at the first save
    log.info("Fingerprint %s. Next: %s", prepared.fingerprint, report.next)
    job.report(report)


def _resolve(job: Job, pinned_commit: str | None) -> Prepared:
    recipe, cache = job.order.recipe, job.workspace.cache
    job.busy("finding the model")
    model = hub.fetch_settings(recipe.model, pinned_commit)

    job.busy("reading the data")
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile("w+", encoding="utf-8", dir=cache) as file:
        spool = spool_conversations(recipe.datasets, file)

        settings_digest = fingerprint.content_digest(fingerprint.settings_files(model), cache)
        capacity = _capacity(job, model, settings_digest)
        job.busy("tokenising")
        key = fingerprint.data_key(recipe, spool.digest, settings_digest)
        tokens = tokenise(spool, recipe, model, cache / "tokens" / key)
        capacity.check(tokens.contents)

    job.busy("fetching the weights")
    hub.fetch_weights(recipe.model, model)
    weights = fingerprint.weight_files(model)
    check_whole(model, weights)
    steps = total_steps(recipe.training, tokens.summary.train_rows)
    return Prepared(
        fingerprint=fingerprint.fingerprint(recipe, key, fingerprint.content_digest(weights, cache), steps),
        recipe=recipe,
        model_path=str(model),
        model_commit=hub.commit_of(recipe.model, model),
        model_stamp=fingerprint.stamp(model),
        tokens_path=str(tokens.folder),
        data=tokens.summary,
        total_steps=steps,
    )


def _capacity(job: Job, model: Path, settings_digest: str) -> Capacity:
    """Cached, because importing torch would be most of the time of a prepare that finds all else in the cache."""
    recipe, memory = job.order.recipe, job.order.gpu_memory_bytes
    question = [settings_digest, recipe.lora.choices(), memory, version("transformers"), version("peft")]
    answer = job.workspace.cache / "checked" / f"{digest(question)}.json"
    if not answer.exists():
        from slurmtune_trainer.dry_run import dry_run

        write_text(answer, dry_run(model, recipe.model.source, recipe.lora, memory).model_dump_json())
    return Capacity.model_validate_json(answer.read_bytes())
