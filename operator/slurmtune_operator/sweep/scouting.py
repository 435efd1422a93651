"""One run goes ahead through prepare. The others find its downloads and tokens in the cache, or skip its mistake."""

import re
from collections.abc import Sequence

from slurmtune_api.base import digest
from slurmtune_operator.run.edits import is_prepared
from slurmtune_operator.sweep.grid import overlaps
from slurmtune_operator.sweep.trials import Trial

_INPUTS = ("profile", "env", "task", "model", "datasets", "data", "evaluation", "output", "tracking")
_ABOUT_INPUTS = re.compile(
    r"(Dataset|Hub|Tracker|Parent)\w+|Model(NotFound|Gated)|Invalid(Data|Dataset|Model|Gate)|\w+(Tokens|Rows)"
)
_HARMLESS = (
    *(f"training.{field}" for field in ("learningRate", "batchSize", "schedule", "warmup", "weightDecay", "seed")),
    *("training.maxGradNorm", "lora.alpha", "lora.dropout", "dpo.beta", "retries", "budget.gpuHours"),
)


def skip_shared_mistakes(trials: Sequence[Trial]) -> None:
    """Skips the runs that agree with one that failed in prepare, in all that could have caused it."""
    prepared = [trial for trial in trials if _is_prepared(trial)]
    for failed in trials:
        if not (failed.run and failed.standing == "failed") or _is_prepared(failed):
            continue
        reason, paths = failed.run.status.reason, list(failed.point.values)
        suspects = (
            _input_paths(failed)
            if _ABOUT_INPUTS.fullmatch(reason or "")
            else [path for path in paths if path not in _HARMLESS]
        )
        mistake = _key(failed, suspects)
        if reason != "Cancelled" and all(_key(trial, suspects) != mistake for trial in prepared):
            for trial in trials:
                if trial.standing == "waiting" and _key(trial, suspects) == mistake:
                    trial.standing = "skipped"


class Scouts:
    def __init__(self, trials: Sequence[Trial]) -> None:
        self._cached = {_inputs(trial) for trial in trials if _is_prepared(trial)}
        self._ahead = {_inputs(trial) for trial in trials if trial.standing == "active"} - self._cached
        self._held_up = {_inputs(trial) for trial in trials if trial.run and trial.run.status.state == "Pending"}

    def must_wait(self, trial: Trial) -> bool:
        # The very first goes alone, since runs on other data may still share its model.
        return _inputs(trial) in self._ahead or bool(self._ahead - self._held_up and not self._cached)

    def started(self, trial: Trial) -> None:
        self._ahead |= {_inputs(trial)} - self._cached


def _is_prepared(trial: Trial) -> bool:
    return bool(trial.run and is_prepared(trial.run) and not trial.starts_over)


def _input_paths(trial: Trial) -> list[str]:
    return [path for path in trial.point.values if overlaps(path, *_INPUTS)]


def _inputs(trial: Trial) -> str:
    return _key(trial, _input_paths(trial))


def _key(trial: Trial, paths: list[str]) -> str:
    return digest([trial.point.values[path] for path in paths])
