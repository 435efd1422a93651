"""The part of evaluate that needs the models: it loads each from disk, and stores its answers and benchmark results."""

import gc
import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from transformers import PreTrainedModel

from slurmtune_api.base import digest
from slurmtune_api.benchmarks import Benchmark
from slurmtune_trainer.core.files import file_lock, write_text
from slurmtune_trainer.core.records import Prepared, Stored, load
from slurmtune_trainer.data.store import TokenizedData
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.hub.fingerprint import content_digest, stamp
from slurmtune_trainer.hub.model_files import config_files
from slurmtune_trainer.metrics import benchmarks
from slurmtune_trainer.metrics.benchmarks.result import BenchmarkResult
from slurmtune_trainer.metrics.evaluator import Evaluator, evaluation_engine
from slurmtune_trainer.metrics.records import EvalSet, ModelScores
from slurmtune_trainer.metrics.registry import METRICS
from slurmtune_trainer.modeling.device import choose_device, precision
from slurmtune_trainer.modeling.loading import LanguageModel, load_base
from slurmtune_trainer.modeling.lora import load_adapter
from slurmtune_trainer.runtime.workspace import Side
from slurmtune_trainer.stages.job import Job

log = logging.getLogger(__name__)


class _Weights(NamedTuple):
    model: Path
    adapter: Path | None


def answer(job: Job, prepared: Prepared, eval_set: EvalSet) -> None:
    recipe, start = prepared.recipe, prepared.start
    continues = start.adapter if recipe.trains else None
    before = _Weights(Path(start.model), Path(continues) if continues else None)
    model = job.workspace.model if recipe.trains_all_weights else before.model
    after = _Weights(model, job.workspace.tuned_adapter(prepared))
    answerer = _Answerer(job, prepared, eval_set, before)
    answerer.store("tuned", after, answerer.store("base", before, None))


class _Answerer:
    def __init__(self, job: Job, prepared: Prepared, eval_set: EvalSet, base: _Weights) -> None:
        self._job, self._recipe, self._eval_set, self._base = job, prepared.recipe, eval_set, base
        self._loader = _Loader(job, prepared)
        self._evaluator = Evaluator(eval_set, job.spec.evaluation, self._recipe.model, job.reporter.heartbeat)

    def store(self, side: Side, weights: _Weights, base: ModelScores | None) -> ModelScores:
        """Each result is stored as soon as it is there, and the model is loaded only if one is missing."""
        job, workspace, key = self._job, self._job.workspace, self._eval_set.key
        with ExitStack() as stack:

            @cache
            def engine() -> Engine:
                return stack.enter_context(closing(evaluation_engine(self._loader.load(weights))))

            def score() -> ModelScores:
                job.reporter.set_activity(f"scoring the {side} model")
                return self._evaluator.score(engine(), base)

            scores = self._once(ModelScores, workspace.scores_file(key, side), weights, key, score)
            for benchmark in job.spec.evaluation.benchmarks:
                content = self._eval_set.benchmarks[benchmark.task]
                file, run = workspace.benchmark_file(content, side), partial(self._run, benchmark, side, engine)
                self._once(BenchmarkResult, file, weights, self._as_asked(content), run)
        return scores

    def _run(self, benchmark: Benchmark, side: Side, engine: Callable[[], Engine]) -> BenchmarkResult:
        reporter, folder, key = self._job.reporter, self._job.workspace.cache, self._eval_set.benchmarks[benchmark.task]
        reporter.set_activity(f"running {benchmark.task} on the {side} model")
        variables, tokenizer = self._recipe.model.chat_template_kwargs, self._evaluator.tokenizer
        return benchmarks.run(benchmark, key, folder, engine(), tokenizer, variables, reporter.heartbeat)

    def _once(self, kind: type[Stored], file: Path, weights: _Weights, key: str, make: Callable[[], Stored]) -> Stored:
        if not (result := load(kind, file)):
            result = self._shared(kind, key, make) if weights == self._base else make()
            self._job.workspace.store(file, result)
        return result

    def _shared(self, kind: type[Stored], key: str, make: Callable[[], Stored]) -> Stored:
        """Runs that start from the same files share their base model's results."""
        recipe, base, folder = self._recipe, self._base, self._job.workspace.cache
        quantised = recipe.tuning == "qlora" and "linear layers and experts"
        how = [quantised, str(precision(self._loader.device)), version("transformers"), sorted(METRICS)]
        settings = content_digest(config_files(base.model, recipe.model.trust_remote_code), folder)
        file = folder / "scores" / f"{digest([stamp(*filter(None, base)), settings, key, how])}.json"
        waiting = partial(self._job.reporter.set_activity, "waiting for another run's scores of the base model")
        with file_lock(file, waiting):
            if result := load(kind, file):
                log.info("The base model's scores are in the cache")
            else:
                write_text(file, (result := make()).model_dump_json())
        return result

    def _as_asked(self, benchmark_key: str) -> str:
        """Its questions become tokens through the run's own tokenizer and template."""
        tokenizer = config_files(TokenizedData(Path(self._eval_set.tokens_path)).tokenizer_folder)
        variables = self._recipe.model.chat_template_kwargs
        return digest([benchmark_key, content_digest(tokenizer, self._job.workspace.cache), variables])


class _Loader:
    """Keeps the base weights loaded for the next model to score, until an adapter is put on them."""

    def __init__(self, job: Job, prepared: Prepared) -> None:
        self._recipe, self.device = prepared.recipe, choose_device(job.spec, job.rank_info)
        self._options = {"device_map": "auto"} if job.spec.cuda and job.spec.gpus > 1 else {}
        self._loading = partial(job.reporter.slow_io, prepared.shape.size_bytes)
        self._without_adapter: dict[Path, PreTrainedModel] = {}

    def load(self, weights: _Weights) -> LanguageModel:
        if not (base := self._without_adapter.pop(weights.model, None)):
            self._without_adapter.clear()
            gc.collect()
            with self._loading():
                base = load_base(weights.model, self._recipe, self.device, **self._options)
        if weights.adapter:
            return load_adapter(base, weights.adapter)
        self._without_adapter[weights.model] = base
        return base
