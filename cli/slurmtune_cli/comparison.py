"""Pairs two results' answers, as a run pairs its own with its base model's. Only what both measured alike counts."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from slurmtune_api.base import Json
from slurmtune_api.results import LOWER_IS_BETTER, Change
from slurmtune_cli.stored_scores import StoredScores
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.data.overlap import is_about_overlap
from slurmtune_trainer.metrics.assessment import Evidence, change_of
from slurmtune_trainer.metrics.records import ALL_ROWS
from slurmtune_trainer.metrics.registry import ModelOutputs

_SAME_ROWS = "To score both on the same rows, give both the same evaluation.datasets. That trains nothing again"
_ROUNDING = 0.02  # between two devices' losses for one model and row


class Compared(NamedTuple):
    a: float
    b: float
    change: Change
    """B minus A."""
    samples: int


class Disagreement(NamedTuple):
    asked: str
    reference: str
    a: str
    b: str
    is_b_right: bool


@dataclass(frozen=True)
class Comparison:
    metrics: dict[str, dict[str, Compared]]
    """By data set, and then by metric."""
    prompts: int
    disagreements: list[Disagreement]
    """The prompts that one has right and the other wrong."""
    grader: str | None
    """Where rows lack references, the first grader: the answer that it marks higher counts as the right one."""
    has_references: bool
    settings: dict[str, tuple[Any, Any]]
    """The fields in which the recipes differ."""
    notes: list[str]


def compare(a: StoredScores, b: StoredScores) -> Comparison:
    places = [_places_of_prompts(side) for side in (a, b)]
    shared = [key for key in places[0] if key in places[1]]
    has_same_tokens = _has_same_tokens(a, b)
    if not (shared or has_same_tokens):
        raise InputError("DifferentRows", f"{a.name} and {b.name} were scored on different rows. {_SAME_ROWS}")
    first, second = (
        _evidence(side, other, [own[key] for key in shared], has_same_tokens)
        for side, other, own in zip((a, b), (b, a), places, strict=True)
    )
    datasets = [name for name in a.assessment.scores.datasets if name in b.assessment.scores.datasets]
    metrics = {ALL_ROWS: _metrics(first, second)} | {
        name: _metrics(first.of(name), second.of(name)) for name in datasets
    }
    pairs = zip(first.outputs.answers, second.outputs.answers, strict=True)
    by_marks = not all(answer.has_reference for answer in first.outputs.answers)
    grader = next((name for name in first.marks if by_marks), None)
    ranks = zip(_ranks(first, grader), _ranks(second, grader), strict=True)
    return Comparison(
        metrics=metrics,
        prompts=len(shared),
        disagreements=[
            Disagreement(x.asked, x.reference, x.answer, y.answer, of_b > of_a)
            for (x, y), (of_a, of_b) in zip(pairs, ranks, strict=True)
            if of_a is not None and of_b is not None and of_a != of_b
        ],
        grader=grader,
        has_references=any(answer.has_reference for answer in first.outputs.answers),
        settings=_differing_settings(a, b),
        notes=list(_notes(a, b, first, second)),
    )


def _ranks(side: Evidence, grader: str | None) -> list[float | None]:
    return [mark.value for mark in side.marks[grader]] if grader else [one.right for one in side.outputs.answers]


def _places_of_prompts(side: StoredScores) -> dict[tuple[str, int], int]:
    """By the row, not by the prompt, which another model or template writes otherwise. A row may occur twice."""
    seen, places = Counter[str](), {}
    for place, (answer, source) in enumerate(zip(side.tuned.answers, side.eval_set.asked, strict=True)):
        expected = answer.reference_calls or answer.reference.strip()
        key = json.dumps([answer.dataset, source.row or answer.prompt, expected], sort_keys=True)
        seen[key] += 1
        places[key, seen[key]] = place
    return places


def _has_same_token_names(a: StoredScores, b: StoredScores) -> bool:
    names = [[(part.name, PurePosixPath(part.tokens_path).name) for part in side.eval_set.parts] for side in (a, b)]
    return a.eval_set.key == b.eval_set.key or names[0] == names[1]


def _has_same_tokens(a: StoredScores, b: StoredScores) -> bool:
    """The cache names tokens by their content. Tokens under two names are the same if the base losses are."""
    if _has_same_token_names(a, b):
        return True
    # A model from scratch has nearly one loss on all text, so only equal prompts allow for rounding.
    asked = [[(answer.prompt, answer.reference) for answer in side.base.answers] for side in (a, b)]
    tolerance = _ROUNDING if asked[0] and asked[0] == asked[1] else 1e-7
    return len(a.base.rows) == len(b.base.rows) and all(
        one.answer
        and other.answer
        and (one.dataset, one.answer.tokens) == (other.dataset, other.answer.tokens)
        and math.isclose(one.answer.loss, other.answer.loss, rel_tol=tolerance)
        and bool(one.rejected) == bool(other.rejected)
        for one, other in zip(a.base.rows, b.base.rows, strict=True)
    )


def _has_same_distance(a: StoredScores, b: StoredScores) -> bool:
    """Whether teacher.kl is from one teacher, in one direction, and on the same text."""

    def measure(side: StoredScores) -> object:
        prepared, teacher, weights = side.prepared, side.prepared.teacher, side.prepared.teacher_weights
        if not (teacher and weights):
            return None
        is_quantised = (prepared if teacher.shares_weights else teacher).recipe.tuning == "qlora"
        tokens = [(row.dataset, row.answer and row.answer.tokens) for row in side.tuned.distances]
        return weights.digest, is_quantised, prepared.recipe.distill.on_policy, tokens

    return _has_same_token_names(a, b) and measure(a) == measure(b)


def _evidence(side: StoredScores, other: StoredScores, places: list[int], has_same_tokens: bool) -> Evidence:
    tuned, has_same_graders = side.tuned, side.eval_set.verdict_key == other.eval_set.verdict_key
    chat = tuned.chat if tuned.own_chat == other.tuned.own_chat else []
    rows, answers = tuned.rows if has_same_tokens else [], [tuned.answers[place] for place in places]
    outputs = ModelOutputs(rows, answers, chat, tuned.distances if _has_same_distance(side, other) else [])
    marks = {name: [both[place][1] for place in places] for name, both in side.assessment.marks.items()}
    benchmarks = {
        task: result
        for task, result in side.benchmarks.items()
        if task in other.benchmarks and side.eval_set.benchmarks[task] == other.eval_set.benchmarks[task]
    }
    return Evidence(outputs, marks if has_same_graders else {}, benchmarks)


def _metrics(a: Evidence, b: Evidence) -> dict[str, Compared]:
    first, second = a.observations(), b.observations()
    before, after = a.estimates(first), b.estimates(second)
    order = sorted(after, key=lambda name: (name not in b.marks, name in LOWER_IS_BETTER))
    return {
        name: Compared(before[name].value, after[name].value, change_of(name, difference), after[name].samples)
        for name in order
        if name in before and (difference := second[name].difference_from(first[name]))
    }


def _notes(a: StoredScores, b: StoredScores, first: Evidence, second: Evidence) -> Iterator[str]:
    counts, shared = [len(side.tuned.answers) for side in (a, b)], len(first.outputs.answers)
    if shared < max(counts):
        yield (
            f"{a.name} answered {counts[0]} prompts and {b.name} {counts[1]}. Only the {shared} that they share are "
            f"compared. {_SAME_ROWS}."
        )
    if not first.outputs.rows and any(row.answer for side in (a, b) for row in side.tuned.rows):
        yield "Loss and token accuracy are left out, since the rows, the tokenizers or the templates differ."
    if not first.outputs.distances and (a.tuned.distances or b.tuned.distances):
        yield "teacher.kl is left out. Both runs need the same teacher, settings of distill, and rows for that."
    named = {name for side in (a, b) for name in [*side.assessment.marks, *side.benchmarks]}
    if left_out := sorted(named - {*first.marks, *first.benchmarks}):
        yield f"Left out: {', '.join(left_out)}. Both runs need the same graders, benchmarks and rows for those."
    for side, evidence in ((a, first), (b, second)):
        if capped := sum(answer.capped for answer in evidence.outputs.answers):
            yield f"The length limit cut off {capped} of the answers of {side.name}."
        if failed := sum(mark.error is not None for marks in evidence.marks.values() for mark in marks):
            yield f"Graders failed on {failed} of the answers of {side.name}. Their verdicts leave those prompts out."
        if finished := side.prepared.finished:
            yield f"{side.name} was finished early, at step {finished.step} of {side.prepared.total_steps}."
        yield from (f"{side.name}: {one}" for one in side.assessment.warnings + _overlap_warnings(side))


def _overlap_warnings(side: StoredScores) -> list[str]:
    warnings = [*side.prepared.sizes.warnings, *side.eval_set.sizes.warnings]
    return [warning for warning in dict.fromkeys(warnings) if is_about_overlap(warning)]


def _differing_settings(a: StoredScores, b: StoredScores) -> dict[str, tuple[Any, Any]]:
    first, second = (_flat(side.prepared.recipe.wire()) for side in (a, b))
    pairs = {path: (first.get(path), second.get(path)) for path in first | second}
    return {path: pair for path, pair in pairs.items() if pair[0] != pair[1]}


def _flat(value: Any, path: str = "") -> Json:
    if isinstance(value, dict):
        children = {f"{path}.{key}".lstrip("."): child for key, child in value.items()}
    elif isinstance(value, list) and all(isinstance(child, dict) for child in value):
        children = {f"{path}[{index}]": child for index, child in enumerate(value)}
    else:
        return {path: value}
    return {name: leaf for name, child in children.items() for name, leaf in _flat(child, name).items()}
