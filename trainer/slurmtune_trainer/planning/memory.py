"""Estimates a step's GPU memory, and chooses the fastest layout that fits. docs/training.md has the method."""

import math
from typing import NamedTuple

from slurmtune_api.job_spec import Hardware
from slurmtune_api.recipe import Recipe
from slurmtune_api.units import GIB
from slurmtune_trainer.core.records import ModelShape, PlanInputs
from slurmtune_trainer.engine.micro_batches import GPU_TOKEN_BUDGET, LOGITS_AT_ONCE
from slurmtune_trainer.modeling.mesh import Mesh
from slurmtune_trainer.tasks.base import task_for

CHECKPOINTED_SHARES = (0.25, 0.5, 0.75, 1.0)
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
    """All that the run may use, the fastest first. Frozen weights gain nothing from sharding but memory."""
    can_shard = hardware.gpus > 1 and not inputs.shape.unshardable
    ddp, fsdp = Mesh(replicate=max(hardware.gpus, 1)), Mesh(shard=hardware.gpus)
    meshes = {"auto": [ddp, fsdp], "ddp": [ddp], "fsdp": [fsdp]}[hardware.strategy] if can_shard else [ddp]
    return [Layout(mesh, *step) for mesh in meshes for step in _budgets_and_shares(mesh)]


def _budgets_and_shares(mesh: Mesh) -> list[tuple[int, float]]:
    # With fewer tokens than this, a GPU waits for the host, or under FSDP for the next layer's weights.
    min_budget = 4096 if mesh.is_sharded else 2048
    no_checkpointing = [(budget, 0.0) for budget in (GPU_TOKEN_BUDGET, 6144, 4096, 3072, 2048) if budget >= min_budget]
    checkpointing = [(min_budget, share) for share in CHECKPOINTED_SHARES]
    return [*no_checkpointing, *checkpointing, (min_budget // 2, 1.0), (0, 1.0)]


def choose_layout(inputs: PlanInputs, hardware: Hardware) -> Layout | None:
    limit = hardware.memory_bytes or math.inf
    return next((layout for layout in layouts(inputs, hardware) if gpu_bytes(inputs, layout, hardware) <= limit), None)


def least_bytes(inputs: PlanInputs, hardware: Hardware) -> float:
    return gpu_bytes(inputs, layouts(inputs, hardware)[-1], hardware)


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
    copies = 0.0
    if layout.mesh.is_sharded:  # the LM head, a layer and the next, unsharded
        copies += (embedding + 2 * shape.largest_layer) * width
    if is_full:  # the largest gradient, before it is added to its sum
        copies += max(embedding, shape.largest_layer if layout.mesh.is_sharded else 0) * (4 + width)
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
