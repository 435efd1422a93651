"""Runs a FineTuneRun's stages in this process, with no cluster."""

import logging
import math
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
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
from slurmtune_cli.output import WarningHandler
from slurmtune_trainer.core.errors import InputError, StageError, as_stage_error, first_line, raised_at
from slurmtune_trainer.core.files import Ownership, write_text
from slurmtune_trainer.launcher import ledger
from slurmtune_trainer.launcher.channel import Message
from slurmtune_trainer.stages.dispatch import run_stage
from slurmtune_trainer.stages.job import Job

log = logging.getLogger("slurmtune_trainer")
_SUCCEEDED = "succeeded"  # holds the fingerprint that model.fromRun resolves to; a cluster has it in status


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


def run_here(run: FineTuneRun, root: Path, listener: Listener | None = None) -> Outcome:
    """Takes a run as far as it goes. A failure or Ctrl-C is not raised: the status says it."""
    with environment_of(run):
        local = LocalRun(run, root.resolve(), listener or Listener())
        code = local.finish()
    return Outcome(local.status, code)


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_controls(super().format(record))


class LocalRun:
    def __init__(self, run: FineTuneRun, root: Path, bar: Listener) -> None:
        self.status = RunStatus()
        self._spec, self._root, self._bar = run.spec, root, bar
        self._directory = root / run.metadata.namespace / run.metadata.name
        self._name = f"local-{uuid.uuid4().hex[:8]}"
        self._stage: Stage = "prepare"

    def finish(self) -> Exit:
        try:
            self._open_log()
            Ownership(self._directory, self._name).take()
            (self._directory / _SUCCEEDED).unlink(missing_ok=True)
            while (following := self._run_stage()) != "done":
                self._stage = following
        except KeyboardInterrupt:
            return self._end(StageError(Exit.STOPPED, "Stopped."))
        except Exception as error:
            if not (known := as_stage_error(error)):
                log.info("Crashed", exc_info=error)
                message = f"{type(error).__name__}: {first_line(error)}. The log has the traceback."
                known = StageError(Exit.CRASHED, message, location=raised_at(error))
            return self._end(known)
        status = self.status
        status.state, status.reason, status.message = status.verdict(self._spec.evaluation)
        if status.state == "Succeeded":
            write_text(self._directory / _SUCCEEDED, str(status.fingerprint))
        return Exit.DONE

    def _open_log(self) -> None:
        path = self._directory / "logs" / f"{self._name}.log"
        path.parent.mkdir(parents=True, exist_ok=True)
        file = logging.FileHandler(path, encoding="utf-8")
        file.setFormatter(_EscapingFormatter("%(asctime)s %(message)s"))
        log.handlers, log.propagate = [file, WarningHandler(logging.WARNING)], False
        log.setLevel(logging.INFO)
        self.status.log_path = str(path)

    def _run_stage(self) -> Stage | Literal["done"]:
        """Returns what comes next."""
        self._bar.begin("predict" if self._stage == "train" and self._spec.predicts else self._stage)
        job_spec, started = self._job_spec(), time.time()
        # evaluate may run twice, with a GPU and then without, and each has its own entry in the ledger.
        entry = job_spec.wire() | {"job": f"{self._name}-{self._stage}-{job_spec.gpus}"}
        reported: Message = {}

        def on_message(message: Message) -> None:
            reported.update(message.get("report", {}))
            report = Report.model_validate(message.get("report", {}))
            self.status.absorb(report, str(self._directory))
            self._bar.warn(report.warnings or [])
            if report.progress:
                self._bar.show(report.progress)
                if report.progress.activity:
                    write_ledger(None)

        def write_ledger(code: Exit | None) -> None:
            report = reported | {"fingerprint": self.status.fingerprint}
            ledger.write_entry(entry, started, time.time() - started, code, report)

        hours_left = (self._spec.budget.gpu_hours or math.inf) - self.status.gpu_hours if job_spec.gpus else math.inf
        code = Exit.CRASHED
        try:
            run_stage(Job(job_spec, on_message, deadline=started + 3600 * hours_left))
            code = Exit.DONE
        except StageError as error:
            code = error.code
            raise
        finally:
            write_ledger(code)
            self.status.gpu_hours += round(job_spec.gpus * (time.time() - started) / 3600, 6)
        following: Stage | Literal["done"] = reported["next"]
        return following

    def _job_spec(self) -> JobSpec:
        spec = self._spec
        hardware = _hardware() if spec.resources.gpus else Hardware(gpus=0)
        wanted = {"prepare": 0, "train": 1, "evaluate": self.status.work.scoring_gpus}[self._stage]
        return JobSpec(
            job=self._name,
            stage=self._stage,
            recipe=spec,
            evaluation=spec.evaluation,
            output=spec.output,
            checkpoint=spec.checkpoint,
            tracking=spec.tracking,
            finish=spec.finish,
            fingerprint=self.status.fingerprint,
            parent=self._parent(),
            directory=str(self._directory),
            scratch=str(self._directory),
            cache=str(self._root / ".cache"),
            hardware=hardware,
            gpus=min(wanted, hardware.gpus),
        )

    def _parent(self) -> str | None:
        if not (name := self._spec.model.from_run):
            return None
        if not (mark := self._directory.with_name(name) / _SUCCEEDED).exists():
            raise InputError("ParentNotFound", f"No run {name} has succeeded under {self._root}. Run that one first.")
        return str(mark.with_name(mark.read_text(encoding="utf-8")))

    def _end(self, error: StageError) -> Exit:
        status = self.status
        status.reason = error.reason or error.code.name.title().replace("_", "")
        if error.code in (Exit.STOPPED, Exit.BUDGET_SPENT):
            status.state, status.message = "Suspended", f"{error} Run the same command to go on."
        else:
            status.state, status.message = "Failed", str(error)
            status.failure = Failure(stage=self._stage, location=error.location)
        return error.code


def _hardware() -> Hardware:
    import torch

    if not torch.cuda.is_available():
        return Hardware(gpus=0)
    found = torch.cuda.get_device_properties(0)
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return Hardware(gpus=1, per_node=1, type=found.name, memory_bytes=found.total_memory, has_bf16=has_bf16)
