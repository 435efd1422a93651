"""The second stage: load the model, find where to resume, run the loop, and publish the result."""

import logging
from contextlib import closing
from functools import partial
from pathlib import Path

from slurmtune_api.exits import Exit
from slurmtune_api.report import Report
from slurmtune_trainer.data.store import Tokens
from slurmtune_trainer.errors import StageError
from slurmtune_trainer.fast.engine import Engine
from slurmtune_trainer.fast.proof import prove
from slurmtune_trainer.files import remove
from slurmtune_trainer.job import Job
from slurmtune_trainer.models import choose_device
from slurmtune_trainer.planning.memory import Layout, state_bytes
from slurmtune_trainer.planning.plan import plan_of, savings_of
from slurmtune_trainer.publish.conclusion import conclude
from slurmtune_trainer.records import Prepared
from slurmtune_trainer.train import fitting
from slurmtune_trainer.train.batches import rows_in_use
from slurmtune_trainer.train.checkpoints import Checkpoints
from slurmtune_trainer.train.gauges import Gauges
from slurmtune_trainer.train.learner import Learner
from slurmtune_trainer.train.loop import Loop, watched_rows
from slurmtune_trainer.train.objectives import NextToken, Objective, Preference
from slurmtune_trainer.train.pace import Pace
from slurmtune_trainer.train.passes import Passes
from slurmtune_trainer.train.ranks import Ranks
from slurmtune_trainer.train.reference import reference_margins
from slurmtune_trainer.train.result import publish_result
from slurmtune_trainer.train.staging import staged_tokens

log = logging.getLogger(__name__)


def train(job: Job) -> None:
    prepared = job.workspace.pinned()
    ranks = Ranks(job, choose_device(job))
    job.order.hardware = fitting.hardware_of(job, ranks)  # what it finds also sizes the evaluate stage
    # A job that was preempted in its last seconds may have finished all the same.
    if not ranks.total(ranks.is_first and job.workspace.is_trained(prepared)):
        _train(job, prepared, ranks)
    if ranks.is_first:
        if not job.workspace.is_trained(prepared):
            raise StageError(Exit.FILES_MISSING, "Files of the result went as soon as they were written.")
        remove(job.workspace.scratch)
        conclude(job, prepared)


def _train(job: Job, prepared: Prepared, ranks: Ranks) -> None:
    tokens = staged_tokens(job, ranks, Path(prepared.tokens_path))
    layout = fitting.layout_of(job, prepared, ranks)
    engine = _engine(job, prepared, tokens, layout, ranks)
    beat = partial(job.beat, waiting=layout.sharded)  # in lockstep, a rank that is stuck may be waiting for another
    passes = Passes(engine, layout if job.order.cuda else fitting.for_cpus(layout, prepared), ranks, beat)
    checkpoints = Checkpoints(job.workspace, ranks, job.order.checkpoint.keep, state_bytes(prepared))

    with (
        job.deferring_signals(),
        fitting.leaner_next_time(job, prepared, passes),
        closing(checkpoints),
        closing(engine),
    ):
        learner = Learner(passes, _objective(job, prepared, tokens, passes), prepared.recipe, prepared.total_steps)
        with job.moving(state_bytes(prepared)):
            if step := checkpoints.newest_whole():
                state = learner.state()
                learner.restored(state, checkpoints.load_into(state, step))
        with job.trackers(prepared, first_step=step + 1) as trackers, closing(Gauges(ranks)) as gauges:
            pace = Pace(job.order.checkpoint.every, job.deadline, state_bytes(prepared) / ranks.count, step)
            Loop(job, prepared, tokens, learner, ranks, checkpoints, pace, gauges, trackers).run()
        if ranks.is_first:
            job.workspace.discard_derived()
            job.workspace.store(job.workspace.training_file, learner.history)
        with job.moving(prepared.shape.size_bytes):
            publish_result(job, prepared, tokens, engine.model, ranks)


def _engine(job: Job, prepared: Prepared, tokens: Tokens, layout: Layout, ranks: Ranks) -> Engine:
    log.info("Training with %s", layout)
    savings = savings_of(prepared, job.order.hardware, layout)
    job.report(Report(plan=plan_of(prepared, job.order, layout)))
    job.busy("loading the model")
    with job.moving(prepared.shape.size_bytes):
        engine = Engine(fitting.trainable_model(prepared, layout, ranks, tokens.contents.stop_token_id).train())
    job.busy("compiling kernels" if "compiledLayers" in savings.used else "checking the fast path")
    if faults := prove(engine, savings.used, sharded=layout.sharded, anyone=lambda failed: ranks.anyone(failed)[0]):
        job.report(Report(plan=plan_of(prepared, job.order, layout, savings.without(faults))))
    log.info("Savings: %s", ", ".join(engine.savings) or "none")
    return engine


def _objective(job: Job, prepared: Prepared, tokens: Tokens, passes: Passes) -> Objective:
    recipe = prepared.recipe
    if recipe.task != "dpo":
        return NextToken(tokens)
    trained = tokens.train_rows[rows_in_use(recipe.training, len(tokens.train_rows))]
    rows = sorted({*trained.tolist(), *watched_rows(tokens)})
    return Preference(tokens, recipe.dpo.beta, reference_margins(job, passes, tokens, rows, recipe.training.batch_size))
