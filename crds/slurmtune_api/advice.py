"""Explains an error in a manifest by naming the field that was probably meant."""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from functools import cache
from typing import Any, get_args

from pydantic_core import ErrorDetails

from slurmtune_api.base import Json, Model, describe_error
from slurmtune_api.other_tools import SETTINGS, SHARES, VALUES
from slurmtune_api.run import RunSpec

FieldPath = tuple[str, ...]
_SEE = "See docs/migrating.md"


def explain_error(error: ErrorDetails, root: type[Model]) -> str:
    """`describe_error`, for an error in validating `root`."""
    described, path = describe_error(error), tuple(part for part in error["loc"] if isinstance(part, str))
    if not path:
        return described
    if error["type"] == "extra_forbidden" and (advice := _for_unknown_field(path, root)):
        return f"{described.rpartition('; ')[0]}; {advice}"
    if error["type"] == "literal_error" and (ours := VALUES.get(path[-1], {}).get(str(error["input"]))):
        return f"{described}; write {ours}"
    if error["type"] == "int_from_float" and (ours := next(filter(None, map(SHARES.get, path)), None)):
        return f"{described}; for a share, write {ours}"
    if error["type"] == "model_type" and isinstance(error["input"], str) and (*path, "source") in _fields(root):
        return f"{described.rpartition(': ')[0]}: must have fields; write {{source: ...}}"
    return described


def foreign_settings(document: Json) -> list[str]:
    """If the document is another tool's whole configuration, our name for each of its settings that has one."""
    if "kind" in document or not any(_foreign("spec", str(key)) for key in document):
        return []
    advice = {key: _in_a_run(("spec", str(key))) for key in document if (key,) not in _fields(RunSpec)}
    return [f"{key}: {words}" for key, words in advice.items() if words]


def _for_unknown_field(path: FieldPath, root: type[Model]) -> str | None:
    fields = _fields(root)
    siblings = {_plain(other[-1]): other[-1] for other in fields if other and other[:-1] == path[:-1]}
    if (name := _plain(path[-1])) in siblings:
        return f"write {siblings[name]}"
    starts = [len(other) for other, holds in fields.items() if holds is RunSpec and path[: len(other)] == other]
    if starts and (advice := _in_a_run(("spec", *path[starts[0] :]))):
        return f"{advice}. {_SEE}"
    close = get_close_matches(name, siblings, n=1, cutoff=0.8)
    return f"did you mean {siblings[close[0]]}?" if close else None


def _in_a_run(path: FieldPath) -> str | None:
    if ours := _foreign(*path[-2:]):
        return f"leave it out: {ours[1:]}" if ours.startswith("-") else f"use {ours}"
    places = [other for other in _fields(RunSpec) if 0 < len(other) < 3 and _plain(other[-1]) == _plain(path[-1])]
    return f"use {'.'.join(places[0])}" if len(places) == 1 else None


def _foreign(parent: str, name: str) -> str | None:
    known = {_plain(theirs): ours for names, ours in SETTINGS.items() for theirs in names.split()}
    return known.get(_plain(f"{parent}.{name}")) or known.get(_plain(name))


def _plain(name: str) -> str:
    return re.sub("[_-]", "", name).lower()


@cache
def _fields(model: type[Model]) -> dict[FieldPath, type[Model] | None]:
    """Every field at any depth, with the model that it holds."""
    found: dict[FieldPath, type[Model] | None] = {(): model}
    for name, field in model.model_fields.items():
        inner = next(_models_in(field.annotation), None)
        below = _fields(inner) if inner else {(): None}
        found |= {(field.alias or name, *path): holds for path, holds in below.items()}
    return found


def _models_in(annotation: Any) -> Iterator[type[Model]]:
    if isinstance(annotation, type) and issubclass(annotation, Model):
        yield annotation
    for part in get_args(annotation):
        yield from _models_in(part)
