"""Chunked cross-entropy: the LM head gets a few hundred tokens at a time. All logits would be the largest tensor."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from slurmtune_trainer.engine.patches import forwards_replaced
from slurmtune_trainer.modeling.loading import LanguageModel

Scorer = Callable[[Tensor, Tensor], Tensor]
_LOGIT_MULTIPLIERS = ("logit_scale", "lm_head_multiplier", "output_multiplier")


def score_tokens(logits: Tensor, targets: Tensor) -> Tensor:
    """Two columns: each target's log-probability, and whether it was the likeliest token."""
    logprobs = -cross_entropy(logits.float(), targets.to(logits.device), reduction="none")
    return torch.stack([logprobs, logits.argmax(-1) == targets.to(logits.device)], dim=1)


@contextmanager
def chunked_head(model: LanguageModel, targets: Tensor, chunk_tokens: int, scorer: Scorer) -> Iterator[list[Tensor]]:
    """Patches the LM head to score `chunk_tokens` at a time. Call the model inside, and find the scores in the list.

    The model's own output is useless: it takes the scores for logits, and may scale or cap them.
    """
    head, postprocess = model.get_output_embeddings(), logit_postprocessing(model)
    project, outputs = head.forward, []

    def score_chunk(hidden: Tensor, chunk_targets: Tensor) -> Tensor:
        return scorer(postprocess(project(hidden)), chunk_targets)

    def forward(hidden: Tensor) -> Tensor:
        score: Scorer = score_chunk  # with gradients, either wrapper frees a chunk's logits before the next chunk
        if any(weight.requires_grad for weight in head.parameters()) and torch.is_grad_enabled():
            score = partial(checkpoint, score_chunk, use_reentrant=False)
        elif hidden.requires_grad:
            score = partial(_with_eager_gradient, score_chunk)
        chunks = math.ceil(len(targets) / chunk_tokens)
        scores = map(score, hidden.squeeze(0).tensor_split(chunks), targets.tensor_split(chunks))
        return torch.cat(list(scores)).unsqueeze(0)

    with forwards_replaced({head: forward}), head.register_forward_hook(lambda _, __, out: outputs.append(out[0])):
        yield outputs


def _with_eager_gradient(score_chunk: Scorer, hidden: Tensor, targets: Tensor) -> Tensor:
    """For a frozen LM head: takes the gradient during the forward pass, so the logits are neither kept nor recomputed.

    A token's log-probability depends on its own hidden state alone, so backward need only scale that gradient.
    """
    scores = score_chunk(leaf := hidden.detach().requires_grad_(), targets)
    (gradient,) = torch.autograd.grad(scores[:, 0].sum(), leaf)
    logprobs, is_argmax = scores.detach().unbind(1)
    surrogate = ((hidden - hidden.detach()).float() * gradient).sum(-1)  # its value is 0, and its gradient `gradient`
    return torch.stack([logprobs + surrogate.to(logprobs.device), is_argmax], dim=1)


def logit_postprocessing(model: LanguageModel) -> Callable[[Tensor], Tensor]:
    """The logit scaling and soft cap of Cohere, Falcon-H1, Granite and Gemma. The parity check catches other kinds."""
    config = model.config.get_text_config()
    scale = math.prod(getattr(config, name, None) or 1 for name in _LOGIT_MULTIPLIERS)
    scale /= getattr(config, "logits_scaling", None) or 1
    cap = getattr(config, "final_logit_softcapping", None)

    def postprocess(logits: Tensor) -> Tensor:
        logits = logits if scale == 1 else logits * scale
        return (logits / cap).tanh() * cap if cap else logits

    return postprocess
