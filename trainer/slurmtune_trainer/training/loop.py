"""The training loop: take an optimizer step (trainer.py), validate, log, save a checkpoint, and stop when told to.

A checkpoint is saved asynchronously: `_begin_save` copies the state, a thread writes it while training goes on, and
`_finish_save` commits it at a later step. Sampling can outlast the grace period of a stop, so a stop abandons it. The
next job then samples the very same answers.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from slurmtune_api.exits import Exit
from slurmtune_api.report import Report
from slurmtune_api.results import Progress
from slurmtune_trainer.core.errors import StageError
from slurmtune_trainer.core.records import Prepared
from slurmtune_trainer.data.sampler import rows_of_step
from slurmtune_trainer.planning.memory import state_bytes
from slurmtune_trainer.runtime.reporter import Reporter, StopSignal
from slurmtune_trainer.runtime.tracking.trackers import Trackers
from slurmtune_trainer.tasks.base import Rollout
from slurmtune_trainer.training import reward_signal
from slurmtune_trainer.training.checkpoints import Checkpoints
from slurmtune_trainer.training.distributed import ProcessGroup
from slurmtune_trainer.training.gpu_monitor import GpuMonitor
from slurmtune_trainer.training.rollouts import Rollouts, SaveAndStopError, counts_of, mean_reward
from slurmtune_trainer.training.step_timer import StepTimer
from slurmtune_trainer.training.trainer import Trainer
from slurmtune_trainer.training.validation import TrainingRows, Validation

log = logging.getLogger(__name__)


@dataclass
class TrainingLoop:
    reporter: Reporter
    stop: StopSignal
    prepared: Prepared
    rows: TrainingRows
    validation: Validation
    trainer: Trainer
    group: ProcessGroup
    checkpoints: Checkpoints
    timer: StepTimer
    gpu_monitor: GpuMonitor
    trackers: Trackers
    snapshot_if_due: Callable[[int], None]
    rollouts: Rollouts | None = None
    """For a task that samples its own answers."""
    _saved_step: int = 0

    def run(self) -> None:
        self._saved_step = self.trainer.step
        self.reporter.report(Report(progress=self._progress(), checkpoint_step=self._saved_step))
        try:
            self._train()
        except SaveAndStopError as stopped:
            if self.checkpoints.has_pending_save:
                self._finish_save()
            if self.trainer.step > self._saved_step:
                self._begin_save()
                self._finish_save()
            self.group.barrier()  # a rank that left early might take the job down in mid-save
            raise stopped.cause from None

    def _train(self) -> None:
        trainer, group, checkpoints, timer = self.trainer, self.group, self.checkpoints, self.timer
        validation = self.validation
        if trainer.step and self._validate_if_due():  # it was abandoned, or is that of an early end
            timer.lap()
        if validation.ends_training(trainer.history):  # only the result is missing
            return None
        while True:
            self._step_and_log()
            if validation.ends_training(trainer.history):
                return self._end()
            # All ranks must act at the same step, though a signal may reach only one. Only rank 0's clock counts.
            out_of_time = group.is_main and timer.out_of_time(trainer.step, saving=checkpoints.is_writing)
            stop, save, writing, read_gpus = group.any_rank_each(
                self.stop.requested or out_of_time,
                (group.is_main and timer.save_is_due(trainer.step)) or validation.needs_checkpoint(trainer.history),
                checkpoints.is_writing,
                group.is_main and self.gpu_monitor.is_due(),
            )
            if read_gpus:
                self.gpu_monitor.read(trainer.runner.tokens_computed)
            if stop:
                raise SaveAndStopError(self._stopped(out_of_time=out_of_time))
            if checkpoints.has_pending_save and (save or not writing):
                self._finish_save()
            if save:
                self._begin_save()

    def _step_and_log(self) -> None:
        trainer, history, epoch = self.trainer, self.trainer.history, self.rows.of_an_epoch
        rows = epoch[rows_of_step(self.prepared.recipe.training, len(epoch), trainer.step)].tolist()
        samples, groups = self._samples(rows, held_out=False)
        trainer.train_step(samples)
        if groups:
            history.rollouts.append(counts_of(groups))
            history.rewards += [mean_reward(groups)] if trainer.task.rewards else []
        self.timer.stepped(sum(len(sequence.tokens) for sample in samples for sequence in sample.sequences))
        if trainer.task.rewards:
            reward_signal.check_first_steps(history, self.prepared.total_steps)
        self.snapshot_if_due(trainer.step)  # before this step's checkpoint, so that no resume skips it
        try:
            is_validated = self._validate_if_due()
        except SaveAndStopError:
            self._log()
            raise
        if trainer.step == self.prepared.total_steps and not is_validated:
            trainer.checked_loss(samples[:1], "loss")  # nothing else would see that the last update broke the model
        self.timer.lap()  # none of that is part of the next step's time
        self._log()

    def _samples(self, rows: list[int], *, held_out: bool) -> tuple[list[Any], list[list[Rollout]]]:
        """With the rollouts behind them, if any."""
        task = self.trainer.task
        if not self.rollouts:
            return task.samples(rows), []
        groups = self._rollouts(rows, held_out=held_out)
        return task.samples_of_rollouts(groups), groups

    def _rollouts(self, rows: list[int], *, held_out: bool) -> list[list[Rollout]]:
        assert self.rollouts
        groups = self.rollouts.sample(rows, self.trainer.step, self._why_to_stop, held_out=held_out)
        if failure := reward_signal.grading_failure(groups, [] if held_out else self.trainer.history.rollouts):
            raise SaveAndStopError(failure)
        return groups

    def _why_to_stop(self) -> StageError | None:
        is_late = self.timer.must_save_now(saving=self.checkpoints.is_writing)
        return self._stopped(out_of_time=is_late) if is_late or self.stop.requested else None

    def _stopped(self, *, out_of_time: bool) -> StageError:
        return StageError(Exit.BUDGET_SPENT if out_of_time else Exit.STOPPED, f"Stopped at step {self.trainer.step}.")

    def _validate_if_due(self) -> bool:
        trainer, validation = self.trainer, self.validation
        is_due = validation.is_scheduled(trainer.step) or trainer.step == self.prepared.last_step
        if not (validation.rows and is_due) or trainer.step in trainer.history.validations:
            return False
        if not trainer.task.rewards:
            trainer.validate(self._samples(validation.rows, held_out=True)[0])
        elif (reward := mean_reward(self._rollouts(validation.rows, held_out=True))) is not None:
            trainer.history.holdout_rewards[trainer.step] = reward
        return True

    def _log(self) -> None:
        trainer, history, progress = self.trainer, self.trainer.history, self._progress()
        measure = "reward" if history.rewards else "loss"
        value = history.rewards[-1] if history.rewards else history.losses[-1]
        values = trainer.task.step_values() | {
            f"train/{measure}": value,
            "train/learning_rate": trainer.learning_rate,
            "train/gradient_norm": trainer.gradient_norm,
            "train/tokens_per_second": progress.tokens_per_second or 0,
            "train/mixed_groups": progress.mixed_groups,
            "train/answer_tokens": progress.answer_tokens,
            "train/capped_answers": progress.capped_answers,
            f"holdout/{measure}": history.validations.get(trainer.step),
        }
        self.trackers.log(trainer.step, {name: one for name, one in values.items() if one is not None})
        self.reporter.report(Report(progress=progress, usage=self.gpu_monitor.add_to_usage(self.timer.usage)))
        shown = "none" if value is None else f"{value:.4f}"
        log.info("Step %d/%d, %s %s", trainer.step, progress.total_steps, measure, shown)

    def _begin_save(self) -> None:
        self.reporter.set_activity("saving a checkpoint", self._progress())
        with self.reporter.slow_io(state_bytes(self.prepared)):
            self.checkpoints.begin(self.trainer.state_dict(), self.validation.as_scheduled(self.trainer.history))
        self.timer.began_saving()
        self._saved_step = self.trainer.step
        self.reporter.report(Report(progress=self._progress()))

    def _finish_save(self) -> None:
        with self.reporter.slow_io(state_bytes(self.prepared)):
            step, seconds = self.checkpoints.finish()
        self.timer.saved(seconds)
        self.reporter.report(Report(progress=self._progress(), checkpoint_step=step))

    def _end(self) -> None:
        self.gpu_monitor.read(self.trainer.runner.tokens_computed)
        self.reporter.report(Report(usage=self.gpu_monitor.add_to_usage(self.timer.usage)))
        try:
            if self.checkpoints.has_pending_save:
                self._finish_save()
            if self.validation.needs_checkpoint(self.trainer.history):
                self._begin_save()
                self._finish_save()
        except StageError as error:
            # The result is worth more than a checkpoint, and may have room where that had none. It may also be one.
            if self.prepared.recipe.training.select == "best":
                raise
            log.warning("%s", error)

    def _progress(self) -> Progress:
        history = self.trainer.history
        progress = self.gpu_monitor.add_to_progress(self.timer.progress(history, self.prepared.total_steps))
        progress.warning = reward_signal.warning(history) or progress.warning
        return progress
