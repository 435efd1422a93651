"""An API server that holds one run, with versions, finalizers, stale reads and lost replies."""

from simulation.world import Turn
from slurmtune_api.run import RunSpec
from slurmtune_operator.ports import ConflictError
from support.objects import a_profile, a_run


class ModelKubernetes:
    def __init__(self, world):
        self._world = world
        self._profile = a_profile()
        self._writes = 0
        self._earlier = []
        self.stored = None
        self.served_stale = False

    def create(self, **spec):
        run = a_run(**spec)
        run.metadata.uid = f"{self._writes:08d}"
        self._store(run)

    def edit(self, annotations=None, **changes):
        run = self.stored
        spec = RunSpec.model_validate(run.spec.wire() | changes)
        self._change(run, {"spec": spec}, generation=run.metadata.generation + 1, annotations=annotations or {})

    def delete(self):
        self._change(self.stored, {}, deletion_timestamp=self._world.now())

    def _change(self, run, parts, **metadata):
        return self._store(run.model_copy(update=parts | {"metadata": run.metadata.model_copy(update=metadata)}))

    def _store(self, run):
        self._writes += 1
        run.metadata.resource_version = str(self._writes)
        self._earlier = [*self._earlier[-2:], run]
        self.stored = None if run.metadata.deletion_timestamp and not run.metadata.finalizers else run
        return run

    async def run(self, key):
        await Turn()
        if self._world.mishap(0.05):
            self.served_stale = True
            return self._world.random.choice(self._earlier)
        return self.stored

    async def profile(self, name):
        return self._profile

    async def write_status(self, run, status):
        return await self._write(run, {"status": status})

    async def write_finalizers(self, run, finalizers):
        return await self._write(run, {}, finalizers=finalizers)

    async def _write(self, run, parts, **metadata):
        await Turn()
        if self._world.mishap(0.02):
            raise ConnectionError("the request was lost")
        if not self.stored or self.stored.metadata.resource_version != run.metadata.resource_version:
            raise ConflictError
        stored = self._change(self.stored, parts, **metadata)
        await Turn()
        if self._world.mishap(0.02):
            raise ConnectionError("the reply was lost")
        return stored

    async def announce(self, run, event):
        pass
