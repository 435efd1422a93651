"""Estimates a step's GPU memory, and chooses the fastest layout that fits. docs/training.md has the method."""

import math
from functools import partial
from typing import NamedTuple

from slurmtune_api.job_spec import Hardware
from slurmtune_api.recipe import Recipe
from slurmtune_api.units import GIB
from slurmtune_trainer.core.records import ModelShape, PlanInputs
from slurmtune_trainer.engine.micro_batches import GPU_TOKEN_BUDGET, LOGITS_AT_ONCE
from slurmtune_trainer.modeling.mesh import Mesh
from slurmtune_trainer.planning.meshes import meshes
from slurmtune_trainer.planning.step_time import step_time
from slurmtune_trainer.tasks.base import task_for

CHECKPOINTED_SHARES = (0.25, 0.5, 0.75, 1.0)
_TOKEN_BUDGETS = (2 * GPU_TOKEN_BUDGET, GPU_TOKEN_BUDGET, 6144, 4096, 3072, 2048, 1024, 0)
_HEADROOM = 0.1
_NF4_BYTES = 0.516
_CUDA_BYTES = 1.5 * GIB  # the context, NCCL's buffers and cuBLAS's workspace
_FRAGMENTATION = 1.05


class Layout(NamedTuple):
    """The choices that trade speed for GPU memory. A leaner layout needs less of it."""

    mesh: Mesh
    token_budget: int
    """The most tokens in a micro-batch of several rows."""
    checkpointed_share: float
    """The share of the layers under gradient checkpointing."""
    selective: bool = False
    """Whether those layers keep their costliest results, and recompute only the rest."""


def tensor_bytes(inputs: PlanInputs, layout: Layout, width: int) -> float:
    """The peak of live tensors. `width` is the bytes of a number in the forward pass: 2 for bf16, 4 for fp32."""
    return _persistent_bytes(inputs, layout, width) + _step_bytes(inputs, layout, width)


def gpu_bytes(inputs: PlanInputs, layout: Layout, hardware: Hardware) -> float:
    return tensor_bytes(inputs, layout, _width(hardware)) * _FRAGMENTATION + _CUDA_BYTES


def layouts(inputs: PlanInputs, hardware: Hardware) -> list[Layout]:
    """All that the run may use, whether or not they fit, the fastest first."""
    return sorted(_candidates(inputs, hardware), key=lambda layout: step_time(inputs, hardware, layout).total)


def choose_layout(inputs: PlanInputs, hardware: Hardware) -> Layout | None:
    """The fastest that fits. One that takes the last tenth of the memory must be much faster to be worth the risk."""
    costs = {}
    for layout in _candidates(inputs, hardware):
        if layout.mesh.experts > 1 or (layout.mesh.is_sharded and layout.mesh.replicate > 1):
            continue  # training does not build these meshes yet
        if (full := gpu_bytes(inputs, layout, hardware) / (hardware.memory_bytes or math.inf)) <= 1:
            risk = max(full - (1 - _HEADROOM), 0) / _HEADROOM
            costs[layout] = step_time(inputs, hardware, layout).total * (1 + risk)
    return min(costs, key=costs.__getitem__, default=None)


def leaner_layouts(inputs: PlanInputs, hardware: Hardware, layout: Layout) -> list[Layout]:
    """What to try after `layout` ran out of memory: those that need clearly less, the fastest first.

    Clearly less is a tenth less in all, or a third of the way to the leanest. The list is empty only for the leanest.
    """
    size = partial(tensor_bytes, inputs, width=_width(hardware))
    now, least = size(layout), size(leanest_layout(inputs, hardware))
    enough = now - min(now / 10, (now - least) / 3)
    return [other for other in layouts(inputs, hardware) if size(other) < now and size(other) <= enough]


def leanest_layout(inputs: PlanInputs, hardware: Hardware) -> Layout:
    leanest_of_each = [Layout(mesh, 0, 1.0) for mesh in meshes(inputs.shape, hardware)]
    return min(leanest_of_each, key=lambda layout: gpu_bytes(inputs, layout, hardware))


def least_bytes(inputs: PlanInputs, hardware: Hardware) -> float:
    return gpu_bytes(inputs, leanest_layout(inputs, hardware), hardware)


def _candidates(inputs: PlanInputs, hardware: Hardware) -> list[Layout]:
    """Of two that are equally fast, the earlier is better: a larger budget also holds a step of unusually long rows."""
    return [
        Layout(mesh, budget, share)
        for mesh in meshes(inputs.shape, hardware)
        for share in (0.0, *CHECKPOINTED_SHARES)
        for budget in _TOKEN_BUDGETS
        if mesh.is_sharded or budget <= GPU_TOKEN_BUDGET  # FSDP gathers the weights for each micro-batch
    ]


