"""One MLflow run, which each job finds by a tag."""

import logging
import os
import re
import threading
from collections.abc import Iterator
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param
from mlflow.exceptions import MlflowException

from slurmtune_api.base import digest
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.redact import describe
from slurmtune_trainer.runtime.tracking.backend import DEFAULT_PROJECT, Backend, Entry, TrackedRun

log = logging.getLogger(__name__)

KEY_TAG = "slurmtune.key"
CHECK_SECONDS = 20.0
_DENIED = ("UNAUTHENTICATED", "CUSTOMER_UNAUTHORIZED", "PERMISSION_DENIED")
_NOT_FOUND = ("NOT_FOUND", "ENDPOINT_NOT_FOUND", "RESOURCE_DOES_NOT_EXIST")


class MLflow(Backend):
    @staticmethod
    def check() -> None:
        # MLflow's own default is a database in the working directory, which nobody would find.
        if not os.getenv("MLFLOW_TRACKING_URI"):
            raise _unusable("MLFLOW_TRACKING_URI is not set. Set it in env to your server's URL")
        try:
            client = MlflowClient()
        except Exception as error:
            why = f"MLFLOW_TRACKING_URI cannot be used. Set it to a server's URL: {describe(error)}"
            raise _unusable(why) from None
        errors: list[Exception] = []

        def probe() -> None:
            try:
                _find_experiment(client)
            except Exception as error:
                errors.append(error)

        # The client retries for minutes.
        thread = threading.Thread(target=probe, daemon=True)
        thread.start()
        thread.join(CHECK_SECONDS)
        if errors and isinstance(errors[0], InputError):
            raise errors[0]
        if errors and isinstance(errors[0], MlflowException) and errors[0].error_code in _DENIED + _NOT_FOUND:
            raise _unusable(f"it refuses. Check the MLFLOW_ variables in env: {describe(errors[0])}")
        if errors or thread.is_alive():
            log.warning("MLflow does not answer now. Training goes ahead, and tries it again.")

    def __init__(self, run: TrackedRun) -> None:
        client = self._client = MlflowClient()
        # Of runs that start together, those that lose the race to create it try again.
        experiment = _find_experiment(client) or client.create_experiment(_experiment_name())
        key = digest([run.name, run.key])
        found = client.search_runs([experiment], f"tags.`{KEY_TAG}` = '{key}'", max_results=1)
        opened = found[0] if found else client.create_run(experiment, tags={KEY_TAG: key}, run_name=run.name)
        self._id = opened.info.run_id
        latest = opened.data.to_proto().metrics
        self._last_steps: dict[str, int] = {metric.key: metric.step for metric in latest}
        client.update_run(self._id, status="RUNNING")
        # MLflow refuses a second value for a parameter.
        new = {name: value for name, value in _flattened(run.config) if name not in opened.data.params}
        client.log_batch(self._id, params=[Param(*item) for item in new.items()], synchronous=True)

    def holds(self, step: int, name: str) -> bool:
        return step <= self._last_steps.get(name, -1)

    def write(self, entries: list[Entry]) -> None:
        metrics = [
            Metric(name, value, round(entry.time * 1000), entry.step)
            for entry in entries
            for name, value in entry.values.items()
        ]
        self._client.log_batch(self._id, metrics=metrics, synchronous=True)

    def close(self, *, failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")


def _experiment_name() -> str:
    return os.getenv("MLFLOW_EXPERIMENT_NAME") or DEFAULT_PROJECT


def _find_experiment(client: MlflowClient) -> str | None:
    chosen = os.getenv("MLFLOW_EXPERIMENT_ID")
    experiment = client.get_experiment(chosen) if chosen else client.get_experiment_by_name(_experiment_name())
    if experiment and experiment.lifecycle_stage == "deleted":
        raise _unusable(f"its experiment {experiment.name} was deleted. Restore it, or set MLFLOW_EXPERIMENT_NAME")
    return str(experiment.experiment_id) if experiment else None


def _flattened(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in config.items():
        path = prefix + re.sub(r"[^\w-]", "_", str(name))
        if isinstance(value, dict):
            yield from _flattened(value, f"{path}.")
        else:
            yield path[:250], str(value)[:6000]


def _unusable(why: str) -> InputError:
    return InputError("TrackerNotConfigured", f"tracking names mlflow, but {why}.")


BACKEND = MLflow
