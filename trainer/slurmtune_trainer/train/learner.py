"""One optimiser step, the same however its rows are split over micro-batches and ranks."""

import math
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from transformers import get_scheduler

from slurmtune_api.exits import Exit
from slurmtune_api.recipe import Recipe
from slurmtune_trainer.errors import StageError
from slurmtune_trainer.records import Trained
from slurmtune_trainer.train.objectives import Objective, Piece
from slurmtune_trainer.train.passes import Passes

_SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant": "constant_with_warmup"}


class Learner:
    def __init__(self, passes: Passes, objective: Objective, recipe: Recipe, total_steps: int) -> None:
        self.history = Trained()
        self.learning_rate = self.gradient_norm = 0.0
        self.passes, self.objective, self._recipe = passes, objective, recipe
        model = passes.model.train()
        self._weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._shards = [weight for weight in self._weights.values() if isinstance(weight, DTensor)]

        # The gradients of whole weights are views of one tensor, with the loss at its end, so ranks exchange them in
        # one call. That includes an adapter on a sharded model. FSDP looks after those of shards.
        whole = [weight for weight in self._weights.values() if not isinstance(weight, DTensor)]
        sizes = [weight.numel() for weight in whole]
        self._sums = torch.zeros(sum(sizes) + 1, device=model.device)
        for weight, gradient in zip(whole, self._sums.split([*sizes, 1]), strict=False):
            weight.grad = gradient.view_as(weight)

        self._optimizer = _optimizer(list(self._weights.values()), recipe)
        # Transformers' warm-up starts at a rate of 0. That point is left out, so that no step is wasted.
        warmup, kind = math.ceil(recipe.training.warmup * total_steps), _SCHEDULES[recipe.training.schedule]
        self._schedule = get_scheduler(kind, self._optimizer, warmup, total_steps + bool(warmup)).lr_lambdas[0]
        self._first_point = int(warmup > 0)

    @property
    def step(self) -> int:
        return len(self.history.losses)

    def learn(self, pieces: list[Piece]) -> None:
        loss = self.compute_gradients(pieces)
        norm = torch.nn.utils.clip_grad_norm_(self._weights.values(), self._recipe.training.max_grad_norm or math.inf)
        self.gradient_norm = float(norm.full_tensor() if isinstance(norm, DTensor) else norm)
        if not (math.isfinite(loss) and math.isfinite(self.gradient_norm)):
            what = f"gradient became {self.gradient_norm}" if math.isfinite(loss) else f"loss became {loss}"
            raise _not_finite(what, self.step + 1)
        self._update(self._recipe.learning_rate * self._schedule(self._first_point + self.step))
        self.history.losses.append(loss)

    def compute_gradients(self, pieces: list[Piece]) -> float:
        """Leave the gradient of the step's mean loss on every rank, and return that loss."""
        passes, divisor = self.passes, self.objective.divisor(pieces)
        scale = passes.ranks.count if self._shards else 1  # FSDP averages over ranks, where a sum is wanted

        def accumulate() -> None:
            self._sums.zero_()
            for shard in self._shards:
                shard.grad = None
            for _, losses in passes.over(pieces, self.objective.losses, hash((self._recipe.training.seed, self.step))):
                loss = losses.sum() / divisor
                (loss * scale).backward()
                self._sums[-1] += loss.detach()

        passes.retrying(accumulate)
        self._fill_missing_gradients()
        passes.ranks.sum_in_place(self._sums)
        return self._sums[-1].item()

    def watch(self, pieces: list[Piece]) -> None:
        """Record the loss on held-out pieces."""
        self.history.holdout_losses[self.step] = self.loss_on(pieces, "held-out loss")

    def loss_on(self, pieces: list[Piece], name: str) -> float:
        losses = self.passes.measured(pieces, self.objective.losses)
        if not math.isfinite(loss := losses.sum().item() / self.objective.divisor(pieces)):
            raise _not_finite(f"{name} became {loss}", self.step)
        return loss

    def _fill_missing_gradients(self) -> None:
        """So that every weight has an optimiser state, sharded or not."""
        for shard in self._shards:
            shard.grad = torch.zeros_like(shard) if shard.grad is None else shard.grad

    def _update(self, learning_rate: float) -> None:
        self.learning_rate = learning_rate
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        self._optimizer.step()

    def state(self) -> dict[str, dict[str, Any]]:
        """The live tensors of each weight, by its name, to save or to load into."""
        if not self._optimizer.state:
            # An optimiser makes its state at its first step, so it takes one that changes nothing.
            self._fill_missing_gradients()
            self._update(0)
        return {
            name: {"weight": weight.detach(), **self._optimizer.state[weight]} for name, weight in self._weights.items()
        }

    def restored(self, state: dict[str, dict[str, Any]], history: Trained) -> None:
        """After a load into `state()`, which fills its tensors in place but replaces its numbers."""
        for name, weight in self._weights.items():
            self._optimizer.state[weight]["step"] = state[name]["step"]
        self.history = history


def _not_finite(what: str, step: int) -> StageError:
    return StageError(Exit.LOSS_NOT_FINITE, f"The {what} at step {step}. Lower training.learningRate.")


def _optimizer(weights: list[torch.nn.Parameter], recipe: Recipe) -> torch.optim.Optimizer:
    groups = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": recipe.training.weight_decay},
        {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},  # norms and biases
    ]
    if recipe.training.optimizer == "adamw8bit":
        from bitsandbytes.optim.adamw import AdamW8bit

        eight_bit: torch.optim.Optimizer = AdamW8bit(groups, lr=recipe.learning_rate)
        return eight_bit
    return torch.optim.AdamW(groups, lr=recipe.learning_rate, fused=True)
