"""Names for what decides a result: content, never paths or dates.

Fingerprints are permanent. A change here would make every finished run train again.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from slurmtune_api.base import digest
from slurmtune_api.recipe import Recipe
from slurmtune_trainer.files import write_text
from slurmtune_trainer.origin import Origin, settings_files, weight_files


def stamp(*folders: Path) -> str:
    """A quick check that the files there are still the ones that were fingerprinted."""
    files = [path for folder in folders for path in settings_files(folder) + weight_files(folder)]
    return digest([_file_stamp(path) for path in files if path.exists()])


def content_digest(files: Iterable[Path], cache: Path) -> str:
    return digest({path.name: _sha256(path, cache) for path in files})


def settings_digest(origin: Origin, cache: Path) -> str:
    """Of the model's config, and of the tokenizer and template wherever they come from."""
    own = content_digest(settings_files(origin.model, origin.runs_code), cache)
    if (origin.tokenizer, origin.template) == (origin.model, None):
        return own
    template = [_sha256(path, cache) for path in settings_files(origin.template)] if origin.template else None
    return digest([own, content_digest(settings_files(origin.tokenizer), cache), template])


def weights_digest(origin: Origin, cache: Path) -> str:
    own = content_digest(weight_files(origin.model), cache)
    if not origin.adapter:
        return own
    return digest([own, content_digest([origin.adapter / "adapter_config.json", *weight_files(origin.adapter)], cache)])


def data_key(recipe: Recipe, rows_digest: str, settings_digest: str, scoring_only: bool = False) -> str:
    """Names the tokenised data, which runs with other optimiser settings share."""
    data = recipe.data.choices()
    data.pop("maxSkipped", None)  # decides whether a run starts, not what it learns
    if scoring_only:
        data["holdoutRows"] = "all"
    if recipe.task in ("dpo", "pretrain"):
        data["task"] = recipe.task
    if any(shares := [dataset.share for dataset in recipe.datasets]):
        data["shares"] = shares
    template_variables = recipe.model.chat_template_kwargs
    return digest({"rows": rows_digest, "model": settings_digest, "template": template_variables, "data": data})


def fingerprint(recipe: Recipe, data: str, weights_digest: str, total_steps: int) -> str:
    parts: dict[str, object] = {"task": recipe.task, "method": recipe.tuning, "data": data, "weights": weights_digest}
    if recipe.task != "evaluate":
        training = recipe.training.choices() | {"learningRate": recipe.learning_rate, "steps": total_steps}
        if recipe.training.max_steps is None:
            training["epochs"] = recipe.training.epochs or 1.0
        parts["training"] = training
        if recipe.tuning != "full" and not recipe.model.adapter:
            parts["lora"] = recipe.lora.choices() | {"targets": sorted(set(recipe.lora.targets))}
    if recipe.task == "dpo":
        parts["dpo"] = recipe.dpo.choices()
    return digest(parts)


def _file_stamp(path: Path) -> tuple[str, int, int]:
    facts = path.stat()
    return str(path.resolve()), facts.st_size, facts.st_mtime_ns


def _sha256(path: Path, cache: Path) -> str:
    """Remembered by path, size and time, since reading a large model takes minutes."""
    note = cache / "digests" / digest(_file_stamp(path))
    checksum = note.read_text() if note.exists() else ""
    if len(checksum) != 64:  # a note that is cut short would change the fingerprint
        with path.open("rb") as file:
            write_text(note, checksum := hashlib.file_digest(file, "sha256").hexdigest())
    return checksum
