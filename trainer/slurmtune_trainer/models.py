"""The base model and its adapter, through Transformers and PEFT."""

import os
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, PreTrainedModel

from slurmtune_api.exits import Exit
from slurmtune_api.recipe import Lora
from slurmtune_trainer.errors import InputError, StageError
from slurmtune_trainer.job import Job

LanguageModel = PreTrainedModel | PeftModel
_FEWEST_PARAMETERS_FOR_THREADS = 10**7  # below this, waking a thread takes longer than the work that it gets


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
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype=precision(device), device_map=device, trust_remote_code=False, output_loading_info=True
        )
    except torch.OutOfMemoryError as error:
        message = f"The model's weights alone, as {precision(device)}, do not fit the GPU. Use larger GPUs."
        raise StageError(Exit.GPU_OUT_OF_MEMORY, message) from error
    model: PreTrainedModel = loaded[0]
    if missing := sorted(loaded[1]["missing_keys"]):  # Transformers would fill them with random numbers
        raise InputError(
            "InvalidModel", f"{folder} lacks {len(missing)} weights, such as {missing[0]}. Save the model again."
        )
    if model.num_parameters() < _FEWEST_PARAMETERS_FOR_THREADS:
        torch.set_num_threads(1)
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
