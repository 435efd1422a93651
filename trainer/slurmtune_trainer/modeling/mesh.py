"""The device mesh: how a job's ranks share the model, and which rank this process is."""

import os
from typing import NamedTuple


class Mesh(NamedTuple):
    replicate: int = 1
    """How many copies of the model there are. Each trains on its own part of a batch (DDP)."""
    shard: int = 1
    """How many ranks share one copy (FSDP). They are neighbours, so a copy as large as a node stays in that node."""
    experts: int = 1
    """Over how many of those ranks a mixture's experts are spread, with tokens sent to them. It divides `shard`."""

    @property
    def world_size(self) -> int:
        return self.replicate * self.shard

    @property
    def is_sharded(self) -> bool:
        return self.shard > 1


class RankInfo(NamedTuple):
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    nodes: int = 1

    @classmethod
    def from_slurm(cls) -> "RankInfo":
        names = ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", "SLURM_NNODES")
        return cls(*(int(os.environ[name]) for name in names))
