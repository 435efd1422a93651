"""The plan of a prediction: as many copies of the model as the GPUs hold, each within one node."""

import math
from collections import Counter
from collections.abc import Sequence

from slurmtune_api.job_spec import Hardware, JobSpec
from slurmtune_api.results import Plan
from slurmtune_api.units import format_size
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.records import PlanInputs
from slurmtune_trainer.planning import memory
from slurmtune_trainer.planning.meshes import gpus_per_node
from slurmtune_trainer.planning.plan import plan_of


def at_full_length(inputs: PlanInputs, max_new_tokens: int) -> PlanInputs:
    """As the rest of planning takes them: rows to be scored, with every answer as long as it may be."""
    sizes, summary = inputs.sizes, inputs.sizes.summary
    asked = summary.rows - summary.skipped_rows
    longest = min(sizes.longest + max_new_tokens, inputs.shape.positions or math.inf)
    tokens = min(summary.tokens + asked * max_new_tokens, asked * longest)
    summary = summary.model_copy(update={"holdout_rows": asked, "tokens": tokens})
    sizes = sizes.model_copy(update={"summary": summary, "longest": longest, "longest_answer": 1})
    return inputs.model_copy(update={"sizes": sizes})


def gpus_per_copy(inputs: PlanInputs, hardware: Hardware) -> int:
    return max(memory.scoring_gpus(inputs, hardware), 1)


def prediction_plan(inputs: PlanInputs, spec: JobSpec) -> Plan:
    needed = gpus_per_copy(inputs, spec.hardware)
    holds = "Each GPU holds the model" if needed == 1 else f"Each copy of the model takes {needed} GPUs of a node"
    why = f"{holds}, and answers its share of the rows." if spec.hardware.gpus else "The CPUs answer all rows."
    return plan_of(inputs, spec).model_copy(update={"why": why})


def check_copy_fits(inputs: PlanInputs, hardware: Hardware, gpus_on_a_node: int | None = None) -> None:
    """Without `gpus_on_a_node`, the run's GPUs are taken to be spread evenly over its nodes."""
    if not hardware.gpus:
        return
    has, needed = gpus_on_a_node or gpus_per_node(hardware), gpus_per_copy(inputs, hardware)
    if needed > has:
        size, room = format_size(memory.scoring_bytes(inputs, hardware)), format_size(hardware.memory_bytes or 0)
        remedies = [f"ask for {needed} GPUs on one node"] if needed <= hardware.per_node else []
        remedies += ["use method: qlora"] if inputs.recipe.tuning != "qlora" else []
        advice = ", or ".join([*remedies, "lower evaluation.maxNewTokens or data.maxLength"])
        raise InputError(
            "ModelTooLarge",
            f"A copy of {inputs.recipe.model.source} needs {size} in one node, and the run has {has} GPUs of {room} "
            f"there. {advice[0].upper()}{advice[1:]}.",
        )


def place_copies(seats: Sequence[tuple[str, int]], needed: int) -> dict[int, range]:
    """From each rank's node and local rank: the ranks that run a copy, each with the GPUs of its node that it takes.

    GPUs that are left over on a node go to its copies, which then have room for more rows at once.
    """
    gpus_by_node, copies = Counter(node for node, _ in seats), {}
    for node, gpus in gpus_by_node.items():
        count = gpus // needed
        for copy in range(count):
            taken = range(copy * gpus // count, (copy + 1) * gpus // count)
            copies[seats.index((node, taken.start))] = taken
    return dict(sorted(copies.items()))
