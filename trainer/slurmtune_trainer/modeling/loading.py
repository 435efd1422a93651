"""Loads the base model through Transformers, and reads its config."""

from collections.abc import Iterator
from contextlib import nullcontext
from copy import deepcopy
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from peft import PeftModel
from safetensors import safe_open
from torch.distributed.fsdp import FSDPModule
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    BitsAndBytesConfig,
    FineGrainedFP8Config,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils.import_utils import is_timm_available
from transformers.utils.quantization_config import Mxfp4Config

from slurmtune_api.exits import Exit
from slurmtune_api.recipe import Recipe
from slurmtune_trainer.core.errors import InputError, StageError
from slurmtune_trainer.modeling.device import precision
from slurmtune_trainer.modeling.quantised_experts import quantising_experts

LanguageModel = PreTrainedModel | PeftModel
TINY_PARAMETERS = 10**7  # below this, waking a thread takes longer than the work that it gets
DEQUANTIZABLE = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}


def read_config(folder: str | Path, recipe: Recipe) -> PreTrainedConfig:
    config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=recipe.model.trust_remote_code)
    return config


def quantization_of(config: PreTrainedConfig) -> str | None:
    """How the checkpoint's weights are stored, such as fp8. None for plain numbers."""
    found = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )
    return str(found.get("quant_method", "an unknown method")) if found else None


def setting(config: PreTrainedConfig, *names: str) -> Any:
    """The first of these config fields that the language model has. Where its layers differ, the largest."""
    text = config.get_text_config()
    layers = list(text.per_layer_config) if text.is_heterogeneous else [text]
    for name in names:
        if found := [value for layer in layers if (value := getattr(layer, name, None))]:
            values = [item for value in found for item in (value if isinstance(value, list) else [value])]
            return values[0] if isinstance(values[0], dict) else max(values)
    return None


def positions_of(config: PreTrainedConfig) -> int | None:
    """The maximum length, only for a model with learned position embeddings, which crashes beyond it."""
    positions: int | None = None if setting(config, "rope_parameters") else setting(config, "max_position_embeddings")
    return positions


def context_of(config: PreTrainedConfig) -> int | None:
    """The longest input that the model was made for. Some RoPE scalings go beyond the config's own figure."""
    stated, rope = setting(config, "max_position_embeddings"), setting(config, "rope_parameters") or {}
    if not stated or rope.get("rope_type") not in ("yarn", "dynamic"):
        return stated or None
    return int(max(stated, (rope.get("original_max_position_embeddings") or stated) * (rope.get("factor") or 1)))


def lacks_package_for_towers(config: PreTrainedConfig) -> bool:
    """Gemma 3n's vision tower comes from timm. Its language model does not need that."""
    from_timm = hasattr(getattr(config, "vision_config", None), "model_args")
    return from_timm and not is_timm_available() and type(config.get_text_config()) in MODEL_FOR_CAUSAL_LM_MAPPING


def model_class(config: PreTrainedConfig) -> Any:
    """A model with a vision tower is loaded whole. Its text-only class would lose the tower at the next save."""
    if lacks_package_for_towers(config):
        return MODEL_FOR_CAUSAL_LM_MAPPING[type(config.get_text_config())]
    return AutoModelForImageTextToText if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING else AutoModelForCausalLM


def from_config(config: PreTrainedConfig, recipe: Recipe, dtype: torch.dtype | None = None) -> PreTrainedModel:
    """In plain numbers, however the checkpoint is stored."""
    config = deepcopy(config.get_text_config() if lacks_package_for_towers(config) else config)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    trust = recipe.model.trust_remote_code
    model: PreTrainedModel = model_class(config).from_config(config, dtype=dtype, trust_remote_code=trust)
    return model


