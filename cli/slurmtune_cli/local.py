"""Runs a FineTuneRun's stages on this machine: in this process, or with GPUs in one process for each rank."""

import logging
import math
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal, NamedTuple

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from slurmtune_api import results
from slurmtune_api.exits import Exit
from slurmtune_api.job_spec import Hardware, JobSpec
from slurmtune_api.report import Report
from slurmtune_api.results import Failure, Stage
from slurmtune_api.run import FineTuneRun
from slurmtune_api.status import RunStatus
from slurmtune_api.text import escape_controls
from slurmtune_cli import machine
from slurmtune_cli.output import WarningHandler
from slurmtune_cli.rank import explained
from slurmtune_cli.ranks import RankError, run_ranks
from slurmtune_cli.references import SUCCEEDED_FILE
from slurmtune_trainer.core.errors import InputError, StageError
from slurmtune_trainer.core.files import Ownership, write_text
from slurmtune_trainer.launcher import ledger
from slurmtune_trainer.launcher.channel import Message
from slurmtune_trainer.runtime.reporter import StopSignal
from slurmtune_trainer.stages.dispatch import run_stage
from slurmtune_trainer.stages.job import Job

log = logging.getLogger("slurmtune_trainer")
_MOST_LAYOUTS, _LEDGER_SECONDS = 8, 30
StopRule = Callable[[results.Progress], str | None]


class Listener:
    """Is told how a run goes. This one shows nothing."""

    def begin(self, stage: str) -> None: ...

    def note(self, sentence: str) -> None: ...

    def warn(self, warnings: list[str]) -> None: ...

    def show(self, progress: results.Progress) -> None: ...


class ProgressBar(Listener):
    """Shows progress on standard error: a bar on a terminal, and plain lines anywhere else."""

    def __init__(self) -> None:
        self.console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        columns = (TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[detail]}"))
        self._bar = Progress(
            *columns, TimeElapsedColumn(), console=self.console, transient=True, disable=not self.console.is_terminal
        )
        self._task = self._bar.add_task("", total=None, detail="")
        self._stage = self._last_line = ""
        self._warned: set[str] = set()

    def __enter__(self) -> "ProgressBar":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def begin(self, stage: str) -> None:
        self._stage = stage
        self._bar.remove_task(self._task)
        self._task = self._bar.add_task(stage, total=None, detail="")

    def note(self, sentence: str) -> None:
        self.console.print(escape_controls(sentence))

    def warn(self, warnings: list[str]) -> None:
        """Each only once, though every stage repeats them."""
        for warning in warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                self.console.print(f"Warning: {escape_controls(warning)}")

    def show(self, progress: results.Progress) -> None:
        detail = progress.activity or ""
        if self._stage in ("train", "predict") and progress.total_steps:
            self._bar.update(self._task, total=progress.total_steps, completed=progress.step)
            detail = detail or progress.sentence()
        self._bar.update(self._task, detail=detail)
        if detail and detail != self._last_line and not self.console.is_terminal:
            self.console.print(f"{self._stage}: {detail}")
            self._last_line = detail


@contextmanager
def environment_of(run: FineTuneRun) -> Iterator[None]:
    """Sets the run's `env`. A variable that would come from a Secret is taken from the shell."""
    before = dict(os.environ)
    own = {variable.name: variable.value for variable in run.spec.env if variable.value is not None}
    os.environ.update(own)
    try:
        yield
    finally:
        for name in own:
            del os.environ[name]
        os.environ.update(before)


class Outcome(NamedTuple):
    status: RunStatus
    code: Exit


def run_here(
    run: FineTuneRun,
    root: Path,
    listener: Listener | None = None,
    *,
    gpu_hours: float = math.inf,
    why_stop: StopRule = lambda _: None,
) -> Outcome:
    """Takes a run as far as it goes. A failure or Ctrl-C is not raised: the status says it.

    A sweep gives its remaining `gpu_hours`, and ends training with a reason from `why_stop`.
    """
    with environment_of(run):
        local = LocalRun(run, root.resolve(), listener or Listener(), gpu_hours, why_stop)
        code = local.finish()
    return Outcome(local.status, code)


