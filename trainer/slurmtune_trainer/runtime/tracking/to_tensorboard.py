"""Event files in the run's folder, one for each job."""

import time

from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # type: ignore[import-untyped]
from tensorboard.compat.proto.summary_pb2 import Summary  # type: ignore[import-untyped]
from tensorboard.summary.writer.event_file_writer import EventFileWriter  # type: ignore[import-untyped]

from slurmtune_trainer.runtime.tracking.backend import Backend, Entry, TrackedRun


class TensorBoard(Backend):
    @staticmethod
    def check() -> None:
        """It needs only the run's folder."""

    def __init__(self, run: TrackedRun) -> None:
        self._writer = EventFileWriter(str(run.folder / "tensorboard"))
        if run.first_step is not None:
            # Makes readers forget what earlier files hold from this step on.
            start = SessionLog(status=SessionLog.START)
            self._writer.add_event(Event(wall_time=time.time(), step=run.first_step, session_log=start))

    def holds(self, step: int, name: str) -> bool:
        return False

    def write(self, entries: list[Entry]) -> None:
        for entry in entries:
            values = [Summary.Value(tag=name, simple_value=value) for name, value in entry.values.items()]
            self._writer.add_event(Event(wall_time=entry.time, step=entry.step, summary=Summary(value=values)))
        self._writer.flush()

    def close(self, *, failed: bool) -> None:
        self._writer.close()


BACKEND = TensorBoard
