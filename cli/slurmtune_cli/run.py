"""`slurmtune run`: the three stages in this process, with no cluster."""

import json
import logging
import math
import os
import sys
import time
import uuid
from importlib.util import find_spec
from pathlib import Path

from ruamel.yaml import YAML

from slurmtune_api.exits import Exit
from slurmtune_api.order import Order
from slurmtune_api.report import Report
from slurmtune_api.results import Failure, Stage
from slurmtune_api.run import FineTuneRun
from slurmtune_api.status import RunStatus
from slurmtune_cli.manifest import ManifestError, read_run
from slurmtune_cli.progress import ProgressBar
from slurmtune_trainer.errors import StageError, explain, first_line, raised_at
from slurmtune_trainer.files import Ownership
from slurmtune_trainer.job import Job
from slurmtune_trainer.launcher.channel import Message
from slurmtune_trainer.stages import run_stage

log = logging.getLogger("slurmtune_trainer")
_CLUSTER_ONLY = {"jobs", "history", "conditions", "observed_generation", "display", "work", "total_gpu_hours"}


def run_command(file: Path, root: Path, output: str) -> int:
    run = read_run(file)
    if not all(map(find_spec, ("torch", "peft", "trl"))):
        raise ManifestError("this needs the trainer extra: in slurmtune's folder, pip install '.[trainer]'")
    _apply_environment(run)
    with ProgressBar() as bar:
        local = LocalRun(run, root.resolve(), bar)
        code = local.finish()
    status = local.status.model_dump(mode="json", exclude_none=True, exclude=_CLUSTER_ONLY)
    if output == "json":
        print(json.dumps(status, indent=2))
    else:
        yaml = YAML()
        yaml.width = 4096
        yaml.dump(status, sys.stdout)
    if code != Exit.DONE:
        print(f"slurmtune: {local.status.message}", file=sys.stderr)
    return {Exit.DONE: 0, Exit.WRONG_INPUT: 2}.get(code, 1)


def _apply_environment(run: FineTuneRun) -> None:
    """A variable that would come from a Secret is taken from the shell."""
    os.environ.update({variable.name: variable.value for variable in run.spec.env if variable.value is not None})
    for name in ("HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS"):
        os.environ.setdefault(name, "1")


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)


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
        self.status.state, self.status.message = "Succeeded", self.status.verdict()
        return Exit.DONE

    def _open_log(self) -> None:
        path = self._directory / "logs" / f"{self._name}.log"
        path.parent.mkdir(parents=True, exist_ok=True)
        file = logging.FileHandler(path, encoding="utf-8")
        file.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        log.handlers, log.propagate = [file, _Warnings(logging.WARNING)], False
        log.setLevel(logging.INFO)
        self.status.log_path = str(path)

    def _run_stage(self) -> None:
        self._bar.begin(self._stage)
        spec, started = self._spec, time.time()
        cuda = self._stage != "prepare" and spec.resources.gpus > 0 and _has_gpu()
        order = Order(
            job=self._name,
            stage=self._stage,
            recipe=spec,
            evaluation=spec.evaluation,
            checkpoint=spec.checkpoint,
            fingerprint=self.status.fingerprint,
            directory=str(self._directory),
            scratch=str(self._directory),
            cache=str(self._root / ".cache"),
            cuda=cuda,
        )
        hours_left = (spec.budget.gpu_hours or math.inf) - self.status.gpu_hours if cuda else math.inf
        try:
            run_stage(Job(order, self._hear, deadline=started + 3600 * hours_left))
        finally:
            self.status.gpu_hours += round((time.time() - started) / 3600, 6) if cuda else 0

    def _hear(self, message: Message) -> None:
        report = Report.model_validate(message.get("report", {}))
        self._next = report.next or self._next
        self.status.absorb(report, str(self._directory))
        if report.progress:
            self._bar.show(report.progress)

    def _end(self, error: StageError) -> Exit:
        status = self.status
        status.reason = error.reason or error.code.name.title().replace("_", "")
        if error.code in (Exit.STOPPED, Exit.BUDGET_SPENT):
            status.state, status.message = "Suspended", f"{error} Run the same command to go on."
        else:
            status.state, status.message = "Failed", str(error)
            status.failure = Failure(stage=self._stage, location=error.location)
        return error.code


def _has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()
