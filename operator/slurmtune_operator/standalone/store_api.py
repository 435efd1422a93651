"""The store, as the reconcilers see Kubernetes."""

from contextlib import suppress

from slurmtune_api.base import API_VERSION, Json, Model
from slurmtune_api.kinds import Stored, read_stored
from slurmtune_api.meta import Resource
from slurmtune_api.profile import SlurmProfile
from slurmtune_api.run import FineTuneRun
from slurmtune_operator.ports import ConflictError, Event, InvalidObjectError, Key, Secret
from slurmtune_operator.slurm.protocol import NotYetError
from slurmtune_operator.standalone.records import DamagedError, StoreError
from slurmtune_operator.standalone.store import Store, with_spec


class StoreApi:
    """A damaged object is absent here, and is never written over."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def get(self, kind: type[Stored], namespace: str, name: str) -> Stored | None:
        with suppress(DamagedError):
            if found := self._store.get(kind, namespace, name):
                return read_stored(kind, found)
        return None

    async def all(self, kind: type[Stored], namespace: str, sweep: str | None = None) -> list[Stored]:
        documents = self._store.all(kind, namespace, sweep)
        for key in self._store.may_recover:  # a sweep would take its run for deleted
            if sweep and key.namespace == namespace and key.name.startswith(sweep):
                raise StoreError(self._store.damaged[key])
        return [read_stored(kind, found) for found in documents]

    async def profile(self, name: str) -> SlurmProfile | None:
        """By any name, so that a manifest that was written for Kubernetes runs as it is."""
        return self._store.profile

    async def secret(self, namespace: str, name: str, key: str) -> Secret:
        if (value := self._store.secret(namespace, name, key)) is None:
            advice = "Export its variable, and run slurmtune submit again."
            raise NotYetError("SecretNotFound", f"The Secret {namespace}/{name} has no key {key}. {advice}")
        return Secret(value, name)

    async def write_status(self, subject: Stored, status: Model) -> Stored:
        found = self._unchanged(subject)
        return read_stored(type(subject), self._store.write(found, found | {"status": status.wire()}))

    async def write_finalizers(self, subject: Stored, finalizers: list[str]) -> Stored:
        found = self._unchanged(subject)
        wanted = found | {"metadata": found["metadata"] | {"finalizers": finalizers}}
        return read_stored(type(subject), self._store.write(found, wanted))

    async def write_run(self, run: FineTuneRun, *, dry_run: bool = False) -> None:
        metadata, found = run.metadata, None
        owners = [owner.wire() for owner in metadata.owner_references]
        own = {"labels": metadata.labels, "annotations": metadata.annotations, "ownerReferences": owners}
        if not metadata.resource_version:
            if problem := self._store.damaged.get(Key.of(run)):
                raise InvalidObjectError(problem)
            named = own | {"name": metadata.name, "namespace": metadata.namespace}
            new = {"apiVersion": API_VERSION, "kind": run.kind, "metadata": named, "spec": run.spec.choices()}
            wanted = self._store.created(new, dry_run=dry_run)
        elif run.unreadable:  # the rest of its spec is a placeholder
            found = self._unchanged(run)
            wanted = with_spec(found, found["spec"] | {"suspend": run.spec.suspend, "budget": run.spec.budget.wire()})
        else:
            wanted = with_spec(found := self._unchanged(run), run.spec.choices())
            wanted["metadata"] |= own
        if not dry_run:
            self._store.write(found, wanted)

    async def delete_run(self, run: FineTuneRun) -> None:
        found = self._unchanged(run)
        self._store.write(found, self._store.marked_deleted(found))

    async def emit_event(self, subject: Resource, event: Event) -> None:
        self._store.add_event(subject, event)

    def _unchanged(self, subject: Resource) -> Json:
        found = self._store.get(type(subject), subject.metadata.namespace, subject.metadata.name)
        if not found or found["metadata"]["resourceVersion"] != subject.metadata.resource_version:
            raise ConflictError
        return found