def load_weights(folder: str | Path, recipe: Recipe, **options: Any) -> PreTrainedModel:
    config = read_config(folder, recipe)
    if quantization := DEQUANTIZABLE.get(quantization_of(config) or ""):
        options["quantization_config"] = quantization(dequantize=True)
    try:
        loaded: Any = model_class(config).from_pretrained(
            folder,
            trust_remote_code=recipe.model.trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            use_kernels=False,  # or Transformers would fetch code from the Hub, with the GPUs held
            **options,
        )
    except torch.OutOfMemoryError as error:
        advice = "Set gpus.memory in the profile, and the plan will say what does."
        raise StageError(Exit.GPU_OUT_OF_MEMORY, f"The model's weights alone do not fit. {advice}") from error
    except RuntimeError as error:
        if "conversion of the weights" not in str(error):
            raise
        message = f"Transformers cannot convert the weights of {folder} to its own layout. The log says which."
        raise InputError("InvalidModel", message) from error
    # Transformers would fill them with random numbers.
    if missing := sorted([*loaded[1]["missing_keys"], *(name for name, *_ in loaded[1]["mismatched_keys"])]):
        message = f"{folder} lacks {len(missing)} weights of its config, such as {missing[0]}. Save the model again."
        raise InputError("InvalidModel", message)
    model: PreTrainedModel = loaded[0]
    return model


def read_weights(file: str, keys: list[str] | None = None) -> Iterator[tuple[str, torch.Tensor]]:
    """Memory-mapped anew each time, so that the pages of one reading go with its tensors."""
    if not file.endswith(".safetensors"):
        weights = torch.load(file, map_location="cpu", mmap=is_zipfile(file), weights_only=True)
        yield from ((key, weights[key]) for key in keys or weights)
        return
    with safe_open(file, "pt") as opened:
        yield from ((key, opened.get_tensor(key)) for key in keys or opened.keys())


def load_base(folder: str | Path, recipe: Recipe, device: torch.device, **options: Any) -> PreTrainedModel:
    """Loads the model onto the device, in its precision, and in 4 bits for QLoRA. `options` override that."""
    defaults: dict[str, Any] = {"dtype": precision(device), "device_map": device}
    if recipe.tuning == "qlora":
        defaults["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=precision(device),
        )
        if options.get("device_map") == "auto":
            # Transformers counts fused experts at 16 bits, and would refuse a mixture that fits in 4.
            gpus = range(torch.cuda.device_count())
            defaults["max_memory"] = {gpu: 4 * torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus}
    with quantising_experts() if recipe.tuning == "qlora" else nullcontext():
        model = load_weights(folder, recipe, **defaults | options)
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            # On such CPUs, bitsandbytes repacks weights at the first inference into a form that cannot be trained on.
            vars(layer)["support_avx512bf16_for_cpu"] = False
    if model.num_parameters() < TINY_PARAMETERS:
        torch.set_num_threads(1)
    return model


def reshard(model: LanguageModel) -> None:
    for part in model.modules():
        if isinstance(part, FSDPModule):
            part.reshard()


def towers(model: PreTrainedModel) -> list[str]:
    """The names of the parts that text never reaches, such as a vision tower and its projector."""
    if model.config.get_text_config() is model.config:
        return []
    language = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    found: list[str] = []
    for name, part in model.named_modules():
        weights = set(part.parameters())
        if weights and not weights & language and not name.startswith(tuple(f"{tower}." for tower in found)):
            found.append(name)
    return found


def language_modules(model: PreTrainedModel) -> dict[str, torch.nn.Module]:
    """All modules outside the towers, by name."""
    excluded = tuple(f"{tower}." for tower in towers(model))
    return {name: part for name, part in model.named_modules() if name and not f"{name}.".startswith(excluded)}


def unwrap(model: LanguageModel) -> PreTrainedModel:
    """Without PEFT's wrapper. The adapter's layers are still inside."""
    found: Any = model.get_base_model() if isinstance(model, PeftModel) else model
    assert isinstance(found, PreTrainedModel)
    return found


def layers_of(model: LanguageModel) -> list[torch.nn.Module]:
    decoder = unwrap(model).get_decoder()
    count = decoder.config.get_text_config().num_hidden_layers
    stacks = (part for part in decoder.modules() if isinstance(part, torch.nn.ModuleList) and len(part) == count)
    return list(next(stacks, []))
