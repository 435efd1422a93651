"""No token attends to what the last layer puts out, so its queries and its MLP are needed only at the picks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy
from torch import Tensor

from slurmtune_trainer.fast.attention import SIGHT, PackSight
from slurmtune_trainer.fast.patches import forward_replaced, layers_of
from slurmtune_trainer.models import LanguageModel, sent

_TOKEN_BY_TOKEN = ("self_attn.q_proj", "self_attn.o_proj", "mlp")
_MOST_PICKED = 0.9  # beyond this share, taking tokens out and putting them back costs more than it saves


@contextmanager
def at_picks_only(model: LanguageModel) -> Iterator[None]:
    layer = layers_of(model)[-1]
    whole, parts = layer.forward, [part for name, part in layer.named_modules() if name in _TOKEN_BY_TOKEN]

    def forward(hidden: Tensor, *arguments: Any, **options: Any) -> Any:
        sight = options[SIGHT]
        picks = numpy.unique(sight.pack.picks) if isinstance(sight, PackSight) else None
        if picks is None or not 0 < len(picks) <= _MOST_PICKED * hidden.shape[1]:
            return whole(hidden, *arguments, **options)
        with ExitStack() as patches:
            for part in parts:
                patches.enter_context(forward_replaced(part, partial(_at, sent(picks, hidden.device), part.forward)))
            return whole(hidden, *arguments, **options | {SIGHT: sight.for_last_layer()})

    with forward_replaced(layer, forward):
        yield


def _at(picks: Tensor, forward: Any, hidden: Tensor) -> Any:
    """Zeros elsewhere."""
    found = forward(hidden.index_select(1, picks.to(hidden.device)))
    picked, *rest = found if isinstance(found, tuple) else [found]  # some routers also return their scores
    whole = picked.new_zeros(*hidden.shape[:2], picked.shape[2]).index_copy_(1, picks.to(picked.device), picked)
    return (whole, *rest) if isinstance(found, tuple) else whole
