"""What a result stored when it was scored, read from wherever it lies."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from slurmtune_api.results import Scores
from slurmtune_cli.cluster.errors import CommandError
from slurmtune_cli.cluster.pull import fetch
from slurmtune_cli.cluster.results import Result, names_in
from slurmtune_trainer.core.records import Prepared, load
from slurmtune_trainer.metrics.benchmarks.result import BenchmarkResult
from slurmtune_trainer.metrics.records import Assessment, EvalSet, ModelScores


@dataclass(frozen=True)
class StoredScores:
    name: str
    prepared: Prepared
    eval_set: EvalSet
    base: ModelScores
    tuned: ModelScores
    assessment: Assessment
    benchmarks: dict[str, BenchmarkResult]


@contextmanager
def copy_of(result: Result, *names: str) -> Iterator[Path]:
    """A temporary folder with those of the result's files and folders that exist."""
    with tempfile.TemporaryDirectory() as folder:
        if found := sorted(set(names) & set(names_in(result.files, result.folder))):
            fetch(result.files, result.folder, found, Path(folder))
        yield Path(folder)


def prepared_in(folder: Path, result: Result) -> Prepared:
    try:
        prepared = load(Prepared, folder / "recipe.json")
    except ValueError:  # the task predict stores another kind
        raise CommandError(f"{result.name} only predicts, or is from a newer release than this command") from None
    if not prepared:
        raise CommandError(f"{result.folder} has been removed, or has lost its recipe.json. Rerun {result.name}")
    return prepared


def eval_sets_in(folder: Path) -> list[EvalSet]:
    return [found for path in sorted(folder.glob("exams/[!.]*.json")) if (found := load(EvalSet, path))]


def read_scores(result: Result) -> StoredScores:
    """A folder keeps the scores of every evaluation that it has had. scores.json tells which is the last."""
    with copy_of(result, "recipe.json", "scores.json", "exams", "scores") as folder:
        prepared, last = prepared_in(folder, result), load(Scores, folder / "scores.json")
        for eval_set in eval_sets_in(folder):
            own = folder / "scores" / eval_set.key
            assessment = load(Assessment, own / f"verdict-{eval_set.verdict_key}.json")
            base, tuned = (load(ModelScores, own / f"{side}.json") for side in ("base", "tuned"))
            if assessment and assessment.scores == last and base and tuned:
                files = {task: f"scores/benchmarks/{key}-tuned.json" for task, key in eval_set.benchmarks.items()}
                found = {task: one for task, file in files.items() if (one := load(BenchmarkResult, folder / file))}
                return StoredScores(result.name, prepared, eval_set, base, tuned, assessment, found)
    raise CommandError(
        f"{result.name} has no scored answers. It has yet to end, holds out no rows, or was scored by release 0.1.0. "
        "An edit to its evaluation scores it, and trains nothing again"
    )
