"""Losses from a few hundred tokens' logits at a time. All logits at once would be a step's largest tensor."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from slurmtune_trainer.fast.patches import forward_replaced
from slurmtune_trainer.models import LanguageModel

Judge = Callable[[Tensor, Tensor], Tensor]


def judged(logits: Tensor, targets: Tensor) -> Tensor:
    """For each token, its loss and whether it was the likeliest."""
    losses = cross_entropy(logits.float(), targets.to(logits.device), reduction="none")
    return torch.stack([losses, logits.argmax(-1) == targets.to(logits.device)], dim=1)


@contextmanager
def in_chunks(model: LanguageModel, targets: Tensor, rows: int, judge: Judge) -> Iterator[list[Tensor]]:
    """After a call of the model, the list holds what `judge` made of the tokens. The model's own output is useless."""
    head, finish = model.get_output_embeddings(), _after_the_head(model)
    project, found = head.forward, []

    def judge_chunk(hidden: Tensor, own_targets: Tensor) -> Tensor:
        return judge(finish(project(hidden)), own_targets)

    def forward(hidden: Tensor) -> Tensor:
        way: Judge = judge_chunk
        if any(weight.requires_grad for weight in head.parameters()) and torch.is_grad_enabled():
            way = partial(checkpoint, judge_chunk, use_reentrant=False)
        elif hidden.requires_grad:
            way = partial(_with_gradient_ahead, judge_chunk)
        chunks = math.ceil(len(targets) / rows)
        parts = map(way, hidden.squeeze(0).tensor_split(chunks), targets.tensor_split(chunks))
        return torch.cat(list(parts)).unsqueeze(0)

    with forward_replaced(head, forward), head.register_forward_hook(lambda _, __, output: found.append(output[0])):
        yield found


def _with_gradient_ahead(judge_chunk: Judge, hidden: Tensor, targets: Tensor) -> Tensor:
    """Below a frozen head each token's loss has a gradient of its own, so the logits need not be made twice."""
    found = judge_chunk(leaf := hidden.detach().requires_grad_(), targets)
    (gradient,) = torch.autograd.grad(found[:, 0].sum(), leaf)
    losses, hits = found.detach().unbind(1)
    nothing = ((hidden - hidden.detach()).float() * gradient).sum(-1)  # zero, with that gradient
    return torch.stack([losses + nothing.to(losses.device), hits], dim=1)


def _after_the_head(model: LanguageModel) -> Callable[[Tensor], Tensor]:
    """What Cohere, Granite and Gemma 2 do to their logits. The proof at start-up catches any other."""
    config = model.config.get_text_config()
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    cap = getattr(config, "final_logit_softcapping", None)

    def finish(logits: Tensor) -> Tensor:
        logits = logits if scale == 1 else logits * scale
        return (logits / cap).tanh() * cap if cap else logits

    return finish
