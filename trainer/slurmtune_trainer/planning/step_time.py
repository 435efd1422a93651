"""A rough model of a step's time, good enough to rank layouts. No GPU has checked it. docs/training.md states it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from slurmtune_api.job_spec import Hardware
from slurmtune_trainer.core.records import ModelShape, PlanInputs
from slurmtune_trainer.planning.meshes import gpus_per_node
from slurmtune_trainer.planning.sampling import answer_tokens, kv_cache_bytes, trained_sizes
from slurmtune_trainer.tasks.base import task_for

if TYPE_CHECKING:
    from slurmtune_trainer.planning.memory import Layout


class Gpu(NamedTuple):
    teraflops: int
    """Dense bf16."""
    memory_gb_per_second: int
    link_gb_per_second: int
    """What a collective reaches between the GPUs of a node: two thirds of NVLink's rate."""
    network_gb_per_second: int
    """Between nodes, for each GPU: half the rate of the network cards that such nodes usually have."""


_PCIE_GB_PER_SECOND = 10  # several GPUs share a link to the host
# By the first name that gpus.type holds. A kind that is not listed counts as an H100.
_GPUS = {
    "B300": Gpu(2250, 8000, 600, 25),
    "B200": Gpu(2250, 8000, 600, 25),
    "H200": Gpu(989, 4800, 300, 25),
    "H100": Gpu(989, 3350, 300, 25),
    "A100": Gpu(312, 2000, 200, 12),
    "L40S": Gpu(362, 864, _PCIE_GB_PER_SECOND, 2),
    "L40": Gpu(181, 864, _PCIE_GB_PER_SECOND, 2),
    "L4": Gpu(121, 300, _PCIE_GB_PER_SECOND, 2),
    "A10": Gpu(125, 600, _PCIE_GB_PER_SECOND, 2),
    "4090": Gpu(165, 1008, _PCIE_GB_PER_SECOND, 2),
}
# Shares of the peak, with all that lies between the matrix products. Experts' are small, and their tokens are sorted.
_DENSE_EFFICIENCY, _EXPERT_EFFICIENCY = 0.55, 0.35
_HOST_SECONDS_PER_LAYER_PASS = 1.2e-3  # to launch a layer's kernels, forward or backward
_DECODE_EFFICIENCY, _DECODE_SECONDS_PER_LAYER = 0.6, 3e-4  # of the memory's rate; for some 90 small kernels
_UNHIDDEN_SHARE = 0.1  # of FSDP's transfers, which run beside the computation and slow it
_LOCKSTEP_IN_NODE, _LOCKSTEP_ACROSS_NODES = 0.05, 0.12  # under FSDP every layer waits for the slowest rank and link
BUSIEST_EXPERTS = 1.2  # under expert parallelism, the tokens of the busiest rank over the mean
_ELEMENTWISE_SHARE, _MLP_SHARE = 0.2, 0.7  # of the time of a forward pass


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
    name = (name or "").upper()
    gpu = next((gpu for kind, gpu in _GPUS.items() if kind in name), _GPUS["H100"])
    return gpu._replace(link_gb_per_second=_PCIE_GB_PER_SECOND) if "PCIE" in name else gpu


def tokens_per_row(inputs: PlanInputs) -> float:
    summary = trained_sizes(inputs).summary
    return summary.tokens / (summary.train_rows or summary.holdout_rows)


def forward_flops_per_token(inputs: PlanInputs) -> float:
    return _flops_per_token(inputs.shape, inputs)


def _flops_per_token(shape: ModelShape, inputs: PlanInputs) -> float:
    length = tokens_per_row(inputs) / task_for(inputs.recipe).sequences_per_sample
    return 2 * shape.active + 2 * shape.layers * shape.queries * length


def passes(inputs: PlanInputs, layout: Layout) -> float:
    """In forward passes: the backward pass costs one for activations, and one more for trained weights."""
    repeated = _repeated_selectively(inputs) if layout.selective else 1
    teacher = _flops_per_token(inputs.teacher.shape, inputs) / forward_flops_per_token(inputs) if inputs.teacher else 0
    return 2 + (inputs.recipe.tuning == "full") + layout.checkpointed_share * repeated + teacher


def _repeated_selectively(inputs: PlanInputs) -> float:
    """The share of a forward pass. Selective checkpointing keeps no product of experts or of 4-bit weights."""
    shape = inputs.shape
    products = _MLP_SHARE if inputs.recipe.tuning == "qlora" else shape.active_expert_parameters / shape.active
    return min(_ELEMENTWISE_SHARE + products, 1)


