"""The device meshes that a run's GPUs and settings allow."""

import math

from slurmtune_api.job_spec import Hardware
from slurmtune_trainer.core.records import ModelShape
from slurmtune_trainer.modeling.mesh import Mesh


def nodes_of(hardware: Hardware) -> int:
    return hardware.nodes or max(math.ceil(hardware.gpus / hardware.per_node), 1)


def gpus_per_node(hardware: Hardware) -> int:
    """Of the run's GPUs, those on its fullest node."""
    return max(math.ceil(hardware.gpus / nodes_of(hardware)), 1)


def meshes(shape: ModelShape, hardware: Hardware) -> list[Mesh]:
    """DDP, then ever more sharded ones. Settings that allow no mesh are for prepare to refuse, and are ignored here."""
    gpus, asked = max(hardware.gpus, 1), hardware.expert_parallel or 1
    ddp = Mesh(replicate=gpus)
    if gpus == 1 or shape.unshardable or hardware.strategy == "ddp":
        return [ddp]
    # A copy takes whole nodes, so that as few of its all-gathers as possible cross the network.
    node = gpus_per_node(hardware) if gpus % nodes_of(hardware) == 0 else gpus
    shards = [count for count in range(node, gpus + 1, node) if count > 1 and gpus % count == 0]
    if asked > 1 and shape.spreadable_experts and math.gcd(gpus, shape.spreadable_experts) % asked == 0:
        return [Mesh(gpus // shard, shard, asked) for shard in shards if shard % asked == 0]
    experts = 1 if hardware.expert_parallel else shape.spreadable_experts or 1
    sharded = [
        Mesh(gpus // shard, shard, spread)
        for shard in shards
        for spread in sorted({1, math.gcd(node, experts), math.gcd(shard, experts)})
    ]
    return sharded if hardware.strategy == "fsdp" else [ddp, *sharded]
