"""One optimizer step. Without dropout, its result is the same however the batch is split over ranks and passes."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from transformers import get_scheduler

from slurmtune_api.base import Json
from slurmtune_api.exits import Exit
from slurmtune_api.recipe import Recipe
from slurmtune_trainer.core.errors import StageError
from slurmtune_trainer.core.records import LossHistory
from slurmtune_trainer.engine.attention import HoistedPrefix
from slurmtune_trainer.tasks.base import Sample, Task
from slurmtune_trainer.training.balancing import BalancingLoss
from slurmtune_trainer.training.micro_batch_runner import MicroBatchRunner

_SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant": "constant_with_warmup"}


class Trainer:
    def __init__(self, runner: MicroBatchRunner, task: Task[Any], total_steps: int, balancing: float = 0) -> None:
        """`balancing` is the coefficient of a mixture's router balancing loss."""
        self.history = LossHistory()
        self.learning_rate = self.gradient_norm = 0.0
        self.runner, self.task, self._recipe = runner, task, task.recipe
        model = runner.model.train()
        runner.engine.temperature = task.sampling.temperature if task.sampling else 1.0
        self._weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._fsdp_weights = [weight for weight in self._weights.values() if isinstance(weight, DTensor)]
        self._balancing = BalancingLoss(runner, balancing) if balancing else None
        for part in model.modules():
            if isinstance(part, FSDPModule):  # it would average over the ranks, where a sum is wanted
                part.set_gradient_divide_factor(1.0)
                part.set_force_sum_reduction_for_comms(True)

        # There is no DDP wrapper. The gradients of unsharded weights, and the loss, are views of one flat bucket,
        # which the ranks sum in one all-reduce a step. FSDP reduces the gradients of its own weights.
        unsharded = [weight for weight in self._weights.values() if not isinstance(weight, DTensor)]
        sizes = [weight.numel() for weight in unsharded]
        self._bucket = torch.zeros(sum(sizes) + 1, device=model.device)
        *gradients, self._loss = self._bucket.split([*sizes, 1])
        for weight, gradient in zip(unsharded, gradients, strict=True):
            weight.grad = gradient.view_as(weight)

        self._optimizer = _optimizer(list(self._weights.values()), self._recipe)
        # Transformers' warm-up starts at a rate of 0. That point is left out, so that no step is wasted.
        training = self._recipe.training
        warmup = math.ceil(training.warmup * total_steps) if training.warmup_steps is None else training.warmup_steps
        kind = _SCHEDULES[training.schedule]
        self._lr_factor = get_scheduler(kind, self._optimizer, warmup, total_steps + bool(warmup)).lr_lambdas[0]
        self._schedule_offset = int(warmup > 0)

    @property
    def step(self) -> int:
        """How many steps are done."""
        return len(self.history.losses)

    def train_step(self, samples: list[Sample]) -> None:
        """`samples` is the global batch. Every rank gets all of it, and computes its own part."""
        divisor, computed = self.task.loss_divisor(samples), [sample for sample in samples if sample.has_gradient]
        if self._balancing and computed:
            self._balancing.begin_step(computed)
        self.runner.retry_on_oom(lambda: self._accumulate_gradients(computed, divisor))
        self._fill_missing_gradients()
        self.runner.group.all_reduce(self._bucket)
        loss = self._loss.item()
        self.gradient_norm = _clip_gradients(self._weights.values(), self._recipe.training.max_grad_norm or math.inf)
        if not (math.isfinite(loss) and math.isfinite(self.gradient_norm)):
            what = f"gradient became {self.gradient_norm}" if math.isfinite(loss) else f"loss became {loss}"
            raise not_finite(what, self.step + 1)
        self._optimizer_step(self._recipe.learning_rate * self._lr_factor(self._schedule_offset + self.step))
        self.history.losses.append(loss)

    def _accumulate_gradients(self, samples: list[Sample], divisor: int) -> None:
        """Forward and backward over this rank's micro-batches. It starts from zero, so it can be retried."""
        runner, step_seed = self.runner, hash((self._recipe.training.seed, self.step))
        self._bucket.zero_()
        for weight in self._fsdp_weights:
            weight.grad = None

        for indexes, prefix in runner.micro_batches(samples):
            torch.manual_seed(hash((step_seed, *indexes[:1])))  # so dropout needs no saved random state
            loss = self._micro_batch_loss([samples[index] for index in indexes], prefix, divisor)
            loss.backward()
            self._loss += loss.detach()

    def _micro_batch_loss(self, samples: list[Sample], prefix: HoistedPrefix, divisor: int) -> torch.Tensor:
        if not self._balancing:
            return self.runner.forward(samples, prefix, self.task.losses).sum() / divisor
        losses, balancing_loss = self._balancing.forward(samples, prefix, self.task.losses)
        return losses.sum() / divisor + balancing_loss

    def validate(self, samples: list[Sample]) -> None:
        self.history.holdout_losses[self.step] = self.checked_loss(samples, "held-out loss")

    def checked_loss(self, samples: list[Sample], name: str) -> float:
        """The mean loss, with no gradients. Raises if it is not finite."""
        loss = self.runner.evaluate(samples, self.task.losses).sum().item() / self.task.loss_divisor(samples)
        if not math.isfinite(loss):
            raise not_finite(f"{name} became {loss}", self.step)
        return loss

    def _fill_missing_gradients(self) -> None:
        """So that every weight has an optimizer state, sharded or not."""
        for weight in self._fsdp_weights:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad

    def _optimizer_step(self, learning_rate: float) -> None:
        self.learning_rate = learning_rate
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        self._optimizer.step()

    def state_dict(self) -> dict[str, dict[str, Any]]:
        """The live tensors of each weight, by its name, to save or to load into."""
        if not self._optimizer.state:
            # An optimizer makes its state at its first step, so it takes one that changes nothing.
            self._fill_missing_gradients()
            self._optimizer_step(0)
        return {
            name: {"weight": weight.detach(), **self._optimizer.state[weight]} for name, weight in self._weights.items()
        }

    def finish_loading(self, state: dict[str, dict[str, Any]], history: LossHistory) -> None:
        """After a load into `state_dict()`, which fills its tensors in place but replaces its numbers."""
        for name, weight in self._weights.items():
            self._optimizer.state[weight]["step"] = state[name]["step"]
        self.history = history


