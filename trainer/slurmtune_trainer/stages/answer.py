"""The part of evaluate that needs the models: it loads each from disk, and stores its answers and benchmark results."""

import gc
import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from transformers import PreTrainedModel

from slurmtune_api.base import digest
from slurmtune_api.benchmarks import Benchmark
from slurmtune_api.recipe import Recipe
from slurmtune_trainer.core.files import file_lock, write_text
from slurmtune_trainer.core.records import ModelShape, Prepared, Stored, load
from slurmtune_trainer.data.store import TokenizedData
from slurmtune_trainer.engine.distillation import Teacher
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.hub.fingerprint import content_digest, stamp
from slurmtune_trainer.hub.model_files import config_files
from slurmtune_trainer.metrics import benchmarks
from slurmtune_trainer.metrics.benchmarks.result import BenchmarkResult
from slurmtune_trainer.metrics.evaluator import Evaluator, evaluation_engine
from slurmtune_trainer.metrics.records import EvalSet, ModelScores, ScoredRow
from slurmtune_trainer.metrics.registry import METRICS
from slurmtune_trainer.modeling.device import choose_device, precision
from slurmtune_trainer.modeling.loading import LanguageModel, load_base
from slurmtune_trainer.modeling.lora import load_adapter
from slurmtune_trainer.runtime.result_files import Side
from slurmtune_trainer.stages.job import Job
from slurmtune_trainer.tasks.base import task_for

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
    with ExitStack() as stack:
        answerer = _Answerer(job, prepared, eval_set, before)
        teachers = answerer.store_teacher(stack) if prepared.teacher else None
        # To show a repair, forgetting is measured from the model with no adapter.
        base = answerer.store("base", before, teachers if prepared.teacher and prepared.teacher.is_base else None)
        answerer.store("tuned", after, base)


class _Loader:
    """Keeps the base weights loaded for the next model to score, until an adapter is put on them."""

    def __init__(self, job: Job, recipe: Recipe, shape: ModelShape) -> None:
        self.recipe, self.device = recipe, choose_device(job.spec, job.rank_info)
        self._options = {"device_map": "auto"} if job.spec.cuda and job.spec.gpus > 1 else {}
        self._loading = partial(job.reporter.slow_io, shape.size_bytes)
        self._without_adapter: dict[Path, PreTrainedModel] = {}

    def load(self, weights: _Weights) -> LanguageModel:
        if not (base := self._without_adapter.pop(weights.model, None)):
            self._without_adapter.clear()
            gc.collect()
            with self._loading():
                base = load_base(weights.model, self.recipe, self.device, **self._options)
        if weights.adapter:
            return load_adapter(base, weights.adapter)
        self._without_adapter[weights.model] = base
        return base


@dataclass
class _Model:
    """It is loaded when it is first needed, and its engine is closed with `stack`."""

    weights: _Weights
    loader: _Loader
    stack: ExitStack
    _engine: Engine | None = None

    def engine(self) -> Engine:
        if not self._engine:
            self._engine = self.stack.enter_context(closing(evaluation_engine(self.loader.load(self.weights))))
        return self._engine


class _Answerer:
    def __init__(self, job: Job, prepared: Prepared, eval_set: EvalSet, base: _Weights) -> None:
        self._job, self._recipe, self._eval_set, self._base = job, prepared.recipe, eval_set, base
        self._prepared, self._loader = prepared, _Loader(job, prepared.recipe, prepared.shape)
        self._distances: Callable[[Engine], list[ScoredRow]] = lambda _: []
        self._evaluator = Evaluator(eval_set, job.spec.evaluation, self._recipe.model, job.reporter.heartbeat)

    def store(self, side: Side, weights: _Weights, base: ModelScores | None) -> ModelScores:
        with ExitStack() as stack:
            return self._store(side, _Model(weights, self._loader, stack), base)

    def store_teacher(self, later: ExitStack) -> ModelScores:
        """The other models are then compared with it. One with weights of its own stays loaded until `later` ends."""
        info, start, task = self._prepared.teacher, self._prepared.teacher_weights, task_for(self._recipe)
        assert info and start
        if info.shares_weights:
            own, scores = None, self.store("teacher", self._base._replace(adapter=None), None)
        else:
            weights = _Weights(Path(start.model), Path(start.adapter) if start.adapter else None)
            own = _Model(weights, _Loader(self._job, info.recipe, info.shape), later)
            scores = self._store("teacher", own, None)

        def distances(engine: Engine) -> list[ScoredRow]:
            teacher = Teacher(own.engine() if own else engine, info.vocabulary, shares_weights=not own)
            answers = scores.answers if task.sampling else []
            return self._evaluator.distances(engine, task.forward_pass(engine, teacher), answers)

        self._distances = distances
        return scores

    def _store(self, side: Side, model: _Model, base: ModelScores | None) -> ModelScores:
        """Each result is stored as soon as it is there, and the model is loaded only if one is missing."""
        job, workspace, key = self._job, self._job.workspace, self._eval_set.key
        is_shared = side == "teacher" or model.weights == self._base

        def obtain(kind: type[Stored], key: str, make: Callable[[], Stored]) -> Stored:
            return self._shared(kind, model, key, make) if is_shared else make()

        def score() -> ModelScores:
            job.reporter.set_activity(f"scoring the {side} model")
            return self._evaluator.score(model.engine(), base)

        if not (scores := load(ModelScores, file := workspace.scores_file(key, side))):
            scores = obtain(ModelScores, digest([key, base.own_chat]) if base and side == "base" else key, score)
            if self._prepared.teacher and side != "teacher":
                scores.distances = self._distances(model.engine())
            workspace.store(file, scores)
        for benchmark in job.spec.evaluation.benchmarks:
            content = self._eval_set.benchmarks[benchmark.task]
            if not load(BenchmarkResult, file := workspace.benchmark_file(content, side)):
                run = partial(self._run, benchmark, side, model.engine)
                workspace.store(file, obtain(BenchmarkResult, self._as_asked(content), run))
        return scores

    def _run(self, benchmark: Benchmark, side: Side, engine: Callable[[], Engine]) -> BenchmarkResult:
        reporter, folder, key = self._job.reporter, self._job.workspace.cache, self._eval_set.benchmarks[benchmark.task]
        reporter.set_activity(f"running {benchmark.task} on the {side} model")
        variables, tokenizer = self._recipe.model.chat_template_kwargs, self._evaluator.tokenizer
        return benchmarks.run(benchmark, key, folder, engine(), tokenizer, variables, reporter.heartbeat)

    def _shared(self, kind: type[Stored], model: _Model, key: str, make: Callable[[], Stored]) -> Stored:
        """Runs that start from the same files share their base model's results, and so they do a teacher's."""
        recipe, weights, folder = model.loader.recipe, model.weights, self._job.workspace.cache
        quantised = recipe.tuning == "qlora" and "linear layers and experts"
        how = [quantised, str(precision(self._loader.device)), version("transformers"), sorted(METRICS)]
        settings = content_digest(config_files(weights.model, recipe.model.trust_remote_code), folder)
        file = folder / "scores" / f"{digest([stamp(*filter(None, weights)), settings, key, how])}.json"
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
