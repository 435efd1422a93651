"""The self-test's cases, the most valuable first. They cover each method, model and layout, not every mix."""

import math
from typing import Literal, NamedTuple

from slurmtune_api.recipe import Method
from slurmtune_trainer.core.records import ModelShape
from slurmtune_trainer.modeling.mesh import Mesh

Family = Literal["dense", "mixture", "hybrid", "gpt-oss"]
Kernels = Literal["planned", "plain", "compiled"]


class NotPossibleError(Exception):
    """These GPUs or packages do not allow a case."""


class Case(NamedTuple):
    family: Family
    method: Method
    what: Literal["ddp", "fsdp", "hsdp", "ep", "hsdp+ep", "optimizations"] = "ddp"
    """The layout to train in, or that each optimization is compared with the plain path."""
    checkpointing: Literal["whole", "selective"] | None = None
    kernels: Kernels = "planned"
    resumed: bool = False

    @property
    def name(self) -> str:
        words = [self.family, self.method, self.what, self.checkpointing and f"{self.checkpointing}-checkpointing"]
        words += [self.kernels if self.kernels != "planned" else None, "resumed" if self.resumed else None]
        return " ".join(filter(None, words))

    @property
    def reference(self) -> "Case":
        """The case that is scored, and that the others of its model and method are compared with."""
        return Case(self.family, self.method)

    def mesh(self, ranks: int, nodes: int, shape: ModelShape) -> Mesh:
        if self.what in ("ddp", "optimizations"):
            return Mesh(replicate=ranks)
        if shape.unshardable:
            raise NotPossibleError(shape.unshardable)
        shard = ranks
        if self.what in ("hsdp", "hsdp+ep"):
            if ranks < 4 or ranks % 2:
                raise NotPossibleError("needs 4 or more GPUs, an even number")
            shard = ranks // (nodes if 1 < nodes < ranks and ranks % nodes == 0 else 2)
        if shard < 2:
            raise NotPossibleError("needs 2 or more GPUs")
        if self.what in ("fsdp", "hsdp"):
            return Mesh(ranks // shard, shard)
        if not shape.spreadable_experts:
            raise NotPossibleError("the plan would not spread these experts")
        if (experts := math.gcd(shard, shape.spreadable_experts)) < 2:
            raise NotPossibleError(f"{shape.spreadable_experts} experts do not divide over {shard} GPUs")
        return Mesh(ranks // shard, shard, experts)


CASES = (
    Case("dense", "lora"),
    Case("dense", "lora", "optimizations"),
    Case("dense", "lora", resumed=True),
    Case("dense", "full"),
    Case("dense", "full", "fsdp", resumed=True),
    Case("mixture", "lora"),
    Case("mixture", "lora", "optimizations"),
    Case("mixture", "lora", "ep", resumed=True),
    Case("hybrid", "lora"),
    Case("hybrid", "lora", "optimizations"),
    Case("dense", "qlora"),
    Case("dense", "full", "hsdp", "selective", resumed=True),
    Case("dense", "lora", checkpointing="whole"),
    Case("dense", "lora", "optimizations", kernels="compiled"),
    Case("dense", "lora", kernels="compiled"),
    Case("dense", "lora", kernels="plain"),
    Case("mixture", "qlora"),
    Case("mixture", "full"),
    Case("mixture", "full", "hsdp+ep", "whole", resumed=True),
    Case("hybrid", "lora", checkpointing="selective", resumed=True),
    Case("hybrid", "full"),
    Case("hybrid", "full", "fsdp", "whole", resumed=True),
    Case("dense", "full", "optimizations"),
    Case("gpt-oss", "full", "optimizations"),
    Case("dense", "full", resumed=True),
    Case("mixture", "lora", "fsdp", "selective"),
    Case("mixture", "qlora", checkpointing="whole", resumed=True),
    Case("hybrid", "qlora"),
    Case("dense", "full", "fsdp", "selective", "compiled"),
    Case("hybrid", "lora", kernels="compiled"),
    Case("mixture", "lora", kernels="compiled"),
)
