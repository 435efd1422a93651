"""No saving is trusted until it has given the plain path's losses and gradients, on this model and this device."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from slurmtune_api.results import Saving
from slurmtune_trainer.data.store import Sequence
from slurmtune_trainer.errors import first_line
from slurmtune_trainer.fast.engine import Engine
from slurmtune_trainer.models import precision
from slurmtune_trainer.planning.savings import NEEDS_PACKING

log = logging.getLogger(__name__)
# As a share of the whole. A wrong kernel is off by about 1, and bf16 alone by some hundredths in a deep model.
_TOLERANCE = {torch.float32: 0.01, torch.bfloat16: 0.2}
_SAMPLES_A_WEIGHT = 512
_STEM, _BRANCH, _OWN, _CHUNK_ROWS = 8, 8, (5, 9, 7), 6


class _Outcome(NamedTuple):
    losses: Tensor
    gradients: Tensor


def prove(
    engine: Engine, wanted: list[Saving], *, sharded: bool = False, anyone: Callable[[bool], bool] = bool
) -> dict[Saving, str]:
    """Leave the engine with those that passed, and say what the others did. Ranks agree through `anyone`."""
    was_training, chunk_rows = engine.model.training, engine.chunk_rows
    engine.model.train(was_training and "sharedPrefix" in wanted)  # there is dropout only without that saving
    engine.chunk_rows = _CHUNK_ROWS
    engine.adopt([])
    plain = _outcome(engine, sharded)

    def fault_of(savings: list[Saving]) -> str | None:
        try:
            engine.adopt(savings)
            fault = _difference(_outcome(engine, sharded), plain, _TOLERANCE[precision(engine.model.device)])
        except Exception as error:
            log.info("With %s", ", ".join(savings), exc_info=error)
            fault = f"failed at start-up with {type(error).__name__}: {first_line(error)[:60]}"
        return fault or "failed on another rank" if anyone(bool(fault)) else None

    passed, faults = wanted, dict[Saving, str]()
    if fault_of(wanted):
        passed = []
        for saving in wanted:
            if saving in NEEDS_PACKING and "packing" not in passed:
                faults[saving] = "needs packing"
            elif fault := fault_of([*passed, saving]):
                log.warning("Going without %s, which %s", saving, fault)
                faults[saving] = fault
            else:
                passed.append(saving)
        engine.adopt(passed)
    engine.model.train(was_training)
    engine.chunk_rows = chunk_rows
    return faults


def _outcome(engine: Engine, sharded: bool) -> _Outcome:
    sequences, model = _sequences(engine.model.config.get_text_config().vocab_size), engine.model
    weights = [weight for weight in model.parameters() if weight.requires_grad and torch.is_grad_enabled()]
    has_stem = "sharedPrefix" in engine.savings and not sharded
    model.zero_grad()
    try:
        stem = engine.stem(numpy.array(sequences[0].tokens[: _STEM * has_stem]))
        losses = engine.judged(sequences, stem)[:, 0]
        if weights:
            losses.mean().backward()
            stem.backward()
        samples = [_sample(weight.grad) for weight in weights if weight.grad is not None]
        return _Outcome(losses.detach(), torch.cat([losses.new_zeros(1), *samples]))
    finally:
        model.zero_grad()


def _sequences(vocabulary: int) -> list[Sequence]:
    """All have a stem in common, and two of them more than that."""
    draw = numpy.random.RandomState(0)
    stem, branch, *ends = (draw.randint(vocabulary // 2, size=size).tolist() for size in (_STEM, _BRANCH, *_OWN))
    rows = [stem + branch + ends[0], stem + branch + ends[1], stem + ends[2]]
    return [Sequence(row, [position >= len(row) - 5 for position in range(len(row))]) for row in rows]


def _sample(gradient: Tensor) -> Tensor:
    values = (gradient.to_local() if isinstance(gradient, DTensor) else gradient).flatten()
    return values[:: len(values) // _SAMPLES_A_WEIGHT | 1].to(torch.float32, copy=True)


def _difference(found: _Outcome, plain: _Outcome, tolerance: float) -> str | None:
    sizes = {"losses": (plain.losses - plain.losses.mean()).norm(), "gradients": plain.gradients.norm()}
    for (name, size), ours, theirs in zip(sizes.items(), found, plain, strict=True):
        if not (ours - theirs).norm() <= tolerance * size + 1e-5:
            return f"gave other {name} than the plain path at start-up"
    return None
