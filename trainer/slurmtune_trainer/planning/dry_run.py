"""Finds in prepare what would otherwise fail on the GPUs: builds the model on the meta device, and steps a tiny one."""

import json
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import PeftModel
from transformers import PreTrainedConfig, PreTrainedModel

from slurmtune_api.base import Json
from slurmtune_api.recipe import Recipe
from slurmtune_trainer.core.errors import InputError, first_line
from slurmtune_trainer.core.records import ModelShape
from slurmtune_trainer.data.tokenize.chat_template import tokenizer_of
from slurmtune_trainer.engine.compatibility import find_unsupported
from slurmtune_trainer.hub.model_files import ADAPTER_WEIGHTS, ModelFiles
from slurmtune_trainer.modeling import loading, vocabulary
from slurmtune_trainer.modeling.adapter_names import read_adapter
from slurmtune_trainer.modeling.export import stored_dtype
from slurmtune_trainer.modeling.loading import DEQUANTIZABLE, LanguageModel, from_config, read_config, unwrap
from slurmtune_trainer.modeling.lora import add_adapter, freeze_towers, load_adapter, lora_config, without_dropout
from slurmtune_trainer.modeling.targets import Targets, check_tables_are_free, choose_targets
from slurmtune_trainer.planning import mixtures
from slurmtune_trainer.planning.layer_trace import with_layer_memory
from slurmtune_trainer.planning.sizes import sizes_of, trainable_in_experts
from slurmtune_trainer.planning.trial_step import Trial
from slurmtune_trainer.tasks.base import task_for

# PEFT checks few of its settings, so a value of the wrong type fails wherever it is first used.
_PEFT_ERRORS = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, ImportError, NotImplementedError)


class _Adapted(NamedTuple):
    model: LanguageModel
    targets: Targets = Targets({}, [])
    fingerprint_parts: Json | None = None


def dry_run(files: ModelFiles, recipe: Recipe) -> ModelShape:
    rows, is_grown = _new_rows(files, recipe)
    config, base = _empty_model(files.model, recipe, rows)
    quantization, sizes, trial = _quantization(config, recipe), sizes_of(base), Trial(base, recipe)
    of_mixture, spreadable = mixtures.fingerprint_parts(base, recipe), mixtures.spreadable_experts(base)
    if recipe.tuning == "qlora":
        trial.in_four_bits()
    adapted = _Adapted(base)
    if files.adapter:
        adapted = _with_earlier_adapter(base, files.adapter, recipe, trial)
    elif recipe.tuning != "full" and recipe.trains:
        adapted = _with_new_adapter(base, recipe, trial, rows)
    model = freeze_towers(_empty_model(files.model, recipe, rows)[1]) if recipe.tuning == "full" else adapted.model
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad and recipe.trains}
    shape = ModelShape(
        **sizes,
        new_rows=rows,
        is_grown=is_grown,
        model_class=loading.model_class(config).__name__,
        dequantized_from=quantization and DEQUANTIZABLE[quantization].__name__,
        trainable=sum(weight.numel() for weight in trained.values()),
        trainable_in_experts=trainable_in_experts(trained),
        trained_layers=_trained_layer_names(model, list(trained)),
        lora_targets=adapted.targets.settings,
        unshardable=_unshardable(model, recipe, quantization),
        spreadable_experts=spreadable,
        unsupported=mixtures.ruled_out_by(of_mixture)
        | find_unsupported(
            model if task_for(recipe).allows_dropout else without_dropout(model),
            trains=recipe.trains,
            longest=recipe.data.max_length,
        ),
        warnings=adapted.targets.warnings + _tower_warnings(config, recipe) + _token_warnings(recipe, rows),
        fingerprint_parts=(adapted.fingerprint_parts or {}) | of_mixture,
    )
    return with_layer_memory(shape, model, recipe)


def _new_rows(files: ModelFiles, recipe: Recipe) -> tuple[list[int], bool]:
    """For model.addTokens, and for those of an earlier adapter. Also says whether the vocabulary grows."""
    if not (files.add_tokens or files.adapter):
        return [], False
    base, rows = _empty_model(files.model, recipe)[1], []
    if files.adapter:
        with _explaining(files.adapter, str(recipe.model.adapter)):
            rows = vocabulary.rows_for_adapter(base, files.adapter)
    if files.add_tokens:
        ids = tokenizer_of(files, recipe.model).get_vocab()
        if files.adapter and not recipe.trains_all_weights:
            advice = "Add them in its own run, or start from its merged model as model.source, or use method: full."
            raise InputError(
                "InvalidLora", f"model.addTokens: an earlier adapter keeps the tokens that it has. {advice}"
            )
        rows = vocabulary.rows_for_tokens(base, [ids[token] for token in files.add_tokens], rows)
    is_grown = max(rows, default=0) >= vocabulary.vocabulary_of(base)
    if rows:
        vocabulary.check_takes_rows(base, rows, recipe)
    return rows, is_grown


def _token_warnings(recipe: Recipe, rows: list[int]) -> list[str]:
    is_base_untrained = recipe.model.add_tokens or (rows and not recipe.trains and not recipe.predicts)
    if not is_base_untrained or recipe.model.from_scratch:
        return []
    return ["The base model is scored with the new tokens untrained, which flatters the gain on rows that have them."]