def directory_of(run: FineTuneRun, root: Path) -> Path:
    return root / run.metadata.namespace / run.metadata.name


class _Stop(StopSignal):
    """Tells a signal, which stops the whole command, from a rule, which stops one run."""

    is_signalled = False
    by_rule: str | None = None

    @property
    def requested(self) -> bool:
        return self.is_signalled or self.by_rule is not None

    @requested.setter
    def requested(self, value: bool) -> None:
        self.is_signalled = value


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_controls(super().format(record))


class LocalRun:
    def __init__(self, run: FineTuneRun, root: Path, listener: Listener, gpu_hours: float, why_stop: StopRule) -> None:
        self.status = RunStatus()
        self._spec, self._root, self._listener, self._why_stop = run.spec, root, listener, why_stop
        self._budget = min(run.spec.budget.gpu_hours or math.inf, gpu_hours)
        self._directory = directory_of(run, root)
        self._name = f"local-{uuid.uuid4().hex[:8]}"
        self._log_file = self._directory / "logs" / f"{self._name}.log"
        self._stage: Stage = "prepare"
        self._hardware, self._stop, self._jobs = Hardware(gpus=0), _Stop(), 0

    def finish(self) -> Exit:
        with ExitStack() as stack:
            try:
                stack.enter_context(self._logging())
                Ownership(self._directory, self._name).take()
                (self._directory / SUCCEEDED_FILE).unlink(missing_ok=True)
                self._hardware, sentence = machine.take(self._spec.resources)
                self._note(sentence)
                while (following := self._run_until_it_fits()) != "done":
                    if self._stop.is_signalled:  # it came too late to stop that stage
                        raise KeyboardInterrupt
                    self._stage, self._stop = following, _Stop()
            except KeyboardInterrupt:
                self._stop.is_signalled = True
                return self._end(StageError(Exit.STOPPED, "Stopped."))
            except Exception as error:
                return self._end(explained(error))
        status = self.status
        status.state, status.reason, status.message = status.verdict(self._spec.evaluation)
        if status.state == "Succeeded":
            write_text(self._directory / SUCCEEDED_FILE, str(status.fingerprint))
        return Exit.DONE

    @contextmanager
    def _logging(self) -> Iterator[None]:
        self._log_file.parent.mkdir(parents=True, exist_ok=True)
        file = logging.FileHandler(self._log_file, encoding="utf-8")
        file.setFormatter(_EscapingFormatter("%(asctime)s %(message)s"))
        before, level = (log.handlers, log.propagate), log.level
        log.handlers, log.propagate = [file, WarningHandler(logging.WARNING)], False
        log.setLevel(logging.INFO)
        self.status.log_path = str(self._log_file)
        try:
            yield
        finally:
            log.handlers, log.propagate = before
            log.setLevel(level)
            with suppress(OSError):  # a full disk
                file.close()

    def _note(self, sentence: str) -> None:
        log.info("%s", sentence)
        self._listener.note(sentence)

    def _run_until_it_fits(self) -> Stage | Literal["done"]:
        """Ranks that run out of GPU memory leave a leaner layout on disk, which new ones take up."""
        for _ in range(_MOST_LAYOUTS):
            try:
                return self._run_stage()
            except StageError as error:
                if error.code != Exit.GPU_MEMORY_TIGHT:
                    raise
                if self._stop.requested:
                    raise StageError(Exit.STOPPED, "Stopped.") from error
                self._note(str(error))
        message = f"The GPUs ran out of memory with {_MOST_LAYOUTS} layouts. Lower data.maxLength, or use more GPUs."
        raise StageError(Exit.GPU_OUT_OF_MEMORY, message)

    def _run_stage(self) -> Stage | Literal["done"]:
        """Returns what comes next."""
        job_spec, started = self._job_spec(), time.time()
        seconds_left = 3600 * (self._budget - self.status.gpu_hours) / job_spec.gpus if job_spec.gpus else math.inf
        if seconds_left <= 0:
            raise StageError(Exit.BUDGET_SPENT, f"No GPU hours are left to {self._stage}.")
        self._listener.begin("predict" if self._stage == "train" and self._spec.predicts else self._stage)
        self._jobs += 1  # a stage may run several times, and each has its own entry in the ledger
        entry = job_spec.wire() | {"job": f"{self._name}-{self._jobs}-{self._stage}"}
        reported: Message = {}
        written_at = started

        def on_message(message: Message) -> None:
            reported.update(message.get("report", {}))
            report = Report.model_validate(message.get("report", {}))
            self.status.absorb(report, str(self._directory))
            self._listener.warn(report.warnings or [])
            if progress := report.progress:
                self._listener.show(progress)
                if self._stage == "train" and not self._stop.by_rule:
                    self._stop.by_rule = self._why_stop(progress)
                if progress.activity or time.time() - written_at > _LEDGER_SECONDS:
                    write_ledger(None)

        def write_ledger(code: Exit | None) -> None:
            nonlocal written_at
            report, written_at = reported | {"fingerprint": self.status.fingerprint}, time.time()
            ledger.write_entry(entry, started, written_at - started, code, report)

        code = Exit.CRASHED
        try:
            # A process that ends gives back all its GPU memory, for the next layout, stage or run.
            if job_spec.gpus:
                run_ranks(job_spec, on_message, self._stop, started + seconds_left, self._log_file)
            else:
                job = Job(job_spec, on_message)
                job.stop = self._stop
                run_stage(job)
            code = Exit.DONE
        except StageError as error:
            code = error.code
            raise
        finally:
            write_ledger(code)
            self.status.gpu_hours = round(self.status.gpu_hours + job_spec.gpus * (time.time() - started) / 3600, 6)
        following: Stage | Literal["done"] = reported["next"]
        return following

    def _job_spec(self) -> JobSpec:
        spec, hardware = self._spec, self._hardware
        wanted = {"prepare": 0, "train": hardware.gpus, "evaluate": self.status.work.scoring_gpus}[self._stage]
        return JobSpec(
            job=self._name,
            stage=self._stage,
            recipe=spec,
            evaluation=spec.scoring,
            output=spec.output,
            checkpoint=spec.checkpoint,
            tracking=spec.tracking,
            finish=spec.finish,
            fingerprint=self.status.fingerprint,
            parent=self._result_of(spec.model.from_run),
            teacher=self._result_of(spec.teacher_run),
            directory=str(self._directory),
            scratch=str(self._directory),
            cache=str(self._root / ".cache"),
            hardware=hardware,
            gpus=min(wanted, hardware.gpus),
            ranks=max(hardware.gpus, 1) if self._stage == "train" else 1,
        )

    def _result_of(self, name: str | None) -> str | None:
        if not name:
            return None
        if not (mark := self._directory.with_name(name) / SUCCEEDED_FILE).exists():
            raise InputError("ParentNotFound", f"No run {name} has succeeded under {self._root}. Run that one first.")
        return str(mark.with_name(mark.read_text(encoding="utf-8")))

    def _end(self, error: StageError) -> Exit:
        status = self.status
        status.reason = error.reason or error.code.name.title().replace("_", "")
        if error.code == Exit.STOPPED and self._stop.by_rule and not self._stop.is_signalled:
            status.state, status.reason, status.message = "Suspended", "StoppedEarly", f"{error} {self._stop.by_rule}"
        elif error.code in (Exit.STOPPED, Exit.BUDGET_SPENT):
            status.state, status.message = "Suspended", f"{error} Run the same command to go on."
        else:
            status.state, status.message = "Failed", str(error)
            rank = error.rank if isinstance(error, RankError) else None
            status.failure = Failure(stage=self._stage, rank=rank, location=error.location)
        return error.code
