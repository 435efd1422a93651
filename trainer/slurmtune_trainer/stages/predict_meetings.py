"""Every few seconds the ranks of a prediction meet, to hand in their finished answers and agree on whether to stop.

So a stop waits for no round to end, and a rank that has nothing to do never waits long enough to seem hung.
"""

import logging
import time
from typing import NamedTuple

from slurmtune_api.exits import Exit
from slurmtune_api.report import Report
from slurmtune_api.results import Progress, Usage
from slurmtune_api.units import format_duration, seconds
from slurmtune_trainer.core.errors import StageError
from slurmtune_trainer.runtime.predictions import Answer, Predictions
from slurmtune_trainer.stages.job import Job
from slurmtune_trainer.training.distributed import ProcessGroup

log = logging.getLogger(__name__)
_MEETING_SECONDS = 2.0
_SAVE_SECONDS = 1.0


class _Turn(NamedTuple):
    """What one rank says at a meeting."""

    answers: dict[int, Answer]
    tokens: int
    is_working: bool
    stop: Exit | None


class Meetings:
    """Every rank attends every meeting. Rank 0, which has the `predictions`, saves and reports."""

    def __init__(self, job: Job, group: ProcessGroup, predictions: Predictions | None, total: int) -> None:
        self._job, self._group, self._predictions, self._total = job, group, predictions, total
        self._answers: dict[int, Answer] = {}
        self._own_tokens = self._all_tokens = 0
        self._began = self._met = self._saved_at = time.time()
        self._longest_gap = 0.0
        self._first_row = predictions.saved if predictions else 0
        job.reporter.report(
            Report(progress=Progress(step=self._first_row, total_steps=total), checkpoint_step=self._first_row)
        )

    def bring(self, row: int, answer: Answer, tokens: int) -> None:
        self._answers[row] = answer
        self._own_tokens += tokens

    def attend_if_due(self) -> None:
        self._job.reporter.heartbeat()
        if self._stop() or time.time() - self._met >= _MEETING_SECONDS:
            self._attend(is_working=True)

    def end_round(self) -> None:
        while self._attend(is_working=False):
            pass

    def _stop(self) -> Exit | None:
        # Only rank 0's clock counts, and it must leave time for one more meeting.
        time_needed = 1.25 * self._longest_gap + _SAVE_SECONDS
        if self._group.is_main and time.time() + time_needed > self._job.deadline:
            return Exit.BUDGET_SPENT
        return Exit.STOPPED if self._job.stop.requested else None

    def _attend(self, *, is_working: bool) -> bool:
        """Whether any rank is still at work on this round."""
        turns = self._group.all_gather(_Turn(self._answers, self._own_tokens, is_working, self._stop()))
        self._answers, self._all_tokens = {}, sum(turn.tokens for turn in turns)
        self._longest_gap, self._met = max(self._longest_gap, time.time() - self._met), time.time()
        goes_on, stop = any(turn.is_working for turn in turns), next((turn.stop for turn in turns if turn.stop), None)
        if predictions := self._predictions:
            for turn in turns:
                predictions.add(turn.answers)
            if stop or not goes_on or self._save_is_due(predictions):
                predictions.save()
                self._saved_at = time.time()
            self._report(predictions)
        # This also keeps the other ranks from leaving while rank 0 saves.
        if stop and (saved := self._group.all_gather(predictions.saved if predictions else 0)[0]) < self._total:
            raise StageError(stop, f"Stopped at row {saved}.")
        return goes_on

    def _save_is_due(self, predictions: Predictions) -> bool:
        if isinstance(every := self._job.spec.checkpoint.every, int):
            return predictions.answered - predictions.saved >= every
        return time.time() - self._saved_at >= seconds(every)

    def _report(self, predictions: Predictions) -> None:
        step = min(predictions.answered, self._total)  # answers that get lost under the job are counted twice
        progress, elapsed = Progress(step=step, total_steps=self._total), time.time() - self._began
        report = Report(progress=progress, checkpoint_step=predictions.saved)
        if rows := progress.step - self._first_row:
            progress.tokens_per_second = round(self._all_tokens / elapsed)
            progress.eta = format_duration((self._total - progress.step) * elapsed / rows)
            report.usage = Usage(
                first_step=self._first_row,
                first_step_at=round(self._began, 1),
                last_step_at=round(time.time(), 1),
                step_seconds=round(elapsed, 3),
            )
        self._job.reporter.report(report)
        log.info("Step %d/%d", progress.step, self._total)
