"""What a test can have each rank do before it trains."""

import torch

from slurmtune_trainer import models
from slurmtune_trainer.train import fitting, objectives


def holds_only_its_part():
    """Checks the model as it comes from the loader, before anything else could shard it."""
    real = fitting.load_base

    def load_base(*arguments, **options):
        model = real(*arguments, **options)
        assert sum(weight.to_local().numel() for weight in model.parameters()) <= 0.55 * model.num_parameters()
        return model

    fitting.load_base = load_base


def in_bf16():
    models.precision = fitting.precision = lambda _: torch.bfloat16


def short_of_memory():
    """A CPU cannot be made to raise a GPU's error."""
    real = objectives.predict

    def predict(model, sequences):
        if not model.is_activation_checkpointing:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(model, sequences)

    objectives.predict = predict
