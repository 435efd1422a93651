"""A thread for each tracker, so that neither training nor the other trackers wait for it."""

import logging
import threading
from collections import deque

from slurmtune_trainer.core.redact import describe
from slurmtune_trainer.runtime.tracking.backend import Backend, Entry, TrackedRun

log = logging.getLogger(__name__)

SEND_SECONDS = 1.0
RETRY_SECONDS = 30.0
MAX_QUEUED = 100_000
BATCH = 200


class AsyncLogger:
    def __init__(self, kind: str, backend_class: type[Backend], run: TrackedRun) -> None:
        self._kind, self._backend_class, self._run = kind, backend_class, run
        self._backend: Backend | None = None
        self._queue: deque[Entry] = deque(maxlen=MAX_QUEUED)
        self._batch: list[Entry] = []
        self._finishing = threading.Event()
        self._failed = False
        self._thread = threading.Thread(target=self._work, name=kind, daemon=True)
        self._thread.start()

    def send(self, entry: Entry) -> None:
        self._queue.append(entry)

    def finish(self, *, failed: bool) -> None:
        self._failed = failed
        self._finishing.set()

    def wait(self, seconds: float) -> None:
        self._thread.join(max(seconds, 0))
        if self._thread.is_alive():
            log.warning("Gave up waiting for %s, which may lack the last steps", self._kind)

    def _work(self) -> None:
        is_failing = False
        while True:
            last = self._finishing.is_set()
            try:
                backend = self._flush()
                if last:
                    backend.close(failed=self._failed)
                is_failing = False
            except Exception as error:
                if last or not is_failing:
                    outcome = "may lack the last steps" if last else "will be tried again"
                    log.warning("%s failed, and %s: %s", self._kind, outcome, describe(error))
                is_failing = True
            if last:
                return
            self._finishing.wait(RETRY_SECONDS if is_failing else SEND_SECONDS)

    def _flush(self) -> Backend:
        backend = self._backend = self._backend or self._backend_class(self._run)
        while self._batch or self._queue:
            while self._queue and len(self._batch) < BATCH:
                entry = self._without_repeats(self._queue.popleft(), backend)
                self._batch += [entry] if entry.values else []
            if self._batch:
                backend.write(self._batch)
            self._batch = []
        return backend

    def _without_repeats(self, entry: Entry, backend: Backend) -> Entry:
        if self._run.first_step is None:
            return entry
        values = {name: value for name, value in entry.values.items() if not backend.holds(entry.step, name)}
        return entry._replace(values=values)
