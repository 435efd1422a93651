"""How things stand, from what the watches have seen. Only the leader shows it, so that no run counts twice."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, get_args

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from slurmtune_api.status import State
from slurmtune_operator.ports import RunKey

MOST_RUNS_WITH_SERIES = 500
_LIVE = {
    "loss": ("loss", "The last step's loss."),
    "tokensPerSecond": ("tokens_per_second", "Real tokens a second over all the run's GPUs."),
    "gpuUtilization": ("gpu_utilization", "The share of time in which its GPUs ran kernels."),
    "powerWatts": ("power_watts", "What all its GPUs draw."),
}


class _Seen(NamedTuple):
    state: str
    live: dict[str, float]


class Fleet(Collector):
    def __init__(self, queue_depth: Callable[[], int]) -> None:
        self.is_leader = False
        self._queue_depth = queue_depth
        self._runs: dict[RunKey, _Seen] = {}
        self._profiles: dict[str, bool] = {}

    def saw_run(self, key: RunKey, status: Mapping[str, Any] | None) -> None:
        if status is None:
            self._runs.pop(key, None)
            return
        state, progress = status.get("state", "Pending"), status.get("progress", {})
        live = {field: progress[field] for field in _LIVE if field in progress} if state == "Training" else {}
        self._runs[key] = _Seen(state, live)

    def saw_profile(self, name: str, status: Mapping[str, Any] | None) -> None:
        self._profiles.pop(name, None)
        for condition in (status or {}).get("conditions", []):
            self._profiles[name] = condition["status"] == "True"

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """From the server's thread, hence the copies."""
        yield GaugeMetricFamily("slurmtune_leader", "Whether this replica leads.", self.is_leader)
        if not self.is_leader:
            return
        runs = self._runs.copy()
        yield GaugeMetricFamily("slurmtune_work_queue_depth", "Keys that wait for a pass.", self._queue_depth())
        ready = {(name,): is_ready for name, is_ready in self._profiles.copy().items()}
        yield _family("profile_ready", "Whether Slurm answers to the profile.", ["profile"], ready)

        counts = Counter((key.namespace, seen.state) for key, seen in runs.items())
        places = [(namespace, state) for namespace in {key.namespace for key in runs} for state in get_args(State)]
        yield _family("runs", "Runs by state.", ["namespace", "state"], {place: counts[place] for place in places})
        active = sorted(key for key, seen in runs.items() if seen.live)[:MOST_RUNS_WITH_SERIES]
        for field, (name, meaning) in _LIVE.items():
            values = {key: runs[key].live[field] for key in active if field in runs[key].live}
            yield _family(f"run_{name}", meaning, ["namespace", "run"], values)


def _family(name: str, meaning: str, labels: list[str], values: Mapping[Any, float]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"slurmtune_{name}", meaning, labels=labels)
    for place, value in values.items():
        family.add_metric(place, value)
    return family
