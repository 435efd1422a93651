"""Chooses one of lm-eval's metrics, and takes it for each question."""

import math
from numbers import Real
from statistics import fmean

import numpy
from lm_eval.config.group import AggMetricConfig

from slurmtune_api.base import Json
from slurmtune_api.benchmarks import Benchmark
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.metrics.benchmarks.harness import Loaded
from slurmtune_trainer.metrics.benchmarks.result import BenchmarkResult

_NO_FILTER = ",none"


def choose_metric(benchmark: Benchmark, loaded: Loaded, results: Json) -> str:
    """As lm-eval's results name it: the metric, a comma and the filter."""
    first = next(iter(loaded.tasks))
    listed = [*(one.metric for one in loaded.aggregations), *results["higher_is_better"][first]]
    rank = {name: index for index, name in enumerate(dict.fromkeys(listed))}
    found: list[str] = [key for key in results["results"][first] if "," in key and "_stderr," not in key]
    found.sort(key=lambda key: (not _aggregation(loaded, key), rank.get(key.partition(",")[0], len(rank))))
    shares = [key for key in found if all(_marks(results, task, key) for task in loaded.tasks)]
    if chosen := [key for key in shares if benchmark.metric in (None, key, key.partition(",")[0])]:
        return chosen[0]
    if shares:
        problem = f"has no metric {benchmark.metric} that is a share from 0 to 1. Set metric to {_listed(shares)}"
    elif len(loaded.tasks) > 1:
        problem = "has no share from 0 to 1 that all its tasks measure. Name one of its tasks"
    else:
        problem = f"measures no mean of marks from 0 to 1, where higher is better, but {_listed(found)}. Choose another"
    raise InputError("InvalidBenchmark", f"The benchmark {benchmark.task} {problem}.")


def result_of(benchmark: Benchmark, loaded: Loaded, results: Json, key: str) -> BenchmarkResult:
    """A group weighs its tasks as it says. A tag, or a group that does not say, weighs all questions equally."""
    metric, aggregation = key.removesuffix(_NO_FILTER), _aggregation(loaded, key)
    marks = {task: _marks(results, task, key) for task in loaded.tasks}
    if not all(marks.values()):
        message = f"{metric} of the benchmark {benchmark.task} is no mean of marks from 0 to 1. Set metric to another."
        raise InputError("InvalidBenchmark", message)
    mean_size = fmean(map(len, marks.values()))
    by_question: dict[str, float] = {}
    for task, of_task in marks.items():
        scale = mean_size / len(of_task) if aggregation and not aggregation.weight_by_size else 1
        by_question |= {f"{task}/{number}": mark * scale for number, mark in of_task.items()}
    return BenchmarkResult(metric=metric, value=min(fmean(by_question.values()), 1), by_question=by_question)


def _marks(results: Json, task: str, key: str) -> dict[int, float]:
    """By question. Empty unless each is from 0 to 1, higher is better, and lm-eval's score is their mean."""
    metric, _, filter_name = key.partition(",")
    samples = [one for one in results["samples"][task] if one["filter"] == filter_name and metric in one["metrics"]]
    marks = {one["doc_id"]: one[metric] for one in samples}
    if not marks or not all(isinstance(mark, Real | numpy.bool_) and 0 <= float(mark) <= 1 for mark in marks.values()):
        return {}
    marks, score = {number: float(mark) for number, mark in marks.items()}, results["results"][task][key]
    is_mean = isinstance(score, Real) and math.isclose(score, fmean(marks.values()), abs_tol=1e-6)
    return marks if is_mean and results["higher_is_better"][task].get(metric) is not False else {}


def _aggregation(loaded: Loaded, key: str) -> AggMetricConfig | None:
    """What the group says about this metric."""
    metric, _, filter_name = key.partition(",")
    of_metric = (one for one in loaded.aggregations if one.metric == metric)
    return next((one for one in of_metric if not one.filter_list or filter_name in one.filter_list), None)


def _listed(keys: list[str]) -> str:
    return " or ".join(key.removesuffix(_NO_FILTER) for key in keys[:6])[:250] or "nothing"
