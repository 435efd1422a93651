"""A rough model of a step's time, good enough to rank layouts. No GPU has checked it. docs/training.md states it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from slurmtune_api.job_spec import Hardware
from slurmtune_trainer.core.records import PlanInputs
from slurmtune_trainer.planning.meshes import gpus_per_node
from slurmtune_trainer.tasks.base import task_for

if TYPE_CHECKING:
    from slurmtune_trainer.planning.memory import Layout


class Gpu(NamedTuple):
    teraflops: int
    """Dense bf16."""
    memory_gb_per_second: int
    link_gb_per_second: int
    """What a collective reaches between the GPUs of a node: two thirds of NVLink's or PCIe's rate."""


# By the first name that gpus.type holds. A kind that is not listed counts as an H100.
_GPUS = {
    "B300": Gpu(2250, 8000, 600),
    "B200": Gpu(2250, 8000, 600),
    "H200": Gpu(989, 4800, 300),
    "H100": Gpu(989, 3350, 300),
    "A100": Gpu(312, 2000, 200),
    "L40S": Gpu(362, 864, 20),
    "L40": Gpu(181, 864, 20),
    "L4": Gpu(121, 300, 20),
    "A10": Gpu(125, 600, 20),
    "4090": Gpu(165, 1008, 20),
}
_NETWORK_BYTES_PER_SECOND = 12.5e9  # for each GPU of a node. 100 Gb/s is cautious: the best networks have 400
_COMPUTE_EFFICIENCY = 0.55  # of the peak, over a layer's matrix products and all that lies between them
_HOST_SECONDS_PER_LAYER_PASS = 1.2e-3  # to launch a layer's kernels, forward or backward
_UNHIDDEN_SHARE = 0.2  # of FSDP's transfers, which run beside the computation and slow it
_LOCKSTEP = 1.05  # under FSDP every layer waits for the slowest rank
_BUSIEST_EXPERTS = 1.2  # under expert parallelism, the tokens of the busiest rank over the mean
_SELECTIVE_SHARE = 0.3  # of a forward pass, which selective checkpointing repeats


class StepTime(NamedTuple):
    """Seconds, on one GPU."""

    compute: float
    """With recomputation and the optimizer."""
    waiting_for_host: float
    communication: float
    """What the computation does not hide."""

    @property
    def total(self) -> float:
        return self.compute + self.waiting_for_host + self.communication


def gpu_of(name: str | None) -> Gpu:
    return next((gpu for kind, gpu in _GPUS.items() if kind in (name or "").upper()), _GPUS["H100"])


def tokens_per_row(inputs: PlanInputs) -> float:
    summary = inputs.sizes.summary
    return summary.tokens / (summary.train_rows or summary.holdout_rows)


def forward_flops_per_token(inputs: PlanInputs) -> float:
    shape, length = inputs.shape, tokens_per_row(inputs) / task_for(inputs.recipe).sequences_per_sample
    return 2 * shape.active + 2 * shape.layers * shape.queries * length


def passes(inputs: PlanInputs, layout: Layout) -> float:
    """In forward passes: the backward pass costs one for activations, and one more for trained weights."""
    recomputed = layout.checkpointed_share * (_SELECTIVE_SHARE if layout.selective else 1)
    return 2 + (inputs.recipe.tuning == "full") + recomputed


def step_time(inputs: PlanInputs, hardware: Hardware, layout: Layout) -> StepTime:
    shape, mesh, gpu, is_full = inputs.shape, layout.mesh, gpu_of(hardware.type), inputs.recipe.tuning == "full"
    rows, row_tokens = math.ceil(inputs.recipe.training.batch_size / mesh.world_size), tokens_per_row(inputs)
    micro_batches = math.ceil(rows / max(layout.token_budget // row_tokens, 1))
    tokens, work = rows * row_tokens, passes(inputs, layout)

    # However few its tokens, a micro-batch reads all weights in each pass, and adds to every gradient.
    local_weights = shape.parameters - shape.expert_parameters * (1 - 1 / mesh.experts)
    trained = shape.trainable / (mesh.shard if is_full else 1)
    traffic = micro_batches * (2 * work * local_weights + 18 * trained) + 36 * trained  # the last for the optimizer
    flops = work * forward_flops_per_token(inputs) * tokens
    if mesh.experts > 1:
        flops += work * 2 * shape.active_expert_parameters * tokens * (_BUSIEST_EXPERTS - 1)
    compute = flops / (gpu.teraflops * 1e12 * _COMPUTE_EFFICIENCY) + traffic / (gpu.memory_gb_per_second * 1e9)
    host = micro_batches * shape.layers * (2 + layout.checkpointed_share) * _HOST_SECONDS_PER_LAYER_PASS
    busy = max(compute, host)

    overlapped = micro_batches * _fsdp_seconds(inputs, hardware, layout)
    exposed = max(overlapped - busy, 0) + _UNHIDDEN_SHARE * min(overlapped, busy)
    exposed += busy * (_LOCKSTEP - 1) * mesh.is_sharded + tokens * _all_to_all_seconds(inputs, hardware, layout)
    if not (is_full and mesh.is_sharded):  # the one all-reduce of a step, after the last backward pass
        exposed += 2 * _ring_seconds(4 * shape.trainable, mesh.world_size, 1, hardware)
    return StepTime(compute, busy - compute, exposed)


def _fsdp_seconds(inputs: PlanInputs, hardware: Hardware, layout: Layout) -> float:
    """Of a micro-batch: two all-gathers in bf16 and, of trained weights, a reduce-scatter and an all-reduce in fp32."""
    shape, mesh, is_full = inputs.shape, layout.mesh, inputs.recipe.tuning == "full"
    if not mesh.is_sharded:
        return 0
    each, spread = 8 if is_full else 4, shape.expert_parameters if mesh.experts > 1 else 0
    seconds = _ring_seconds(each * (shape.parameters - spread), mesh.shard, 1, hardware)
    seconds += _ring_seconds(each * spread / mesh.experts, mesh.shard // mesh.experts, mesh.experts, hardware)
    if is_full:
        seconds += 2 * _ring_seconds(4 * shape.trainable / mesh.shard, mesh.replicate, mesh.shard, hardware)
    return seconds


def _all_to_all_seconds(inputs: PlanInputs, hardware: Hardware, layout: Layout) -> float:
    """Of a token, which goes to each of its experts and back, in every layer and pass."""
    shape, ranks, node = inputs.shape, layout.mesh.experts, gpus_per_node(hardware)
    size = 2 * shape.layers * (2 + layout.checkpointed_share) * shape.experts_per_token * shape.hidden * 2
    within_node = size * (1 - 1 / ranks) / (gpu_of(hardware.type).link_gb_per_second * 1e9)
    return max(within_node, size * (1 - node / ranks) / _NETWORK_BYTES_PER_SECOND)


def _ring_seconds(size: float, ranks: int, stride: int, hardware: Hardware) -> float:
    """An all-gather or a reduce-scatter of `size` bytes, over ranks that are `stride` apart. An all-reduce is both."""
    speed, node = gpu_of(hardware.type).link_gb_per_second * 1e9, gpus_per_node(hardware)
    if ranks * stride > node:  # it has the network cards of its own ranks
        speed = min(speed, _NETWORK_BYTES_PER_SECOND * max(node / stride, 1))
    return size * (1 - 1 / ranks) / speed
