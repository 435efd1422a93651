"""Where a result's records lie in its folder. docs/architecture.md has the layout."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Literal

from slurmtune_trainer.core.records import load
from slurmtune_trainer.metrics.benchmarks.result import BenchmarkResult
from slurmtune_trainer.metrics.records import EvalSet, ModelScores

Side = Literal["base", "tuned", "teacher"]
SIDES: tuple[Side, Side] = ("base", "tuned")


class ResultFiles(ABC):
    @property
    @abstractmethod
    def results(self) -> Path:
        """The folder of one fingerprint."""

    @property
    def recipe_file(self) -> Path:
        return self.results / "recipe.json"

    @property
    def all_scores_file(self) -> Path:
        return self.results / "scores.json"

    @property
    def eval_sets_folder(self) -> Path:
        return self.results / "exams"

    @property
    def scores_folder(self) -> Path:
        return self.results / "scores"

    def scores_file(self, key: str, side: Side) -> Path:
        return self.scores_folder / key / f"{side}.json"

    def benchmark_file(self, key: str, side: Side) -> Path:
        return self.scores_folder / "benchmarks" / f"{key}-{side}.json"

    def assessment_file(self, eval_set: EvalSet) -> Path:
        return self.scores_folder / eval_set.key / f"verdict-{eval_set.verdict_key}.json"

    def eval_sets(self) -> list[EvalSet]:
        """One for each evaluation that the result has had."""
        return [found for path in sorted(self.eval_sets_folder.glob("[!.]*.json")) if (found := load(EvalSet, path))]

    def model_scores(self, key: str) -> tuple[ModelScores, ModelScores] | None:
        base, tuned = (load(ModelScores, self.scores_file(key, side)) for side in SIDES)
        return (base, tuned) if base and tuned else None

    def benchmark_results(self, eval_set: EvalSet, side: Side) -> dict[str, BenchmarkResult]:
        found = {
            task: load(BenchmarkResult, self.benchmark_file(key, side)) for task, key in eval_set.benchmarks.items()
        }
        return {task: result for task, result in found.items() if result}


class ResultAt(ResultFiles):
    """Another run's result, or a copy of one."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @property
    def results(self) -> Path:
        return self._folder