def not_finite(what: str, step: int) -> StageError:
    return StageError(Exit.LOSS_NOT_FINITE, f"The {what} at step {step}. Lower training.learningRate.")


def _by_mesh(weights: Iterable[torch.nn.Parameter]) -> list[list[torch.nn.Parameter]]:
    """Whole weights, sharded ones and spread experts. torch's operations on lists take only one kind at a time."""
    groups = defaultdict(list)
    for weight in weights:
        groups[weight.device_mesh if isinstance(weight, DTensor) else None].append(weight)
    return list(groups.values())


def _clip_gradients(weights: Iterable[torch.nn.Parameter], max_norm: float) -> float:
    """Returns their norm before clipping."""
    groups = _by_mesh(weights)
    norms = [get_total_norm([weight.grad for weight in group if weight.grad is not None]) for group in groups]
    total = torch.stack([norm.full_tensor() if isinstance(norm, DTensor) else norm for norm in norms]).norm()
    for group in groups:
        clip_grads_with_norm_(group, max_norm, total)
    return float(total)


def _optimizer(weights: list[torch.nn.Parameter], recipe: Recipe) -> torch.optim.Optimizer:
    matrices = [weight for weight in weights if weight.ndim > 1]
    vectors = [weight for weight in weights if weight.ndim <= 1]  # norms and biases
    groups = [
        {"params": group, "weight_decay": decay}
        for kind, decay in ((matrices, recipe.training.weight_decay), (vectors, 0.0))
        for group in _by_mesh(kind)
    ]
    adam = recipe.training.adam
    settings: Json = {"lr": recipe.learning_rate, "betas": (adam.beta1, adam.beta2), "eps": adam.epsilon}
    if recipe.training.optimizer == "adamw8bit":
        from bitsandbytes.optim.adamw import AdamW8bit

        eight_bit: torch.optim.Optimizer = AdamW8bit(groups, **settings)
        return eight_bit
    return torch.optim.AdamW(groups, **settings, fused=True)
