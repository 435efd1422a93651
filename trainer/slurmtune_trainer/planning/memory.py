"""How much of a GPU a step takes, and the fastest way to train that fits. docs/training.md has the method."""

import math
from typing import NamedTuple

from slurmtune_api.order import Hardware
from slurmtune_api.recipe import Recipe
from slurmtune_api.units import GIB
from slurmtune_trainer.planning.study import Shape, Study

FULL_MICRO_BATCH, CPU_MICRO_BATCH = 8192, 768
RECOMPUTED_SHARES = (0.25, 0.5, 0.75, 1.0)
LOGITS_AT_ONCE = 2**26
_NF4_BYTES = 0.516
_CUDA_BYTES = 1.5 * GIB  # the context, NCCL's buffers and cuBLAS's workspace
_FRAGMENTATION = 1.05


class Layout(NamedTuple):
    sharded: bool
    token_budget: int
    """The most tokens in a micro-batch of several rows."""
    recompute: float
    """The share of the layers that keep only their input for the backward pass."""


def tensor_bytes(study: Study, layout: Layout, ranks: int, width: int) -> float:
    """The peak of live tensors. `width` is the size of a number in the forward pass: 2 for bf16, 4 for fp32."""
    return _resting_bytes(study, layout, ranks, width) + _step_bytes(study, layout, ranks, width)


def gpu_bytes(study: Study, layout: Layout, hardware: Hardware) -> float:
    return tensor_bytes(study, layout, max(hardware.gpus, 1), _width(hardware)) * _FRAGMENTATION + _CUDA_BYTES


def layouts(study: Study, hardware: Hardware) -> list[Layout]:
    """All that the run may use, the fastest first. Frozen weights gain nothing from sharding but room."""
    can_shard = hardware.gpus > 1 and not study.shape.unshardable
    shardings = {"auto": [False, True], "ddp": [False], "fsdp": [True]}[hardware.strategy] if can_shard else [False]
    return [Layout(sharded, *step) for sharded in shardings for step in _ever_leaner(sharded)]


def _ever_leaner(sharded: bool) -> list[tuple[int, float]]:
    # With fewer tokens than this, a GPU waits for the host, or under FSDP for the next layer's weights.
    least = 4096 if sharded else 2048
    kept = [(budget, 0.0) for budget in (FULL_MICRO_BATCH, 6144, 4096, 3072, 2048) if budget >= least]
    return [*kept, *((least, share) for share in RECOMPUTED_SHARES), (least // 2, 1.0), (0, 1.0)]


def choose_layout(study: Study, hardware: Hardware) -> Layout | None:
    room = hardware.memory_bytes or math.inf
    return next((layout for layout in layouts(study, hardware) if gpu_bytes(study, layout, hardware) <= room), None)


def least_bytes(study: Study, hardware: Hardware) -> float:
    return gpu_bytes(study, layouts(study, hardware)[-1], hardware)


def scoring_bytes(study: Study, hardware: Hardware) -> float:
    """The model, and the cache and logits of its longest row."""
    shape, sizes, width = study.shape, study.sizes, _width(hardware)
    cache = 2 * shape.layers * shape.keys * width * round(sizes.longest * 1.25)
    logits = min(sizes.longest_answer * shape.vocabulary, LOGITS_AT_ONCE) * 10
    working = sizes.longest * _layer_bytes_per_token(study, width) + logits
    adapter = 0 if study.recipe.tuning == "full" else 4 * shape.trainable
    return (weights_bytes(study.shape, study.recipe, width) + adapter + cache + working) * _FRAGMENTATION


def scoring_gpus(study: Study, hardware: Hardware) -> int:
    if not (hardware.gpus and hardware.memory_bytes):
        return min(hardware.gpus, 1)
    return math.ceil(scoring_bytes(study, hardware) / max(hardware.memory_bytes - _CUDA_BYTES, 1))


def state_bytes(study: Study) -> float:
    """Of what is trained: fp32 weights, and AdamW's two moments."""
    return study.shape.trainable * (4 + (2.03 if study.recipe.training.optimizer == "adamw8bit" else 8))


def _width(hardware: Hardware) -> int:
    return 2 if hardware.has_bf16 else 4


def weights_bytes(shape: Shape, recipe: Recipe, width: int) -> float:
    quantised = shape.quantisable if recipe.tuning == "qlora" else 0
    return quantised * _NF4_BYTES + (shape.parameters - quantised) * width


def _resting_bytes(study: Study, layout: Layout, ranks: int, width: int) -> float:
    shape, shards = study.shape, ranks if layout.sharded else 1
    trained = state_bytes(study) + 4 * shape.trainable
    if study.recipe.tuning == "full":
        return (trained + 4 * (shape.parameters - shape.trainable)) / shards
    return trained + weights_bytes(study.shape, study.recipe, width) / shards


def _step_bytes(study: Study, layout: Layout, ranks: int, width: int) -> float:
    shape, sizes, recipe = study.shape, study.sizes, study.recipe
    together = 2 if recipe.task == "dpo" else 1
    share = math.ceil(recipe.training.batch_size / ranks) * together * sizes.longest
    tokens = max(together * sizes.longest, min(layout.token_budget, share))
    layer = tokens * _layer_bytes_per_token(study, width)
    answers = max(together * sizes.longest_answer, tokens * sizes.summary.supervised_tokens / sizes.summary.tokens)
    logits = min(answers * shape.vocabulary, LOGITS_AT_ONCE) * 12  # the log-probabilities, and two gradients

    table, is_full = shape.vocabulary * shape.hidden, recipe.tuning == "full"
    # Of a recomputed layer only the input stays, and by its turn the logits and the other layers have gone.
    recomputed = math.ceil(layout.recompute * shape.layers)
    inputs = recomputed * tokens * shape.hidden * (4 if is_full else width)
    activations = inputs + max((shape.layers - recomputed) * layer + logits, 2 * layer if recomputed else 0)
    copies = 0.0
    if layout.sharded:  # the head, a layer and the next, gathered
        copies += (table + 2 * shape.largest_layer) * width
    if is_full:  # the largest gradient, before it is added to its sum
        copies += max(table, shape.largest_layer if layout.sharded else 0) * (4 + width)
    if width == 2 and not (is_full and layout.sharded):  # autocast's copy of fp32 weights
        copies += shape.trainable * 2
    if recipe.tuning == "qlora":  # one layer in 16 bits
        copies += shape.largest_layer * width
    return activations + copies


def _layer_bytes_per_token(study: Study, width: int) -> int:
    """What one layer keeps for its backward pass. Norms keep theirs in fp32."""
    shape = study.shape
    norms = 4 * ((4 if study.recipe.tuning == "full" else 2) * shape.hidden + shape.queries + shape.keys)
    # In bf16 each projection keeps a cast of its input. In fp32 they share one.
    inputs = 5 * shape.hidden + shape.queries if width == 2 else 2 * shape.hidden
    return norms + width * (inputs + 2 * shape.queries + 2 * shape.keys + 4 * shape.feed_forward)
