"""The process group: NCCL between GPUs, gloo between CPUs, and nothing at all for one rank."""

import os
import socket
import time
from datetime import timedelta
from ipaddress import ip_address
from typing import TypeVar

import torch
from torch import distributed

from slurmtune_api.exits import Exit
from slurmtune_trainer.core.errors import StageError, first_line
from slurmtune_trainer.launcher.allocation import hosts_rendezvous
from slurmtune_trainer.modeling.mesh import RankInfo
from slurmtune_trainer.runtime.reporter import Reporter

_RENDEZVOUS_SECONDS = 300
Value = TypeVar("Value")


class ProcessGroup:
    def __init__(self, rank_info: RankInfo, device: torch.device, reporter: Reporter, hang_seconds: int) -> None:
        self.rank_info, self._heartbeat, self._hang_seconds = rank_info, reporter.heartbeat, hang_seconds
        self.device = device
        self.rank, self.world_size = rank_info.rank, rank_info.world_size
        self.is_main = self.rank == 0
        self.waited_seconds = 0.0
        """Spent in all-reduces, most of which is waiting for the slowest."""
        self.host_group: distributed.ProcessGroup | None = None
        """For Python objects, such as a checkpoint's plan. NCCL would take GPU memory that torch's pool may hold."""
        self._is_initialized = False
        if self.world_size > 1:
            self.init_process_group()

    def init_process_group(self) -> None:
        store = rendezvous(self.rank_info, min(_RENDEZVOUS_SECONDS, self._hang_seconds / 2))
        os.environ["LOCAL_RANK"] = str(self.rank_info.local_rank)  # where Transformers puts a sharded model
        distributed.init_process_group(
            "nccl" if self.device.type == "cuda" else "gloo",
            store=store,
            rank=self.rank,
            world_size=self.world_size,
            # The launcher's watchdog must time out first, since it knows which rank hangs.
            timeout=timedelta(seconds=2 * self._hang_seconds),
        )
        self._is_initialized = True
        if _is_on_loopback(self.rank_info):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        if not self.any_rank(not _gloo_is_reachable()):
            self.host_group = distributed.new_group(backend="gloo", timeout=timedelta(seconds=2 * self._hang_seconds))

    def all_reduce(self, tensor: torch.Tensor) -> None:
        if self._is_initialized:
            began = self._synchronized_time()
            self._heartbeat(waiting=True)
            distributed.all_reduce(tensor)
            self.waited_seconds += self._synchronized_time() - began
            self._heartbeat()

    def _synchronized_time(self) -> float:
        """The time at which the GPU has done all that was queued."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.monotonic()

    def all_gather(self, value: Value) -> list[Value]:
        """Each rank's value, in the order of the ranks."""
        values = [value] * self.world_size
        if self._is_initialized:
            self._heartbeat(waiting=True)
            distributed.all_gather_object(values, value, self.host_group)
            self._heartbeat()
        return values

    def any_rank(self, flag: bool) -> bool:
        return self.any_rank_each(flag)[0]

    def any_rank_each(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank raised it, in one all-reduce."""
        tensor = torch.tensor(flags, dtype=torch.int32, device=self.device)
        self.all_reduce(tensor)
        return [count > 0 for count in tensor.tolist()]

    def barrier(self) -> None:
        self.any_rank(False)


def rendezvous(rank_info: RankInfo, seconds: float) -> distributed.TCPStore:  # type: ignore[name-defined]
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    loopback_only = _is_on_loopback(rank_info)
    is_host = hosts_rendezvous(rank_info.local_rank)
    listener = socket.create_server(("127.0.0.1", port)).detach() if is_host and loopback_only else None
    try:
        return distributed.TCPStore(  # type: ignore[attr-defined]
            "127.0.0.1" if loopback_only else host,
            port,
            rank_info.world_size,
            is_master=is_host,
            timeout=timedelta(seconds=seconds),
            master_listen_fd=listener,
        )
    except distributed.DistError as error:
        raise StageError(
            Exit.CRASHED,
            f"The {rank_info.world_size} ranks did not meet at {host}:{port} ({first_line(error)}). "
            "Check that the nodes can resolve and reach each other by name.",
            reason="RendezvousFailed",
        ) from error


def _is_on_loopback(rank_info: RankInfo) -> bool:
    return rank_info.nodes == 1 or os.getenv("GLOO_SOCKET_IFNAME") == "lo"


def _gloo_is_reachable() -> bool:
    """Unless told an interface, gloo listens on its host name's address, which /etc/hosts may make a loopback."""
    try:
        return (
            "GLOO_SOCKET_IFNAME" in os.environ or not ip_address(socket.gethostbyname(socket.gethostname())).is_loopback
        )
    except OSError:
        return False
