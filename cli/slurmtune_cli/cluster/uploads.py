"""The files that a document's relative paths name, and the document with other paths in their place."""

import re
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

from slurmtune_api.base import Json
from slurmtune_cli.cluster.push import Upload, files_of
from slurmtune_cli.manifest import MODEL_PATHS, ManifestError, anchor_paths, anchored_value
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.data.sources.locations import is_glob, local_files
from slurmtune_trainer.metrics.graders.local_imports import local_imports

Place = Callable[[Upload], str]


def with_paths_placed(
    document: Json, folder: Path, place: Place, is_private: Callable[[str], bool] = lambda _: False
) -> Json:
    """Relative paths start from `folder`. An absolute one is the cluster's, and stays, unless `is_private`."""
    document = deepcopy(document)

    def placed(given: Any, local: Any, fields: tuple[str, ...] = ()) -> Any:
        """What a local run would make absolute is what a cluster lacks, so the two cannot come to differ."""
        if isinstance(given, dict):
            return {key: placed(value, local[key], (*fields, key)) for key, value in given.items()}
        if isinstance(given, list):
            return [placed(one, other, fields) for one, other in zip(given, local, strict=True)]
        if isinstance(given, str) and given != local and not given.startswith("/"):
            return place(_upload(Path(local), fields, folder))
        if isinstance(given, str) and given.startswith("/") and is_private(given) and fields[-1] in MODEL_PATHS:
            return place(_upload(Path(local), fields, folder)) if is_glob(given) or Path(given).exists() else given
        return given

    holder, field = (document.get("spec"), "template") if document["kind"] == "FineTuneSweep" else (document, "spec")
    if not (isinstance(holder, dict) and field in holder):
        return document
    anchor_paths(anchored := deepcopy(holder[field]), folder)
    holder[field] = placed(holder[field], anchored)
    for parameter in holder["parameters"] if isinstance(holder.get("parameters"), list) else []:
        match parameter:
            case {"path": str(path), "values": list(values)}:
                fields = tuple(re.findall(r"[A-Za-z]\w*", path))
                parameter["values"] = [placed(one, anchored_value(path, one, folder), fields) for one in values]
    return document


def _upload(path: Path, fields: tuple[str, ...], folder: Path) -> Upload:
    if not path.exists():
        if not is_glob(str(path.relative_to(base := next(one for one in path.parents if one.is_dir())))):
            raise ManifestError(f"{'.'.join(fields)}: {path} does not exist. A relative path starts from {folder}")
        try:
            matches = tuple(Path(file.name) for file in local_files(str(path), "train"))
        except InputError:
            raise ManifestError(f"{'.'.join(fields)}: {path} matches no file that can be read") from None
        return Upload(base, matches, str(path.relative_to(base)))
    if ("graders" in fields or "rewards" in fields) and path.is_file():
        modules = local_imports(path.read_text(encoding="utf-8", errors="replace"), path.parent)
        return Upload(path.parent, tuple(sorted({path, *(path.parent / name for name in modules)})), path.name)
    if "benchmarks" in fields and path.is_file():  # a task may name any file in its folder
        if folder.is_relative_to(path.parent):
            raise ManifestError(f"a benchmark is pushed with its whole folder. Move {path} to a folder of its own")
        return Upload(path.parent, files_of(path.parent), path.name)
    return Upload.of(path)
