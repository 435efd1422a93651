"""Times the steps: for throughput, for when to save a checkpoint, and to stop before the job's deadline."""

import time
from collections import deque

from slurmtune_api.results import Progress, Usage
from slurmtune_api.units import format_duration, seconds
from slurmtune_trainer.core.records import LossHistory

_SLOW_DISK_BYTES_PER_SECOND = 50e6
_MARGIN_SECONDS = 1.0


class StepTimer:
    def __init__(self, every: int | str, deadline: float, checkpoint_bytes: float, first_step: int) -> None:
        self._every, self._deadline = every, deadline
        self._save_seconds = checkpoint_bytes / _SLOW_DISK_BYTES_PER_SECOND  # until a save has been timed
        self._recent: deque[tuple[float, int]] = deque(maxlen=20)
        self._lap_start = self._saved_at = time.monotonic()
        self.usage = Usage(first_step=first_step, first_step_at=round(time.time(), 1), last_step_at=0, step_seconds=0)

    def stepped(self, tokens: int) -> None:
        self._recent.append((duration := self.lap(), tokens))
        self.usage.last_step_at = round(time.time(), 1)
        self.usage.step_seconds = round(self.usage.step_seconds + duration, 3)

    def began_saving(self) -> None:
        self.lap()
        self._saved_at = self._lap_start

    def saved(self, duration: float) -> None:
        self.lap()
        self._save_seconds = duration

    def lap(self) -> float:
        """Restarts the clock of the current step, and returns the seconds that it had."""
        before, self._lap_start = self._lap_start, time.monotonic()
        return self._lap_start - before

    def save_is_due(self, step: int) -> bool:
        if isinstance(self._every, int):
            return step % self._every == 0
        return time.monotonic() - self._saved_at >= seconds(self._every)

    def out_of_time(self, step: int, *, saving: bool) -> bool:
        """Whether one more step and its save might not end before the deadline."""
        saves = 1 + saving + self.save_is_due(step)
        return self._would_overrun(max(duration for duration, _ in self._recent) + saves * self._save_seconds)

    def must_save_now(self, *, saving: bool) -> bool:
        """For a step that takes longer than any before it, as sampling can."""
        return self._would_overrun((1 + saving) * self._save_seconds)

    def _would_overrun(self, seconds: float) -> bool:
        return time.time() + 1.25 * seconds + _MARGIN_SECONDS > self._deadline

    def progress(self, history: LossHistory, total_steps: int) -> Progress:
        progress = history.progress(total_steps)
        if elapsed := sum(duration for duration, _ in self._recent):
            progress.tokens_per_second = round(sum(tokens for _, tokens in self._recent) / elapsed)
            progress.eta = format_duration((total_steps - progress.step) * elapsed / len(self._recent))
        return progress
