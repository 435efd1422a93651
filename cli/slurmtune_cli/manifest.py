"""Reads a FineTuneRun from a file, and refuses what the API server would."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from slurmtune_api.run import FineTuneRun

_FILE_ENDINGS = (".json", ".jsonl", ".ndjson", ".parquet", ".gz", ".csv", ".txt")


class ManifestError(Exception):
    """The message names the place and the cause."""


def read_run(path: Path) -> FineTuneRun:
    try:
        documents = list(YAML(typ="safe").load_all(path.read_bytes()))
    except OSError as error:
        raise ManifestError(f"cannot read {path}: {error.strerror}") from error
    except YAMLError as error:
        raise ManifestError(f"{path} is not valid YAML: {error}") from error
    runs = [found for found in documents if isinstance(found, dict) and found.get("kind") == "FineTuneRun"]
    if len(runs) != 1:
        raise ManifestError(f"{path} must hold one document with `kind: FineTuneRun`, and it holds {len(runs)}")

    # What a cluster added to an exported run means nothing here. A key with no value is absent, as for kubectl.
    document = _without_nulls({key: value for key, value in runs[0].items() if key != "status"})
    if isinstance(metadata := document.get("metadata"), dict):
        document["metadata"] = {key: metadata[key] for key in ("name", "namespace") if key in metadata}
    _anchor_paths(document.get("spec"), path.absolute().parent)
    try:
        return FineTuneRun.model_validate(document, extra="forbid", by_name=False, by_alias=True)
    except ValidationError as error:
        raise ManifestError("\n  ".join([f"{path} is wrong:", *map(_describe, error.errors())])) from error


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(child) for key, child in value.items() if child is not None}
    return [_without_nulls(child) for child in value] if isinstance(value, list) else value


def _anchor_paths(spec: Any, folder: Path) -> None:
    if not isinstance(spec, dict):
        return
    datasets = spec.get("datasets")
    for holder in [spec.get("model"), *(datasets if isinstance(datasets, list) else [])]:
        if isinstance(holder, dict) and isinstance(source := holder.get("source"), str) and source:
            local = folder / Path(source).expanduser()
            # Anything else is a Hub id.
            if source.startswith((".", "~")) or source.lower().endswith(_FILE_ENDINGS) or local.exists():
                holder["source"] = str(local.resolve())


def _describe(error: ErrorDetails) -> str:
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"]).lstrip(".")
    if error["type"] == "extra_forbidden":
        return f"{field}: unknown field; check its spelling and indentation"
    return f"{field}: {error['msg'].removeprefix('Value error, ')}"
