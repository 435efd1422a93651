"""Makes documents of what a caller passes."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import BaseModel

from slurmtune._errors import InputError
from slurmtune_api.base import API_VERSION, Json, without_nulls
from slurmtune_api.kinds import Subject
from slurmtune_api.meta import Resource
from slurmtune_api.run import RunSpec
from slurmtune_cli.manifest import read_documents

Manifest: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | RunSpec | Subject
"""A YAML file; a manifest, as a dict or a model of slurmtune_api; or only a run's spec, which needs a `name`."""
_GIVEN = Path("<spec>")  # stands for the file in messages, and makes relative paths start from the working directory


def documents_of(manifest: Manifest, name: str | None) -> tuple[list[Json], Path]:
    """With the file that they are from. In a file, `name` is left for the caller to pick by."""
    if isinstance(manifest, str | os.PathLike):
        return read_documents(file := Path(manifest).expanduser()), file
    try:
        document = without_nulls(json.loads(json.dumps(manifest, default=_as_json, allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise InputError(f"The spec holds a value that JSON lacks: {error}", "InvalidManifest") from None
    if not isinstance(document, dict):
        raise InputError(f"Give a path, a manifest or a spec, not a {type(manifest).__name__}.", "InvalidManifest")
    if not {"kind", "spec"} & document.keys():
        if not name:
            raise InputError('A spec needs the name of its run, such as name="first".', "InvalidManifest")
        document = {"spec": document}
    document = {"apiVersion": API_VERSION, "kind": "FineTuneRun"} | document
    if name and isinstance(metadata := document.setdefault("metadata", {}), dict):
        metadata["name"] = name
    return [document], _GIVEN


def _as_json(value: object) -> object:
    if isinstance(value, Resource):  # the default namespace is kubectl's to choose
        metadata = value.metadata.model_dump(mode="json", exclude_unset=True)
        return value.model_dump(mode="json", exclude_defaults=True) | {"kind": value.kind, "metadata": metadata}
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", exclude_defaults=True)
    if isinstance(value, os.PathLike):
        path = Path(value)
        return str(path) if path.is_absolute() or str(path).startswith("~") else f"./{path}"  # never a Hub id
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(type(value).__name__)
