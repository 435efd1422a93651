"""What the plan tells its user: why it has this layout, and whether the batch keeps the GPUs busy."""

import math

from slurmtune_api.job_spec import Hardware
from slurmtune_api.units import format_size
from slurmtune_trainer.core.records import PlanInputs
from slurmtune_trainer.planning import memory
from slurmtune_trainer.planning.memory import Layout
from slurmtune_trainer.planning.step_time import step_time, tokens_per_row
from slurmtune_trainer.tasks.base import task_for

_WARN_BELOW, _GOOD_ENOUGH = 0.85, 0.9  # of the speed that a very large batch would have
_LARGER_BATCHES = (2, 4, 8, 16, 32)
_IMBALANCE_ROWS = 0.3  # where rows differ in length, the fullest GPU has this much of a row more than the mean
_NEGLIGIBLE_GPU_SECONDS = 600


def explain(inputs: PlanInputs, hardware: Hardware, layout: Layout) -> str:
    """Short, since it has to fit a job's report."""
    mesh, sentences = layout.mesh, [_why_this_strategy(inputs, hardware, layout)]
    if mesh.is_sharded and mesh.replicate > 1:
        sentences.append(f"Every {mesh.shard} GPUs hold a copy, which spares the network.")
    if mesh.experts > 1 and not hardware.expert_parallel:
        sentences.append("Tokens travel to their experts, which need no gathering.")
    if layout.checkpointed_share:
        kind = "selective" if layout.selective else "gradient"
        sentences.append(f"{layout.checkpointed_share:.0%} of the layers use {kind} checkpointing to fit.")
    return " ".join(sentences)


def _why_this_strategy(inputs: PlanInputs, hardware: Hardware, layout: Layout) -> str:
    if hardware.gpus < 2:
        return f"With {'one GPU' if hardware.gpus else 'no GPU'} there is nothing to shard over."
    if layout.mesh.experts == hardware.expert_parallel != 1:
        return "resources.expertParallel says so."
    if hardware.strategy != "auto":
        return "resources.strategy says so."
    if inputs.shape.unshardable:
        return f"FSDP cannot shard {inputs.shape.unshardable}."
    if (chosen := memory.choose_layout(inputs, hardware)) and chosen.mesh != layout.mesh:
        return "The first choice ran out of GPU memory."
    if not hardware.memory_bytes:
        return "The profile gives no gpus.memory, so training decides again once it sees its GPUs."
    room, unsharded = format_size(hardware.memory_bytes), hardware.model_copy(update={"strategy": "ddp"})
    if not layout.mesh.is_sharded:
        return f"A whole copy fits in one GPU's {room}, and sharding would be no faster."
    if not (ddp := memory.choose_layout(inputs, unsharded)):
        return f"A whole copy needs {format_size(memory.least_bytes(inputs, unsharded))}, and a GPU has {room}."
    return f"DDP would {_drawback(inputs, hardware, ddp, layout)}."


def _drawback(inputs: PlanInputs, hardware: Hardware, ddp: Layout, sharded: Layout) -> str:
    slow, fast = step_time(inputs, hardware, ddp), step_time(inputs, hardware, sharded)
    if slow.total <= fast.total:
        return f"need {format_size(memory.gpu_bytes(inputs, ddp, hardware))}, and leave too little to spare"
    if slow.communication - fast.communication > (slow.total - fast.total) / 2:
        cause = f"wait for an all-reduce of {format_size(4 * inputs.shape.trainable)}"
    elif ddp.checkpointed_share > sharded.checkpointed_share or (ddp.checkpointed_share and not ddp.selective):
        cause = "recompute more"
    elif ddp.token_budget < min(sharded.token_budget, 4096):
        cause = "have room for only small micro-batches"
    else:
        cause = "handle all weights on every GPU"
    return f"{cause}, and be an estimated {math.ceil(100 * (slow.total / fast.total - 1))}% slower"


def batch_warnings(inputs: PlanInputs, hardware: Hardware) -> list[str]:
    """The batch size changes what a run learns, so the plan never sets it."""
    batch, gpus = inputs.recipe.training.batch_size, hardware.gpus
    if gpus < 2 or not inputs.recipe.trains or not (cost := _gpu_seconds_per_row(inputs, hardware, batch)):
        return []
    ideal = _gpu_seconds_per_row(inputs, hardware, 64 * max(batch, gpus)) or cost
    wasted = (cost - ideal) * batch * inputs.total_steps
    if batch >= gpus and (ideal / cost >= _WARN_BELOW or wasted < _NEGLIGIBLE_GPU_SECONDS):
        return []

    def is_enough(rows: int, count: int) -> bool:
        fewer = hardware.model_copy(update={"gpus": count, "nodes": None}) if count < gpus else hardware
        return rows >= count and 0 < _gpu_seconds_per_row(inputs, fewer, rows) <= ideal / _GOOD_ENOUGH

    most = math.inf if task_for(inputs.recipe).row_kind == "blocks" else inputs.sizes.summary.train_rows
    sizes = (factor * gpus * math.ceil(batch / gpus) for factor in (1, *_LARGER_BATCHES))
    counts = (
        count for count in range(gpus - 1, 0, -1) if not (gpus % count or count % (hardware.expert_parallel or 1))
    )
    remedies = {
        "training.batchSize": next((rows for rows in sizes if rows <= most and is_enough(rows, gpus)), None),
        "resources.gpus": next((count for count in counts if is_enough(batch, count)), None),
    }
    advice = ", or ".join(f"{field} to {value}" for field, value in remedies.items() if value)
    speed = f"are too small for {gpus} GPUs, which reach an estimated {ideal / cost:.0%} of their speed"
    found = f"Batches of {batch} rows {f'leave {gpus - batch} of {gpus} GPUs idle' if batch < gpus else speed}."
    return [f"{found} Set {advice}." if advice else f"{found} Raise training.batchSize, or lower resources.gpus."]


def _gpu_seconds_per_row(inputs: PlanInputs, hardware: Hardware, batch: int) -> float:
    """0 if nothing fits."""
    training = inputs.recipe.training.model_copy(update={"batch_size": batch})
    inputs = inputs.model_copy(update={"recipe": inputs.recipe.model_copy(update={"training": training})})
    if not (layout := memory.choose_layout(inputs, hardware)):
        return 0
    is_even = task_for(inputs.recipe).row_kind == "blocks" or inputs.sizes.longest < 1.2 * tokens_per_row(inputs)
    imbalance = 0 if is_even or hardware.gpus == 1 else _IMBALANCE_ROWS / math.ceil(batch / hardware.gpus)
    return step_time(inputs, hardware, layout).total * (1 + imbalance) * hardware.gpus / batch
