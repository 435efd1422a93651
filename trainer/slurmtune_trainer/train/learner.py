"""One optimiser step, the same however its rows are split over micro-batches and ranks."""

import gc
import logging
import math
from collections.abc import Callable
from typing import Any

import torch
from peft import PeftModel
from transformers import get_scheduler

from slurmtune_api.exits import Exit
from slurmtune_api.recipe import Training
from slurmtune_trainer.data.store import Sequence
from slurmtune_trainer.errors import StageError
from slurmtune_trainer.fingerprint import DEFAULT_LEARNING_RATE
from slurmtune_trainer.train.batches import micro_batches, share_of_rank
from slurmtune_trainer.train.loss import summed_loss
from slurmtune_trainer.train.ranks import Ranks

log = logging.getLogger(__name__)
_SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant": "constant_with_warmup"}


def default_token_budget(device: torch.device) -> int:
    """One row already fills a CPU, so there a larger batch would only add padding."""
    return 8192 if device.type == "cuda" else 0


class Learner:
    def __init__(
        self, model: PeftModel, training: Training, total_steps: int, ranks: Ranks, beat: Callable[[], None]
    ) -> None:
        self.model = model.train()
        self.losses: list[float] = []
        self.token_budget = default_token_budget(model.device)
        self._training, self._ranks, self._beat = training, ranks, beat
        self._weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}

        # All gradients are views of one tensor, with the loss at its end, so ranks exchange them in one call.
        sizes = [weight.numel() for weight in self._weights.values()]
        self._sums = torch.zeros(sum(sizes) + 1, device=model.device)
        for weight, gradient in zip(self._weights.values(), self._sums[:-1].split(sizes), strict=True):
            weight.data = weight.data.float()  # small updates vanish in bf16
            weight.grad = gradient.view_as(weight)

        self._optimizer = torch.optim.AdamW(
            self._weights.values(),
            lr=training.learning_rate or DEFAULT_LEARNING_RATE,
            weight_decay=training.weight_decay,
            fused=True,
        )
        # Transformers' warm-up starts at a rate of 0. That point is left out, so that no step is wasted.
        warmup = math.ceil(training.warmup * total_steps)
        schedule = get_scheduler(_SCHEDULES[training.schedule], self._optimizer, warmup, total_steps + bool(warmup))
        self._schedule, self._first_point = schedule.lr_lambdas[0], int(warmup > 0)

    @property
    def step(self) -> int:
        return len(self.losses)

    @property
    def state_bytes(self) -> int:
        """The weights and AdamW's two moments."""
        return 3 * self._sums.nbytes

    def learn(self, sequences: list[Sequence]) -> None:
        loss = self.compute_gradients(sequences)
        norm = torch.nn.utils.clip_grad_norm_(self._weights.values(), self._training.max_grad_norm or math.inf)
        if not (math.isfinite(loss) and norm.isfinite()):
            what = f"gradient became {norm.item()}" if math.isfinite(loss) else f"loss became {loss}"
            raise StageError(Exit.LOSS_NOT_FINITE, f"The {what} at step {self.step + 1}. Lower training.learningRate.")
        self._optimizer.param_groups[0]["lr"] = self._optimizer.defaults["lr"] * self._schedule(
            self._first_point + self.step
        )
        self._optimizer.step()
        self.losses.append(loss)

    def compute_gradients(self, sequences: list[Sequence]) -> float:
        """Leave the gradient of the mean loss per answer token on every rank, and return that loss."""
        lengths = [len(sequence.tokens) for sequence in sequences]
        share = share_of_rank(lengths, self._ranks.rank, self._ranks.count)
        while True:
            batches = micro_batches(share, lengths, self.token_budget)
            try:
                self._accumulate(sequences, batches)
                break
            except torch.OutOfMemoryError:
                # No other rank is involved yet, so this one can try again, and the job keeps its GPUs.
                if not self._use_less_memory([len(batch) * lengths[batch[0]] for batch in batches if len(batch) > 1]):
                    raise
            gc.collect()
            torch.cuda.empty_cache()
        self._ranks.sum_in_place(self._sums)
        return self._sums[-1].item()

    def _accumulate(self, sequences: list[Sequence], batches: list[list[int]]) -> None:
        answer_tokens = sum(sum(sequence.trained) for sequence in sequences)
        self._sums.zero_()
        for batch in batches:
            torch.manual_seed(hash((self._training.seed, self.step, batch[0])))  # dropout then needs no saved state
            loss = summed_loss(self.model, [sequences[index] for index in batch]) / answer_tokens
            loss.backward()
            self._sums[-1] += loss.detach()
            self._beat()

    def _use_less_memory(self, divisible_batch_sizes: list[int]) -> bool:
        if divisible_batch_sizes:
            self.token_budget = max(divisible_batch_sizes) // 2
            log.warning("Out of GPU memory: trying micro-batches of %d tokens", self.token_budget)
        elif not self.model.is_gradient_checkpointing:
            self.model.gradient_checkpointing_enable({"use_reentrant": False})
            log.warning("Out of GPU memory with one row: recomputing activations from now on")
        else:
            return False
        return True

    def state(self) -> dict[str, Any]:
        weights = {name: weight.detach() for name, weight in self._weights.items()}
        return {"weights": weights, "optimizer": self._optimizer.state_dict(), "losses": self.losses}

    def restore(self, state: dict[str, Any]) -> None:
        for name, weight in self._weights.items():
            weight.data.copy_(state["weights"][name])
        self._optimizer.load_state_dict(state["optimizer"])
        self.losses = state["losses"]
