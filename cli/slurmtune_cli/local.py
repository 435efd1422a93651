"""A run's three stages in this process, with no cluster."""

import logging
import math
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from slurmtune_api.exits import Exit
from slurmtune_api.order import Hardware, Order
from slurmtune_api.report import Report
from slurmtune_api.results import Failure, Stage
from slurmtune_api.run import FineTuneRun
from slurmtune_api.status import RunStatus
from slurmtune_api.text import escape_controls
from slurmtune_cli.output import Warnings
from slurmtune_cli.progress import ProgressBar
from slurmtune_trainer.errors import InputError, StageError, explain, first_line, raised_at
from slurmtune_trainer.files import Ownership, write_text
from slurmtune_trainer.job import Job
from slurmtune_trainer.launcher import ledger
from slurmtune_trainer.launcher.channel import Message
from slurmtune_trainer.stages import run_stage

log = logging.getLogger("slurmtune_trainer")
_SUCCEEDED = "succeeded"  # holds the fingerprint that model.fromRun stands for, which on a cluster is in status


@contextmanager
def environment_of(run: FineTuneRun) -> Iterator[None]:
    """A variable that would come from a Secret is taken from the shell."""
    before = dict(os.environ)
    own = {variable.name: variable.value for variable in run.spec.env if variable.value is not None}
    os.environ.update(own)
    try:
        yield
    finally:
        for name in own:
            del os.environ[name]
        os.environ.update(before)


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_controls(super().format(record))


class LocalRun:
    def __init__(self, run: FineTuneRun, root: Path, bar: ProgressBar) -> None:
        self.status = RunStatus()
        self._spec, self._root, self._bar = run.spec, root, bar
        self._directory = root / run.metadata.namespace / run.metadata.name
        self._name = f"local-{uuid.uuid4().hex[:8]}"
        self._stage: Stage = "prepare"
        self._next: str = "prepare"

    def finish(self) -> Exit:
        try:
            self._open_log()
            Ownership(self._directory, self._name).take()
            (self._directory / _SUCCEEDED).unlink(missing_ok=True)
            for self._stage in ("prepare", "train", "evaluate"):
                if self._next == self._stage:
                    self._run_stage()
        except KeyboardInterrupt:
            return self._end(StageError(Exit.STOPPED, "Stopped."))
        except Exception as error:
            if not (known := explain(error)):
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
        log.handlers, log.propagate = [file, Warnings(logging.WARNING)], False
        log.setLevel(logging.INFO)
        self.status.log_path = str(path)

    def _run_stage(self) -> None:
        self._bar.begin(self._stage)
        order, started = self._order(), time.time()
        entry = order.wire() | {"job": f"{self._name}-{self._stage}"}
        said: Message = {}

        def hear(message: Message) -> None:
            said.update(message.get("report", {}))
            report = Report.model_validate(message.get("report", {}))
            self._next = report.next or self._next
            self.status.absorb(report, str(self._directory))
            if report.progress:
                self._bar.show(report.progress)
                if report.progress.activity:
                    account(None)

        def account(code: Exit | None) -> None:
            ledger.write_entry(
                entry, started, time.time() - started, code, said | {"fingerprint": self.status.fingerprint}
            )

        hours_left = (self._spec.budget.gpu_hours or math.inf) - self.status.gpu_hours if order.gpus else math.inf
        code = Exit.CRASHED
        try:
            run_stage(Job(order, hear, deadline=started + 3600 * hours_left))
            code = Exit.DONE
        except StageError as error:
            code = error.code
            raise
        finally:
            account(code)
            self.status.gpu_hours += round(order.gpus * (time.time() - started) / 3600, 6)

    def _order(self) -> Order:
        spec = self._spec
        hardware = _hardware() if spec.resources.gpus else Hardware(gpus=0)
        wanted = {"prepare": 0, "train": 1, "evaluate": self.status.work.scoring_gpus}[self._stage]
        return Order(
            job=self._name,
            stage=self._stage,
            recipe=spec,
            evaluation=spec.evaluation,
            output=spec.output,
            checkpoint=spec.checkpoint,
            tracking=spec.tracking,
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
