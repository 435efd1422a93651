"""One grader, made ready: which rows it applies to, what it sees of an answer, and how each type marks that."""

import json
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from typing import Any

from slurmtune_api.base import Json
from slurmtune_api.graders import Grader
from slurmtune_api.units import seconds
from slurmtune_trainer.metrics.answer_metrics import exact_match, is_json_structure, is_short, json_fields, valid_json
from slurmtune_trainer.metrics.graders.child import Child
from slurmtune_trainer.metrics.graders.marks import Sample
from slurmtune_trainer.metrics.graders.numerals import is_bare_number, last_number
from slurmtune_trainer.metrics.graders.python_grader import arguments_of, program_of
from slurmtune_trainer.metrics.tool_calls import is_exact, parse_json

MATCH_SECONDS = 5.0
"""The time limit of a pattern or a schema, for one text."""
_PYTHON_TIMEOUT = "30s"


class Marker:
    def __init__(self, grader: Grader, heartbeat: Callable[[], None], secrets: Collection[str]) -> None:
        self._grader, self._heartbeat, self._secrets = grader, heartbeat, secrets
        self.patterns: dict[str, Child] = {}
        if grader.extract:
            self.patterns["extract"] = self._child("extract", {"kind": "extract", "pattern": grader.extract})
        if grader.pattern:
            program = {"kind": "search", "pattern": grader.pattern, "ignoreCase": grader.ignore_case}
            self.patterns["pattern"] = self._child("pattern", program)
        self._function: Child | None = None

    def _child(self, field: str, program: Json, limit: float | None = None) -> Child:
        return Child(f"its {field}", program, limit or MATCH_SECONDS, self._heartbeat, self._secrets)

    def load(self) -> None:
        """Comes before `mark`. Raises GraderError for a grader that can mark nothing."""
        grader = self._grader
        if grader.source:
            self._function = self._child("code", program_of(grader.source), seconds(grader.timeout or _PYTHON_TIMEOUT))
        elif grader.json_schema is not None:
            self._function = self._child("schema", {"kind": "schema", "schema": grader.json_schema})
        for child in filter(None, [*self.patterns.values(), self._function]):
            child.load()

    def with_reference(self, sample: Sample) -> Sample | None:
        """The sample with the reference that this grader uses. None if it has none that the grader needs."""
        grader = self._grader
        reference = column_text(sample.item, grader.reference) if grader.reference else sample.reference
        if reference is None:
            return None
        if grader.extract and (extracted := self.patterns["extract"](reference)) is not None:
            reference = extracted
        elif grader.extract and not grader.reference and not self._is_bare(reference):
            return None
        sample = replace(sample, reference=reference)
        if grader.type == "calls" and (grader.reference or (grader.extract and not sample.reference_calls)):
            calls = _calls_in(reference)
            return None if calls is None else replace(sample, reference_calls=calls)
        return sample if self._can_compare_with(sample) else None

    def _is_bare(self, reference: str) -> bool:
        """Whether a reference in which `extract` finds nothing is already what it would extract, such as 42."""
        if self._grader.type == "number":
            return is_bare_number(reference)
        return self._grader.type not in ("exact", "contains") or is_short(reference)

    def _can_compare_with(self, sample: Sample) -> bool:
        reference = sample.reference
        match self._grader.type:
            case "exact":
                return bool(reference.strip() or self._grader.reference)
            case "contains":
                return bool(reference.strip())
            case "calls":  # a row with no answer does not say that no call is right
                return bool(reference.strip() or sample.reference_calls)
            case "number":
                return last_number(reference) is not None
            case "json" if self._grader.json_schema is None:
                return is_json_structure(reference)
        return True

    def with_answer(self, sample: Sample) -> Sample | None:
        """The sample with the part of its answer that is marked. None if `extract` finds nothing."""
        if not self._grader.extract:
            return sample
        if self._grader.type == "calls" and any(sample.output_tools):  # parsed calls are no longer in the text
            return sample
        if (text := self.patterns["extract"](sample.output_text)) is None:
            return None
        if self._grader.type == "calls":
            return None if (calls := _calls_in(text)) is None else replace(sample, output_tools=calls)
        return replace(sample, output_text=text)

    def mark(self, sample: Sample) -> float:
        """For every type but judge, after `with_reference` and `with_answer`."""
        grader, answer, reference = self._grader, sample.output_text, sample.reference
        if grader.ignore_case and not grader.pattern:
            answer, reference = answer.casefold(), reference.casefold()
        match grader.type:
            case "exact":
                return exact_match(answer, reference)
            case "contains":
                return reference.strip() in answer
            case "regex":
                return float(self.patterns["pattern"](answer.strip()))
            case "number":
                given, wanted = last_number(answer), last_number(reference)
                tolerance = Fraction(str(grader.tolerance or 0))
                return given is not None and wanted is not None and abs(given - wanted) <= tolerance
            case "calls":
                return is_exact(sample.output_tools, sample.reference_calls)
            case "json" if grader.json_schema is None:
                return json_fields(answer, reference) or 0.0
        assert self._function
        if grader.type == "json":
            return valid_json(answer) and float(self._function(parse_json(answer.strip())))
        return float(self._function(arguments_of(sample)))


def column_text(item: Json, column: str) -> str | None:
    """A value that is no text becomes JSON. A name with dots may lead into an object. None if there is no value."""
    value: Any = item
    for name in [column] if column in item else column.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _calls_in(text: str) -> list[Json] | None:
    """One call or a list of them, in JSON, in our shape or in OpenAI's."""
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        found = parse_json(text)
        functions = [call.get("function", call) for call in (found if isinstance(found, list) else [found])]
        return [{"name": function["name"], "arguments": _as_object(function["arguments"])} for function in functions]
    return None


def _as_object(arguments: Any) -> Any:
    return parse_json(arguments) if isinstance(arguments, str) else arguments
