"""What a layer's activations take for each token: as prepare traced it, or else as the model's sizes suggest."""

from typing import NamedTuple

from slurmtune_trainer.core.records import BytesPerToken, LayerMemory, PlanInputs
from slurmtune_trainer.modeling.mesh import Mesh
from slurmtune_trainer.planning.step_time import BUSIEST_EXPERTS


class LayerBytes(NamedTuple):
    """For a token of the longest row. LayerMemory describes them."""

    kept: float
    kept_selectively: float
    working: float
    input: float
    """All that a checkpointed layer keeps."""


def layer_bytes(inputs: PlanInputs, mesh: Mesh, width: int) -> LayerBytes:
    shape, longest = inputs.shape, inputs.sizes.longest
    traced = (shape.sharded_layer_memory if mesh.is_sharded else None) or shape.layer_memory
    memory = traced if traced and width == 2 else estimated_layer_memory(inputs, width)
    kept, selective, working = (
        part.in_row_of(longest) for part in (memory.kept, memory.kept_selectively, memory.working)
    )
    if mesh.experts > 1:
        surplus = (BUSIEST_EXPERTS - 1) * _routed_bytes(inputs, width)
        sent = shape.experts_per_token * shape.hidden * width
        kept, selective, working = (
            kept + surplus,
            selective + (1 + BUSIEST_EXPERTS) * sent,
            working + surplus + 2 * sent,
        )
    stream = 4 if inputs.recipe.tuning == "full" and not mesh.is_sharded else width
    return LayerBytes(kept, selective, working, shape.hidden * stream)


def estimated_layer_memory(inputs: PlanInputs, width: int) -> LayerMemory:
    """Of a layer like Llama's, or a mixture's like Qwen3's. Norms keep theirs in fp32."""
    shape = inputs.shape
    norms = 4 * ((4 if inputs.recipe.tuning == "full" else 2) * shape.hidden + shape.queries + shape.keys)
    # In bf16 each projection keeps a cast of its input. In fp32 they share one.
    casts = 5 * shape.hidden + shape.queries if width == 2 else 2 * shape.hidden
    copies = 2 * shape.experts_per_token * shape.hidden  # a token goes into each of its experts, and comes out
    kept = norms + width * (casts + 2 * shape.queries + 2 * shape.keys + 4 * shape.feed_forward + copies)
    dropped = 4 * (shape.queries + shape.keys) + 2 * width * shape.feed_forward
    return LayerMemory(
        kept=BytesPerToken(fixed=kept),
        kept_selectively=BytesPerToken(fixed=kept - dropped),
        working=BytesPerToken(fixed=kept + 3 * width * shape.feed_forward),
    )


def _routed_bytes(inputs: PlanInputs, width: int) -> float:
    """What a layer's experts keep of a token, on the ranks that they are on."""
    shape = inputs.shape
    return width * (shape.experts_per_token * shape.hidden + 4 * shape.feed_forward)
