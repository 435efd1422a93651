"""Loads and evaluates tasks as lm-eval's `simple_evaluate` does, but on the rows of a snapshot."""

import os
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import datasets
import lm_eval.evaluator
import numpy
from lm_eval.api.model import LM
from lm_eval.api.task import ConfigurableTask
from lm_eval.config.group import AggMetricConfig
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED

from slurmtune_api.base import Json
from slurmtune_api.benchmarks import Benchmark
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.metrics.benchmarks.definitions import manager_for
from slurmtune_trainer.metrics.benchmarks.snapshot import Definition, Snapshot

SaveRows = Callable[[ConfigurableTask, Path], None]


class Loaded(NamedTuple):
    tasks: dict[str, ConfigurableTask]
    aggregations: list[AggMetricConfig]
    """How a group combines its tasks' metrics. Empty for a single task, and for a tag."""


@contextmanager
def session(benchmark: Benchmark, cache: Path, heartbeat: Callable[[], None]) -> Iterator[None]:
    """Inside, relative paths start from the task's folder, NLTK uses the cache, and progress bars are heartbeats."""

    def with_heartbeats(items: Iterable[Any], **_: Any) -> Iterator[Any]:
        for item in items:
            heartbeat()
            yield item

    (nltk := cache.absolute() / "nltk").mkdir(parents=True, exist_ok=True)  # NLTK passes over a missing folder
    source = Path(benchmark.source or nltk)
    datasets.disable_progress_bars()
    with (
        patch.dict(os.environ, NLTK_DATA=os.pathsep.join(filter(None, [str(nltk), os.getenv("NLTK_DATA")]))),
        patch("lm_eval.api.task.tqdm", with_heartbeats),
        chdir(source if source.is_dir() else source.parent),
    ):
        yield


@contextmanager
def offline() -> Iterator[None]:
    """A task's own code may load more from the Hub. It finds that in the cache, where the dry run put it."""
    with (
        patch("datasets.config.HF_HUB_OFFLINE", True),
        patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
        patch.dict(os.environ, HF_EVALUATE_OFFLINE="1"),
    ):
        yield


def load(benchmark: Benchmark, definition: Definition, snapshot: Snapshot, save_rows: SaveRows | None = None) -> Loaded:
    """A task downloads its rows as it is made. Here it reads the snapshot, which `save_rows` fills first."""

    def read_snapshot(task: ConfigurableTask, *_: Any, **__: Any) -> None:
        folder = snapshot.rows_of(task.config.task)
        if save_rows and not folder.exists():
            save_rows(task, folder)
        # Not in memory: some tasks shuffle choices in `map`, and only its cache gives the same order each time.
        task.dataset = datasets.load_from_disk(folder, keep_in_memory=False)

    random.seed(DEFAULT_RANDOM_SEED)
    numpy.random.seed(DEFAULT_OTHER_SEED)
    with patch.object(ConfigurableTask, "download", read_snapshot):
        loaded = manager_for(definition).load([benchmark.task])
    if not (tasks := loaded["tasks"]):
        raise InputError("InvalidBenchmark", f"The group {benchmark.task} is empty. List its members under task.")
    # lm-eval never gives examples to a task that says that it takes none.
    with_examples = [task for task in tasks.values() if task.get_config("num_fewshot") != 0]
    if benchmark.num_fewshot and not with_examples:
        raise InputError("InvalidBenchmark", f"The benchmark {benchmark.task} takes no examples. Remove numFewshot.")
    for task in with_examples:
        count = task.get_config("num_fewshot") if benchmark.num_fewshot is None else benchmark.num_fewshot
        task.set_config("num_fewshot", count or 0)
        task.set_fewshot_seed(DEFAULT_OTHER_SEED)
    return Loaded(tasks, getattr(loaded["groups"].get(benchmark.task), "aggregate_metric_list", None) or [])


def evaluate(benchmark: Benchmark, loaded: Loaded, model: LM) -> Json:
    """Returns lm-eval's results for each task, with its samples."""
    results: Json = lm_eval.evaluator.evaluate(
        lm=model,
        task_dict={"tasks": loaded.tasks},
        limit=benchmark.limit,
        bootstrap_iters=0,
        apply_chat_template=benchmark.apply_chat_template,
        fewshot_as_multiturn=True,
    )
    return results
