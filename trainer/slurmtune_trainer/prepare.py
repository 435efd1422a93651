"""The first stage, with no GPU: pin the inputs, find every mistake that can be found, and say what is left to do."""

import logging
import tempfile
from importlib.metadata import version
from pathlib import Path

from safetensors import SafetensorError, safe_open

from slurmtune_api.base import digest
from slurmtune_trainer import fingerprint, hub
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
    prepared = load(Prepared, workspace.recipe_file) if workspace.fingerprint else None
    if not (prepared and (workspace.survey(prepared).next == "done" or prepared.inputs_intact())):
        prepared = _resolve(job)
        workspace.fingerprint = prepared.fingerprint
        workspace.store(workspace.recipe_file, prepared)
    report = workspace.survey(prepared)
    if report.next == "train":
        workspace.checkpoints.mkdir(parents=True, exist_ok=True)  # fails here, not at the first save
    log.info("Fingerprint %s. Next: %s", prepared.fingerprint, report.next)
    job.report(report)


def _resolve(job: Job) -> Prepared:
    recipe, cache = job.order.recipe, job.workspace.cache
    job.busy("finding the model")
    model = hub.fetch_settings(recipe.model)

    job.busy("reading the data")
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile("w+", encoding="utf-8", dir=cache) as file:
        spool = spool_conversations(recipe.datasets, file)

        settings_digest = fingerprint.content_digest(fingerprint.settings_files(model), cache)
        _check_trainable_once(job, model, settings_digest)
        job.busy("tokenising")
        key = fingerprint.data_key(recipe, spool.digest, settings_digest)
        tokens = tokenise(spool, recipe, model, cache / "tokens" / key)

    job.busy("fetching the weights")
    hub.fetch_weights(recipe.model, model)
    weights = fingerprint.weight_files(model)
    _check_whole(weights)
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


def _check_trainable_once(job: Job, model: Path, settings_digest: str) -> None:
    """The check needs torch, whose import would be most of the time of a prepare that finds all else cached."""
    recipe, memory = job.order.recipe, job.order.gpu_memory_bytes
    question = [settings_digest, recipe.lora.choices(), memory, version("transformers"), version("peft")]
    passed = job.workspace.cache / "checked" / digest(question)
    if not passed.exists():
        from slurmtune_trainer.models import check_trainable

        check_trainable(model, recipe.model.source, recipe.lora, memory)
        write_text(passed, "")


def _check_whole(weights: list[Path]) -> None:
    for path in weights:
        if path.suffix == ".safetensors":
            try:
                with safe_open(path, "numpy"):
                    pass
            except SafetensorError as error:
                raise InputError("InvalidModel", f"{path} is cut short or damaged. Copy it again.") from error
