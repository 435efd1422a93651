"""The second stage: load the model, find where to resume, run the loop, and publish the result."""

import logging
import math
from contextlib import closing
from functools import partial
from pathlib import Path

import torch

from slurmtune_api.exits import Exit
from slurmtune_api.report import Report
from slurmtune_api.results import Optimization
from slurmtune_trainer.core.errors import StageError
from slurmtune_trainer.core.files import discard, remove
from slurmtune_trainer.core.garbage import collecting_as_usual
from slurmtune_trainer.core.records import Prepared
from slurmtune_trainer.data.sampler import is_due, rows_in_use
from slurmtune_trainer.data.store import Row, TokenizedData, TokenSequence
from slurmtune_trainer.engine.distillation import Teacher
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.engine.optimizations import Optimizations
from slurmtune_trainer.engine.parity_check import Workload, check_parity
from slurmtune_trainer.metrics.rewards import check_unchanged
from slurmtune_trainer.modeling.device import choose_device
from slurmtune_trainer.planning.memory import Layout, state_bytes
from slurmtune_trainer.planning.mixtures import balancing_of
from slurmtune_trainer.planning.plan import optimizations_of, plan_of
from slurmtune_trainer.stages.finish import conclude
from slurmtune_trainer.stages.job import Job
from slurmtune_trainer.stages.train_rollouts import rollouts_for
from slurmtune_trainer.tasks.base import task_for
from slurmtune_trainer.training.checkpoints import Checkpoints
from slurmtune_trainer.training.distributed import ProcessGroup
from slurmtune_trainer.training.fallback import leaner_after_oom
from slurmtune_trainer.training.gpu_monitor import GpuMonitor
from slurmtune_trainer.training.layout import for_cpus, frozen_teacher, hardware_of, layout_of, trainable_model
from slurmtune_trainer.training.loop import TrainingLoop
from slurmtune_trainer.training.micro_batch_runner import MicroBatchRunner
from slurmtune_trainer.training.precompute import Precomputer
from slurmtune_trainer.training.result import publish_result
from slurmtune_trainer.training.staging import staged_tokens
from slurmtune_trainer.training.step_timer import StepTimer
from slurmtune_trainer.training.trainer import Trainer
from slurmtune_trainer.training.validation import TrainingRows, Validation

log = logging.getLogger(__name__)


def train(job: Job) -> None:
    device = choose_device(job.spec, job.rank_info)
    assert job.rank_info.world_size == job.spec.ranks, f"{job.rank_info.world_size} of {job.spec.ranks} ranks started"
    train_in(job, ProcessGroup(job.rank_info, device, job.reporter, job.spec.hang_timeout_seconds))


def train_in(
    job: Job, group: ProcessGroup, layout: Layout | None = None, optimizations: list[Optimization] | None = None
) -> None:
    """The plan chooses the layout and the optimizations, unless they are given."""
    prepared, scratch = job.workspace.load_prepared(), job.workspace.scratch
    hardware = job.spec.hardware = hardware_of(job.spec, group)  # what it finds also sizes the evaluate stage
    # A job that was preempted in its last seconds may have finished all the same.
    if not group.any_rank(group.is_main and job.workspace.is_trained(prepared)):
        layout = layout or layout_of(prepared, hardware, scratch, group)
        wanted = (
            optimizations_of(prepared, hardware, layout) if optimizations is None else Optimizations(optimizations, {})
        )
        with leaner_after_oom(prepared, hardware, scratch, layout):
            _train(job, prepared, group, layout, wanted)
    if group.is_main:
        if not job.workspace.is_trained(prepared):
            raise StageError(Exit.FILES_MISSING, "Files of the result went as soon as they were written.")
        if prepared.is_extensible:
            job.workspace.checkpoints(prepared).keep_only_newest()
        else:
            remove(scratch)
        conclude(job, prepared)


@collecting_as_usual()
def _train(job: Job, prepared: Prepared, group: ProcessGroup, layout: Layout, wanted: Optimizations) -> None:
    spec, workspace, reporter, training = job.spec, job.workspace, job.reporter, prepared.recipe.training
    check_unchanged(task_for(prepared.recipe).rewards, prepared.rewards_digest)
    data, stop = staged_tokens(Path(prepared.tokens_path), spec, group, reporter), job.stop
    log.info("Training with %s", layout)
    reporter.report(Report(plan=plan_of(prepared, spec, layout, wanted)))
    runner = _runner(job, prepared, data, layout, group)
    reporter.set_activity("compiling kernels" if "compiledLayers" in wanted.used else "checking the fast path")
    one_ranks_rows = data.train_rows[: math.ceil(training.batch_size / group.world_size)].tolist()
    if (passed := _checked(runner, wanted, list(map(data.row, one_ranks_rows)))) != wanted:
        reporter.report(Report(plan=plan_of(prepared, spec, layout, passed)))
    engine = runner.engine
    checkpoints = Checkpoints(workspace, prepared, group, spec.checkpoint.keep)
    rows = TrainingRows(data, TokenizedData(Path(prepared.validation_path)) if prepared.validation_path else None)
    validation, task = Validation(prepared, rows), task_for(prepared.recipe)
    runner.forward_pass = task.forward_pass(engine, _teacher(job, prepared, runner))
    used = sorted({*data.train_rows[rows_in_use(training, len(data.train_rows))].tolist(), *validation.rows})

    rollouts = rollouts_for(job, prepared, data, rows, runner)

    def publish(snapshot: Path | None = None) -> None:
        with reporter.slow_io(prepared.shape.size_bytes):
            publish_result(engine.model, prepared, data, workspace, group, reporter.heartbeat, snapshot)

    def snapshot_if_due(step: int) -> None:
        if spec.checkpoint.snapshots and is_due(spec.checkpoint.snapshots, step, training, len(data.train_rows)):
            publish(workspace.snapshot(step))
            group.barrier()  # the others would take the wait for rank 0 for a slow step

    with stop.deferred(), closing(checkpoints), closing(engine):
        task.setup(rows, Precomputer(used, training.batch_size, runner, workspace, reporter, stop))
        trainer = Trainer(runner, task, prepared.total_steps, balancing_of(prepared.shape))
        with reporter.slow_io(state_bytes(prepared)):
            step = _resume(job, prepared, trainer, checkpoints)
        with job.trackers(prepared, first_step=step + 1) as trackers, closing(GpuMonitor(group)) as monitor:
            timer = StepTimer(spec.checkpoint.every, job.deadline, state_bytes(prepared) / group.world_size, step)
            parts = (trainer, group, checkpoints, timer, monitor, trackers)
            TrainingLoop(reporter, stop, prepared, rows, validation, *parts, snapshot_if_due, rollouts).run()
        if training.select == "best":
            with reporter.slow_io(state_bytes(prepared)):
                _load_best_step(trainer, checkpoints)
        if group.is_main:
            workspace.discard_derived()
            workspace.store(workspace.training_file, trainer.history)
        publish()


