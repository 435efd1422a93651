"""The graders that a command line names: by type, as a Python file, in YAML, or those of a manifest."""

import argparse
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from slurmtune_api.base import Json, describe_error
from slurmtune_api.evaluation import Evaluation
from slurmtune_api.graders import Grader, GraderType
from slurmtune_api.recipe import Rft
from slurmtune_trainer.core.errors import InputError


def add_grader_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--grader",
        action="append",
        default=[],
        metavar="GRADER",
        help="a type such as number, a Python file, or YAML such as '{type: regex, pattern: ^A}'; may be repeated",
    )
    parser.add_argument(
        "--graders", type=Path, metavar="FILE", help="a manifest with rewards or graders, or a YAML list of graders"
    )


def graders_of(arguments: argparse.Namespace) -> list[Grader]:
    """Those of the file come first, and its rewards before its graders."""
    rewards, graders = _in_file(arguments.graders) if arguments.graders else ([], [])
    written = [*graders, *map(_in_option, arguments.grader)]
    try:
        first = Rft.model_validate({"rewards": rewards}, extra="forbid", by_name=False, by_alias=True).rewards
        fields = {"graders": [*first, *written]}
        return Evaluation.model_validate(fields, extra="forbid", by_name=False, by_alias=True).graders
    except ValidationError as error:
        raise InputError("InvalidGrader", "; ".join(map(describe_error, error.errors()))) from error


def _in_option(text: str) -> Any:
    if text.endswith(".py"):
        name = re.sub(r"[^\w-]", "_", Path(text).stem, flags=re.ASCII).lstrip("0123456789_-")[:40] or "python"
        return _completed({"name": name, "type": "python", "source": text}, Path.cwd())
    documents = [{"type": text}] if text in get_args(GraderType) else _documents(text, "--grader")
    if len(documents) != 1 or not isinstance(documents[0], dict):
        types = ", ".join(get_args(GraderType))
        raise InputError("InvalidGrader", f"--grader takes a .py file, a grader in YAML, or one of {types}.")
    return _completed(documents[0], Path.cwd())


def _in_file(path: Path) -> tuple[list[Any], list[Any]]:
    """Its rewards, and its graders."""
    try:
        documents = _documents(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError("InvalidGrader", f"cannot read {path}: {error.strerror}") from error
    documents = [{"graders": document} if isinstance(document, list) else document for document in documents]
    rewards, graders = (_the_list(documents, field, path) for field in ("rewards", "graders"))
    if not (rewards or graders):
        raise InputError("InvalidGrader", f"{path} has no graders. Write them under evaluation.graders, or as a list.")
    # The runs of a chain may be scored by the grader that a later one has as its reward.
    unweighted = [one | {"weight": 1} for one in rewards if isinstance(one, dict)]
    return rewards, [one for one in graders if not (isinstance(one, dict) and one | {"weight": 1} in unweighted)]


def _the_list(documents: list[Any], field: str, path: Path) -> list[Any]:
    lists = [one for document in documents for one in _lists(document, field)] or [[]]
    if any(other != lists[0] for other in lists):
        raise InputError("InvalidGrader", f"The runs in {path} have different {field}. Give a file with one list.")
    return [_completed(fields, path.absolute().parent) if isinstance(fields, dict) else fields for fields in lists[0]]


def _documents(text: str | bytes, name: str) -> list[Any]:
    try:
        return list(YAML(typ="safe").load_all(text))
    except YAMLError as error:
        raise InputError("InvalidGrader", f"{name} is not valid YAML: {error}") from error


def _lists(node: Any, field: str) -> Iterator[list[Any]]:
    """At any depth, so that a run, a sweep and a chart's values all serve."""
    for key, child in node.items() if isinstance(node, dict) else ():
        yield from [child] if key == field and isinstance(child, list) else _lists(child, field)


def _completed(fields: Json, folder: Path) -> Json:
    """The name defaults to the type, and a relative path starts from `folder`."""
    if isinstance(source := fields.get("source"), str) and source.endswith(".py") and "\n" not in source:
        fields = fields | {"source": os.path.normpath(folder / source)}
    return {"name": fields.get("type")} | fields
