"""The plan that users see."""

from typing import NamedTuple

from slurmtune_api.order import Hardware, Order
from slurmtune_api.recipe import is_hub_id
from slurmtune_api.results import Plan
from slurmtune_api.units import GIB, format_size
from slurmtune_trainer.planning import memory
from slurmtune_trainer.planning.memory import Layout
from slurmtune_trainer.planning.savings import Device, Savings, savings_for
from slurmtune_trainer.planning.study import Study
from slurmtune_trainer.train.batches import rows_to_train

# Dense bf16 teraflops, by the first name that gpus.type holds. A kind that is not listed counts as an H100.
_TERAFLOPS = {"B300": 2250, "B200": 2250, "H200": 989, "H100": 989, "A100": 312, "L40S": 362, "L40": 181, "L4": 121}
_TERAFLOPS |= {"A10": 125, "4090": 165}
_UTILISATION = 0.3
_HOURS_THAT_REPAY_COMPILING = 0.25  # a minute of it, against a tenth of the time or more
_TOKEN_BYTES = 8  # an id, its mark, and its share of the prompt's text


class Storage(NamedTuple):
    """Bytes at the run's peak, by the folder that holds them."""

    cache: float
    scratch: float
    results: float


def plan_of(study: Study, order: Order, layout: Layout | None = None, savings: Savings | None = None) -> Plan:
    """If nothing fits, that of the leanest layout."""
    hardware = order.hardware
    layout = layout or memory.choose_layout(study, hardware) or memory.layouts(study, hardware)[-1]
    trains = study.recipe.task != "evaluate"
    peak = memory.scoring_bytes(study, hardware) / max(memory.scoring_gpus(study, hardware), 1)
    hours = _gpu_hours(study, hardware, layout)
    savings = savings or savings_of(study, hardware, layout)
    return Plan(
        strategy="fsdp" if layout.sharded and trains else "ddp",
        why=_why(study, hardware, layout) if trains else "Nothing is trained.",
        trainable_parameters=study.shape.trainable,
        trained_layers=study.shape.trained_layers[:16],
        memory_per_gpu_gib=_gib(memory.gpu_bytes(study, layout, hardware) if trains else peak),
        checkpoint_gib=_gib(memory.state_bytes(study)),
        storage_gib=_gib(sum(storage_of(study, order))),
        steps=study.total_steps,
        estimated_gpu_hours=hours and max(float(f"{hours:.2g}"), 0.001),
        savings=savings.used,
        skipped_savings={str(saving): why for saving, why in savings.skipped.items()},
    )


def savings_of(study: Study, hardware: Hardware, layout: Layout) -> Savings:
    recipe, misfits = study.recipe, study.shape.misfits
    trains = recipe.task != "evaluate"
    device: Device = (
        "cpu" if hardware.emulated or not hardware.gpus else "bf16 gpu" if hardware.has_bf16 else "fp32 gpu"
    )
    adapter = recipe.tuning != "full" if trains else bool(recipe.model.adapter)
    savings = savings_for(misfits, device, adapter=adapter, may_fold=recipe.tuning != "qlora" and not layout.sharded)
    if device == "cpu" or not trains:
        return savings
    if _gpu_hours(study, hardware, layout) < _HOURS_THAT_REPAY_COMPILING * hardware.gpus:
        misfits = {**misfits, "compiledLayers": "the run is too short to repay it"}
    return Savings([*savings.used, "compiledLayers"], savings.skipped).without(misfits)


def storage_of(study: Study, order: Order) -> Storage:
    recipe, shape = study.recipe, study.shape
    model, is_full = shape.size_bytes, recipe.trains_all_weights
    downloaded = is_hub_id(recipe.model.source) and not recipe.model.from_scratch
    derived = recipe.model.from_scratch or (is_full and bool(recipe.model.adapter))
    tokens = max(study.sizes.summary.tokens, _trained_tokens(study) if recipe.task == "pretrain" else 0)
    # The next checkpoint is whole before the oldest goes, and a whole model passes through a copy of itself.
    checkpoints = min(order.checkpoint.keep + 1, max(study.total_steps - 1, 0)) * memory.state_bytes(study)
    results = 2 * model if is_full else 4 * shape.trainable + (2 * model if order.output.merge else 0)
    return Storage(model * (downloaded + derived) + tokens * _TOKEN_BYTES, checkpoints, results)


def _why(study: Study, hardware: Hardware, layout: Layout) -> str:
    recompute = f" {layout.recompute:.0%} of the layers are recomputed to fit." if layout.recompute else ""
    if hardware.gpus < 2:
        return f"With {'one GPU' if hardware.gpus else 'no GPU'} there is nothing to shard over.{recompute}"
    if hardware.strategy != "auto":
        return f"resources.strategy says so.{recompute}"
    if not hardware.memory_bytes:
        return "The profile gives no gpus.memory, so training decides again once it sees its GPUs."
    room = format_size(hardware.memory_bytes)
    if not layout.sharded:
        return f"A whole copy fits in one GPU's {room}.{recompute}"
    whole = memory.least_bytes(study, hardware.model_copy(update={"strategy": "ddp"}))
    return f"A whole copy needs {format_size(whole)}, and a GPU has {room}.{recompute}"


def _trained_tokens(study: Study) -> float:
    summary = study.sizes.summary
    if not summary.train_rows:
        return summary.tokens
    return summary.tokens * rows_to_train(study.recipe.training, summary.train_rows) / summary.train_rows


def _gpu_hours(study: Study, hardware: Hardware, layout: Layout) -> float:
    recipe, shape, summary = study.recipe, study.shape, study.sizes.summary
    # In forward passes: the backward pass costs one for activations, and one more for trained weights.
    passes = 2 + (recipe.tuning == "full") + layout.recompute + (recipe.task == "dpo")
    mean_length = summary.tokens / (summary.train_rows or summary.holdout_rows)
    forward = 2 * shape.active + 2 * shape.layers * shape.queries * mean_length
    flops = teraflops_of(hardware.type or "") * 1e12 * _UTILISATION
    return passes * forward * _trained_tokens(study) / flops / 3600 if hardware.gpus else 0


def teraflops_of(name: str) -> int:
    return next((speed for kind, speed in _TERAFLOPS.items() if kind in name.upper()), _TERAFLOPS["H100"])


def _gib(count: float) -> float:
    return round(count / GIB, 1 if count >= GIB else 4)
