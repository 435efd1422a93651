"""Finds or downloads a run's model, adapter, tokenizer and chat template."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from slurmtune_api.recipe import BaseModelSpec, is_hub_id
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.integrity import find_damage
from slurmtune_trainer.hub.client import model_snapshot

SETTINGS_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken")
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_WEIGHTS = ["*.safetensors", "pytorch_model*.bin"]
_SETTINGS = [f"*{suffix}" for suffix in SETTINGS_SUFFIXES]


@dataclass(frozen=True)
class ModelFiles:
    model: Path
    tokenizer: Path
    template: Path | None = None
    adapter: Path | None = None
    runs_code: bool = False
    add_tokens: tuple[str, ...] = ()
    """To add to the tokenizer in these files."""


def find(spec: BaseModelSpec, pinned_commit: str | None = None) -> ModelFiles:
    """Fetches everything but the weights, so that a mistake in the data shows before a long download."""
    assert spec.source
    patterns = _patterns(spec)
    model = _folder("source", spec.source, patterns, pinned_commit or spec.revision)
    if not (model / "config.json").exists():
        is_adapter = (model / "adapter_config.json").exists()
        advice = "Name it as model.adapter" if is_adapter else "model.source must be a whole Transformers model"
        raise InputError("InvalidModel", f"{spec.source} has no config.json. {advice}.")
    adapter = _folder("adapter", spec.adapter, patterns) if spec.adapter else None
    if adapter and not (adapter / "adapter_config.json").exists():
        raise InputError("InvalidModel", f"{spec.adapter} has no adapter_config.json. Check model.adapter.")
    tokenizer = adapter if adapter and has_tokenizer(adapter) else model
    if spec.tokenizer:
        tokenizer = _folder("tokenizer", spec.tokenizer, patterns)
    template = _template(spec.chat_template, patterns)
    return ModelFiles(model, tokenizer, template, adapter, spec.trust_remote_code, tuple(spec.add_tokens))


def fetch_weights(spec: BaseModelSpec, files: ModelFiles) -> None:
    assert spec.source
    if files.adapter:
        _fetch(str(spec.adapter), files.adapter, ADAPTER_WEIGHTS)
        if not (files.adapter / ADAPTER_WEIGHTS).exists():
            raise InputError("InvalidModel", f"{spec.adapter} has no {ADAPTER_WEIGHTS}. Check model.adapter.")
    for pattern in _WEIGHTS:
        _fetch(spec.source, files.model, pattern)
        if weight_files(files.model):
            return
    raise InputError("InvalidModel", f"{spec.source} has no safetensors or PyTorch weights. Check model.source.")


def download(spec: BaseModelSpec, say: Callable[[str], None]) -> None:
    """All that `find` and `fetch_weights` would take from the Hub. It passes over paths."""
    weights = {"adapter": [ADAPTER_WEIGHTS], "source": [] if spec.from_scratch else _WEIGHTS}
    for field in ("tokenizer", "chat_template", "adapter", "source"):
        if is_hub_id(source := getattr(spec, field)):
            say(f"fetching the model {source}")
            folder = model_snapshot(source, spec.revision if field == "source" else None, _patterns(spec))
            for pattern in weights.get(field, []):
                _fetch(source, folder, pattern)
                if weight_files(folder):
                    break


def _patterns(spec: BaseModelSpec) -> list[str]:
    return [*_SETTINGS, "*.py"] if spec.trust_remote_code else _SETTINGS


def check_result(folder: Path) -> None:
    """Checks that a run's own output folder is intact. A copy elsewhere is the user's to change."""
    results = folder.resolve().parent
    for kind in ("adapter", "model"):
        is_result = folder.resolve().name == kind and (results / "recipe.json").exists()
        if is_result and (damage := find_damage(folder, kind)):
            message = f"The result {folder} is damaged: {damage}. Rerun {results.parent.name} to make it again."
            raise InputError("ResultDamaged", message)


def has_tokenizer(folder: Path) -> bool:
    return any(folder.glob("tokenizer*")) or any(folder.glob("vocab*"))


def config_files(folder: Path, with_code: bool = False) -> list[Path]:
    """Config, tokenizer and template files. Unused remote code is left out, as other runs' downloads may add it."""
    if folder.is_file():
        return [folder]
    return sorted(path for path in folder.glob("*") if path.suffix in SETTINGS_SUFFIXES + (".py",) * with_code)


def weight_files(folder: Path) -> list[Path]:
    # Mistral publishes its weights a second time under this name, in a layout that Transformers does not read.
    safetensors = [path for path in folder.glob("*.safetensors") if not path.name.startswith("consolidated")]
    return sorted(safetensors or folder.glob("pytorch_model*.bin"))


def _folder(field: str, source: str, patterns: list[str], revision: str | None = None) -> Path:
    if is_hub_id(source):
        return model_snapshot(source, revision, patterns)
    check_result(Path(source))
    if not Path(source).is_dir():
        raise InputError("ModelNotFound", f"{source} is no folder on this machine. Check model.{field}.")
    return Path(source)


def _template(source: str | None, patterns: list[str]) -> Path | None:
    if not source:
        return None
    is_file = not is_hub_id(source) and Path(source).is_file()
    return Path(source) if is_file else _folder("chatTemplate", source, patterns)


def _fetch(source: str, folder: Path, pattern: str) -> None:
    if is_hub_id(source):
        model_snapshot(source, folder.name, [pattern])  # the Hub's cache names the folder after its commit


def check_weights(model: Path) -> None:
    weights = weight_files(model)
    if not weights:
        return
    names = {path.name for path in weights}
    for index in model.glob(f"*model{weights[0].suffix}.index.json"):
        if missing := sorted(set(json.loads(index.read_bytes())["weight_map"].values()) - names):
            raise InputError("InvalidModel", f"{model / missing[0]} is missing. Copy the model again.")
    shapes: dict[str, list[int]] = {}
    for path in weights:
        if path.suffix == ".safetensors":
            try:
                with safe_open(path, "numpy") as file:
                    shapes |= {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
            except SafetensorError as error:
                raise InputError("InvalidModel", f"{path} is cut short or damaged. Copy it again.") from error
    if (model / "config.json").exists():
        _check_fp8_blocks(model, shapes)


def _check_fp8_blocks(model: Path, shapes: dict[str, list[int]]) -> None:
    """Transformers takes a block's size from the number of scales, which is wrong if the last block is cut short."""
    quantization = json.loads((model / "config.json").read_bytes()).get("quantization_config") or {}
    if not (block := quantization.get("weight_block_size")):
        return
    for name, shape in shapes.items():
        grid = shapes.get(f"{name}_scale_inv", [])
        if any(count > 1 and size % step for size, step, count in zip(shape[-2:], block, grid[-2:], strict=False)):
            found = f"Transformers cannot dequantise {name}, whose size is no multiple of its FP8 blocks."
            raise InputError("InvalidModel", f"{found} Use a 16-bit copy of the model.")
