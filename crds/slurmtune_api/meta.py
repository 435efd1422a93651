"""The parts of Kubernetes' own types that slurmtune reads and writes."""

from datetime import datetime
from typing import Literal

from slurmtune_api.base import Model
from slurmtune_api.units import KubernetesName


class Metadata(Model):
    name: KubernetesName
    namespace: KubernetesName = "default"
    uid: str = ""
    generation: int = 0
    resource_version: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    finalizers: list[str] = []
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None


class Condition(Model):
    type: str
    """What the condition is about."""
    status: Literal["True", "False"]
    """Whether it holds."""
    reason: str
    """Why, in one word."""
    message: str = ""
    """Why, in a sentence."""
    last_transition_time: datetime
    """When status last changed."""


def condition(kind: str, holds: bool, reason: str, message: str, before: list[Condition], now: datetime) -> Condition:
    """A condition that keeps its transition time for as long as its status stays the same."""
    status: Literal["True", "False"] = "True" if holds else "False"
    since = next((old.last_transition_time for old in before if (old.type, old.status) == (kind, status)), now)
    return Condition(
        type=kind, status=status, reason=reason, message=message, last_transition_time=since.replace(microsecond=0)
    )
