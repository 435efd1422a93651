"""Estimates a step's GPU memory, and chooses the fastest layout that fits. docs/training.md has the method."""

import math
from functools import partial
from typing import NamedTuple

from slurmtune_api.job_spec import Hardware
from slurmtune_api.recipe import Recipe
from slurmtune_api.units import GIB
from slurmtune_trainer.core.records import ModelShape, PlanInputs
from slurmtune_trainer.engine.cache_size import LOGIT_BYTES
from slurmtune_trainer.engine.micro_batches import GPU_TOKEN_BUDGET, LOGITS_AT_ONCE
from slurmtune_trainer.modeling.mesh import Mesh
from slurmtune_trainer.planning.activations import estimated_layer_memory, layer_bytes
from slurmtune_trainer.planning.meshes import meshes
from slurmtune_trainer.planning.sampling import kv_cache_bytes, trained_sizes
from slurmtune_trainer.planning.step_time import step_time
from slurmtune_trainer.tasks.base import task_for

CHECKPOINTED_SHARES = (0.25, 0.5, 0.75, 1.0)
_TOKEN_BUDGETS = (2 * GPU_TOKEN_BUDGET, GPU_TOKEN_BUDGET, 6144, 4096, 3072, 2048, 1024, 0)
_HEADROOM = 0.1
_PACKING_OVERHEAD = 1.02  # over the one row that is traced: rows that share a prefix each have a copy of its keys
_AS_FAST = 1.02  # the time model cannot tell layouts apart that are this close
_STREAM_BYTES = 12  # for each number of a hidden state: the last norm, and the gradients between layers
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
    passing = max(_step_bytes(inputs, layout, width), _sampling_bytes(inputs, layout, width))
    return _persistent_bytes(inputs, layout, width) + passing + _teacher_bytes(inputs, layout, width)


def gpu_bytes(inputs: PlanInputs, layout: Layout, hardware: Hardware) -> float:
    return tensor_bytes(inputs, layout, _width(hardware)) * _FRAGMENTATION + _CUDA_BYTES


def layouts(inputs: PlanInputs, hardware: Hardware) -> list[Layout]:
    """All that the run may use, whether or not they fit, the fastest first."""
    return sorted(_candidates(inputs, hardware), key=lambda layout: step_time(inputs, hardware, layout).total)


def choose_layout(inputs: PlanInputs, hardware: Hardware) -> Layout | None:
    """The fastest that fits. One that takes the last tenth of the memory must be much faster to be worth the risk."""
    costs = {}
    for layout in _candidates(inputs, hardware):
        if (full := gpu_bytes(inputs, layout, hardware) / (hardware.memory_bytes or math.inf)) <= 1:
            risk = max(full - (1 - _HEADROOM), 0) / _HEADROOM
            costs[layout] = step_time(inputs, hardware, layout).total * (1 + risk)
    least = min(costs.values(), default=0)
    return next((layout for layout, cost in costs.items() if cost <= least * _AS_FAST), None)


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
    """The simplest first, which wins a tie. A larger budget also holds a step of unusually long rows."""
    return [
        Layout(mesh, budget, share, selective)
        for mesh in meshes(inputs.shape, hardware)
        for share in (0.0, *CHECKPOINTED_SHARES)
        for selective in ((True, False) if share else (False,))
        for budget in _TOKEN_BUDGETS
        if mesh.is_sharded or budget <= GPU_TOKEN_BUDGET  # FSDP gathers the weights for each micro-batch
    ]


def scoring_bytes(inputs: PlanInputs, hardware: Hardware) -> float:
    """The model, and the KV cache and logits of its longest row."""
    shape, sizes, width = inputs.shape, inputs.sizes, _width(hardware)
    cache = 2 * shape.layers * shape.keys * width * round(sizes.longest * 1.25)
    logits = min(sizes.longest_answer * shape.vocabulary, LOGITS_AT_ONCE) * 10
    working = sizes.longest * estimated_layer_memory(inputs, width).kept.in_row_of(sizes.longest) + logits
    adapter = 0 if inputs.recipe.tuning == "full" else 4 * shape.trainable
    own = weights_bytes(inputs.shape, inputs.recipe, width) + adapter + cache + working
    return (own + _teacher_bytes(inputs, Layout(Mesh(), 0, 0), width)) * _FRAGMENTATION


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
    """Weights, gradients and the optimizer's state. Of an adapter, FSDP shards only the experts' part."""
    shape, shards = inputs.shape, layout.mesh.shard
    trained = state_bytes(inputs) + 4 * shape.trainable
    if inputs.recipe.tuning == "full":
        return (trained + 4 * (shape.parameters - shape.trainable)) / shards
    sharded_share = shape.trainable_in_experts / max(shape.trainable, 1)
    return (
        trained * (1 - sharded_share) + (trained * sharded_share + weights_bytes(shape, inputs.recipe, width)) / shards
    )


def _sampling_bytes(inputs: PlanInputs, layout: Layout, width: int) -> float:
    """The least that sampling needs: one prompt with its answers. It takes more prompts at once where there is room."""
    if not (sampling := task_for(inputs.recipe).sampling):
        return 0
    longest, each = inputs.sizes.longest_prompt, layer_bytes(inputs, layout.mesh, width)
    logits = sampling.per_prompt * inputs.shape.vocabulary * LOGIT_BYTES
    return kv_cache_bytes(inputs, sampling, width, prompts=1) + max(longest * each.working, logits)


