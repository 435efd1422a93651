"""The training loop: take an optimizer step (trainer.py), validate, log, save a checkpoint, and stop when told to.

A checkpoint is saved asynchronously: `_begin_save` copies the state, a thread writes it while training goes on, and
`_finish_save` commits it at a later step.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from slurmtune_api.exits import Exit
from slurmtune_api.report import Report
from slurmtune_api.results import Progress
from slurmtune_trainer.core.errors import StageError
from slurmtune_trainer.core.records import Prepared
from slurmtune_trainer.data.sampler import rows_of_step
from slurmtune_trainer.planning.memory import state_bytes
from slurmtune_trainer.runtime.reporter import Reporter, StopSignal
from slurmtune_trainer.runtime.tracking.trackers import Trackers
from slurmtune_trainer.training.checkpoints import Checkpoints
from slurmtune_trainer.training.distributed import ProcessGroup
from slurmtune_trainer.training.gpu_monitor import GpuMonitor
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

    def run(self) -> None:
        trainer, group, checkpoints, timer = self.trainer, self.group, self.checkpoints, self.timer
        validation = self.validation
        self.reporter.report(Report(progress=self._progress(), checkpoint_step=trainer.step))
        if validation.ends_training(trainer.history):  # only the result is missing
            self._validate_if_due()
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
            if checkpoints.has_pending_save and (stop or save or not writing):
                self._finish_save()
            if stop or save:
                self._begin_save()
            if stop:
                self._finish_save()
                group.barrier()  # a rank that left early might take the job down in mid-save
                raise StageError(Exit.BUDGET_SPENT if out_of_time else Exit.STOPPED, f"Stopped at step {trainer.step}.")

    def _step_and_log(self) -> None:
        trainer, epoch = self.trainer, self.rows.of_an_epoch
        positions = rows_of_step(self.prepared.recipe.training, len(epoch), trainer.step)
        samples = trainer.task.samples(epoch[positions].tolist())
        trainer.train_step(samples)
        self.timer.stepped(sum(len(sequence.tokens) for sample in samples for sequence in sample.sequences))
        progress = self._progress()
        values = {
            "train/loss": trainer.history.losses[-1],
            "train/learning_rate": trainer.learning_rate,
            "train/gradient_norm": trainer.gradient_norm,
            "train/tokens_per_second": progress.tokens_per_second or 0,
        }
        if self._validate_if_due():
            values["holdout/loss"] = trainer.history.holdout_losses[trainer.step]
        elif trainer.step == self.prepared.total_steps:  # nothing else would see that the last update broke the model
            trainer.checked_loss(samples[:1], "loss")
        self.snapshot_if_due(trainer.step)  # before this step's checkpoint, so that no resume skips it
        self.timer.lap()  # neither is part of the next step's time
        self.trackers.log(trainer.step, values)
        self.reporter.report(Report(progress=self._progress(), usage=self.gpu_monitor.add_to_usage(self.timer.usage)))
        log.info("Step %d/%d, loss %.4f", trainer.step, progress.total_steps, trainer.history.losses[-1])

    def _validate_if_due(self) -> bool:
        trainer, validation = self.trainer, self.validation
        is_due = validation.is_scheduled(trainer.step) or trainer.step == self.prepared.last_step
        if not (validation.rows and is_due) or trainer.step in trainer.history.holdout_losses:
            return False
        trainer.validate(trainer.task.samples(validation.rows))
        return True

    def _begin_save(self) -> None:
        self.reporter.set_activity("saving a checkpoint", self._progress())
        with self.reporter.slow_io(state_bytes(self.prepared)):
            self.checkpoints.begin(self.trainer.state_dict(), self.validation.as_scheduled(self.trainer.history))
        self.timer.began_saving()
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
        return self.gpu_monitor.add_to_progress(self.timer.progress(self.trainer.history, self.prepared.total_steps))
