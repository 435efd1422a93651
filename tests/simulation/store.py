"""The real store on files, in the place of the API server, with the same lost replies and stale reads."""

import os
import tempfile
from collections import defaultdict

from simulation.world import Turn
from slurmtune_api.base import without_nulls
from slurmtune_api.kinds import KINDS, read_stored
from slurmtune_api.meta import RERUN_ANNOTATION
from slurmtune_operator.ports import InvalidObjectError, Key
from slurmtune_operator.standalone.records import Records
from slurmtune_operator.standalone.store import Store, with_spec
from slurmtune_operator.standalone.store_api import StoreApi
from support.objects import a_standalone_profile

_KINDS = {kind.plural(): kind for kind in KINDS.values()}


class WatchedRecords(Records):
    def __init__(self, folder, on_write):
        super().__init__(folder)
        self._on_write, self.is_killed = on_write, False

    def write(self, name, content, replaces):
        if self.is_killed:  # Python runs the `finally` of a coroutine that is dropped, and kill -9 does not
            return replaces
        version = super().write(name, content, replaces)
        self._on_write(name)
        return version

    def delete(self, name, version):
        super().delete(name, version)
        self._on_write(name)


class StoredKubernetes:
    def __init__(self, world, on_change):
        self._world, self._on_change = world, on_change
        self._folder = tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)
        self.stored_profile = a_standalone_profile(self._folder.name)
        self.stored, self.served_stale, self._earlier = {}, set(), defaultdict(list)
        self._uids = (f"{number:08d}" for number in range(10**8))
        self.user = self.open()
        self.user.put_secret("default", "endpoint", "key", b"key")
        self._api = StoreApi(self.open())

    def open(self):
        """As one more process would."""
        store = Store(self.stored_profile, self._world.now)
        store.records, store.new_uid = WatchedRecords(store.records.folder, self._written), lambda: next(self._uids)
        return store

    def _written(self, record):
        plural, *place = record.split("/")
        if kind := _KINDS.get(plural):
            key = Key(*place, kind.__name__)
            if found := self.user.get(kind, *place):
                subject = self.stored[key] = read_stored(kind, found)
                self._earlier[key] = [*self._earlier[key][-2:], subject]
                self._on_change(subject, False)
            else:
                self._on_change(self.stored.pop(key), True)

    def create(self, subject):
        self.user.apply(
            {"kind": subject.kind, "metadata": {"name": subject.metadata.name}, "spec": subject.spec.choices()}
        )

    def edit(self, key, annotations=None, **changes):
        place = KINDS[key.kind], key.namespace, key.name
        found = self.user.get(*place)
        spec = without_nulls(found["spec"] | changes)
        try:
            self.user.replace_spec(*place, spec)
        except InvalidObjectError:  # as another release might have stored it
            self.user.write(found, with_spec(found, spec))
        self.user.patch(*place, {"metadata": {"annotations": {RERUN_ANNOTATION: None} | (annotations or {})}})

    def delete(self, key):
        self.user.delete(KINDS[key.kind], key.namespace, key.name)

    async def get(self, kind, namespace, name):
        await Turn()
        key = Key(namespace, name, kind.__name__)
        if self._earlier[key] and kind.__name__ != "FineTuneSweep" and self._world.mishap(0.05):
            self.served_stale.add(key)
            return self._world.random.choice(self._earlier[key])
        return await self._api.get(kind, namespace, name)

    def __getattr__(self, name):
        async def call(*arguments, **options):
            may_be_lost = name.startswith(("write", "delete")) and not options
            await Turn()
            if may_be_lost and self._world.mishap(0.02):
                raise ConnectionError("the request was lost")
            result = await getattr(self._api, name)(*arguments, **options)
            if name == "write_run":  # a pass does this
                self.user.delete_ownerless(list(self.user.everything().values()))
            await Turn()
            if may_be_lost and self._world.mishap(0.02):
                raise ConnectionError("the reply was lost")
            return result

        return call