def step_time(inputs: PlanInputs, hardware: Hardware, layout: Layout) -> StepTime:
    shape, mesh, gpu, is_full = inputs.shape, layout.mesh, gpu_of(hardware.type), inputs.recipe.tuning == "full"
    rows, row_tokens = math.ceil(inputs.recipe.training.batch_size / mesh.world_size), tokens_per_row(inputs)
    micro_batches = math.ceil(rows / max(layout.token_budget // row_tokens, 1))
    tokens, work = rows * row_tokens, passes(inputs, layout)

    # However few its tokens, a micro-batch reads all weights in each pass, and adds to every gradient.
    local_weights = shape.parameters - shape.expert_parameters * (1 - 1 / mesh.experts)
    trained = shape.trainable / (mesh.shard if is_full else 1)
    traffic = micro_batches * (2 * work * local_weights + 18 * trained) + 36 * trained  # the last for the optimizer
    of_experts = 2 * shape.active_expert_parameters
    flops = (forward_flops_per_token(inputs) - of_experts) / _DENSE_EFFICIENCY
    flops += of_experts / _EXPERT_EFFICIENCY * (BUSIEST_EXPERTS if mesh.experts > 1 else 1)
    compute = work * tokens * flops / (gpu.teraflops * 1e12) + traffic / (gpu.memory_gb_per_second * 1e9)
    host = micro_batches * shape.layers * (2 + layout.checkpointed_share) * _HOST_SECONDS_PER_LAYER_PASS
    busy = max(compute, host)

    overlapped = micro_batches * _fsdp_seconds(inputs, hardware, layout)
    exposed = max(overlapped - busy, 0) + _UNHIDDEN_SHARE * min(overlapped, busy)
    exposed += tokens * _all_to_all_seconds(inputs, hardware, layout)
    if mesh.is_sharded:
        exposed += busy * (_LOCKSTEP_ACROSS_NODES if mesh.shard > gpus_per_node(hardware) else _LOCKSTEP_IN_NODE)
    if not (is_full and mesh.is_sharded):  # the one all-reduce of a step, after the last backward pass
        exposed += 2 * _ring_seconds(4 * shape.trainable, mesh.world_size, 1, hardware)
    return StepTime(compute + sampling_seconds(inputs, hardware), busy - compute, exposed)


def sampling_seconds(inputs: PlanInputs, hardware: Hardware) -> float:
    """Of a step on one GPU: a pass over its prompts, then for each new token a read of the weights and the cache."""
    if not (sampling := task_for(inputs.recipe).sampling):
        return 0
    shape, gpu, summary = inputs.shape, gpu_of(hardware.type), inputs.sizes.summary
    prompts = math.ceil(inputs.recipe.training.batch_size / max(hardware.gpus, 1))
    token_seconds = forward_flops_per_token(inputs) / _DENSE_EFFICIENCY / (gpu.teraflops * 1e12)
    weights, cache = 2 * shape.parameters, kv_cache_bytes(inputs, sampling, 2, prompts)
    room = ((hardware.memory_bytes or math.inf) - weights) / 2
    rounds = min(math.ceil(cache / room), prompts) if 0 < room < cache else 1
    reading = (rounds * weights + cache) / (_DECODE_EFFICIENCY * gpu.memory_gb_per_second * 1e9)
    decoding = max(
        reading, prompts * sampling.per_prompt * token_seconds, rounds * shape.layers * _DECODE_SECONDS_PER_LAYER
    )
    return prompts * summary.tokens / summary.train_rows * token_seconds + answer_tokens(inputs, sampling) * decoding


def _fsdp_seconds(inputs: PlanInputs, hardware: Hardware, layout: Layout) -> float:
    """Of a micro-batch: two all-gathers in bf16 and, of trained weights, a reduce-scatter and an all-reduce in fp32."""
    shape, mesh, is_full = inputs.shape, layout.mesh, inputs.recipe.tuning == "full"
    if not mesh.is_sharded:
        return 0
    each, spread = 8 if is_full else 4, shape.expert_parameters if mesh.experts > 1 else 0
    seconds = _ring_seconds(each * (shape.parameters - spread), mesh.shard, 1, hardware)
    seconds += _ring_seconds(each * spread / mesh.experts, mesh.shard // mesh.experts, mesh.experts, hardware)
    if (teacher := inputs.second_model) and not teacher.unshardable:  # it is gathered once
        seconds += _ring_seconds(2 * teacher.parameters, mesh.shard, 1, hardware)
    between_copies = 2 * _ring_seconds(4 * shape.trainable / mesh.shard, mesh.replicate, mesh.shard, hardware)
    if is_full and mesh.shard > gpus_per_node(hardware):
        return seconds + between_copies
    return max(seconds, between_copies * is_full)  # one has the node's links, and the other the network


def _all_to_all_seconds(inputs: PlanInputs, hardware: Hardware, layout: Layout) -> float:
    """Of a token, which goes to each of its experts and back, in every layer and pass."""
    shape, ranks, node = inputs.shape, layout.mesh.experts, gpus_per_node(hardware)
    repeated = 0 if layout.selective else layout.checkpointed_share
    size = 2 * shape.layers * (2 + repeated) * shape.experts_per_token * shape.hidden * 2
    gpu = gpu_of(hardware.type)
    return size * max((1 - 1 / ranks) / gpu.link_gb_per_second, (1 - node / ranks) / gpu.network_gb_per_second) / 1e9


def _ring_seconds(size: float, ranks: int, stride: int, hardware: Hardware) -> float:
    """An all-gather or a reduce-scatter of `size` bytes, over ranks that are `stride` apart. An all-reduce is both."""
    gpu, node = gpu_of(hardware.type), gpus_per_node(hardware)
    speed: float = gpu.link_gb_per_second
    if ranks * stride > node:  # it has the network cards of its own ranks
        speed = min(speed, gpu.network_gb_per_second * max(node / stride, 1))
    return size * (1 - 1 / ranks) / (speed * 1e9)
