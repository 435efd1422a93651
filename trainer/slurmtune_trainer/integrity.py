"""Whether a folder of ours is whole: by its manifest, or, where it has none, as far as its own files can show."""

import json
from pathlib import Path
from typing import Literal

import numpy
import pyarrow
from safetensors import SafetensorError, safe_open

from slurmtune_trainer.files import manifest_damage, read_manifest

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


def is_whole(folder: Path, kind: Kind) -> bool:
    return not find_damage(folder, kind)


def find_damage(folder: Path, kind: Kind) -> str | None:
    """The first fault, in words."""
    if manifest := read_manifest(folder):
        return manifest_damage(folder, manifest)
    # Release 0.1.0 wrote no manifests, and a cleaner may take the manifest alone.
    for entry in _REQUIRED[kind]:
        patterns = entry.split()
        if not any(any(folder.rglob(pattern)) for pattern in patterns):
            return f"{patterns[0]} is missing"
    for path in sorted(folder.rglob("[!.]*")):
        try:
            _read_through(path)
        except FileNotFoundError as error:
            return f"{Path(error.filename or path).name} is missing"
        except (ValueError, EOFError, SafetensorError):
            return f"{path.name} is cut short"
    return None


def _read_through(path: Path) -> None:
    """Each of these formats shows when its end is missing. Only JSON is read in full for that."""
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
