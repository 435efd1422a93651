"""Fingerprints and cache keys: hashes of the content that decides a result, never of paths or dates.

Fingerprints are permanent. A change here would make every finished run train again.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from slurmtune_api.base import Json, digest
from slurmtune_api.recipe import Recipe
from slurmtune_trainer.core.files import write_text
from slurmtune_trainer.core.integrity import is_intact
from slurmtune_trainer.core.records import InitialWeights, Prepared, RowKind
from slurmtune_trainer.hub.model_files import ModelFiles, config_files, weight_files


def stamp(*folders: Path) -> str:
    """A hash of paths, sizes and mtimes: a quick check that the files are still those that were fingerprinted."""
    files = [path for folder in folders for path in config_files(folder) + weight_files(folder)]
    return digest([_file_stamp(path) for path in files if path.exists()])


def weights_intact(start: InitialWeights) -> bool:
    return stamp(*(Path(folder) for folder in (start.model, start.adapter, start.original) if folder)) == start.stamp


def inputs_intact(prepared: Prepared) -> bool:
    folders = filter(None, [prepared.tokens_path, prepared.validation_path])
    models = filter(None, [prepared.start, prepared.teacher_weights])
    return all(is_intact(Path(folder), "tokens") for folder in folders) and all(map(weights_intact, models))


def content_digest(files: Iterable[Path], cache: Path) -> str:
    return digest({path.name: _sha256(path, cache) for path in files})


def settings_digest(files: ModelFiles, cache: Path) -> str:
    """A hash of the model's config, and of the tokenizer and chat template wherever they come from."""
    own = content_digest(config_files(files.model, files.runs_code), cache)
    if files.add_tokens:
        own = digest([own, files.add_tokens])
    if (files.tokenizer, files.template) == (files.model, None):
        return own
    template = [_sha256(path, cache) for path in config_files(files.template)] if files.template else None
    return digest([own, content_digest(config_files(files.tokenizer), cache), template])


def weights_digest(files: ModelFiles, cache: Path) -> str:
    own = content_digest(weight_files(files.model), cache)
    if not files.adapter:
        return own
    return digest([own, content_digest([files.adapter / "adapter_config.json", *weight_files(files.adapter)], cache)])


def data_key(recipe: Recipe, kind: RowKind, rows_digest: str, settings_digest: str, scoring_only: bool = False) -> str:
    """The cache key of the tokenized data, which runs with other optimizer settings share."""
    data = recipe.data.choices()
    data.pop("maxSkipped", None)  # decides whether a run starts, not what it learns
    if scoring_only:
        data["holdoutRows"] = "all"
    if released_name := {"pairs": "dpo", "blocks": "pretrain"}.get(kind):
        data["task"] = released_name
    if any(shares := [dataset.share for dataset in recipe.datasets]):
        data["shares"] = shares
    template_variables = recipe.model.chat_template_kwargs
    return digest({"rows": rows_digest, "model": settings_digest, "template": template_variables, "data": data})


def fingerprint(recipe: Recipe, data: str, weights_digest: str, total_steps: int, of_task: Json) -> str:
    parts: dict[str, object] = {"task": recipe.task, "method": recipe.tuning, "data": data, "weights": weights_digest}
    if recipe.trains:
        training = recipe.training.choices() | {"learningRate": recipe.learning_rate, "steps": total_steps}
        if recipe.training.max_steps is None:
            training["epochs"] = recipe.training.epochs or 1.0
        parts["training"] = training
        if recipe.tuning != "full" and not recipe.model.adapter:
            parts["lora"] = recipe.lora.choices() | {"targets": sorted(set(recipe.lora.targets))}
    return digest(parts | of_task)


def _file_stamp(path: Path) -> tuple[str, int, int]:
    stat = path.stat()
    return str(path.resolve()), stat.st_size, stat.st_mtime_ns


def _sha256(path: Path, cache: Path) -> str:
    """Cached by path, size and mtime, since reading a large model takes minutes."""
    cached = cache / "digests" / digest(_file_stamp(path))
    checksum = cached.read_text() if cached.exists() else ""
    if len(checksum) != 64:  # a truncated cache entry would change the fingerprint
        with path.open("rb") as file:
            write_text(cached, checksum := hashlib.file_digest(file, "sha256").hexdigest())
    return checksum
