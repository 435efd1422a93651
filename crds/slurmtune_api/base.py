"""What all models share: camelCase on the wire, and rules that the API server and Python both enforce."""

import hashlib
import json
import re
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, GetJsonSchemaHandler, ValidationError, model_validator
from pydantic.alias_generators import to_camel
from pydantic_core import CoreSchema, ErrorDetails, core_schema

GROUP = "slurmtune.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
Json = dict[str, Any]


@dataclass(frozen=True)
class Rule:
    """One check, written in CEL for the API server and in Python for files that never meet one.

    It goes in a model's `rules`, or in the `Annotated` type of a field.
    """

    message: str
    cel: str
    holds: Callable[[Any], object]

    def check(self, value: Any) -> Any:
        if not self.holds(value):
            raise ValueError(self.message)
        return value

    def add_to(self, schema: dict[str, Any]) -> dict[str, Any]:
        schema.setdefault("x-kubernetes-validations", []).append({"rule": self.cel, "message": self.message})
        return schema

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_after_validator_function(self.check, handler(source))

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return self.add_to(handler(schema))


def matching(pattern: str, message: str) -> Rule:
    """A rule for a string. Unlike a bare pattern, it tells the user what to write."""
    # As in RE2, which CEL uses: the classes are ASCII, and a vertical tab is a control character but no space.
    matches = re.compile(pattern, re.ASCII).fullmatch
    return Rule(message, f"self.matches(r'^({pattern})$')", lambda text: matches(text.replace("\v", "\x0e")))


def _publish_rules(schema: dict[str, Any], model: type["Model"]) -> None:
    for rule in model.rules:
        rule.add_to(schema)


class Model(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        json_schema_extra=_publish_rules,
    )

    rules: ClassVar[tuple[Rule, ...]] = ()

    @model_validator(mode="after")
    def _follow_rules(self) -> Self:
        for rule in self.rules:
            rule.check(self)
        return self

    @classmethod
    def salvage(cls, data: Json) -> tuple[Self, set[str]]:
        """Validates `data` without its invalid parts, and names the fields that lost some."""
        data, damaged = deepcopy(data), set[str]()
        while True:
            try:
                return cls.model_validate(data), damaged
            except ValidationError as error:
                if not _drop(data, path := error.errors()[0]["loc"]):
                    raise
                damaged.add(str(path[0]))

    def wire(self) -> dict[str, Any]:
        """The JSON form, as Kubernetes stores it."""
        return self.model_dump(mode="json", exclude_none=True)

    def choices(self, of: "type[Model] | None" = None) -> dict[str, Any]:
        """What differs from the defaults, so that a field added by a later release changes no digest."""
        return self.model_dump(mode="json", exclude_defaults=True, include=set(of.model_fields) if of else None)


def _drop(data: Any, path: tuple[int | str, ...]) -> bool:
    """Deletes the deepest value on the path, so an object that lacks a required field goes whole."""
    keys = range(len(data)) if isinstance(data, list) else data if isinstance(data, dict) else ()
    if not (path and path[0] in keys):
        return False
    if not _drop(data[path[0]], path[1:]):
        del data[path[0]]
    return True


def describe_error(error: ErrorDetails) -> str:
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"]).lstrip(".")
    if error["type"] == "extra_forbidden":
        return f"{field}: unknown field; check its spelling and indentation"
    return ": ".join(filter(None, [field, error["msg"].removeprefix("Value error, ")]))


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(child) for key, child in value.items() if child is not None}
    return [without_nulls(child) for child in value] if isinstance(value, list) else value


def digest(value: object) -> str:
    """A short, stable name for JSON data."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
