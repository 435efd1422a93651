"""Runs the operator's reconcilers and its poller until nothing is left to do now."""

import logging
import random
from collections import Counter
from collections.abc import Callable

from slurmtune_api.base import Json, digest
from slurmtune_api.kinds import SHORT_NAMES, Subject, read_stored
from slurmtune_api.sweep import FineTuneSweep
from slurmtune_operator.event_router import EventRouter
from slurmtune_operator.mail.due import is_unsent
from slurmtune_operator.poller import Followed, Poller
from slurmtune_operator.ports import ConflictError, Key, Network
from slurmtune_operator.reconciler import Reconciler
from slurmtune_operator.run.observe import live_job
from slurmtune_operator.slurm.protocol import OutageError
from slurmtune_operator.standalone.ledger import read_ledger
from slurmtune_operator.standalone.memory import LeaseLostError
from slurmtune_operator.standalone.queue_view import QueueView
from slurmtune_operator.standalone.store import Store
from slurmtune_operator.standalone.store_api import StoreApi
from slurmtune_operator.sweep.reconciler import reconcile_sweep

log = logging.getLogger(__name__)
_KINDS = {kind.__name__: kind for kind in SHORT_NAMES.values()}
_MOST_TURNS = 50  # of one object in one pass, so that a fault cannot keep a command from ending


class Listing:
    """All objects as they were at one time."""

    def __init__(self, store: Store, earlier: "Listing | None" = None) -> None:
        self.documents = store.everything()
        self.subjects: dict[Key, Subject] = {}
        for key, found in self.documents.items():
            is_known = earlier and key in earlier.documents and _version(earlier.documents[key]) == _version(found)
            self.subjects[key] = earlier.subjects[key] if earlier and is_known else read_stored(_KINDS[key.kind], found)
        parts = ("uid", "generation", "annotations", "deletionTimestamp")
        edits = [[found["metadata"].get(part) for part in parts] for found in self.documents.values()]
        self.inputs = digest([store.profile.choices(), edits])

    def jobs(self) -> dict[Key, Followed]:
        live = {key: live_job(one.status) for key, one in self.subjects.items() if not isinstance(one, FineTuneSweep)}
        return {key: Followed(job.id, job.state) for key, job in live.items() if job}

    def waiting(self) -> list[Key]:
        """Those that have something to do, even if no job has changed."""
        return [key for key, subject in self.subjects.items() if _is_waiting(subject)]


def _version(document: Json) -> str:
    return str(document["metadata"]["resourceVersion"])


def _is_waiting(subject: Subject) -> bool:
    if isinstance(subject, FineTuneSweep):
        return not subject.is_at_rest
    if job := live_job(subject.status):
        return bool(job.open and job.open.stop_requested_at) or any(map(is_unsent, subject.status.mails or []))
    return not subject.is_at_rest or bool(subject.metadata.finalizers)


class Reconciling:
    def __init__(
        self, store: Store, listing: Listing, queue: QueueView, network: Network, heartbeat: Callable[[], None]
    ) -> None:
        self.listing, self.problems = listing, dict[Key, str]()
        self._store, self._api, self._queue, self._heartbeat = store, StoreApi(store), queue, heartbeat
        self._due: dict[Key, None] = {}
        self._turns: Counter[Key] = Counter()
        self._reconciler = Reconciler(self._api, queue, network, store.clock, self.wake, read_ledger=read_ledger)
        self._router = EventRouter()
        for key, found in listing.documents.items():
            self._router.route(key, found, False, lambda _: None)

    def wake(self, key: Key) -> None:
        self._due[key] = None

    async def poll(self) -> None:
        """Wakes the runs whose jobs have changed or are still held, and some of the others."""
        jobs = list(self.listing.jobs().items())
        poller = Poller(self._queue.client(), self._api, self.wake, self._store.clock, polls_once=True)
        # The poller takes unchanged jobs in turn, and no turn outlasts a pass.
        poller.followed = dict(random.sample(jobs, len(jobs)))
        await poller.poll()
        self.wake_changed()

    def wake_changed(self) -> None:
        for key, job in self.listing.jobs().items():
            if not (seen := self._queue.jobs.get(job.job_id)) or seen.state != job.state or seen.awaits_release:
                self.wake(key)

    async def settle(self) -> None:
        while True:
            self._store.delete_ownerless(list(self.listing.documents.values()))
            # Oldest first, as a namespace's limits admit them, and sweeps after their runs.
            for key in sorted(self._due, key=self._order):
                del self._due[key]
                await self._reconcile(key)
            self._take_in_changes()
            if not self._due:
                return

    def _order(self, key: Key) -> tuple[bool, str, Key]:
        metadata = self.listing.documents.get(key, {}).get("metadata", {})
        return key.kind == FineTuneSweep.__name__, metadata.get("creationTimestamp", ""), key

    async def _reconcile(self, key: Key) -> None:
        self._heartbeat()
        self._turns[key] += 1
        if self._turns[key] > _MOST_TURNS:
            self.problems[key] = "it keeps changing"
            return
        try:
            if key.kind == FineTuneSweep.__name__:
                delay = await reconcile_sweep(key, self._api, self._store.clock())
            else:
                delay = await self._reconciler.reconcile(key)
            self.problems.pop(key, None)
        except ConflictError:
            delay = 0
        except LeaseLostError:
            raise
        except Exception as error:
            is_outage = isinstance(error, OSError | OutageError)
            log.info("%s: %r", key, error, exc_info=not is_outage)
            self.problems[key], delay = str(error) if is_outage else repr(error), None
        if delay == 0:
            self.wake(key)

    def _take_in_changes(self) -> None:
        """In place of the operator's watches."""
        before, self.listing = self.listing, Listing(self._store, self.listing)
        for key, found in self.listing.documents.items():
            if self.listing.subjects[key] is not before.subjects.get(key):
                self._router.route(key, found, False, self.wake)
        gone = before.documents.keys() - self.listing.documents.keys()
        for key in gone:
            self._router.route(key, before.documents[key], True, self.wake)
        for key in self.listing.documents if gone else ():
            if key.kind == FineTuneSweep.__name__:  # it may have waited for that name
                self.wake(key)
