"""The process group: NCCL between GPUs, gloo between CPUs, and nothing at all for one rank."""

import os
import socket
import time
from datetime import timedelta
from typing import TypeVar

import torch
from torch import distributed

from slurmtune_api.exits import Exit
from slurmtune_trainer.errors import StageError, first_line
from slurmtune_trainer.job import Job
from slurmtune_trainer.launcher.allocation import hosts_rendezvous

_MEETING_SECONDS = 300
Value = TypeVar("Value")


class Ranks:
    def __init__(self, job: Job, device: torch.device) -> None:
        self._job = job
        self.device = device
        self.rank, self.count = job.seat.rank, job.seat.ranks
        self.is_first = self.rank == 0
        self.waited_seconds = 0.0
        """Spent in sums over ranks, most of which is waiting for the slowest."""
        self._have_met = False
        if self.count > 1:
            self.meet()

    def meet(self) -> None:
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        loopback_only = self._job.seat.nodes == 1 or os.getenv("GLOO_SOCKET_IFNAME") == "lo"
        is_host = hosts_rendezvous(self._job.seat.local_rank)
        listener = socket.create_server(("127.0.0.1", port)).detach() if is_host and loopback_only else None
        hang_seconds = self._job.order.hang_timeout_seconds
        try:
            store = distributed.TCPStore(  # type: ignore[attr-defined]
                "127.0.0.1" if loopback_only else host,
                port,
                self.count,
                is_master=is_host,
                timeout=timedelta(seconds=min(_MEETING_SECONDS, hang_seconds / 2)),
                master_listen_fd=listener,
            )
        except distributed.DistError as error:
            raise StageError(
                Exit.CRASHED,
                f"The {self.count} ranks did not meet at {host}:{port} ({first_line(error)}). "
                "Check that the nodes can resolve and reach each other by name.",
                reason="RendezvousFailed",
            ) from error
        os.environ["LOCAL_RANK"] = str(self._job.seat.local_rank)  # where Transformers puts a sharded model
        distributed.init_process_group(
            "nccl" if self.device.type == "cuda" else "gloo",
            store=store,
            rank=self.rank,
            world_size=self.count,
            # The launcher's watchdog comes first, since it knows which rank hangs.
            timeout=timedelta(seconds=2 * hang_seconds),
        )
        self._have_met = True
        present = self.total(1)
        assert present == self._job.order.ranks, f"{present} of {self._job.order.ranks} ranks answered"

    def sum_in_place(self, tensor: torch.Tensor) -> None:
        if self._have_met:
            began = self._settled()
            self._job.beat(waiting=True)
            distributed.all_reduce(tensor)
            self.waited_seconds += self._settled() - began
            self._job.beat()

    def _settled(self) -> float:
        """The time at which the GPU has done all that was queued."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.monotonic()

    def gathered(self, value: Value) -> list[Value]:
        """Each rank's value, in the order of the ranks."""
        values = [value] * self.count
        if self._have_met:
            self._job.beat(waiting=True)
            distributed.all_gather_object(values, value)
            self._job.beat()
        return values

    def anyone(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank raised it."""
        tensor = torch.tensor(flags, dtype=torch.int32, device=self.device)
        self.sum_in_place(tensor)
        return [count > 0 for count in tensor.tolist()]

    def total(self, value: int) -> int:
        """Also a barrier."""
        tensor = torch.tensor(int(value), device=self.device)
        self.sum_in_place(tensor)
        return int(tensor)
