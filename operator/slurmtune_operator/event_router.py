"""Maps a watch event to the objects that need reconciling."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from slurmtune_api.base import Json
from slurmtune_api.profile import SlurmProfile
from slurmtune_api.sweep import SWEEP_LABEL, FineTuneSweep
from slurmtune_operator.ports import Key


class _Snapshot(NamedTuple):
    spec_hash: int
    outcome: int
    profile: str
    dependencies: tuple[Key, ...]


def key_of(kind: str, found: Json) -> Key:
    return Key(found["metadata"].get("namespace", ""), found["metadata"]["name"], kind)


class EventRouter:
    def __init__(self) -> None:
        self._known: dict[Key, _Snapshot] = {}
        self._dependants: dict[Key, set[Key]] = defaultdict(set)

    def profile_of(self, key: Key) -> str:
        return self._known[key].profile if key in self._known else ""

    def route(self, key: Key, found: Json, is_gone: bool, wake: Callable[[Key], None]) -> None:
        was, now = self._known.pop(key, None), _snapshot(key, found)
        for dependency in was.dependencies if was else ():
            self._dependants[dependency].discard(key)
            if not self._dependants[dependency]:
                del self._dependants[dependency]
        if not is_gone:
            self._known[key] = now
            for dependency in now.dependencies:
                self._dependants[dependency].add(key)

        # Not for the operator's own status writes, each of which would otherwise cause the next.
        is_edited = is_gone or not was or was.spec_hash != now.spec_hash
        if is_edited:
            wake(key)
        if is_edited or (was and was.outcome != now.outcome):
            for dependant in sorted(self._dependants.get(key, ())):
                wake(dependant)
            if sweep := found["metadata"].get("labels", {}).get(SWEEP_LABEL):
                wake(Key(key.namespace, sweep, FineTuneSweep.__name__))


def _snapshot(key: Key, found: Json) -> _Snapshot:
    metadata, spec, status = found["metadata"], found["spec"], found.get("status", {})
    spec_hash = hash(str([metadata.get(part) for part in ("uid", "generation", "annotations", "deletionTimestamp")]))
    if key.kind == SlurmProfile.__name__:
        return _Snapshot(spec_hash, 0, key.name, ())
    if key.kind == FineTuneSweep.__name__:
        return _Snapshot(spec_hash, 0, "", ())
    outcome = [status.get(part) for part in ("state", "reason", "fingerprint", "observedGeneration")]
    outcome += [status.get("progress", {}).get("holdoutLoss"), status.get("work", {}).get("inputs")]
    profile, parent = spec.get("profile", "default"), spec.get("model", {}).get("fromRun")
    teacher = spec.get("distill", {}).get("teacher", {}).get("fromRun")
    runs = [Key(key.namespace, name) for name in {parent, teacher, *spec.get("runs", [])} if name]
    return _Snapshot(spec_hash, hash(str(outcome)), profile, (Key("", profile, SlurmProfile.__name__), *runs))
