"""Sending a run's curves to TensorBoard, Weights & Biases and MLflow, as one run over all its jobs."""

import importlib
import importlib.util
import logging
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from slurmtune_api.exits import Exit
from slurmtune_api.placement import Tracker
from slurmtune_trainer.core.errors import InputError, StageError
from slurmtune_trainer.core.redact import describe
from slurmtune_trainer.runtime.tracking.async_logger import AsyncLogger
from slurmtune_trainer.runtime.tracking.backend import Backend, Entry, TrackedRun

log = logging.getLogger(__name__)

_PAUSES = (Exit.STOPPED, Exit.TIME_LIMIT, Exit.BUDGET_SPENT)


def check_trackers(kinds: Sequence[Tracker]) -> None:
    for kind in kinds:
        if not importlib.util.find_spec(kind):
            package = "mlflow-skinny" if kind == "mlflow" else kind
            message = f"tracking names {kind}, which the job's Python lacks. Install {package} there, or remove it."
            raise InputError("PackageMissing", message)
        _backend(kind).check()


def _backend(kind: Tracker) -> type[Backend]:
    backend: type[Backend] = importlib.import_module(f"{__package__}.to_{kind}").BACKEND
    return backend


class Trackers:
    """A tracker's errors and delays never reach the caller, and exiting takes at most `flush_seconds`.

    Training passes `first_step`, the first step that this attempt takes, as an attempt that crashed may have logged
    it and later ones. Without it, all that is logged is added to what is there.
    """

    def __init__(
        self,
        kinds: Sequence[Tracker],
        *,
        name: str,
        key: str,
        folder: Path,
        config: dict[str, Any],
        first_step: int | None = None,
        flush_seconds: float = 30,
    ) -> None:
        self._kinds = list(dict.fromkeys(kinds))
        self._run = TrackedRun(name, key, folder, config, first_step)
        self._flush_seconds = flush_seconds
        self._loggers: list[AsyncLogger] = []

    def __enter__(self) -> Self:
        for kind in self._kinds:
            try:
                # Imported here, as threads that import at the same time can see each other's half-made modules.
                self._loggers.append(AsyncLogger(kind, _backend(kind), self._run))
            except Exception as error:
                log.warning("Going on without %s: %s", kind, describe(error))
        return self

    def log(self, step: int, values: dict[str, float]) -> None:
        entry = Entry(step, time.time(), {name: float(value) for name, value in values.items() if math.isfinite(value)})
        for logger in self._loggers:
            logger.send(entry)

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        paused = isinstance(error, StageError) and error.code in _PAUSES
        deadline = time.monotonic() + self._flush_seconds
        for logger in self._loggers:
            logger.finish(failed=error is not None and not paused)
        for logger in self._loggers:
            logger.wait(deadline - time.monotonic())
