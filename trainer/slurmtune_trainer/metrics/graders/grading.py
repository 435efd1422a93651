"""Marks answers with a grader, and tries a grader before any GPU time is spent."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import TypeVar

from slurmtune_api.base import digest
from slurmtune_api.graders import Grader
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.metrics.chat_client import KEY_VARIABLE
from slurmtune_trainer.metrics.graders.judge import check_reachable, judge_all
from slurmtune_trainer.metrics.graders.marker import Marker, column_text
from slurmtune_trainer.metrics.graders.marks import GraderError, Mark, Sample, TimeLimitError
from slurmtune_trainer.metrics.graders.python_grader import program_of

_VERSION = 1  # raise it with any change to how answers are marked, so that stored marks are not reused
_MOST_HANGS_IN_A_ROW = 10
_JUDGE_TRIALS, _TRIALS, _EMPTY_TRIALS = 4, 1000, 2
_NEEDS = {"number": "a number", "json": "a JSON object or list", "calls": "a list of calls"}

T = TypeVar("T")
Heartbeat = Callable[[], None]
Result = float | GraderError | None


def grade(
    grader: Grader, samples: Sequence[Sample], cache: Path, heartbeat: Heartbeat, secret_variables: Collection[str]
) -> list[Mark]:
    """A mark for each sample. A grader that fails gives errors, and never raises. `cache` is the cache's root."""
    marker = Marker(grader, heartbeat, secret_variables)
    try:
        marker.load()
    except GraderError as error:
        return _as_marks(grader, [error] * len(samples))
    return marks_by(grader, marker, samples, cache, heartbeat)


def marks_by(
    grader: Grader, marker: Marker, samples: Sequence[Sample], cache: Path, heartbeat: Heartbeat
) -> list[Mark]:
    """Like `grade`, with a marker that is loaded."""
    return _as_marks(grader, _results(grader, marker, samples, cache, heartbeat))


def _as_marks(grader: Grader, results: Sequence[Result]) -> list[Mark]:
    errors = {str(result): result for result in reversed(results) if isinstance(result, GraderError)}
    for failure in errors.values():
        failure.log_detail(grader.name)
    return [Mark(error=str(one)) if isinstance(one, GraderError) else Mark(value=one) for one in results]


def _results(
    grader: Grader, marker: Marker, samples: Sequence[Sample], cache: Path, heartbeat: Heartbeat, is_trial: bool = False
) -> list[Result]:
    results: list[Result] = []
    for_the_judge: dict[int, Sample] = {}
    hangs = 0
    for index, sample in enumerate(samples):
        heartbeat()
        result: Result = None
        try:
            if hangs == _MOST_HANGS_IN_A_ROW:
                result = GraderError(f"it was given up, after {hangs} answers in a row that took too long")
            elif referenced := marker.with_reference(sample):
                if not (seen := marker.with_answer(referenced)):
                    result = 0.0
                elif grader.type == "judge":
                    for_the_judge[index] = seen
                else:
                    result, hangs = float(marker.mark(seen)), 0
        except GraderError as error:
            result, hangs = error, hangs + 1 if isinstance(error, TimeLimitError) else 0
        except RecursionError:
            result = GraderError("the answer or its row is nested too deeply")
        results.append(result)
        if is_trial and isinstance(result, GraderError):
            return results
    for index, mark in zip(for_the_judge, judge_all(grader, [*for_the_judge.values()], cache, heartbeat), strict=True):
        results[index] = mark
    return results


def applies(grader: Grader, sample: Sample) -> bool:
    """Whether the row has what the grader needs, such as a number. It asks no judge, and runs no user's code."""
    try:
        return Marker(grader, lambda: None, ()).with_reference(sample) is not None
    except GraderError:
        return True  # it gets an error, which is counted


def with_references(
    grader: Grader, samples: Sequence[Sample], heartbeat: Heartbeat, secret_variables: Collection[str]
) -> dict[int, Sample]:
    """The rows that it applies to, by their place, each with the reference that it uses. Raises InputError."""
    marker = Marker(grader.model_copy(update={"source": None}), heartbeat, secret_variables)
    try:
        marker.load()
        return {place: found for place, sample in enumerate(samples) if (found := marker.with_reference(sample))}
    except GraderError as error:
        raise _invalid(grader, f"{error}. Correct it") from error


def no_row_error(grader: Grader, samples: Sequence[Sample]) -> InputError:
    return _invalid(grader, _why_no_row(grader, samples))


def identity(grader: Grader) -> str:
    """A digest of all that decides a grader's marks, which its name does not."""
    try:
        program = program_of(grader.source) if grader.source else None
    except GraderError as error:
        raise _invalid(grader, str(error)) from error
    return digest([_VERSION, grader.choices() | {"name": None}, program])


