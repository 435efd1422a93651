"""Judging tool calls as a program that receives them would: nothing is repaired, renamed or coerced."""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from jsonschema import Draft202012Validator, SchemaError
from referencing import Registry
from referencing.exceptions import Unresolvable

from slurmtune_api.results import Metric
from slurmtune_trainer.data.examples import Json
from slurmtune_trainer.data.tokenize.thinking import CLOSING
from slurmtune_trainer.metrics.statistics import Estimate, proportion


@dataclass(frozen=True)
class ParsedCalls:
    attempted: bool
    """The answer looks like a call, well formed or not."""
    calls: list[Any]
    """Empty unless the whole answer parses."""


CallParser = Callable[[str, list[Json]], ParsedCalls]
"""Takes an answer without its end token, and the tools that were offered."""


def parse_json(text: str) -> Any:
    """Raises ValueError for NaN and Infinity too, which only Python takes for JSON."""
    try:
        return json.loads(text, parse_constant=_refuse)
    except RecursionError as error:
        raise ValueError("nested too deeply") from error


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def json_at(text: str, position: int) -> tuple[Any, int]:
    """The JSON value that comes next, and its end. A string in it may hold any tag. Raises like `parse_json`."""
    start = len(text) - len(text[position:].lstrip())
    try:
        return json.JSONDecoder(parse_constant=_refuse).raw_decode(text, start)
    except RecursionError as error:
        raise ValueError("nested too deeply") from error


def after_thinking(answer: str) -> str:
    """A call that a model only thinks of is no call."""
    return re.split(CLOSING, answer, maxsplit=1)[-1]


def parse_hermes(answer: str, _tools: list[Json]) -> ParsedCalls:
    rest, calls = after_thinking(answer), []
    while "<tool_call>" in rest:
        before, _, rest = rest.partition("<tool_call>")
        try:
            call, end = json_at(rest, 0)
        except ValueError:
            return ParsedCalls(True, [])
        gap, closing, rest = rest[end:].partition("</tool_call>")
        is_in_fence = before.count("```") % 2
        if is_in_fence or "</tool_call>" in before or gap.strip() or not closing:
            return ParsedCalls(True, [])
        calls.append(call)
    return ParsedCalls(bool(calls), [] if "</tool_call>" in rest else calls)


def parse_json_list(answer: str, _tools: list[Json]) -> ParsedCalls:
    answer = after_thinking(answer)
    # A remark may come first, on a line of its own.
    start = re.search(r"^\s*\[\s*\{", answer, re.MULTILINE)
    try:
        return ParsedCalls(bool(start), parse_json(answer[start.start() :]) if start else [])
    except ValueError:
        return ParsedCalls(True, [])


def is_valid(calls: list[Any], tools: list[Json]) -> bool:
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    return bool(calls) and all(
        isinstance(call, dict)
        and call.keys() == {"name", "arguments"}
        and isinstance(call["name"], str)
        and call["name"] in schemas
        and _fits(call["arguments"], schemas[call["name"]])
        for call in calls
    )


def _fits(arguments: Any, schema: Json) -> bool:
    if not isinstance(arguments, dict):
        return False
    # JSON Schema allows unknown keys by default, but a function does not.
    strict = ({"additionalProperties": False} if "properties" in schema else {}) | schema
    # An empty registry: a $ref in a user's tool must never be fetched.
    validator = Draft202012Validator(strict, registry=Registry())
    # Checking the schema itself is slow, so only arguments that fail pay for it. A broken one may raise anything.
    with suppress(Exception):
        if validator.is_valid(arguments):
            return True
    try:
        Draft202012Validator.check_schema(strict)
        return validator.is_valid(arguments)
    except (SchemaError, Unresolvable, RecursionError):
        return arguments.keys() <= set(schema.get("properties") or arguments)


def is_exact(calls: list[Any], reference: list[Json]) -> bool:
    return Counter(map(_canonical, calls)) == Counter(map(_canonical, reference))


def _canonical(call: Any) -> str:
    """2 and 2.0 are one number in JSON, while 1 and true are not, whatever Python says."""
    whole_numbers = json.loads(json.dumps(call), parse_float=lambda n: int(f) if (f := float(n)).is_integer() else f)
    return json.dumps(whole_numbers, sort_keys=True)


def judge(
    parsed: ParsedCalls,
    reference: list[Json],
    tools: list[Json],
    matches: Callable[[list[Any], list[Json]], bool] = is_exact,
) -> dict[Metric, bool]:
    """The call metrics that apply to one answer."""
    if reference:
        return {"validCalls": is_valid(parsed.calls, tools), "exactCalls": matches(parsed.calls, reference)}
    return {"falseCalls": parsed.attempted} if tools else {}


def call_metrics(verdicts: Sequence[dict[Metric, bool]]) -> dict[Metric, Estimate]:
    """Each metric that has at least one prompt behind it."""
    metrics = dict.fromkeys(metric for verdict in verdicts for metric in verdict)
    return {metric: proportion([verdict[metric] for verdict in verdicts if metric in verdict]) for metric in metrics}
