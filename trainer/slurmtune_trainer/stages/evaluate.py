"""The third stage: score the base model and the result, both loaded from disk. Then merge and push."""

import gc
import logging
from contextlib import closing
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from transformers import PreTrainedModel

from slurmtune_api.base import digest
from slurmtune_api.exits import Exit
from slurmtune_trainer.core.errors import StageError
from slurmtune_trainer.core.files import file_lock, write_text
from slurmtune_trainer.core.records import EvalSet, ModelScores, Prepared, load
from slurmtune_trainer.data.store import TokenizedData
from slurmtune_trainer.hub.fingerprint import content_digest, stamp
from slurmtune_trainer.hub.model_files import config_files
from slurmtune_trainer.metrics.evaluator import Evaluator, evaluation_engine
from slurmtune_trainer.metrics.registry import METRICS
from slurmtune_trainer.modeling.device import choose_device, precision
from slurmtune_trainer.modeling.export import complete, write_merged
from slurmtune_trainer.modeling.loading import LanguageModel, load_base
from slurmtune_trainer.modeling.lora import load_adapter
from slurmtune_trainer.reporting.push import push
from slurmtune_trainer.stages.finish import conclude, write_cards
from slurmtune_trainer.stages.job import Job

log = logging.getLogger(__name__)


def evaluate(job: Job) -> None:
    workspace = job.workspace
    prepared, eval_set = workspace.load_prepared(), load(EvalSet, workspace.eval_set_file)
    if not (eval_set and workspace.is_trained(prepared) and (workspace.scores() or eval_set.tokens_intact())):
        raise StageError(Exit.FILES_MISSING, "The result, or the rows to score it on, have gone since prepare.")
    if eval_set.rows and not workspace.scores():
        _score(job, prepared, eval_set)
        _log_to_trackers(job, prepared)
    if workspace.must_merge(prepared):
        _merge(job, prepared)
    if (target := job.spec.output.hub) and (folder := workspace.to_push(prepared)):
        job.reporter.set_activity(f"pushing to {target.repo}")
        write_cards(job, prepared)
        push(folder, target, f"slurmtune {prepared.fingerprint}", job.reporter.heartbeat)
        workspace.write(workspace.pushed_file, str(folder))
    conclude(job, prepared)


class _Weights(NamedTuple):
    model: Path
    adapter: Path | None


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


def _score(job: Job, prepared: Prepared, eval_set: EvalSet) -> None:
    workspace, recipe, start = job.workspace, prepared.recipe, prepared.start
    continues = start.adapter if recipe.trains else None
    before = _Weights(Path(start.model), Path(continues) if continues else None)
    is_full = recipe.trains_all_weights
    after = _Weights(workspace.model if is_full else before.model, workspace.tuned_adapter(prepared))
    evaluator = Evaluator(Path(eval_set.tokens_path), job.spec.evaluation, recipe.model, job.reporter.heartbeat)
    loader = _Loader(job, prepared)

    def score(weights: _Weights, base: ModelScores | None) -> ModelScores:
        with closing(evaluation_engine(loader.load(weights))) as engine:
            return evaluator.score(engine, base)

    # Runs that start from the same files share their base scores, and so does this run's next attempt.
    how = [recipe.tuning == "qlora", str(precision(loader.device)), version("transformers"), sorted(METRICS)]
    settings = content_digest(config_files(before.model, recipe.model.trust_remote_code), workspace.cache)
    shared = workspace.cache / "scores" / f"{digest([stamp(*filter(None, before)), settings, eval_set.key, how])}.json"
    with file_lock(shared, partial(job.reporter.set_activity, "waiting for another run's scores of the base model")):
        if base := load(ModelScores, shared):
            log.info("The base model's scores are in the cache")
        else:
            job.reporter.set_activity("scoring the base model")
            base = score(before, None)
            write_text(shared, base.model_dump_json())
    job.reporter.set_activity("scoring the tuned model")
    tuned = base if after == before else score(after, base)
    log.info("Base: %s\nTuned: %s", base.metrics.wire(), tuned.metrics.wire())
    workspace.store(workspace.scores_file(eval_set, "base"), base)
    workspace.store(workspace.scores_file(eval_set, "tuned"), tuned)


def _log_to_trackers(job: Job, prepared: Prepared) -> None:
    if both := job.workspace.scored():
        with job.trackers(prepared) as trackers:
            for side, scored in zip(("base", "tuned"), both, strict=True):
                values = {f"scores/{side}/{metric}": scored.metrics.value(metric) or 0 for metric in scored.samples}
                trackers.log(prepared.total_steps, values)


def _merge(job: Job, prepared: Prepared) -> None:
    job.reporter.set_activity("merging the adapter")
    base, adapter = Path(prepared.start.model), job.workspace.tuned_adapter(prepared)
    assert adapter
    with job.reporter.slow_io(2 * prepared.shape.size_bytes), job.workspace.atomic_write(job.workspace.model) as draft:
        write_merged(base, adapter, prepared.recipe, draft, in_16_bits=True)
        complete(draft, base, TokenizedData(Path(prepared.tokens_path)))
