"""Fits an adapter's names to the class that we load.

A model with a vision tower has two classes, which keep the language model at different paths. PEFT does not translate
between them: it leaves the weights out.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftConfig
from peft.tuners.tuners_utils import BaseTunerLayer, check_target_module_exists
from peft.utils.other import get_pattern_key
from peft.utils.save_and_load import load_peft_weights
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import PreTrainedModel

from slurmtune_trainer.hub.model_files import ADAPTER_WEIGHTS
from slurmtune_trainer.modeling.loading import language_modules

# The paths of the decoder and of the LM head in Transformers' classes. The last is that of a text-only class.
_LAYOUTS = [
    ("model.language_model", "lm_head"),
    ("language_model.model", "language_model.lm_head"),
    ("model", "lm_head"),
]
_Layout = tuple[str, str]


def read_adapter(base: PreTrainedModel, folder: Path) -> tuple[LoraConfig, dict[str, str] | None]:
    """The adapter's config in the names of `base`, and PEFT's `key_mapping` for its weights if they need one."""
    config = PeftConfig.from_pretrained(str(folder))
    if not isinstance(config, LoraConfig):
        raise ValueError("it is no LoRA adapter")
    modules = [name for name, _ in base.named_modules()]
    own = next((layout for layout in _LAYOUTS if _has_layers(modules, layout)), None)
    stored = _stored_layout(folder, config, modules)
    if not (stored and own) or stored == own:
        return config, None
    _rename_targets(config, base, to_stored=_renamer(own, stored), to_own=_renamer(stored, own))
    return config, {rf"^{re.escape(old)}\.": f"{new}." for old, new in zip(stored, own, strict=True)}


def write_renamed(config: LoraConfig, key_mapping: dict[str, str], folder: Path, to: Path) -> None:
    """A copy in the names that `read_adapter` gave, for a program that takes no mapping."""
    config.save_pretrained(str(to))
    save_file(load_peft_weights(str(folder), "cpu", key_mapping), to / ADAPTER_WEIGHTS, metadata={"format": "pt"})


def _stored_layout(folder: Path, config: LoraConfig, modules: list[str]) -> _Layout | None:
    """None if no layout holds all of its weights, as for an adapter that also trained a tower."""
    if not (folder / ADAPTER_WEIGHTS).exists():  # planning fetches no weights, so only the targets can tell
        is_foreign = config.target_modules and not any(check_target_module_exists(config, name) for name in modules)
        return _LAYOUTS[-1] if is_foreign and config.target_modules != "all-linear" else None
    with safe_open(folder / ADAPTER_WEIGHTS, "pt") as file:
        names = [key.removeprefix("base_model.model.") for key in file.keys()]  # noqa: SIM118
    fitting = (one for one in _LAYOUTS if _has_layers(names, one) and all(name.startswith(one) for name in names))
    return next(fitting, None)


def _has_layers(names: list[str], layout: _Layout) -> bool:
    return any(name.startswith(f"{layout[0]}.layers.") for name in names)


def _renamer(source: _Layout, target: _Layout) -> Callable[[str], str]:
    def rename(name: str) -> str:
        found = (
            new + name[len(old) :] for old, new in zip(source, target, strict=True) if f"{name}.".startswith(f"{old}.")
        )
        return next(found, name)

    return rename


def _rename_targets(
    config: Any, base: PreTrainedModel, to_stored: Callable[[str], str], to_own: Callable[[str], str]
) -> None:
    """Lists the modules in full, since a pattern that was written for one class may match others in this one."""
    modules = language_modules(base)
    adapted = tuple(f"{name}." for name, module in modules.items() if isinstance(module, BaseTunerLayer))
    targets = [
        name for name in modules if not name.startswith(adapted) and check_target_module_exists(config, to_stored(name))
    ]
    for patterns in (config.rank_pattern, config.alpha_pattern):
        keys = {name: get_pattern_key(patterns, to_stored(name)) for name in targets}
        renamed = {re.escape(name): patterns[key] for name, key in keys.items() if key in patterns}
        for key in set(keys.values()):
            patterns.pop(key, None)
        patterns.update(renamed)
    config.target_modules, config.exclude_modules = set(targets), None
    config.layers_to_transform = config.layers_pattern = None
    config.target_parameters = config.target_parameters and list(map(to_own, config.target_parameters))
    config.modules_to_save = config.modules_to_save and list(map(to_own, config.modules_to_save))
    if isinstance(tokens := config.trainable_token_indices, dict):
        config.trainable_token_indices = {to_own(name): indices for name, indices in tokens.items()}
