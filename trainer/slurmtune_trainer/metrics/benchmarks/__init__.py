"""Tasks of lm-evaluation-harness. It is optional, so this module imports it only when a run asks for one."""

import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from slurmtune_api.base import Json
from slurmtune_api.benchmarks import Benchmark
from slurmtune_api.exits import Exit
from slurmtune_trainer.core.errors import InputError, StageError
from slurmtune_trainer.metrics.benchmarks.result import BenchmarkResult
from slurmtune_trainer.metrics.benchmarks.snapshot import Snapshot

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from slurmtune_trainer.engine.engine import Engine


def fetch(benchmark: Benchmark, cache: Path, set_activity: Callable[[str], None], *, for_offline: bool = False) -> str:
    """Copies the questions to the cache, and tries the task with no model. Returns the key of all that it asks."""
    _check_installed()
    from slurmtune_trainer.metrics.benchmarks.dry_run import take_snapshot

    set_activity(f"fetching the benchmark {benchmark.task}")
    return take_snapshot(benchmark, cache, for_offline)


def is_fetched(key: str, cache: Path) -> bool:
    """Whether `run` would still ask what `fetch` found."""
    return Snapshot.under(cache, key).is_intact()


def run(
    benchmark: Benchmark,
    key: str,
    cache: Path,
    engine: "Engine",
    tokenizer: "PreTrainedTokenizerBase",
    template_variables: Json,
    heartbeat: Callable[[], None],
) -> BenchmarkResult:
    """Needs no network."""
    _check_installed()
    from slurmtune_trainer.metrics.benchmarks import harness, scores
    from slurmtune_trainer.metrics.benchmarks.engine_lm import EngineLM

    if not (snapshot := Snapshot.under(cache, key)).is_intact():
        raise StageError(Exit.FILES_MISSING, f"Files of the benchmark {benchmark.task} have changed since prepare.")
    contents = snapshot.contents()
    model = EngineLM(engine, tokenizer, template_variables if benchmark.apply_chat_template else None, heartbeat)
    with harness.session(benchmark, cache, heartbeat), harness.offline():
        loaded = harness.load(benchmark, contents.definition, snapshot)
        return scores.result_of(benchmark, loaded, harness.evaluate(benchmark, loaded, model), contents.metric)


def _check_installed() -> None:
    if not find_spec("lm_eval"):
        message = f"evaluation.benchmarks needs lm-eval. Install slurmtune's benchmarks extra for {sys.executable}."
        raise InputError("PackageMissing", message)
