"""Stores a status if it has changed, and announces what is new in it."""

import logging
from collections.abc import Callable
from typing import TypeVar

from slurmtune_api.base import Model
from slurmtune_api.kinds import Stored
from slurmtune_operator.ports import Event, Key, Kubernetes

log = logging.getLogger(__name__)
Status = TypeVar("Status", bound=Model)


async def record(
    kubernetes: Kubernetes, subject: Stored, was: Status, status: Status, news: Callable[[Status, Status], list[Event]]
) -> Stored:
    if status.wire() == was.wire():
        return subject
    stored = await kubernetes.write_status(subject, status)
    for event in news(was, status):
        log.info("%s: %s", Key.of(subject), event.message)
        await kubernetes.announce(stored, event)
    return stored