def scoring_bytes(inputs: PlanInputs, hardware: Hardware) -> float:
    """The model, and the KV cache and logits of its longest row."""
    shape, sizes, width = inputs.shape, inputs.sizes, _width(hardware)
    cache = 2 * shape.layers * shape.keys * width * round(sizes.longest * 1.25)
    logits = min(sizes.longest_answer * shape.vocabulary, LOGITS_AT_ONCE) * 10
    working = sizes.longest * _layer_bytes_per_token(inputs, width) + logits
    adapter = 0 if inputs.recipe.tuning == "full" else 4 * shape.trainable
    return (weights_bytes(inputs.shape, inputs.recipe, width) + adapter + cache + working) * _FRAGMENTATION


def scoring_gpus(inputs: PlanInputs, hardware: Hardware) -> int:
    if not (hardware.gpus and hardware.memory_bytes):
        return min(hardware.gpus, 1)
    return math.ceil(scoring_bytes(inputs, hardware) / max(hardware.memory_bytes - _CUDA_BYTES, 1))


def state_bytes(inputs: PlanInputs) -> float:
    """Of what is trained: fp32 weights, and AdamW's two moments."""
    return inputs.shape.trainable * (4 + (2.03 if inputs.recipe.training.optimizer == "adamw8bit" else 8))


def _width(hardware: Hardware) -> int:
    return 2 if hardware.has_bf16 else 4


def weights_bytes(shape: ModelShape, recipe: Recipe, width: int) -> float:
    quantised = shape.quantisable if recipe.tuning == "qlora" else 0
    return quantised * _NF4_BYTES + (shape.parameters - quantised) * width


def _persistent_bytes(inputs: PlanInputs, layout: Layout, width: int) -> float:
    shape, shards = inputs.shape, layout.mesh.shard
    trained = state_bytes(inputs) + 4 * shape.trainable
    if inputs.recipe.tuning == "full":
        return (trained + 4 * (shape.parameters - shape.trainable)) / shards
    return trained + weights_bytes(inputs.shape, inputs.recipe, width) / shards


def _step_bytes(inputs: PlanInputs, layout: Layout, width: int) -> float:
    shape, sizes, recipe = inputs.shape, inputs.sizes, inputs.recipe
    per_sample = task_for(recipe).sequences_per_sample
    per_rank = math.ceil(recipe.training.batch_size / layout.mesh.world_size) * per_sample * sizes.longest
    tokens = max(per_sample * sizes.longest, min(layout.token_budget, per_rank))
    layer = tokens * _layer_bytes_per_token(inputs, width)
    answers = max(per_sample * sizes.longest_answer, tokens * sizes.summary.supervised_tokens / sizes.summary.tokens)
    logits = min(answers * shape.vocabulary, LOGITS_AT_ONCE) * 12  # the log-probabilities, and two gradients

    embedding, is_full = shape.vocabulary * shape.hidden, recipe.tuning == "full"
    # A checkpointed layer keeps only its input. When it is recomputed, the logits and the later layers are freed.
    checkpointed = math.ceil(layout.checkpointed_share * shape.layers)
    layer_inputs = checkpointed * tokens * shape.hidden * (4 if is_full else width)
    activations = layer_inputs + max((shape.layers - checkpointed) * layer + logits, 2 * layer if checkpointed else 0)
    copies, gathered = 0.0, shape.largest_layer - shape.expert_parameters / shape.layers * (1 - 1 / layout.mesh.experts)
    if layout.mesh.is_sharded:  # the LM head, a layer and the next, unsharded
        copies += (embedding + 2 * gathered) * width
    if is_full:  # the largest gradient, before it is added to its sum
        copies += max(embedding, gathered if layout.mesh.is_sharded else 0) * (4 + width)
    if width == 2 and not (is_full and layout.mesh.is_sharded):  # autocast's copy of fp32 weights
        copies += shape.trainable * 2
    if recipe.tuning == "qlora":  # one layer in 16 bits
        copies += shape.largest_layer * width
    return activations + copies


def _layer_bytes_per_token(inputs: PlanInputs, width: int) -> int:
    """What one layer keeps for its backward pass. Norms keep theirs in fp32."""
    shape = inputs.shape
    norms = 4 * ((4 if inputs.recipe.tuning == "full" else 2) * shape.hidden + shape.queries + shape.keys)
    # In bf16 each projection keeps a cast of its input. In fp32 they share one.
    casts = 5 * shape.hidden + shape.queries if width == 2 else 2 * shape.hidden
    return norms + width * (casts + 2 * shape.queries + 2 * shape.keys + 4 * shape.feed_forward)
