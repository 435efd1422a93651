"""Shows a job's reports on standard error: a bar on a terminal, and plain lines anywhere else."""

from types import TracebackType

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from slurmtune_api import results


class ProgressBar:
    def __init__(self) -> None:
        self.console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        columns = (TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[detail]}"))
        self._bar = Progress(
            *columns, TimeElapsedColumn(), console=self.console, transient=True, disable=not self.console.is_terminal
        )
        self._task = self._bar.add_task("", total=None, detail="")
        self._stage = self._last_line = ""

    def __enter__(self) -> "ProgressBar":
        self._bar.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: TracebackType | None) -> None:
        self._bar.stop()

    def begin(self, stage: str) -> None:
        self._stage = stage
        self._bar.remove_task(self._task)
        self._task = self._bar.add_task(stage, total=None, detail="")

    def show(self, progress: results.Progress) -> None:
        detail = progress.activity or ""
        if self._stage == "train" and progress.total_steps:
            self._bar.update(self._task, total=progress.total_steps, completed=progress.step)
            detail = detail or progress.sentence()
        self._bar.update(self._task, detail=detail)
        if detail and detail != self._last_line and not self.console.is_terminal:
            self.console.print(f"{self._stage}: {detail}")
            self._last_line = detail
