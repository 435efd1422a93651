"""kopf's part: it watches every kind, and only ever puts keys in the work queue."""

import asyncio
import itertools
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

import kopf

from slurmtune_api.base import GROUP, VERSION
from slurmtune_api.kinds import KINDS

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
    on_event: Callable[[str, Any, bool], None], background: Callable[[], Coroutine[Any, Any, None]], stop: asyncio.Event
) -> kopf.OperatorRegistry:
    """`on_event` gets a kind, an object and whether it is gone. `background` runs as long as kopf, and ends it."""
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

    async def forward(event: kopf.RawEvent, param: Any = None, **_: Any) -> None:
        on_event(param, event["object"], event["type"] == "DELETED")

    for name, kind in KINDS.items():
        kopf.on.event(GROUP, VERSION, kind.plural(), id=name, param=name, registry=handlers)(forward)
    return handlers
