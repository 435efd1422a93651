"""An API server with versions, finalizers, owners, stale reads and lost replies."""

from collections import defaultdict

from simulation.world import Turn
from slurmtune_api.base import without_nulls
from slurmtune_api.kinds import read_stored
from slurmtune_api.sweep import SWEEP_LABEL
from slurmtune_operator.ports import ConflictError, Key, Secret
from support.objects import a_profile


class ModelKubernetes:
    def __init__(self, world, on_change):
        self._world, self._on_change = world, on_change
        self.stored_profile = a_profile()
        self._writes = 0
        self._earlier = defaultdict(list)
        self._written = {}  # specs as users wrote them, which may be unreadable
        self.stored = {}
        self.served_stale = set()

    def create(self, subject):
        self._change(subject, {}, uid=f"{self._writes:08d}", generation=1)
        # The garbage collector also takes what is created after its owner has gone.
        uids = {other.metadata.uid for other in self.stored.values()}
        if any(owner.uid not in uids for owner in subject.metadata.owner_references):
            self.delete(Key.of(subject))

    def edit(self, key, annotations=None, **changes):
        subject = self.stored[key]
        spec = self._written[subject.metadata.uid] if subject.unreadable else subject.spec.wire()
        spec = self._written[subject.metadata.uid] = without_nulls(spec | changes)
        subject = read_stored(type(subject), subject.wire() | {"spec": spec})
        kept = {name: value for name, value in subject.metadata.annotations.items() if not name.endswith("/rerun")}
        generation = subject.metadata.generation + 1
        self._change(subject, {}, generation=generation, annotations=kept | (annotations or {}))

    def delete(self, key):
        subject = self._change(self.stored[key], {}, deletion_timestamp=self._world.now())
        for other in list(self.stored.values()):
            if subject.metadata.uid in [owner.uid for owner in other.metadata.owner_references]:
                self.delete(Key.of(other))

    def _change(self, subject, parts, **metadata):
        self._writes += 1
        metadata = subject.metadata.model_copy(update=metadata | {"resource_version": str(self._writes)})
        key, subject = Key.of(subject), subject.model_copy(update=parts | {"metadata": metadata})
        self._earlier[key] = [*self._earlier[key][-2:], subject]
        self.stored[key] = subject
        if is_gone := bool(metadata.deletion_timestamp and not metadata.finalizers):
            del self.stored[key]
        self._on_change(subject, is_gone)
        return subject

    async def get(self, kind, namespace, name):
        await Turn()
        key = Key(namespace, name, kind.__name__)
        if self._earlier[key] and kind.__name__ != "FineTuneSweep" and self._world.mishap(0.05):
            self.served_stale.add(key)
            return self._world.random.choice(self._earlier[key])
        return self.stored.get(key)

    async def all(self, kind, namespace, sweep):
        await Turn()
        return [found for found in self.stored.values() if found.metadata.labels.get(SWEEP_LABEL) == sweep]

    async def profile(self, name):
        return self.stored_profile

    async def secret(self, namespace, name, key):
        return Secret(b"key", "uid")

    async def write_status(self, subject, status):
        return await self._write(subject, lambda stored: self._change(stored, {"status": status}))

    async def write_finalizers(self, subject, finalizers):
        return await self._write(subject, lambda stored: self._change(stored, {}, finalizers=finalizers))

    async def write_run(self, run, dry_run=False):
        def write(stored):
            if not stored:
                return self.create(run)
            if run.unreadable:
                return self.edit(
                    Key.of(run), run.metadata.annotations, suspend=run.spec.suspend, budget=run.spec.budget.wire()
                )
            generation = stored.metadata.generation + (run.spec.choices() != stored.spec.choices())
            return self._change(run.model_copy(update={"status": stored.status}), {}, generation=generation)

        if not dry_run:
            await self._write(run, write)

    async def delete_run(self, run):
        await self._write(run, lambda _: self.delete(Key.of(run)))

    async def _write(self, subject, effect):
        await Turn()
        if self._world.mishap(0.02):
            raise ConnectionError("the request was lost")
        stored = self.stored.get(Key.of(subject))
        if (stored.metadata.resource_version if stored else "") != subject.metadata.resource_version:
            raise ConflictError
        result = effect(stored)
        await Turn()
        if self._world.mishap(0.02):
            raise ConnectionError("the reply was lost")
        return result

    async def emit_event(self, subject, event):
        pass
