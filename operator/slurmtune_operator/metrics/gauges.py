"""Prometheus gauges of the objects that the watches have seen. Only the leader exports them, so none counts twice."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, get_args

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from slurmtune_api.endpoint import EndpointState
from slurmtune_api.status import RunState
from slurmtune_api.sweep import SweepState
from slurmtune_operator.ports import Key

MOST_RUNS_WITH_SERIES = 500
_STATES = {"FineTuneRun": RunState, "FineTuneSweep": SweepState, "FineTuneEndpoint": EndpointState}
_LIVE = {
    "loss": ("loss", "The last step's loss."),
    "tokensPerSecond": ("tokens_per_second", "Real tokens a second over all the run's GPUs."),
    "gpuUtilization": ("gpu_utilization", "The share of time in which its GPUs ran kernels."),
    "powerWatts": ("power_watts", "What all its GPUs draw."),
}


class _Seen(NamedTuple):
    state: str
    live: dict[str, float]


class Gauges(Collector):
    def __init__(self, queue_depth: Callable[[], int]) -> None:
        self.is_leader = False
        self._queue_depth = queue_depth
        self._seen: dict[Key, _Seen] = {}
        self._profiles: dict[str, bool] = {}

    def on_event(self, key: Key, status: Mapping[str, Any] | None) -> None:
        if key.kind not in _STATES:
            self._profiles.pop(key.name, None)
            for condition in (status or {}).get("conditions", []):
                self._profiles[key.name] = condition["status"] == "True"
        elif status is None:
            self._seen.pop(key, None)
        else:
            state, progress = status.get("state", "Pending"), status.get("progress", {})
            live = {field: progress[field] for field in _LIVE if field in progress} if state == "Training" else {}
            self._seen[key] = _Seen(state, live)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Called from the metrics server's thread, hence the copies."""
        yield GaugeMetricFamily("slurmtune_leader", "Whether this replica leads.", self.is_leader)
        if not self.is_leader:
            return
        seen = self._seen.copy()
        yield GaugeMetricFamily("slurmtune_work_queue_depth", "Keys that wait for a pass.", self._queue_depth())
        ready = {(name,): is_ready for name, is_ready in self._profiles.copy().items()}
        yield _family("profile_ready", "Whether Slurm answers to the profile.", ["profile"], ready)

        for kind, states in _STATES.items():
            counts = Counter((key.namespace, one.state) for key, one in seen.items() if key.kind == kind)
            places = [(namespace, state) for namespace in {place[0] for place in counts} for state in get_args(states)]
            name = f"{kind.removeprefix('FineTune').lower()}s"
            yield _family(name, f"{name.title()} by state.", ["namespace", "state"], {at: counts[at] for at in places})
        active = sorted(key for key, one in seen.items() if one.live)[:MOST_RUNS_WITH_SERIES]
        for field, (name, meaning) in _LIVE.items():
            values = {key[:2]: seen[key].live[field] for key in active if field in seen[key].live}
            yield _family(f"run_{name}", meaning, ["namespace", "run"], values)


def _family(name: str, meaning: str, labels: list[str], values: Mapping[Any, float]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"slurmtune_{name}", meaning, labels=labels)
    for place, value in values.items():
        family.add_metric(place, value)
    return family
