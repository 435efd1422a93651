"""Compares each optimization with the plain path on real rows, where the check at start-up has only a small batch."""

import logging
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from slurmtune_api.results import Optimization
from slurmtune_trainer.core.errors import first_line
from slurmtune_trainer.data.store import TokenizedData, TokenSequence
from slurmtune_trainer.engine.engine import Engine, forward_request
from slurmtune_trainer.engine.optimizations import NEEDS, Device, optimizations_for
from slurmtune_trainer.engine.parity_check import decoding_error
from slurmtune_trainer.planning.plan import optimizations_of
from slurmtune_trainer.runtime.workspace import Workspace
from slurmtune_trainer.stages.selftest.messages import Comparison, Reply, Request
from slurmtune_trainer.training.layout import trainable_model

log = logging.getLogger(__name__)
_ROWS, _LORA_B_STD, _NEW_TOKENS = 8, 0.005, 20
_HOPELESS = 1e9  # in place of NaN, which JSON cannot hold


class _Pass(NamedTuple):
    losses: Tensor
    gradients: list[Tensor]


def compare_with_plain_path(request: Request, device: torch.device, heartbeat: Callable[[], None]) -> Reply:
    """They are turned on one after another, since some build on others. Compiling is slow, so it is a case apart."""
    prepared, layout = Workspace(request.spec).load_prepared(), request.layout
    assert layout
    data, planned = TokenizedData(Path(prepared.tokens_path)), optimizations_of(prepared, request.spec.hardware, layout)
    rows = [data.row(row).sequences[0] for row in data.train_rows[:_ROWS].tolist()]
    usual: list[Optimization] = [name for name in planned.used if name != "compiledLayers"]
    passed: list[Optimization] = usual if request.kernels == "compiled" else []
    candidates: list[Optimization] = ["compiledLayers"] if request.kernels == "compiled" else usual
    kind: Device = "cpu" if device.type == "cpu" else "bf16 gpu"
    if (
        request.kernels != "compiled"
        and "decodeGraph" in optimizations_for({}, kind, adapter=True, generates=True).used
    ):
        candidates = [*candidates, "decodeGraph"]  # these runs train without it, but their scoring has it
    reply = Reply(unused={str(name): why for name, why in planned.skipped.items() if name != "compiledLayers"})

    model = trainable_model(prepared, layout, device, data.contents.stop_token_id).train()
    torch.manual_seed(0)
    for weight in (weight for name, weight in model.named_parameters() if "lora_B" in name):
        torch.nn.init.normal_(weight, std=_LORA_B_STD)  # its zeros would hide most bugs in LoRA
    with closing(Engine(model)) as engine:
        engine.chunk_tokens = sum(rows[0].trained)  # so that the loss takes several chunks
        plain = _forward_backward(engine, rows)
        for name in candidates:
            heartbeat()
            if name in NEEDS and NEEDS[name] not in passed:
                reply.unused[name] = f"needs {NEEDS[name]}"
                continue
            try:
                engine.configure([*passed, name])
                if name == "decodeGraph":
                    found = _compare_decoding(engine, rows)
                else:
                    found = _compare(_forward_backward(engine, rows), plain)
                reply.comparisons[name] = found
                if max(found.losses, found.gradients) <= request.tolerance:  # or the later ones would get the blame
                    passed.append(name)
            except Exception as error:
                log.warning("With %s", name, exc_info=error)
                reply.comparisons[name] = Comparison(error=f"{type(error).__name__}: {first_line(error)}")
    return reply


def _forward_backward(engine: Engine, rows: list[TokenSequence]) -> _Pass:
    """In two or three micro-batches, so that a shared prefix is computed apart from them."""
    engine.model.zero_grad()
    budget = sum(len(row.tokens) for row in rows) // 2
    schedule = engine.schedule([[forward_request(row)] for row in rows], budget)
    prefix, losses = engine.prefill_prefix(schedule[0]), dict[int, Tensor]()
    for batch in schedule.batches:
        scores = engine.forward([rows[index] for index in batch], prefix)
        (-scores.logprobs.sum() / budget).backward()
        losses.update(zip(batch, scores.logprobs.detach().split(scores.lengths), strict=True))
    prefix.backward()
    weights = [weight for weight in engine.model.parameters() if weight.requires_grad]
    gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
    return _Pass(torch.cat([losses[index] for index in sorted(losses)]), gradients)


def _compare_decoding(engine: Engine, rows: list[TokenSequence]) -> Comparison:
    error = decoding_error(engine, [[int(token) for token in row.tokens] for row in rows], _NEW_TOKENS)
    return Comparison(losses=error if error < _HOPELESS else _HOPELESS)


def _compare(found: _Pass, plain: _Pass) -> Comparison:
    """Losses by their spread. Gradients by the worst tensor's size, or the usual size where it is next to nothing."""
    losses = (found.losses - plain.losses).norm() / (plain.losses - plain.losses.mean()).norm()
    sizes = torch.stack([gradient.norm() for gradient in plain.gradients])
    errors = torch.stack(
        [(ours - theirs).norm() for ours, theirs in zip(found.gradients, plain.gradients, strict=True)]
    )
    gradients = (errors / sizes.clamp(min=sizes.median())).max()
    return Comparison(
        losses=losses.nan_to_num(_HOPELESS, _HOPELESS).item(),
        gradients=gradients.nan_to_num(_HOPELESS, _HOPELESS).item(),
    )
