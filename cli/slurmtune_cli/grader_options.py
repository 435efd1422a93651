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
from slurmtune_trainer.core.errors import InputError


def add_grader_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--grader",
        action="append",
        default=[],
        metavar="GRADER",
        help="a type such as number, a Python file, or YAML such as '{type: regex, pattern: ^A}'; may be repeated",
    )
    parser.add_argument("--graders", type=Path, metavar="FILE", help="a manifest with graders, or a YAML list of them")


def graders_of(arguments: argparse.Namespace) -> list[Grader]:
    """Those of the file come first."""
    written = [*(_in_file(arguments.graders) if arguments.graders else []), *map(_in_option, arguments.grader)]
    try:
        return Evaluation.model_validate({"graders": written}, extra="forbid", by_name=False, by_alias=True).graders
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


def _in_file(path: Path) -> list[Any]:
    try:
        documents = _documents(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError("InvalidGrader", f"cannot read {path}: {error.strerror}") from error
    lists = [one for document in documents for one in ([document] if isinstance(document, list) else _lists(document))]
    if not lists or not lists[0]:
        raise InputError("InvalidGrader", f"{path} has no graders. Write them under evaluation.graders, or as a list.")
    if any(other != lists[0] for other in lists):
        raise InputError("InvalidGrader", f"The runs in {path} have different graders. Give a file with one list.")
    return [_completed(fields, path.absolute().parent) if isinstance(fields, dict) else fields for fields in lists[0]]


def _documents(text: str | bytes, name: str) -> list[Any]:
    try:
        return list(YAML(typ="safe").load_all(text))
    except YAMLError as error:
        raise InputError("InvalidGrader", f"{name} is not valid YAML: {error}") from error


def _lists(node: Any) -> Iterator[list[Any]]:
    """At any depth, so that a run, a sweep and a chart's values all serve."""
    for key, child in node.items() if isinstance(node, dict) else ():
        yield from [child] if key == "graders" and isinstance(child, list) else _lists(child)


def _completed(fields: Json, folder: Path) -> Json:
    """The name defaults to the type, and a relative path starts from `folder`."""
    if isinstance(source := fields.get("source"), str) and source.endswith(".py") and "\n" not in source:
        fields = fields | {"source": os.path.normpath(folder / source)}
    return {"name": fields.get("type")} | fields
