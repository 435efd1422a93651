"""A grader gives each generated answer a mark from 0 to 1. The mean is a metric with the grader's name."""

from typing import Annotated, Any, Literal

from pydantic import Field

from slurmtune_api.base import Model, Rule, matching
from slurmtune_api.units import SEND_IT, Duration, MetricName

GraderType = Literal["exact", "contains", "regex", "number", "json", "calls", "judge", "python"]
Pattern = Annotated[str, Field(min_length=1, max_length=1024)]
_Url = Annotated[
    str,
    Field(max_length=512),
    matching(
        r"https?://[^\x00-\x20/@?#]+(/[^\x00-\x20?#]*)?",
        "must be an http or https URL with no password or query, such as https://api.openai.com/v1",
    ),
]
_Variable = Annotated[str, Field(max_length=128), matching(r"[A-Za-z_]\w*", "must be the name of a variable")]
_CodeOrPath = Annotated[
    str,
    Field(min_length=1, max_length=32768),
    Rule(
        f"must be Python code, or an absolute path on the cluster: {SEND_IT}",
        r"!self.endsWith('.py') || self.startsWith('/') || self.contains('\n')",
        lambda source: not source.endswith(".py") or source.startswith("/") or "\n" in source,
    ),
]


def _is_set(grader: "Grader", field: str) -> bool:
    return field in grader.model_dump(exclude_none=True)


def _only_for(field: str, *types: GraderType) -> Rule:
    return Rule(
        f"{field} is only for type {' or '.join(types)}",
        f"!has(self.{field}) || self.type in {list(types)}",
        lambda self: self.type in types or not _is_set(self, field),
    )


def _needed_by(field: str, kind: GraderType) -> Rule:
    return Rule(
        f"type {kind} needs {field}",
        f"self.type != '{kind}' || has(self.{field})",
        lambda self: self.type != kind or _is_set(self, field),
    )


class Grader(Model):
    rules = (
        _only_for("ignoreCase", "exact", "contains", "regex"),
        _only_for("pattern", "regex"),
        _only_for("tolerance", "number"),
        _only_for("schema", "json"),
        *(_only_for(field, "judge") for field in ("url", "model", "prompt", "keyVariable")),
        _only_for("source", "python"),
        _only_for("timeout", "python", "judge"),
        _needed_by("pattern", "regex"),
        _needed_by("url", "judge"),
        _needed_by("model", "judge"),
        _needed_by("source", "python"),
    )

    name: MetricName
    """The name of its metric, for the gate and for a sweep's objective."""
    type: GraderType
    """exact, contains: the answer equals, or holds, the reference. regex: it matches pattern. number: its last number
    is the reference's. json: the share of the reference's fields that it has right, or whether it fits schema.
    calls: its tool calls equal the reference. judge: another model marks it. python: your own function marks it."""
    extract: Pattern | None = None
    """A Python regular expression. Its last match, or that match's first group, stands for the answer and for the
    reference. An answer with no match gets 0."""
    reference: Annotated[str, Field(min_length=1, max_length=255)] | None = None
    """A column to use in place of the row's answer."""
    ignore_case: bool | None = None
    """For exact, contains and regex: upper and lower case are the same. Default: false."""
    pattern: Pattern | None = None
    """For regex: a Python regular expression, which may match anywhere in the answer."""
    tolerance: float | None = Field(None, ge=0)
    """For number: by how much the two numbers may differ. Default: 0."""
    json_schema: dict[str, Any] | None = Field(None, alias="schema")  # pydantic's models have a method `schema`
    """For json: a JSON Schema that the answer must fit. A $ref must point inside it."""
    url: _Url | None = None
    """For judge: an OpenAI-compatible server, such as https://api.openai.com/v1."""
    model: Annotated[str, Field(min_length=1, max_length=255)] | None = None
    """For judge: what that server calls the model."""
    prompt: Annotated[str, Field(min_length=1, max_length=8192)] | None = None
    """For judge: what makes an answer good. Default: that it is correct, and agrees with the reference."""
    key_variable: _Variable | None = None
    """For judge: the variable of env that holds the server's key. Default: OPENAI_API_KEY."""
    source: _CodeOrPath | None = None
    """For python: code that defines grade(sample, item), or the absolute path of a file that does."""
    timeout: Duration | None = None
    """For python and judge: the time limit for one answer. Default: 30s for python, 2m for judge."""
