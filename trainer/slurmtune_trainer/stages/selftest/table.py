"""The self-test's results as lines of text."""

from collections import Counter

from slurmtune_api.units import format_size
from slurmtune_trainer.stages.selftest.results import CaseResult, SelfTest

MARKS = {"failed": "FAILED", "warning": "WARNING"}
_COLUMNS = "{:8}{:51}{:>10}{:>6}{:>11}{:>11}"


def table(results: SelfTest) -> list[str]:
    lines = [_machines(results), _COLUMNS.format("", "case", "tokens/s", "MFU", "planned", "peak")]
    for case in results.cases:
        if case.result != "skipped":
            lines += [_row(case), *(f"{'':10}{finding}" for finding in case.problems + case.findings)]
    for why in dict.fromkeys(case.problems[0] for case in results.cases if case.result == "skipped"):
        names = (case.name for case in results.cases if case.result == "skipped" and case.problems[0] == why)
        lines.append(f"Left out ({why}): {', '.join(names)}")
    return lines


def _machines(results: SelfTest) -> str:
    kinds = Counter(host.gpu.name if host.gpu else "CPU" for host in results.hosts)
    ranks = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    sizes = ", ".join(f"{family} {count / 1e6:.3g}M" for family, count in results.parameters.items())
    parts = [
        f"Ranks: {ranks}, on {len({host.node for host in results.hosts})} nodes." if ranks else "",
        f"Parameters: {sizes}." if sizes else "",
        f"MFU is of {results.teraflops} TFLOP/s a GPU." if results.teraflops else "",
    ]
    return " ".join(filter(None, parts))


def _row(case: CaseResult) -> str:
    figures = (
        f"{case.tokens_per_second:,}" if case.tokens_per_second else "",
        "" if case.mfu is None else f"{case.mfu:.0%}",
        *(format_size(size) if size else "" for size in (case.planned_bytes, case.peak_bytes)),
    )
    return _COLUMNS.format(MARKS.get(case.result, case.result), case.name, *figures).rstrip()
