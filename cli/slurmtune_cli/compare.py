"""Say whether run B is better than run A, from the answers that both stored for the same rows. It needs no GPU."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import TYPE_CHECKING

from slurmtune_api.base import Json
from slurmtune_api.display import format_difference, format_interval, format_score, format_value
from slurmtune_cli import references
from slurmtune_cli.output import format_table, print_result
from slurmtune_trainer.core.redact import public_name

if TYPE_CHECKING:
    from slurmtune_cli.comparison import Compared, Comparison

_VERDICTS = {"better": "B is better", "worse": "A is better", "unclear": "unclear"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help=references.ANY_RUN)
    parser.add_argument("b", metavar="B", help="another")
    parser.add_argument("--show", type=int, default=0, metavar="N", help="print N prompts that only one has right")
    references.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    results = [references.find_result(name, arguments) for name in (arguments.a, arguments.b)]
    from slurmtune_cli.comparison import compare
    from slurmtune_cli.stored_scores import read_scores

    found, shown = compare(*map(read_scores, results)), max(arguments.show, 0)
    fields = {"a": results[0].folder, "b": results[1].folder} | _fields(found, shown)
    print_result(fields, arguments.output, "\n\n".join(_paragraphs(found, arguments.a, arguments.b, shown)))
    return 0


def _fields(found: Comparison, shown: int) -> Json:
    def of(metrics: dict[str, Compared]) -> Json:
        return {
            name: {"a": one.a, "b": one.b, **one.change.wire(), "samples": one.samples} for name, one in metrics.items()
        }

    only_b = sum(one.is_b_right for one in found.disagreements)
    return {
        "metrics": of(found.metrics[""]),
        "datasets": {name: of(metrics) for name, metrics in found.metrics.items() if name},
        "prompts": found.prompts,
        "onlyARight": len(found.disagreements) - only_b,
        "onlyBRight": only_b,
        "disagreements": [
            {"asked": one.asked, "reference": one.reference, "a": one.a, "b": one.b, "right": "ab"[one.is_b_right]}
            for one in found.disagreements[:shown]
        ],
        "settings": {path: list(map(_public, pair)) for path, pair in found.settings.items()},
        "notes": found.notes,
    }


def _paragraphs(found: Comparison, a: str, b: str, shown: int) -> Iterator[str]:
    settings = [
        [path, *("-" if one is None else format_value(_public(one)) for one in pair)]
        for path, pair in found.settings.items()
    ]
    yield format_table([["", f"A: {a}", f"B: {b}"], *settings])
    rows = [["Score", "A", "B", "Verdict", "B minus A (95% interval)"]]
    for dataset, metrics in found.metrics.items():
        rows += [[f"On {dataset}", "", "", "", ""]] if dataset else []
        rows += [["  " * bool(dataset) + name, *_cells(name, one)] for name, one in metrics.items()]
    yield format_table(rows)
    only_b = sum(one.is_b_right for one in found.disagreements)
    only_a = len(found.disagreements) - only_b
    if found.grader:
        yield f"Of {found.prompts} prompts, {found.grader} marks A higher in {only_a}, and B in {only_b}."
    elif found.has_references:
        yield f"Of {found.prompts} prompts, only A matches the reference in {only_a}, and only B in {only_b}."
    if found.notes:
        yield "\n".join(found.notes)
    for one in found.disagreements[:shown]:
        marks = (("lower", "higher") if found.grader else ("wrong", "right"))[:: 1 if one.is_b_right else -1]
        reference = f"Reference: {one.reference}\n" if one.reference or not found.grader else ""
        yield f"Asked: {one.asked}\n{reference}A, {marks[0]}: {one.a}\nB, {marks[1]}: {one.b}"


def _cells(metric: str, one: Compared) -> list[str]:
    interval = f" ({format_interval(metric, one.change.interval)})" if one.change.interval else ""
    change = format_difference(metric, one.change.difference) + interval
    return [format_score(metric, one.a), format_score(metric, one.b), _VERDICTS[one.change.verdict], change]


def _public(value: object) -> object:
    return public_name(value) if isinstance(value, str) and "://" in value else value
