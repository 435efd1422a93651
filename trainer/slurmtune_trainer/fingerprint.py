"""Names for what decides a result: content, never paths or dates.

Fingerprints are permanent. A change here would make every finished run train again.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from slurmtune_api.base import digest
from slurmtune_api.recipe import Recipe
from slurmtune_trainer.files import write_text

SETTINGS_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken")
DEFAULT_LEARNING_RATE = 2e-4


def settings_files(model: Path) -> list[Path]:
    """The config, the tokenizer and the chat template."""
    return sorted(path for path in model.glob("*") if path.suffix in SETTINGS_SUFFIXES)


def weight_files(model: Path) -> list[Path]:
    # Mistral publishes its weights a second time under this name, in a layout that Transformers does not read.
    safetensors = [path for path in model.glob("*.safetensors") if not path.name.startswith("consolidated")]
    return sorted(safetensors or model.glob("pytorch_model*.bin"))


def stamp(model: Path) -> str:
    """A quick check that a model's files are still the ones that were fingerprinted."""
    return digest([_file_stamp(path) for path in settings_files(model) + weight_files(model) if path.exists()])


def content_digest(files: Iterable[Path], cache: Path) -> str:
    return digest({path.name: _sha256(path, cache) for path in files})


def data_key(recipe: Recipe, rows_digest: str, settings_digest: str) -> str:
    """Names the tokenised data, which runs with other optimiser settings share."""
    data = recipe.data.choices()
    data.pop("maxSkipped", None)  # decides whether a run starts, not what it learns
    template_variables = recipe.model.chat_template_kwargs
    return digest({"rows": rows_digest, "model": settings_digest, "template": template_variables, "data": data})


def fingerprint(recipe: Recipe, data: str, weights_digest: str, total_steps: int) -> str:
    training = recipe.training.choices() | {
        "learningRate": recipe.training.learning_rate or DEFAULT_LEARNING_RATE,
        "steps": total_steps,
    }
    if recipe.training.max_steps is None:
        training["epochs"] = recipe.training.epochs or 1.0
    lora = recipe.lora.choices() | {"targets": sorted(set(recipe.lora.targets))}
    return digest(
        {
            "task": recipe.task,
            "method": recipe.method,
            "data": data,
            "weights": weights_digest,
            "lora": lora,
            "training": training,
        }
    )


def _file_stamp(path: Path) -> tuple[str, int, int]:
    facts = path.stat()
    return str(path.resolve()), facts.st_size, facts.st_mtime_ns


def _sha256(path: Path, cache: Path) -> str:
    """Remembered by path, size and time, since reading a large model takes minutes."""
    note = cache / "digests" / digest(_file_stamp(path))
    if not note.exists():
        with path.open("rb") as file:
            write_text(note, hashlib.file_digest(file, "sha256").hexdigest())
    return note.read_text()
