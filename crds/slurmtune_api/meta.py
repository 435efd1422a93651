"""The parts of Kubernetes' own types that slurmtune reads and writes."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import PrivateAttr

from slurmtune_api.base import API_VERSION, GROUP, Model, matching
from slurmtune_api.units import KubernetesName

RERUN_ANNOTATION = f"{GROUP}/rerun"


class Owner(Model):
    kind: str
    name: str
    uid: str


class Metadata(Model):
    name: KubernetesName
    namespace: KubernetesName = "default"
    uid: str = ""
    generation: int = 0
    resource_version: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    finalizers: list[str] = []
    owner_references: list[Owner] = []
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None


class Resource(Model):
    api_version: Annotated[str, matching(API_VERSION, f"must be {API_VERSION}")] = API_VERSION
    kind: str
    metadata: Metadata
    _unreadable: str | None = PrivateAttr(None)

    @property
    def unreadable(self) -> str | None:
        """Why the stored spec is not valid, if it is not. `spec` is then a placeholder: see `kinds.read_stored`."""
        return self._unreadable

    @classmethod
    def plural(cls) -> str:
        return f"{cls.__name__.lower()}s"

    def rerun_or(self, last: str) -> str:
        """The rerun annotation, or `last`: removing it, as a GitOps tool may, triggers no rerun."""
        return self.metadata.annotations.get(RERUN_ANNOTATION, last)

    def has_seen(self, generation: int, rerun: str) -> bool:
        """Whether a status with this observedGeneration and rerun value reflects the last edit and rerun request."""
        return generation == self.metadata.generation and (bool(self.unreadable) or rerun == self.rerun_or(rerun))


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
