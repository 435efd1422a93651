"""One operator process, woken only as the real one is."""

from math import inf

from slurmtune_operator.event_router import EventRouter
from slurmtune_operator.poller import Followed, Poller
from slurmtune_operator.ports import ConflictError, Key
from slurmtune_operator.slurm.protocol import OutageError
from slurmtune_operator.sweep.reconciler import reconcile_sweep


class Operator:
    def __init__(self, history):
        self._world, self._slurm, self._kubernetes = history.world, history.slurm, history.kubernetes
        self._reconciler = history.reconciler(history.kubernetes, self, history.network, self._world.now)
        self._poller, self._router = Poller(self._slurm, history.kubernetes, self.wake, self._world.now), EventRouter()
        self._passes, self._due = {}, {}
        self._poll, self._next_poll = None, 0
        for subject in history.kubernetes.stored.values():
            self.on_event(Key.of(subject), subject.wire(), False)

    def on_event(self, key, found, is_gone):
        self._router.route(key, found, is_gone, self.wake)

    def kill(self):
        """It is never given another turn."""

    def wake(self, key):
        self._due[key] = 0

    def client(self, connection):
        return self._slurm

    async def seal(self, connection, namespace):
        return "sealed"

    def follow(self, key, connection, job_id, state):
        self._poller.followed.pop(key, None)
        if job_id:
            self._poller.followed[key] = Followed(job_id, state)

    def take_turn(self):
        now = self._world.seconds
        for key in [key for key, due in self._due.items() if due <= now and key not in self._passes]:
            del self._due[key]
            self._passes[key] = self._pass(key)
        if not self._poll and self._next_poll <= now:
            self._poll, self._next_poll = self._poller.poll(), now + 5
        if self._poll:
            try:
                self._poll.send(None)
            except StopIteration:
                self._poll = None
        for key, work in list(self._passes.items()):
            try:
                work.send(None)
            except StopIteration as done:
                del self._passes[key]
                self._due[key] = min(self._due.get(key, inf), inf if done.value is None else now + done.value)
            except (ConflictError, ConnectionError, OutageError):
                del self._passes[key]
                self.wake(key)

    def _pass(self, key):
        if key.kind == "FineTuneSweep":
            return reconcile_sweep(key, self._kubernetes, self._world.now())
        return self._reconciler.reconcile(key)
