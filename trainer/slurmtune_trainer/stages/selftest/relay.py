"""Lets rank 0 use the other ranks' workers, through the job's rendezvous store. Only JSON crosses it."""

import time
from collections.abc import Callable

from torch.distributed import Store  # type: ignore[attr-defined]

from slurmtune_trainer.stages.selftest.messages import Reply, Request
from slurmtune_trainer.stages.selftest.workers import POLL_SECONDS, LocalWorker

_KILL, _LEAVE, _HEARTBEAT = "kill", "leave", "heartbeat"


class _Queue:
    """One writer and one reader. Reading never blocks, so that heartbeats go on."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name, self._count = store, name, 0

    def put(self, text: str) -> None:
        self._store.set(f"{self._name}/{self._count}", text)
        self._count += 1

    def get(self) -> str | None:
        if not self._store.check([key := f"{self._name}/{self._count}"]):
            return None
        self._count += 1
        return self._store.get(key).decode()


class RemoteWorker:
    """Rank 0's end. If another rank's task dies, srun ends this one too, so no wait here is for ever."""

    def __init__(self, store: Store, rank: int) -> None:
        self._requests, self._replies, self._tails = _queues(store, rank)

    def send(self, request: Request) -> None:
        self._requests.put(request.model_dump_json())

    def receive(self) -> Reply | bool:
        is_alive = False
        while (text := self._replies.get()) == _HEARTBEAT:
            is_alive = True
        return Reply.model_validate_json(text) if text else is_alive

    def kill(self) -> str:
        self._requests.put(_KILL)
        while (tail := self._tails.get()) is None:
            time.sleep(POLL_SECONDS)
        while self._replies.get():  # what the dead worker had still said
            pass
        return tail

    def dismiss(self) -> None:
        self._requests.put(_LEAVE)


def follow(store: Store, rank: int, worker: LocalWorker, heartbeat: Callable[[], None]) -> None:
    """The other end, until rank 0 dismisses it."""
    requests, replies, tails = _queues(store, rank)
    while (text := requests.get()) != _LEAVE:
        if text == _KILL:
            tails.put(worker.kill())
        elif text:
            worker.send(Request.model_validate_json(text))
        if found := worker.receive():
            replies.put(found.model_dump_json() if isinstance(found, Reply) else _HEARTBEAT)
            heartbeat()  # never while idle, or the launcher would miss that rank 0 hangs
        time.sleep(POLL_SECONDS)


def _queues(store: Store, rank: int) -> list[_Queue]:
    return [_Queue(store, f"{name}/{rank}") for name in ("requests", "replies", "tails")]
