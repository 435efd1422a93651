"""A forward pass that scores a student against a teacher's whole distribution, in place of one right token.

The teacher runs first, and only its last hidden states at the answer positions are kept. Both LM heads are then applied
a chunk at a time, so neither model's logits are ever whole.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor

from slurmtune_trainer.data.store import TokenSequence
from slurmtune_trainer.engine.attention import HoistedPrefix
from slurmtune_trainer.engine.chunked_loss import chunked_head, logit_postprocessing
from slurmtune_trainer.engine.engine import Engine, TokenScores, forward_request
from slurmtune_trainer.engine.fused_lora import plain_lora_layers
from slurmtune_trainer.engine.packing import NO_TOKENS, ForwardRequest, IntArray
from slurmtune_trainer.engine.patches import forwards_replaced
from slurmtune_trainer.modeling.device import autocast
from slurmtune_trainer.modeling.loading import LanguageModel


class Teacher:
    """A frozen model. Given the student's own engine, it is the student with its adapter switched off."""

    def __init__(self, engine: Engine, vocabulary: int, *, shares_weights: bool = False) -> None:
        """`vocabulary` is the number of real tokens. An LM head may be padded beyond them."""
        self.engine, self.vocabulary = engine, vocabulary
        self._as_teacher: Callable[[], AbstractContextManager[None]] = nullcontext
        if shares_weights:
            self._as_teacher = lambda: _without_adapter(engine.model)

    @torch.no_grad()
    def prefill_prefix(self, tokens: IntArray) -> HoistedPrefix:
        if not len(tokens) or "sharedPrefix" not in self.engine.optimizations:
            return HoistedPrefix()
        with self._as_teacher():
            return self.engine.prefill_prefix(tokens)

    @torch.no_grad()
    def forward(
        self, requests: list[ForwardRequest], prefix: HoistedPrefix
    ) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """A state for each requested position, and the function that makes logits of such states."""
        # A student can sample one of its padding tokens, for which the teacher may have no embedding.
        requests = [one._replace(tokens=numpy.minimum(one.tokens, self.vocabulary - 1)) for one in requests]
        model, states = self.engine.model, list[Tensor]()
        head = model.get_output_embeddings()

        def keep(hidden: Tensor) -> Tensor:
            states.append(hidden.squeeze(0))
            return hidden[..., :1]

        with self._as_teacher():
            if "chunkedLoss" not in self.engine.optimizations:  # the model may change its logits in a way of its own
                return self.engine.logits(requests, prefix), lambda logits: logits
            with forwards_replaced({head: keep}):
                self.engine.logits(requests, prefix)
        # Not by calling the module, whose hooks FSDP would run for each chunk. It leaves an LM head gathered.
        project = (head if self._as_teacher is nullcontext else _below_adapter(head)).forward
        postprocess = logit_postprocessing(model)
        return states[0], lambda hidden: postprocess(project(hidden))


class DistillationPass:
    """A token's `logprobs` is minus the KL divergence, and `is_argmax` says whether both models favour the same token.

    For a teacher that is sure of the answer's own token, those are the engine's usual scores.
    """

    def __init__(self, student: Engine, teacher: Teacher, *, reverse: bool) -> None:
        """The divergence is KL(teacher, student), or with `reverse` KL(student, teacher)."""
        self._student, self._teacher, self._reverse = student, teacher, reverse
        self._teachers_prefix = teacher.prefill_prefix(NO_TOKENS)

    def prefill_prefix(self, tokens: IntArray) -> HoistedPrefix:
        self._teachers_prefix = self._teacher.prefill_prefix(tokens)
        return self._student.prefill_prefix(tokens)

    def forward(self, sequences: list[TokenSequence], prefix: HoistedPrefix | None = None) -> TokenScores:
        student, vocabulary, requests = self._student, self._teacher.vocabulary, list(map(forward_request, sequences))
        teachers_prefix = self._teachers_prefix if prefix and prefix.length else HoistedPrefix()
        states, logits_of = self._teacher.forward(requests, teachers_prefix)

        def score(logits: Tensor, chunk: Tensor) -> Tensor:
            with torch.no_grad(), autocast(chunk.device):
                wanted = logits_of(chunk)[:, :vocabulary].to(logits.device)
            logits = logits if logits.shape[1] == vocabulary else logits[:, :vocabulary]
            agrees = logits.argmax(-1) == wanted.argmax(-1)
            divergence = _Divergence.apply(logits, wanted, self._reverse)  # type: ignore[no-untyped-call]
            return torch.stack([-divergence, agrees], dim=1)

        if "chunkedLoss" in student.optimizations:
            with chunked_head(student.model, states, max(student.chunk_tokens // 2, 1), score) as outputs:
                student.logits(requests, prefix)
            scores = outputs[0]
        else:
            scores = score(student.logits(requests, prefix), states)
        return TokenScores(scores[:, 0], scores[:, 1].detach(), [len(one.logit_positions) for one in requests])


class _Divergence(torch.autograd.Function):
    """Each row's KL divergence. It keeps one tensor for backward, the gradient, where autograd would keep four."""

    @staticmethod
    def forward(context: Any, student: Tensor, teacher: Tensor, reverse: bool) -> Tensor:
        first, second = (
            logits.log_softmax(-1, dtype=torch.float32)
            for logits in ((student, teacher) if reverse else (teacher, student))
        )
        if reverse:
            terms = torch.sub(first, second, out=second).mul_(first.exp_())
            divergence = terms.sum(-1)
            gradient = terms.addcmul_(first, divergence[:, None], value=-1)
        else:
            gradient = second.exp()
            divergence = torch.sub(first, second, out=second).mul_(first.exp_()).sum(-1)
            gradient.sub_(first)
        context.save_for_backward(gradient.to(student.dtype))
        return divergence

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        (gradient,) = context.saved_tensors
        return gradient * gradients[0][:, None].to(gradient.dtype), None, None


@contextmanager
def _without_adapter(model: LanguageModel) -> Iterator[None]:
    """PEFT's disable_adapter would freeze the adapter in mid-step, and fused_lora.py does not read its flag."""
    layers = [part for part in model.modules() if isinstance(part, BaseTunerLayer | AuxiliaryTrainingWrapper)]
    was_training = model.training
    model.eval()
    for layer in layers:
        vars(layer)["_disable_adapters"] = True
    try:
        with forwards_replaced({layer: layer.base_layer.__call__ for layer in plain_lora_layers(model)}):
            yield
    finally:
        for layer in layers:
            vars(layer)["_disable_adapters"] = False
        model.train(was_training)


def _below_adapter(layer: Any) -> Any:
    layer = getattr(layer, "original_module", layer)  # of a module to save, or of trained rows
    return layer.get_base_layer() if isinstance(layer, BaseTunerLayer) else layer