def check(
    grader: Grader,
    reference_samples: Sequence[Sample],
    cache: Path,
    heartbeat: Heartbeat,
    secret_variables: Collection[str],
) -> list[str]:
    """Marks the references, and an empty answer. Returns warnings, or raises InputError. Answers are not read."""
    marker = Marker(grader, heartbeat, secret_variables)
    try:
        marker.load()
        _check_patterns(grader, marker)
        usable = [sample for sample in reference_samples if marker.with_reference(sample)]
        if not usable:
            raise no_row_error(grader, reference_samples)
        tried = evenly_spaced(usable, _JUDGE_TRIALS if grader.type == "judge" else _TRIALS)
        references = [_answered_rightly(grader, sample) for sample in tried]
        empty = [replace(sample, output_text="", output_tools=[]) for sample in references[:_EMPTY_TRIALS]]
        results = _results(grader, marker, references + empty, cache, heartbeat, is_trial=True)
        for index, result in enumerate(results):
            if isinstance(result, GraderError):
                answer = (references + empty)[index]
                trial = "a reference" if answer.output_text or answer.output_tools else "an empty answer"
                raise GraderError(f"on {trial}, {result}", result.detail)
        if grader.type == "judge":
            check_reachable(grader)
    except GraderError as error:
        if error.detail:
            error.log_detail(grader.name)
        key = grader.key_variable or KEY_VARIABLE
        advice = f"Check its url, model and prompt, and {key}" if grader.type == "judge" else "Correct it"
        raise _invalid(grader, f"{error}. {advice}{'; the log says more' if error.detail else ''}") from error
    marks = [result for result in results if isinstance(result, float)]
    skipped = len(reference_samples) - len(usable)
    warnings = [f"Grader {grader.name} does not apply to {skipped} of {len(reference_samples)} rows."] * bool(skipped)
    # A row with no answer of its own has no right answer to try.
    known = [mark for mark, one in zip(marks, references, strict=False) if one.output_text or one.output_tools]
    return warnings + _doubts(grader.name, known, marks[len(references) :])


def _check_patterns(grader: Grader, marker: Marker) -> None:
    for field, match in marker.patterns.items():
        try:
            for text in _near_misses(getattr(grader, field)):
                match(text)
        except TimeLimitError as error:
            raise GraderError(f"its {field} can take for ever, as nested repeats like (a+)+ do") from error


def _near_misses(pattern: str) -> set[str]:
    """Texts that start as the pattern does, repeat something, and then fail it. Backtracking is worst on those."""
    literal = re.sub(r"\\(\W)|\\\w|\(\?\w*:?|[][(){}^$*+?|]", r"\1", pattern.replace(r"\s", " ").replace(r"\d", "1"))
    units = ["a", "A", "1", " ", "a ", "1,", *re.findall(r"\w+|[^\w\\]", pattern)[:40]]
    return {f"{literal[:end]}{unit * 40}\N{SECTION SIGN}\n\N{SECTION SIGN}" for end in range(24) for unit in units}


def _why_no_row(grader: Grader, samples: Sequence[Sample]) -> str:
    if not samples:
        return "no row gets a generated answer. Score on rows with prompts, and set evaluation.prompts above 0"
    if grader.reference and all(column_text(sample.item, grader.reference) is None for sample in samples):
        return f"no row has the column {grader.reference!r}. Correct its reference"
    if not (grader.reference or any(sample.reference or sample.reference_calls for sample in samples)):
        return "no row has an answer to compare with. Name a column in reference, or choose a type such as python"
    needed = _NEEDS.get(grader.type, "text")
    if grader.extract:
        return f"its extract finds {needed} in no reference. Correct it, or name a column in reference"
    return f"no reference has {needed}. Choose another type, or name a column in reference"


def evenly_spaced(items: list[T], most: int) -> list[T]:
    count = min(len(items), most)
    return [items[place * (len(items) - 1) // max(count - 1, 1)] for place in range(count)]


def _answered_rightly(grader: Grader, sample: Sample) -> Sample:
    """With the row's own answer, which is what training teaches. In a row with none, with the grader's column."""
    has_own = sample.reference or sample.reference_calls or not grader.reference
    text = sample.reference if has_own else column_text(sample.item, str(grader.reference))
    return replace(sample, output_text=text or "", output_tools=sample.reference_calls)


def _doubts(name: str, of_references: list[float], of_empty: list[float]) -> list[str]:
    if of_references and (mean := fmean(of_references)) < 0.5:
        return [f"Grader {name} gives the references themselves only {mean:.0%}."]
    if min(of_empty) >= max(of_references, default=1):
        return [f"Grader {name} marks an empty answer as highly as the references."]
    return []


def _invalid(grader: Grader, problem: str) -> InputError:
    return InputError("InvalidGrader", f"Grader {grader.name}: {problem}.")
