"""Which rows a run validates on and when, and what it concludes from their losses or rewards."""

import math

from slurmtune_api.base import Json
from slurmtune_trainer.core.records import LossHistory, Prepared
from slurmtune_trainer.data.sampler import full_steps, is_due
from slurmtune_trainer.data.store import Row, TokenizedData

# Unless the user says otherwise, it runs about ten times, on so few rows that this takes 5% of the time at most.
_VALIDATION_COUNT, _ROWS_FOR_A_CURVE, _TRAINED_PER_VALIDATION_ROW = 10, 128, 10
_MOST_ROWS = 1000


class TrainingRows:
    """The rows of training and of validation under one numbering. Those of data.validation are below 0."""

    def __init__(self, trained: TokenizedData, validation: TokenizedData | None) -> None:
        self._trained, self._validation = trained, validation
        self.of_an_epoch = trained.train_rows
        self.held_out = [~row for row in validation.contents.holdout] if validation else trained.contents.holdout

    def row(self, index: int) -> Row:
        return self._validation.row(~index) if self._validation and index < 0 else self._trained.row(index)

    def item(self, index: int) -> Json:
        return self._validation.item(~index) if self._validation and index < 0 else self._trained.item(index)


class Validation:
    def __init__(self, prepared: Prepared, rows: TrainingRows) -> None:
        self._prepared, self._epoch_rows = prepared, len(rows.of_an_epoch)
        self._training = training = prepared.recipe.training
        wants_precision = training.depends_on_validation or prepared.recipe.data.validation
        self.rows = rows.held_out[: _MOST_ROWS if wants_precision else _ROWS_FOR_A_CURVE]
        cheap = len(self.rows) * _TRAINED_PER_VALIDATION_ROW / training.batch_size
        usual = max(prepared.total_steps / _VALIDATION_COUNT, 0 if training.depends_on_validation else cheap)
        self._every = training.validate_every or math.ceil(usual)

    def is_scheduled(self, step: int) -> bool:
        """The last step is validated in any case."""
        return bool(self.rows) and is_due(self._every, step, self._training, self._epoch_rows)

    def as_scheduled(self, history: LossHistory) -> LossHistory:
        """Without a validation that only the end called for, which a longer run would not have had."""
        step = len(history.losses)
        kept = {at: value for at, value in history.validations.items() if at < step or self.is_scheduled(at)}
        return history.model_copy(update={"holdout_rewards" if history.holdout_rewards else "holdout_losses": kept})

    def ends_training(self, history: LossHistory) -> bool:
        best = history.best_step() or 0
        since_best = sum(step > best for step in history.validations)
        return len(history.losses) >= self._prepared.last_step or since_best >= (self._training.patience or math.inf)

    def needs_checkpoint(self, history: LossHistory) -> bool:
        """Of a best step so far, and of the last one that a longer run would share."""
        step, training, has_ended = len(history.losses), self._training, self.ends_training(history)
        last_shared = full_steps(training, self._epoch_rows)
        if self._prepared.is_extensible and (step == last_shared or (has_ended and step < last_shared)):
            return True
        return training.select == "best" and history.best_step() == step and not has_ended
