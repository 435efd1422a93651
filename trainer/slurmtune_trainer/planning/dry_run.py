"""Builds the model and its adapter on the meta device, to find in prepare what would otherwise fail on the GPUs."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model_state_dict
from safetensors import safe_open
from transformers import PreTrainedModel

from slurmtune_api.recipe import Recipe
from slurmtune_trainer.core.errors import InputError, first_line
from slurmtune_trainer.core.records import ModelShape
from slurmtune_trainer.engine.compatibility import find_unsupported
from slurmtune_trainer.hub.model_files import ADAPTER_WEIGHTS, ModelFiles
from slurmtune_trainer.modeling import loading
from slurmtune_trainer.modeling.export import stored_dtype
from slurmtune_trainer.modeling.loading import LanguageModel, from_config, read_config, unwrap
from slurmtune_trainer.modeling.lora import add_adapter, freeze_towers, lora_config, without_dropout
from slurmtune_trainer.tasks.base import task_for

# PEFT checks few of its settings, so a value of the wrong type fails wherever it is first used.
_PEFT_ERRORS = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, ImportError, NotImplementedError)


def dry_run(files: ModelFiles, recipe: Recipe) -> ModelShape:
    base = _empty_model(files.model, recipe)
    sizes = _sizes(base)
    model: LanguageModel = base
    if files.adapter:
        model = _with_earlier_adapter(base, files.adapter, str(recipe.model.adapter))
    elif recipe.tuning != "full" and recipe.trains:
        model = _with_new_adapter(base, recipe)
    if recipe.tuning == "full":
        model = freeze_towers(_empty_model(files.model, recipe))
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad and recipe.trains}
    return ModelShape(
        **sizes,
        trainable=sum(weight.numel() for weight in trained.values()),
        trained_layers=_trained_layer_names(model, list(trained)),
        unshardable=_unshardable(model, recipe),
        unsupported=find_unsupported(
            model if task_for(recipe).allows_dropout else without_dropout(model),
            trains=recipe.trains,
            longest=recipe.data.max_length,
        ),
    )


def _empty_model(folder: Path, recipe: Recipe) -> PreTrainedModel:
    source = recipe.model.source
    try:
        config = read_config(folder, recipe)
        with torch.device("meta"):
            model = from_config(config, recipe, stored_dtype(config))
    except (ValueError, OSError, ImportError) as error:
        cause = "it brings its own code. Set model.trustRemoteCode" if "trust_remote_code" in str(error) else None
        message = f"Transformers cannot build {source} as a causal language model: {cause or first_line(error)}"
        raise InputError("InvalidModel", message) from error
    if getattr(config, "quantization_config", None):
        raise InputError("InvalidModel", f"{source} is quantised. Use the 16-bit model that it was made from.")
    return model


def _sizes(model: PreTrainedModel) -> dict[str, Any]:
    config, head = model.config.get_text_config(), model.get_output_embeddings()
    setting = partial(loading.setting, config)
    heads = setting("num_attention_heads") or 1
    head_width = setting("head_dim") or config.hidden_size // heads
    decoder = dict(model.get_decoder().named_parameters())
    experts = sum(weight.numel() for name, weight in decoder.items() if ".experts." in name)
    top_k = setting("num_experts_per_tok") if experts else None
    active_share = top_k / setting("num_experts", "num_local_experts", "n_routed_experts") if top_k else 1
    in_layers = sum(weight.numel() for weight in decoder.values()) - config.vocab_size * config.hidden_size
    linear = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear) and layer is not head]
    width = setting("moe_intermediate_size", "intermediate_size") or 4 * config.hidden_size
    return {
        "parameters": model.num_parameters(),
        "stored_bytes": model.dtype.itemsize,
        "quantisable": sum(layer.weight.numel() for layer in linear),
        "active": round(in_layers - experts * (1 - active_share)) + head.weight.numel(),
        "largest_layer": in_layers // config.num_hidden_layers,
        "layers": config.num_hidden_layers,
        "hidden": config.hidden_size,
        "queries": heads * head_width,
        "keys": (setting("num_key_value_heads") or heads) * head_width,
        "feed_forward": width * (top_k or 1),
        "vocabulary": config.vocab_size,
        "positions": loading.positions_of(config),
    }


def _with_new_adapter(base: PreTrainedModel, recipe: Recipe) -> PeftModel:
    linear = {name.rpartition(".")[2] for name, layer in base.named_modules() if isinstance(layer, torch.nn.Linear)}
    names = [name for name, _ in (*base.named_modules(), *base.named_parameters())]
    # PEFT knows the two halves of fused experts by their names from before they were fused.
    names += [name.replace("gate_up", half) for name in names for half in ("gate", "up") if ".experts." in name]
    if unknown := [t for t in recipe.lora.targets if not any(name == t or name.endswith(f".{t}") for name in names)]:
        message = f"{recipe.model.source} has no {', '.join(unknown)}. It has {', '.join(sorted(linear))}."
        raise InputError("InvalidLora", f"lora.targets: {message}")
    try:
        with torch.device("meta"):
            model = add_adapter(base, lora_config(base, recipe.lora), seed=0)
    except re.error as error:
        raise InputError("InvalidLora", f"lora.overrides: {_bad_pattern(error, recipe.lora.overrides)}") from error
    except _PEFT_ERRORS as error:
        raise InputError("InvalidLora", f"PEFT refuses lora's settings: {first_line(error)}") from error
    if not any(weight.requires_grad for weight in model.parameters()):
        raise InputError("InvalidLora", "lora.overrides leaves nothing to train. Remove what freezes the adapter.")
    return model


def _with_earlier_adapter(base: PreTrainedModel, folder: Path, name: str) -> PeftModel:
    try:
        config = PeftConfig.from_pretrained(str(folder))
        if not isinstance(config, LoraConfig):
            raise ValueError("it is no LoRA adapter")
        config.inference_mode, config.base_model_name_or_path = False, None
        with torch.device("meta"):
            model = add_adapter(base, config, seed=0)
    except re.error as error:
        message = f"The adapter_config.json of {name}: {_bad_pattern(error, vars(config))}"
        raise InputError("InvalidModel", message) from error
    except _PEFT_ERRORS as error:
        raise InputError("InvalidModel", f"{name} does not fit model.source: {first_line(error)}") from error
    # PEFT converts the adapters of unfused experts as it loads them, so their names say nothing here.
    if (folder / ADAPTER_WEIGHTS).exists() and not config.target_parameters:
        with safe_open(folder / ADAPTER_WEIGHTS, "pt") as file:
            stored = {key: file.get_slice(key).get_shape() for key in file.keys() if ".lora_" in key}  # noqa: SIM118
        wanted = get_peft_model_state_dict(model, save_embedding_layers=False)
        if stored != {key: list(weight.shape) for key, weight in wanted.items() if ".lora_" in key}:
            raise InputError("InvalidModel", f"{name} was trained on a model of another shape. Check model.source.")
    return model


def _bad_pattern(error: re.error, settings: dict[str, Any]) -> str:
    """PEFT puts most patterns inside one of its own, so the culprit is the longest setting that is part of that."""
    suspects = [
        (field, text)
        for field, value in settings.items()
        for text in (value if isinstance(value, dict | list | set) else [value])
        if isinstance(text, str) and text in str(error.pattern)
    ]
    field, text = max(suspects, key=lambda suspect: len(suspect[1]), default=("a setting", str(error.pattern)))
    advice = "Write .* for any text, and a backslash before a sign that is meant as it is."
    return f"{field} has {text!r}, which is no valid regular expression: {error.msg}. {advice}"


def _trained_layer_names(model: LanguageModel, trained: list[str]) -> list[str]:
    """Such as q_proj, or experts.down_proj, in the model's order."""
    if isinstance(model, PreTrainedModel):
        whole = len(trained) == len(list(model.parameters()))
        return ["all" if whole else "the language model"] if trained else []
    kinds = []
    for name in trained:
        path = name.partition(".lora_")[0].partition(".modules_to_save")[0].partition(".token_adapter")[0]
        layer = path.replace(".base_layer", "").rpartition(".")[2]
        parameter = getattr(model.get_submodule(path), "parameter_name", "weight") if ".lora_" in name else "weight"
        kinds.append(layer if parameter == "weight" else f"{layer}.{parameter}")
    return list(dict.fromkeys(kinds))


def _unshardable(model: LanguageModel, recipe: Recipe) -> str | None:
    if not recipe.can_shard:
        return "qlora" if recipe.tuning == "qlora" else "adamw8bit"
    if isinstance(model, PeftModel):
        # These copy, train or rewrite base weights, of which a rank has only a shard.
        config: Any = model.peft_config["default"]
        rewrites = config.init_lora_weights not in (True, False, "gaussian")
        if config.use_dora or config.modules_to_save or config.bias != "none" or rewrites:
            return "this kind of adapter"
    base: Any = unwrap(model)
    names = {name for name, _ in base.named_modules()}
    shards_layers = any(part.replace("*", "0") in names for part in base.fsdp_plan if "*" in part)
    return None if shards_layers else "this architecture"