def _resume(job: Job, prepared: Prepared, trainer: Trainer, checkpoints: Checkpoints) -> int:
    workspace, is_main = job.workspace, trainer.runner.group.is_main
    found = workspace.checkpoints(prepared).newest_step(prepared.last_step) if prepared.finished and is_main else 0
    step = checkpoints.latest_valid_step()
    if prepared.finished and step != prepared.last_step:
        if found == prepared.last_step:  # the original is as damaged, and prepare would choose it again
            whole = prepared.model_copy(update={"fingerprint": prepared.finished.whole})
            discard(workspace.checkpoints(whole).of_step(found))
        raise StageError(Exit.FILES_MISSING, f"The checkpoint of step {prepared.last_step} is damaged or gone.")
    if step:
        state = trainer.state_dict()
        trainer.finish_loading(state, checkpoints.load_into(state, step))
    for taken, folder in workspace.snapshots().items():
        if taken > step and is_main:  # on GPUs, repeated steps do not give the very same weights
            discard(folder)
    return step


def _load_best_step(trainer: Trainer, checkpoints: Checkpoints) -> None:
    best = trainer.history.best_step()
    if best and best != trainer.step:
        if not checkpoints.is_valid(best):
            raise StageError(Exit.FILES_MISSING, f"The checkpoint of the best step, {best}, is damaged or gone.")
        log.info("Step %d had the best validation, and is the result", best)
        checkpoints.load_into({name: {"weight": of["weight"]} for name, of in trainer.state_dict().items()}, best)


def _runner(job: Job, prepared: Prepared, data: TokenizedData, layout: Layout, group: ProcessGroup) -> MicroBatchRunner:
    job.reporter.set_activity("loading the model")
    with job.reporter.slow_io(prepared.shape.size_bytes):
        engine = Engine(trainable_model(prepared, layout, group.device, data.contents.stop_token_id).train())
    # Under FSDP, a rank that is stuck may only be waiting for another.
    heartbeat = partial(job.reporter.heartbeat, waiting=layout.mesh.is_sharded)
    return MicroBatchRunner(engine, layout if job.spec.cuda else for_cpus(layout, prepared), group, heartbeat)


def _teacher(job: Job, prepared: Prepared, runner: MicroBatchRunner) -> Teacher | None:
    if not (teacher := prepared.teacher):
        return None
    if teacher.shares_weights:
        return Teacher(runner.engine, teacher.vocabulary, shares_weights=True)
    job.reporter.set_activity("loading the teacher")
    group, mesh = runner.group, runner.layout.mesh
    with job.reporter.slow_io(teacher.shape.size_bytes):
        engine = Engine(frozen_teacher(prepared, mesh, group.device))
    alone = prepared.model_copy(update={"recipe": teacher.recipe, "shape": teacher.shape, "teacher": None})
    wanted = optimizations_of(alone, job.spec.hardware, runner.layout).used
    with torch.no_grad():
        check_parity(engine, wanted, sharded=mesh.is_sharded, any_rank=group.any_rank)
    log.info("The teacher's optimizations: %s", ", ".join(engine.optimizations) or "none")
    return Teacher(engine, teacher.vocabulary)


def _checked(runner: MicroBatchRunner, wanted: Optimizations, rows: list[Row]) -> Optimizations:
    """Turns on those that pass the parity check on every rank."""
    engine, group, is_sharded = runner.engine, runner.group, runner.layout.mesh.is_sharded
    # Unsharded ranks check on their own, so that one can retry after running out of memory.
    any_rank = group.any_rank if is_sharded else bool
    sequences = [sequence for row in rows for sequence in (*row.sequences, *row.rejected) or [_echoed(row.prompt)]]

    def check() -> dict[Optimization, str]:
        layout = runner.layout
        workload = Workload(sequences, layout.token_budget, layout.checkpointed_share, layout.selective)
        return check_parity(engine, wanted.used, workload, sharded=is_sharded, any_rank=any_rank)

    own = runner.retry_on_oom(check)
    passed = wanted.without({name: why for failed in group.all_gather(own)[::-1] for name, why in failed.items()})
    engine.configure(passed.used)
    runner.set_layout(runner.layout)
    log.info("Optimizations: %s", ", ".join(passed.used) or "none")
    return passed


def _echoed(prompt: list[int]) -> TokenSequence:
    """A stand-in for a row with no answer."""
    return TokenSequence.answering(prompt, prompt[-16:])
