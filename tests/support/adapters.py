"""Adapters with random weights, on the layers that a run would train."""

import torch

from slurmtune_api.recipe import Recipe
from slurmtune_trainer.modeling.loading import load_weights
from slurmtune_trainer.modeling.lora import add_adapter, lora_config
from slurmtune_trainer.modeling.targets import choose_targets
from support.whole_run import logits


def recipe_of(base, **lora):
    return Recipe.model_validate({"model": {"source": str(base)}, "datasets": [{"source": "/rows"}], "lora": lora})


def write_adapter(folder, base, recipe, untrained_token=None):
    """As if trained. Returns its logits."""
    model = load_weights(base, recipe, dtype=torch.float32)
    targets = choose_targets(model, recipe.lora).settings
    model = add_adapter(model, lora_config(model, recipe.lora, untrained_token, targets), 0)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.02 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return logits(model)
