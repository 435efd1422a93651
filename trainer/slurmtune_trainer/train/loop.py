"""The second stage: resume, step, save, and stop when told to."""

import logging
import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from slurmtune_api.exits import Exit
from slurmtune_api.report import Report
from slurmtune_api.results import Progress
from slurmtune_trainer.data.store import Tokens
from slurmtune_trainer.errors import StageError
from slurmtune_trainer.files import remove
from slurmtune_trainer.job import Job
from slurmtune_trainer.models import choose_device
from slurmtune_trainer.planning.memory import state_bytes
from slurmtune_trainer.planning.plan import plan_of
from slurmtune_trainer.publish.conclusion import conclude
from slurmtune_trainer.records import Prepared
from slurmtune_trainer.tracking import Trackers
from slurmtune_trainer.train import fitting
from slurmtune_trainer.train.batches import rows_in_use, rows_of_step
from slurmtune_trainer.train.checkpoints import Checkpoints
from slurmtune_trainer.train.learner import Learner
from slurmtune_trainer.train.objectives import NextToken, Objective, Preference
from slurmtune_trainer.train.pace import Pace
from slurmtune_trainer.train.passes import Passes
from slurmtune_trainer.train.ranks import Ranks
from slurmtune_trainer.train.reference import reference_margins
from slurmtune_trainer.train.result import publish_result
from slurmtune_trainer.train.staging import staged_tokens

log = logging.getLogger(__name__)
# The hold-out is measured about ten times, on so few rows that this stays near 3% of the work.
_WATCHES, _MOST_WATCHED_ROWS, _TRAINED_PER_WATCHED_ROW = 10, 128, 10


def train(job: Job) -> None:
    prepared = job.workspace.pinned()
    ranks = Ranks(job, choose_device(job))
    job.order.hardware = fitting.hardware_of(job, ranks)  # what it finds also sizes the evaluate stage
    # A job that was preempted in its last seconds may have finished all the same.
    if not ranks.total(ranks.is_first and job.workspace.is_trained(prepared)):
        _train(job, prepared, ranks)
    if ranks.is_first:
        remove(job.workspace.scratch)
        conclude(job, prepared)


def _train(job: Job, prepared: Prepared, ranks: Ranks) -> None:
    tokens = staged_tokens(job, ranks, Path(prepared.tokens_path))
    layout = fitting.layout_of(job, prepared, ranks)
    log.info("Training with %s", layout)
    job.report(Report(plan=plan_of(prepared, job.order, layout)))
    job.busy("loading the model")
    with job.moving(prepared.shape.size_bytes):
        model = fitting.trainable_model(prepared, layout, ranks, tokens.contents.stop_token_id)
    beat = partial(job.beat, waiting=layout.sharded)  # in lockstep, a rank that is stuck may be waiting for another
    # One row already fills a CPU, so there a larger batch would only add padding.
    passes = Passes(model, layout if job.order.cuda else layout._replace(token_budget=0), ranks, beat)

    with job.deferring_signals(), fitting.leaner_next_time(job, prepared, passes):
        objective = _objective(job, prepared, tokens, passes)
        learner = Learner(passes, objective, prepared.recipe, prepared.total_steps)
        checkpoints = Checkpoints(job.workspace, ranks, job.order.checkpoint.keep, state_bytes(prepared))
        with job.moving(state_bytes(prepared)):
            if step := checkpoints.newest_whole():
                state = learner.state()
                learner.restored(state, checkpoints.load_into(state, step))
        pace = Pace(job.order.checkpoint.every, job.deadline, state_bytes(prepared) / ranks.count)
        with job.trackers(prepared, first_step=step + 1) as trackers:
            _Loop(job, prepared, tokens, objective, learner, ranks, checkpoints, pace, trackers).run()
        if ranks.is_first:
            job.workspace.store(job.workspace.training_file, learner.history)
        with job.moving(prepared.shape.size_bytes):
            publish_result(job, prepared, tokens, model, ranks)


def _objective(job: Job, prepared: Prepared, tokens: Tokens, passes: Passes) -> Objective:
    recipe = prepared.recipe
    if recipe.task != "dpo":
        return NextToken(tokens)
    trained = tokens.train_rows[rows_in_use(recipe.training, len(tokens.train_rows))]
    rows = sorted({*trained.tolist(), *_watched_rows(tokens)})
    return Preference(tokens, recipe.dpo.beta, reference_margins(job, passes, tokens, rows, recipe.training.batch_size))


def _watched_rows(tokens: Tokens) -> list[int]:
    return tokens.contents.holdout[:_MOST_WATCHED_ROWS]


@dataclass
class _Loop:
    job: Job
    prepared: Prepared
    tokens: Tokens
    objective: Objective
    learner: Learner
    ranks: Ranks
    checkpoints: Checkpoints
    pace: Pace
    trackers: Trackers

    def run(self) -> None:
        job, learner, ranks, pace = self.job, self.learner, self.ranks, self.pace
        job.report(Report(progress=self._progress(), checkpoint_step=learner.step))
        while True:
            self._take_step()
            if learner.step == self.prepared.total_steps:
                return
            # Any rank may get a signal alone, and all have to stop at the same step. Only the first one's clock counts.
            out_of_time = ranks.is_first and pace.out_of_time(learner.step)
            stop = job.stop_requested or out_of_time
            stop, save = ranks.anyone(stop, ranks.is_first and pace.save_is_due(learner.step))
            if stop or save:
                self._save()
            if stop:
                ranks.total(0)  # a rank that left early might take the job down in mid-save
                raise StageError(Exit.BUDGET_SPENT if out_of_time else Exit.STOPPED, f"Stopped at step {learner.step}.")

    def _take_step(self) -> None:
        learner, tokens = self.learner, self.tokens
        rows = rows_of_step(self.prepared.recipe.training, len(tokens.train_rows), learner.step)
        pieces = self.objective.pieces(tokens.train_rows[rows].tolist())
        learner.learn(pieces)
        self.pace.stepped(sum(len(sequence.tokens) for piece in pieces for sequence in piece.sequences))
        values = {
            "train/loss": learner.history.losses[-1],
            "train/learning_rate": learner.learning_rate,
            "train/gradient_norm": learner.gradient_norm,
        }
        if self._is_time_to_watch():
            learner.watch(self.objective.pieces(_watched_rows(tokens)))
            values["holdout/loss"] = learner.history.holdout_losses[learner.step]
            self.pace.paused()
        progress = self._progress()
        self.trackers.log(learner.step, values | {"train/tokens_per_second": progress.tokens_per_second or 0})
        self.job.report(Report(progress=progress))
        log.info("Step %d/%d, loss %.4f", learner.step, progress.total_steps, learner.history.losses[-1])

    def _is_time_to_watch(self) -> bool:
        step, total, watched = self.learner.step, self.prepared.total_steps, len(_watched_rows(self.tokens))
        affordable = watched * _TRAINED_PER_WATCHED_ROW / self.prepared.recipe.training.batch_size
        return watched > 0 and (step == total or step % math.ceil(max(total / _WATCHES, affordable)) == 0)

    def _save(self) -> None:
        self.job.busy("saving a checkpoint", self._progress())
        with self.job.moving(state_bytes(self.prepared)):
            self.checkpoints.save(self.learner.state(), self.learner.history)
        self.pace.saved()
        self.job.report(Report(progress=self._progress(), checkpoint_step=self.learner.step))

    def _progress(self) -> Progress:
        return self.pace.progress(self.learner.history, self.prepared.total_steps)
