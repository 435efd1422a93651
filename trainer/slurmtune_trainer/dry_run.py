"""Builds the model and its adapter without weights, to meet in prepare what would otherwise fail on the GPUs."""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from slurmtune_api.recipe import Lora
from slurmtune_api.units import format_size
from slurmtune_trainer.checks import Capacity
from slurmtune_trainer.errors import InputError, first_line
from slurmtune_trainer.models import add_adapter


def dry_run(folder: Path, source: str, lora: Lora, gpu_memory_bytes: int | None) -> Capacity:
    base = _empty_model(folder, source)
    weight_bytes = 2 * base.num_parameters()
    if gpu_memory_bytes and weight_bytes > gpu_memory_bytes:
        raise InputError(
            "ModelTooLarge",
            f"The 16-bit weights of {source} take {format_size(weight_bytes)}, and each GPU must hold them all in "
            f"its {format_size(gpu_memory_bytes)}. Use a smaller model or a profile with larger GPUs.",
        )
    config = base.config.get_text_config()
    positions = None if getattr(config, "rope_parameters", None) else getattr(config, "max_position_embeddings", None)
    _check_adapter(base, source, lora)
    return Capacity(vocabulary=config.vocab_size, positions=positions)


def _empty_model(folder: Path, source: str) -> PreTrainedModel:
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            model: PreTrainedModel = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except (ValueError, OSError, ImportError) as error:
        raise InputError(
            "InvalidModel", f"Transformers cannot build {source} as a causal language model: {first_line(error)}"
        ) from error
    if getattr(config, "quantization_config", None):
        raise InputError("InvalidModel", f"{source} is quantised. Use the 16-bit model that it was made from.")
    return model


def _check_adapter(base: PreTrainedModel, source: str, lora: Lora) -> None:
    layers = [name for name, _ in base.named_modules()]
    if unknown := [t for t in lora.targets if not any(name == t or name.endswith(f".{t}") for name in layers)]:
        linear = {name.rpartition(".")[2] for name, layer in base.named_modules() if isinstance(layer, torch.nn.Linear)}
        raise InputError(
            "InvalidLora", f"lora.targets: {source} has no {', '.join(unknown)}. It has {', '.join(sorted(linear))}."
        )
    try:
        with torch.device("meta"):
            model = add_adapter(base, lora, seed=0)
    except (TypeError, ValueError) as error:
        raise InputError("InvalidLora", f"PEFT refuses lora's settings: {first_line(error)}") from error
    if not any(weight.requires_grad for weight in model.parameters()):
        raise InputError("InvalidLora", "lora.overrides leaves nothing to train. Remove what freezes the adapter.")
