"""The base model and its adapter, through Transformers and PEFT."""

import os
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from slurmtune_api.exits import Exit
from slurmtune_api.recipe import Lora
from slurmtune_api.units import format_size
from slurmtune_trainer.errors import InputError, StageError, first_line
from slurmtune_trainer.job import Job


def choose_device(job: Job) -> torch.device:
    seat = job.seat
    if not job.order.cuda:
        if cpus := job.order.cpus_per_rank:
            # The nodes of a test cluster may all be one machine, with fewer cores than they claim.
            torch.set_num_threads(max(1, min(cpus, (os.cpu_count() or 1) // seat.ranks)))
        return torch.device("cpu")
    if torch.cuda.device_count() <= seat.local_rank:
        raise StageError(
            Exit.NO_GPU,
            f"torch {torch.__version__} finds no GPU for this task. Check that runtime.python has a CUDA build of "
            "torch that fits the node's driver. On a test cluster, set gpus.emulated in the profile.",
        )
    torch.cuda.set_device(seat.local_rank)
    return torch.device("cuda", seat.local_rank)


def precision(device: torch.device) -> torch.dtype:
    """bf16 only where the hardware has it: emulated, it is many times slower than fp32."""
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float32


def autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=precision(device) == torch.bfloat16)


def load_base(folder: str, device: torch.device) -> PreTrainedModel:
    model: PreTrainedModel = AutoModelForCausalLM.from_pretrained(
        folder, dtype=precision(device), device_map=device, trust_remote_code=False
    )
    return model


def add_adapter(base: PreTrainedModel, lora: Lora, seed: int) -> PeftModel:
    torch.manual_seed(seed)
    settings: dict[str, Any] = {
        "task_type": "CAUSAL_LM",
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": lora.targets or "all-linear",
    }
    model = get_peft_model(base, LoraConfig(**settings | lora.overrides))
    assert isinstance(model, PeftModel)
    return model


def check_trainable(folder: Path, source: str, lora: Lora, gpu_memory_bytes: int | None) -> None:
    """Build the model and its adapter without weights, to meet now what would otherwise fail on the GPUs."""
    try:
        with torch.device("meta"):
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            base = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except (ValueError, OSError) as error:
        raise InputError(
            "InvalidModel", f"{source} is no causal language model that Transformers knows: {first_line(error)}"
        ) from error
    weight_bytes = 2 * base.num_parameters()
    if gpu_memory_bytes and weight_bytes > gpu_memory_bytes:
        raise InputError(
            "ModelTooLarge",
            f"The 16-bit weights of {source} take {format_size(weight_bytes)}, and each GPU must hold them all in "
            f"its {format_size(gpu_memory_bytes)}. Use a smaller model or a profile with larger GPUs.",
        )
    layers = [name for name, _ in base.named_modules()]
    if unknown := [t for t in lora.targets if not any(name == t or name.endswith(f".{t}") for name in layers)]:
        linear = {name.rpartition(".")[2] for name, layer in base.named_modules() if isinstance(layer, torch.nn.Linear)}
        raise InputError(
            "InvalidLora", f"lora.targets: {source} has no {', '.join(unknown)}. It has {', '.join(sorted(linear))}."
        )
    try:
        with torch.device("meta"):
            add_adapter(base, lora, seed=0)
    except (TypeError, ValueError) as error:
        raise InputError("InvalidLora", f"PEFT refuses lora's settings: {first_line(error)}") from error