def _empty_model(folder: Path, recipe: Recipe, rows: Collection[int] = ()) -> tuple[PreTrainedConfig, PreTrainedModel]:
    try:
        config = vocabulary.grown_config(read_config(folder, recipe), rows)
        with torch.device("meta"):
            return config, from_config(config, recipe, stored_dtype(config))
    except Exception as error:  # a config is checked in many places, each with an error of its own
        cause = "it brings its own code. Set model.trustRemoteCode" if "trust_remote_code" in str(error) else None
        message = f"Transformers cannot build {recipe.model.source} as a causal language model"
        raise InputError("InvalidModel", f"{message}: {cause or first_line(error.__cause__ or error)}") from error


def _quantization(config: PreTrainedConfig, recipe: Recipe) -> str | None:
    source, method = recipe.model.source, loading.quantization_of(config)
    if not method or recipe.model.from_scratch:
        return None
    if method not in DEQUANTIZABLE:
        found = f"{source} is quantised with {method}, and only {' and '.join(DEQUANTIZABLE)} can be dequantised."
        raise InputError("InvalidModel", f"{found} Use the 16-bit model that it was made from.")
    if recipe.tuning == "qlora":
        message = f"{source} is dequantised from {method} on loading, and qlora cannot quantise it again."
        raise InputError("InvalidModel", f"{message} Use method: lora.")
    return method


def _tower_warnings(config: PreTrainedConfig, recipe: Recipe) -> list[str]:
    if loading.lacks_package_for_towers(config) and recipe.trains:
        return ["The model's towers need the package timm. Without it, a merged or fully tuned model takes only text."]
    return []


def _with_new_adapter(base: PreTrainedModel, recipe: Recipe, trial: Trial, rows: list[int]) -> _Adapted:
    def adapt(model: PreTrainedModel) -> PeftModel:
        own_rows = rows if model is base or not rows else [0]  # the trial's vocabulary is smaller
        return add_adapter(model, lora_config(model, recipe.lora, None, targets.settings, own_rows), seed=0)

    try:
        targets = choose_targets(base, recipe.lora, trial.untrainable)
        if rows:
            check_tables_are_free(base, recipe.lora)
        with torch.device("meta"):
            model = adapt(base)
    except re.error as error:
        raise InputError("InvalidLora", f"lora.overrides: {_bad_pattern(error, recipe.lora.overrides)}") from error
    except _PEFT_ERRORS as error:
        raise InputError("InvalidLora", f"PEFT refuses lora's settings: {first_line(error)}") from error
    if not any(weight.requires_grad for weight in model.parameters()):
        raise InputError("InvalidLora", "lora.overrides leaves nothing to train. Remove what freezes the adapter.")
    trial.with_adapter(adapt, "lora.targets and lora.overrides")
    return _Adapted(model, targets, {"loraTargets": targets.settings} if targets.settings else None)


def _with_earlier_adapter(base: PreTrainedModel, folder: Path, recipe: Recipe, trial: Trial) -> _Adapted:
    with _explaining(folder, str(recipe.model.adapter)), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "for .*copying from a non-meta")
        config, key_mapping = read_adapter(base, folder)
        config.inference_mode, config.base_model_name_or_path = False, None
        with torch.device("meta"):
            # On the meta device, loading compares the weights' names and shapes, and copies nothing.
            has_weights = (folder / ADAPTER_WEIGHTS).exists()
            model = (
                load_adapter(base, folder, trainable=True) if has_weights else add_adapter(base, deepcopy(config), 0)
            )
    trial.with_adapter(partial(add_adapter, config=config, seed=0), "model.adapter")
    # 0.1.0 took such an adapter of a mixture, and left its weights out.
    return _Adapted(model, fingerprint_parts={"adapterRenamed": True} if key_mapping else None)


@contextmanager
def _explaining(adapter: Path, name: str) -> Iterator[None]:
    try:
        yield
    except re.error as error:
        settings = json.loads((adapter / "adapter_config.json").read_bytes())
        raise InputError(
            "InvalidModel", f"The adapter_config.json of {name}: {_bad_pattern(error, settings)}"
        ) from error
    except _PEFT_ERRORS as error:
        raise InputError("InvalidModel", f"{name} does not fit model.source: {first_line(error)}") from error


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
        layer = next(part for part in path.split(".")[::-1] if part != "base_layer" and not part.isdigit())
        parameter = getattr(model.get_submodule(path), "parameter_name", "weight") if ".lora_" in name else "weight"
        kinds.append(layer if parameter == "weight" else f"{layer}.{parameter}")
    return list(dict.fromkeys(kinds))


def _unshardable(model: LanguageModel, recipe: Recipe, quantization: str | None) -> str | None:
    if not recipe.can_shard:
        return "qlora" if recipe.tuning == "qlora" else "adamw8bit"
    if task_for(recipe).sampling:  # every layer would be gathered for every token
        return "a model that samples its own answers"
    if quantization == "fp8":  # Transformers shards a matrix and its scales apart, and the cuts need not agree
        return "an FP8 checkpoint"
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
