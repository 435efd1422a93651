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
from slurmtune_trainer.adapters import load_adapter
from slurmtune_trainer.data.store import Tokens
from slurmtune_trainer.errors import StageError
from slurmtune_trainer.evaluate.scoring import Examiner, scoring_engine
from slurmtune_trainer.files import in_turn, write_text
from slurmtune_trainer.fingerprint import content_digest, stamp
from slurmtune_trainer.job import Job
from slurmtune_trainer.models import LanguageModel, choose_device, load_base, precision
from slurmtune_trainer.origin import settings_files
from slurmtune_trainer.publish.conclusion import conclude, write_cards
from slurmtune_trainer.publish.push import push
from slurmtune_trainer.records import Exam, Prepared, Scored, load
from slurmtune_trainer.weights import complete, write_merged

log = logging.getLogger(__name__)


def evaluate(job: Job) -> None:
    workspace = job.workspace
    prepared, exam = workspace.pinned(), load(Exam, workspace.exam_file)
    if not (exam and workspace.is_trained(prepared) and (workspace.scores() or exam.tokens_intact())):
        raise StageError(Exit.FILES_MISSING, "The result, or the rows to score it on, have gone since prepare.")
    if exam.rows and not workspace.scores():
        _score(job, prepared, exam)
        _track(job, prepared)
    if workspace.must_merge(prepared):
        _merge(job, prepared)
    if (target := job.order.output.hub) and (folder := workspace.to_push(prepared)):
        job.busy(f"pushing to {target.repo}")
        write_cards(job, prepared)
        push(folder, target, f"slurmtune {prepared.fingerprint}", job.beat)
        workspace.write(workspace.pushed_file, str(folder))
    conclude(job, prepared)


class _Candidate(NamedTuple):
    model: Path
    adapter: Path | None


class _Loader:
    """Keeps the base weights for the next candidate, until an adapter is put on them."""

    def __init__(self, job: Job, prepared: Prepared) -> None:
        self._recipe, self.device = prepared.recipe, choose_device(job)
        self._options = {"device_map": "auto"} if job.order.cuda and job.order.gpus > 1 else {}
        self._loading = partial(job.moving, prepared.shape.size_bytes)
        self._bare: dict[Path, PreTrainedModel] = {}

    def load(self, candidate: _Candidate) -> LanguageModel:
        if not (base := self._bare.pop(candidate.model, None)):
            self._bare.clear()
            gc.collect()
            with self._loading():
                base = load_base(candidate.model, self._recipe, self.device, **self._options)
        if candidate.adapter:
            return load_adapter(base, candidate.adapter)
        self._bare[candidate.model] = base
        return base


def _score(job: Job, prepared: Prepared, exam: Exam) -> None:
    workspace, recipe, start = job.workspace, prepared.recipe, prepared.start
    continues = start.adapter if recipe.task != "evaluate" else None
    before = _Candidate(Path(start.model), Path(continues) if continues else None)
    is_full = recipe.trains_all_weights
    after = _Candidate(workspace.model if is_full else before.model, workspace.tuned_adapter(prepared))
    examiner, loader = (
        Examiner(Path(exam.tokens_path), job.order.evaluation, recipe.model, job.beat),
        _Loader(job, prepared),
    )

    def score(candidate: _Candidate, base: Scored | None) -> Scored:
        with closing(scoring_engine(loader.load(candidate))) as engine:
            return examiner.score(engine, base)

    # Runs that start from the same files share their base scores, and so does this run's next attempt.
    how = [recipe.tuning == "qlora", str(precision(loader.device)), version("transformers")]
    settings = content_digest(settings_files(before.model, recipe.model.trust_remote_code), workspace.cache)
    shared = workspace.cache / "scores" / f"{digest([stamp(*filter(None, before)), settings, exam.key, how])}.json"
    with in_turn(shared, partial(job.busy, "waiting for another run's scores of the base model")):
        if base := load(Scored, shared):
            log.info("The base model's scores are in the cache")
        else:
            job.busy("scoring the base model")
            base = score(before, None)
            write_text(shared, base.model_dump_json())
    job.busy("scoring the tuned model")
    tuned = base if after == before else score(after, base)
    log.info("Base: %s\nTuned: %s", base.metrics.wire(), tuned.metrics.wire())
    workspace.store(workspace.scores_file(exam, "base"), base)
    workspace.store(workspace.scores_file(exam, "tuned"), tuned)


def _track(job: Job, prepared: Prepared) -> None:
    if both := job.workspace.scored():
        with job.trackers(prepared) as trackers:
            for side, scored in zip(("base", "tuned"), both, strict=True):
                values = {f"scores/{side}/{metric}": scored.metrics.value(metric) or 0 for metric in scored.samples}
                trackers.log(prepared.total_steps, values)


def _merge(job: Job, prepared: Prepared) -> None:
    job.busy("merging the adapter")
    base, adapter = Path(prepared.start.model), job.workspace.tuned_adapter(prepared)
    assert adapter
    with job.moving(2 * prepared.shape.size_bytes), job.workspace.publishing(job.workspace.model) as draft:
        write_merged(base, adapter, prepared.recipe, draft, in_16_bits=True)
        complete(draft, base, Tokens(Path(prepared.tokens_path)))