def _step_bytes(inputs: PlanInputs, layout: Layout, width: int) -> float:
    """The most of three moments of the backward pass: at the LM head, at the last layer, and at the embeddings."""
    shape, sizes, mesh, is_full = inputs.shape, trained_sizes(inputs), layout.mesh, inputs.recipe.tuning == "full"
    per_sample, sampling = (task := task_for(inputs.recipe)).sequences_per_sample, task.sampling
    per_row = (sampling.per_prompt if sampling else per_sample) * sizes.longest
    per_rank = math.ceil(inputs.recipe.training.batch_size / mesh.world_size) * per_row
    tokens = max(per_sample * sizes.longest, min(layout.token_budget, per_rank))
    answers = max(per_sample * sizes.longest_answer, tokens * sizes.summary.supervised_tokens / sizes.summary.tokens)
    logits = min(answers * shape.vocabulary, LOGITS_AT_ONCE) * 12  # the log-probabilities, and two gradients

    each = layer_bytes(inputs, mesh, width)
    checkpointed = math.ceil(layout.checkpointed_share * shape.layers)
    kept_by_checkpointed = each.kept_selectively if layout.selective else each.input
    kept = tokens * (checkpointed * kept_by_checkpointed + (shape.layers - checkpointed) * each.kept)
    kept = kept * _PACKING_OVERHEAD + tokens * shape.hidden * _STREAM_BYTES
    if "balancingLoss" in shape.fingerprint_parts:  # every router's logits and probabilities, and their gradients
        experts = shape.experts_per_token * shape.expert_parameters / max(shape.active_expert_parameters, 1)
        kept += tokens * shape.layers * experts * 12
    working = tokens * (each.working - (kept_by_checkpointed if checkpointed == shape.layers else each.kept))

    # Autocast holds its copies of fp32 weights to the end of the forward pass. Then only checkpointed layers drop them.
    cast = shape.trainable - shape.trainable_in_experts * (1 if mesh.is_sharded else layout.checkpointed_share)
    casts = 2 * cast if width == 2 and not (is_full and mesh.is_sharded) else 0
    copies = _weight_copies(inputs, mesh, width)
    return max(kept + casts + max(logits + copies.at_head, working + copies.at_layer), copies.at_embeddings)


def _teacher_bytes(inputs: PlanInputs, layout: Layout, width: int) -> float:
    """Its weights, one layer's activations, and the keys of a hoisted prefix or the states that the loss reads."""
    if not (teacher := inputs.teacher):
        return 0
    shape, longest = teacher.shape, max(inputs.sizes.longest, trained_sizes(inputs).longest)
    tokens = max(longest, min(layout.token_budget, inputs.recipe.training.batch_size * longest))
    kept = width * (tokens * shape.hidden + 2 * shape.layers * shape.keys * longest)
    if teacher.shares_weights:
        return kept
    working = tokens * (3 * width * shape.feed_forward + 12 * shape.hidden)
    if shape.unshardable or not layout.mesh.is_sharded:
        return weights_bytes(shape, teacher.recipe, width) + kept + working
    gathered = 2 * shape.vocabulary * shape.hidden + 3 * shape.largest_layer
    return width * (shape.parameters / layout.mesh.shard + gathered) + kept + working


class _Copies(NamedTuple):
    at_head: float
    at_layer: float
    at_embeddings: float


def _weight_copies(inputs: PlanInputs, mesh: Mesh, width: int) -> _Copies:
    """Gathered and dequantised weights, and gradients on the way to their sums. The multiples are from traces."""
    shape, tuning = inputs.shape, inputs.recipe.tuning
    head = shape.vocabulary * shape.hidden
    tied = head * shape.tied_embeddings  # such a matrix is gathered twice, and its first gradient waits for the second
    layer = shape.largest_layer + (0 if tuning == "full" else shape.trainable_in_experts / shape.layers)
    layer -= shape.expert_parameters / shape.layers * (1 - 1 / mesh.experts)
    if not mesh.is_sharded and tuning == "full":
        return _Copies(4 * head, 4 * tied + (4 + width) * layer, 4 * head + 8 * tied)
    if not mesh.is_sharded:
        return _Copies(0, width * layer * (tuning == "qlora"), 0)
    # FSDP gathers into a buffer and copies from it. It reduces an fp32 copy of the gradients, beside the next unit.
    if tuning == "full":
        return _Copies(
            at_head=(2 * width + 4) * head + width * (tied + layer) + 4 * head / mesh.shard,
            at_layer=4 * max(head, layer) + 2 * width * tied + 3 * width * layer + 4 * layer / mesh.shard,
            at_embeddings=(2 * width + 4) * head + 8 * tied,
        )
    at_head = width * max(2 * head, head + layer + tied, 3 * layer + tied)
    gathered = 2 * width * (head - tied) * bool(shape.new_rows)  # tables with trained rows stay gathered
    return _Copies(at_head + gathered / 2, width * (2 * tied + 2 * layer) + gathered, 2 * width * (head + tied))
