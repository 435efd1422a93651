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
from slurmtune_trainer.runtime.result_files import ResultAt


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
def copy_of(result: Result, *, with_scores: bool) -> Iterator[ResultAt]:
    """A temporary copy of its recipe and its eval sets, as far as they exist."""
    with tempfile.TemporaryDirectory() as folder:
        copy = ResultAt(Path(folder))
        wanted = [copy.recipe_file, copy.eval_sets_folder, *[copy.all_scores_file, copy.scores_folder] * with_scores]
        if found := sorted({path.name for path in wanted} & set(names_in(result.files, result.folder))):
            fetch(result.files, result.folder, found, copy.results)
        yield copy


def prepared_in(copy: ResultAt, result: Result) -> Prepared:
    try:
        prepared = load(Prepared, copy.recipe_file)
    except ValueError:  # the task predict stores another kind
        raise CommandError(f"{result.name} only predicts, or is from a newer release than this command") from None
    if not prepared:
        raise CommandError(f"{result.folder} has been removed, or has lost its recipe.json. Rerun {result.name}")
    return prepared


def read_scores(result: Result) -> StoredScores:
    """A folder keeps the scores of every evaluation that it has had. scores.json tells which is the last."""
    with copy_of(result, with_scores=True) as copy:
        prepared, last = prepared_in(copy, result), load(Scores, copy.all_scores_file)
        for eval_set in copy.eval_sets():
            assessment = load(Assessment, copy.assessment_file(eval_set))
            if assessment and assessment.scores == last and (both := copy.model_scores(eval_set.key)):
                benchmarks = copy.benchmark_results(eval_set, "tuned")
                return StoredScores(result.name, prepared, eval_set, *both, assessment, benchmarks)
    raise CommandError(
        f"{result.name} has no scored answers. It has yet to end, holds out no rows, or was scored by release 0.1.0. "
        "An edit to its evaluation scores it, and trains nothing again"
    )
