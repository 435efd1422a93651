"""kopf's part: it watches runs and profiles, and only ever puts their keys in the work queue."""

import asyncio
import itertools
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

import kopf

from slurmtune_api.base import GROUP, VERSION
from slurmtune_operator.kube import PROFILES, RUNS
from slurmtune_operator.metrics.fleet import Fleet
from slurmtune_operator.ports import RunKey

# The server ends each watch after a minute, so one that is open for longer has gone silent.
_WATCH_SECONDS = 60


def settings() -> kopf.OperatorSettings:
    chosen = kopf.OperatorSettings()
    chosen.posting.enabled = False
    chosen.scanning.disabled = True
    chosen.watching.server_timeout = _WATCH_SECONDS
    chosen.watching.client_timeout = _WATCH_SECONDS + 10
    chosen.watching.connect_timeout = 10
    chosen.networking.request_timeout = 30
    chosen.networking.error_backoffs = itertools.repeat(2)  # outlast any outage of the API server
    return chosen


def registry(
    wake: Callable[[RunKey | str], None],
    fleet: Fleet,
    background: Callable[[], Coroutine[Any, Any, None]],
    stop: asyncio.Event,
) -> kopf.OperatorRegistry:
    """`background` runs for as long as kopf does. If it ends, so does kopf."""
    handlers = kopf.OperatorRegistry()
    tasks: list[asyncio.Task[None]] = []

    @kopf.on.login(registry=handlers)
    def login(**context: Any) -> kopf.ConnectionInfo | None:
        found = kopf.login_via_client(**context)
        # kopf never reuses credentials that met a 401. A date makes them new, as one 401 may be the server's slip.
        return found and replace(found, expiration=datetime.now(UTC) + timedelta(days=3650))

    @kopf.on.startup(registry=handlers)
    async def start(**_: Any) -> None:
        tasks.append(asyncio.create_task(background()))
        tasks[0].add_done_callback(lambda _: stop.set())

    @kopf.on.cleanup(registry=handlers, errors=kopf.ErrorsMode.PERMANENT)
    async def finish(**_: Any) -> None:
        tasks[0].cancel()
        with suppress(asyncio.CancelledError):
            await tasks[0]

    @kopf.index(GROUP, VERSION, RUNS, id="runs_by_profile", registry=handlers)
    async def runs_by_profile(namespace: str | None, name: str, spec: kopf.Spec, **_: Any) -> dict[str, RunKey]:
        return {spec.get("profile", "default"): RunKey(str(namespace), name)}

    @kopf.index(GROUP, VERSION, RUNS, id="runs_by_parent", registry=handlers)
    async def runs_by_parent(namespace: str | None, name: str, spec: kopf.Spec, **_: Any) -> dict[RunKey, RunKey]:
        parent = spec["model"].get("fromRun")
        return {RunKey(str(namespace), parent): RunKey(str(namespace), name)} if parent else {}

    @kopf.on.event(GROUP, VERSION, RUNS, registry=handlers)
    async def on_run(namespace: str | None, name: str, event: kopf.RawEvent, memo: Any, **indexes: Any) -> None:
        key = RunKey(str(namespace), name)
        fleet.saw_run(key, _status_of(event))
        if _is_news(event, memo):
            wake(key)
        if _is_news_to_children(event, memo):
            for child in indexes["runs_by_parent"].get(key, []):
                wake(child)

    @kopf.on.event(GROUP, VERSION, PROFILES, registry=handlers)
    async def on_profile(name: str, event: kopf.RawEvent, memo: Any, **indexes: Any) -> None:
        fleet.saw_profile(name, _status_of(event))
        if _is_news(event, memo):
            for key in [name, *indexes["runs_by_profile"].get(name, [])]:
                wake(key)

    return handlers


def _status_of(event: kopf.RawEvent) -> Mapping[str, Any] | None:
    return None if event["type"] == "DELETED" else event["object"].get("status", {})


def _is_news(event: kopf.RawEvent, memo: Any) -> bool:
    """Not for the operator's own status writes, each of which would otherwise cause the next."""
    metadata = event["object"]["metadata"]
    intent = hash(str([metadata.get(part) for part in ("generation", "annotations", "deletionTimestamp")]))
    known, memo["intent"] = memo.get("intent"), intent
    return bool(intent != known or event["type"] == "DELETED")


def _is_news_to_children(event: kopf.RawEvent, memo: Any) -> bool:
    status = event["object"].get("status", {})
    outcome = [status.get(part) for part in ("state", "fingerprint", "observedGeneration")]
    known, memo["outcome"] = memo.get("outcome"), outcome
    return bool(outcome != known or event["type"] == "DELETED")
