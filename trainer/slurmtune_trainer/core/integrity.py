"""Checks that an output folder is intact: against its manifest, or else by opening its files."""

import json
from pathlib import Path
from typing import Literal

import numpy
import pyarrow
from safetensors import SafetensorError, safe_open

from slurmtune_trainer.core.files import manifest_damage, read_manifest

Kind = Literal["tokens", "weights", "adapter", "model"]

# Each entry is a glob, or several of which one must match.
_TOKENIZER = ["tokenizer_config.json", "chat_template.jinja", "tokenizer.json *.model *vocab* *tiktoken* tekken.json"]
_WEIGHTS = ["config.json", "model.safetensors model.safetensors.index.json"]
_REQUIRED: dict[Kind, list[str]] = {
    "tokens": ["contents.json", "rows.arrow", "train_rows.npy", *_TOKENIZER],
    "weights": _WEIGHTS,
    "adapter": ["adapter_config.json", "adapter_model.safetensors", "generation_config.json", *_TOKENIZER],
    "model": [*_WEIGHTS, "generation_config.json", *_TOKENIZER],
}


def is_intact(folder: Path, kind: Kind) -> bool:
    return not find_damage(folder, kind)


def find_damage(folder: Path, kind: Kind) -> str | None:
    """Describes the first missing or truncated file."""
    if manifest := read_manifest(folder):
        return manifest_damage(folder, manifest)
    # Release 0.1.0 wrote no manifests, and a purge of scratch storage may delete only the manifest.
    for entry in _REQUIRED[kind]:
        patterns = entry.split()
        if not any(any(folder.rglob(pattern)) for pattern in patterns):
            return f"{patterns[0]} is missing"
    for path in sorted(folder.rglob("[!.]*")):
        try:
            _check_not_truncated(path)
        except FileNotFoundError as error:
            return f"{Path(error.filename or path).name} is missing"
        except (ValueError, EOFError, SafetensorError):
            return f"{path.name} is cut short"
    return None


def _check_not_truncated(path: Path) -> None:
    """Raises if the file is truncated. Only JSON has to be read in full to tell."""
    match path.suffix:
        case ".json":
            content = json.loads(path.read_bytes())
            for shard in set(content["weight_map"].values()) if path.name.endswith(".index.json") else ():
                path.with_name(shard).stat()
        case ".safetensors":
            with safe_open(path, "numpy"):
                pass
        case ".npy":
            numpy.load(path, mmap_mode="r")
        case ".arrow":
            with pyarrow.memory_map(str(path)) as file:
                pyarrow.ipc.open_file(file)
        case ".jinja" | ".model" | ".txt" if not path.stat().st_size:
            raise EOFError
