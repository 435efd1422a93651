"""Chooses the layers that a new adapter trains, by what each layer is.

PEFT's own choice takes linear layers, and knows the routers and fused experts of a few families. Where that is right it
is left alone, so those recipes keep the weights and the fingerprint that they have always had.
"""

import re
from collections.abc import Collection, Iterator
from copy import copy, deepcopy
from typing import Any, NamedTuple

import torch
from peft import LoraConfig
from peft.tuners.lora.layer import ParamWrapper
from peft.tuners.tuners_utils import _check_lora_target_modules_mamba, check_target_module_exists
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from slurmtune_api.base import Json
from slurmtune_api.recipe import Lora
from slurmtune_trainer.core.errors import InputError, first_line
from slurmtune_trainer.modeling.loading import language_modules
from slurmtune_trainer.modeling.lora import lora_config
from slurmtune_trainer.modeling.vocabulary import token_tables

_Modules = dict[str, torch.nn.Module]
_LINEAR = (torch.nn.Linear, Conv1D)
_ROUTED = re.compile(r"\.(experts|router)(\.|$)|\.gate$")  # experts and routers that are linear layers


class Targets(NamedTuple):
    settings: Json
    """For LoraConfig. Empty where PEFT's own choice is right."""
    warnings: list[str]


def kind_of(name: str) -> str:
    """What is common to a module's namesakes in all layers: self_attn.q_proj for model.layers.3.self_attn.q_proj."""
    return re.sub(r".*\.\d+\.", "", name)


def choose_targets(base: PreTrainedModel, lora: Lora, untrainable: Collection[str] = ()) -> Targets:
    """`untrainable` has the kinds of module on which an adapter would learn nothing. Refuses a target that is idle."""
    config: Any = lora_config(base, lora)
    layers, is_default = language_modules(base), str(config.target_modules).lower() == "all-linear"
    weights = list(_mixture_weights(layers))
    owners = {name.rpartition(".")[0] for name in weights}

    if is_default:
        allowed, head = _with_targets(config, ".*"), base.get_output_embeddings()
        asked = [name for name, part in layers.items() if isinstance(part, _LINEAR) and part is not head]
        asked = [name for name in asked if _matches(allowed, name)]
        wanted = [name for name in weights if _matches(allowed, name) and _matches(allowed, name.rpartition(".")[0])]
        wanted = [] if "target_parameters" in lora.overrides else wanted
    else:
        asked = [name for name in layers if _matches(config, name)]
        wanted = [name for name in weights if any(all(_matches(config, one) for one in way) for way in _ways(name))]
    modules = [name for name in asked if name not in owners and kind_of(name) not in untrainable]
    modules = [name for name in modules if not (is_default and _peft_refuses(config, base, name))]

    warnings, obstacle = [], _why_not_on_weights(config) if wanted else None
    if not lora.experts:
        _check_no_expert_is_asked_for(config, weights)
        modules, obstacle = [name for name in modules if not _ROUTED.search(name)], "lora.experts is false"
    parameters = [] if obstacle else wanted
    if obstacle and lora.experts:
        warnings.append(f"The experts and their router get no adapter: {obstacle}.")
    _check_each_target_trains(config, base, modules, parameters, asked, obstacle)

    by_peft = deepcopy(config)
    if not obstacle:
        convert_peft_config_for_transformers(by_peft, base, None)
    adds_nothing = all(_ends_with(name, by_peft.target_parameters or ()) for name in parameters)
    surplus = [
        name for name in {*asked} - {*modules} if isinstance(by_peft.target_modules, str) or _matches(by_peft, name)
    ]
    if adds_nothing and not surplus and not (obstacle and _peft_adds_weights(config, base)):
        return Targets({}, warnings)
    all_weights = [name for name, _ in base.named_parameters()]
    settings = {
        "target_modules": _shortest(modules, layers),
        "target_parameters": sorted({*_shortest(parameters, all_weights), *(config.target_parameters or ())}) or None,
    }
    return Targets(settings, warnings)


def check_tables_are_free(base: PreTrainedModel, lora: Lora) -> None:
    """New tokens' rows are trained by themselves, and PEFT takes one kind of adapter on a table."""
    config: Any = lora_config(base, lora)
    for name in token_tables(base):
        taken = {
            "lora.targets": _matches(config, name) and "target_modules" not in lora.overrides,
            "target_modules in lora.overrides": _matches(config, name),
            "modules_to_save in lora.overrides": name.endswith(tuple(config.modules_to_save or ())),
            "target_parameters in lora.overrides": _ends_with(f"{name}.weight", config.target_parameters or ()),
            "trainable_token_indices in lora.overrides": config.trainable_token_indices,
        }
        if field := next((field for field, is_taken in taken.items() if is_taken), None):
            found = f"model.addTokens trains the new rows of {name.rpartition('.')[2]} itself."
            raise InputError("InvalidLora", f"{found} Take it out of {field}, or use method: full to train all rows.")


def _mixture_weights(layers: _Modules) -> Iterator[str]:
    """The weights that are in no linear layer: fused experts, with one matrix for each expert, and their router."""
    for name, part in layers.items():
        stacks = {key: weight for key, weight in part.named_parameters(recurse=False) if weight.ndim == 3}
        if not stacks or "expert" not in f"{name} {type(part).__name__}".lower():
            continue
        block, count = name.rpartition(".")[0], len(next(iter(stacks.values())))
        for key, sibling in layers[block].named_children():
            weight = dict(sibling.named_parameters(recurse=False)).get("weight")
            is_plain = type(sibling).forward is torch.nn.Linear.forward
            if weight is not None and weight.ndim == 2 and len(weight) == count and not is_plain:
                yield f"{block}.{key}.weight"
        yield from (f"{name}.{key}" for key, weight in stacks.items() if min(weight.shape[1:]) > 1)


def _ways(weight: str) -> list[list[str]]:
    """How a target can name it: itself, its module, or both of the layers that were fused into it."""
    halves = [weight.replace("gate_up_proj", half) for half in ("gate_proj", "up_proj")]
    return [[weight], [weight.rpartition(".")[0]], halves]


def _check_no_expert_is_asked_for(config: LoraConfig, weights: list[str]) -> None:
    if any(_ends_with(name, config.target_parameters or ()) for name in weights):
        raise InputError("InvalidLora", "lora.experts is false, but target_parameters names them. Leave one out.")


def _why_not_on_weights(config: LoraConfig) -> str | None:
    """PEFT adapts a bare weight only with some of its settings."""
    for setting, field in {"lora_dropout": "lora.dropout", "use_dora": "DoRA"}.items():
        if getattr(config, setting):
            return f"PEFT cannot adapt them with {field}"
    experts = torch.nn.ParameterDict({"stack": torch.zeros(2, 2, 2)})
    try:
        ParamWrapper(experts, "default", "stack", config, r=2)
    except (ValueError, AttributeError) as error:
        return f"PEFT cannot adapt them with these lora.overrides ({first_line(error)[:60]})"
    return None


def _peft_adds_weights(config: LoraConfig, base: PreTrainedModel) -> bool:
    convert_peft_config_for_transformers(converted := deepcopy(config), base, None)
    return bool(converted.target_parameters)


def _peft_refuses(config: LoraConfig, base: PreTrainedModel, name: str) -> bool:
    """Mamba's fused kernels read some layers' weights, and would pass an adapter by."""
    try:
        _check_lora_target_modules_mamba(config, base, name.rpartition(".")[2])
    except ValueError:
        return True
    return False


def _check_each_target_trains(
    config: Any,
    base: PreTrainedModel,
    modules: list[str],
    parameters: list[str],
    asked: list[str],
    obstacle: str | None,
) -> None:
    """PEFT is content if one target of a list is found."""
    layers = language_modules(base)
    all_weights = [f"{name}.{key}" for name, part in layers.items() for key, _ in part.named_parameters(recurse=False)]
    for target in config.target_parameters or ():
        if not any(_ends_with(name, [target]) for name in all_weights):
            raise InputError("InvalidLora", f"lora.overrides: the model has no {target} for target_parameters.")
    if isinstance(config.target_modules, str):
        return
    trained = [
        *modules,
        *(config.modules_to_save or ()),
        *(one for name in parameters for way in _ways(name) for one in way),
    ]
    in_mixture = [one for name in _mixture_weights(layers) for way in _ways(name) for one in way]
    for target in sorted(config.target_modules or ()):
        if any(_ends_with(name, [target]) for name in trained):
            continue
        if any(_ends_with(name, [target]) for name in in_mixture):
            cause = obstacle or "fused experts take gate_proj and up_proj only together"
        elif any(_ends_with(name, [target]) for name in asked):
            cause = "the model passes no gradient through an adapter there"
        elif any(_ends_with(name, [target]) for name in layers):
            cause = "lora.overrides leaves it out"
        else:
            kinds = {name.rpartition(".")[2] for name, part in layers.items() if isinstance(part, _LINEAR)}
            kinds |= {name.removesuffix(".weight").rpartition(".")[2] for name in _mixture_weights(layers)}
            names = ", ".join(sorted(kind for kind in kinds if not kind.isdigit()))
            raise InputError("InvalidLora", f"lora.targets: the language model has no {target}. It has {names}.")
        raise InputError("InvalidLora", f"lora.targets: {target} would train nothing, since {cause}.")


def _shortest(chosen: list[str], among: Collection[str]) -> list[str]:
    """The kind, where that selects no other name than those chosen, and otherwise the full names."""
    others, kinds = set(among) - set(chosen), set(map(kind_of, chosen))
    exact = {kind for kind in kinds if not any(_ends_with(name, [kind]) for name in others)}
    return sorted({kind_of(name) if kind_of(name) in exact else name for name in chosen})


def _with_targets(config: LoraConfig, targets: str) -> LoraConfig:
    changed = copy(config)
    changed.target_modules = targets
    return changed


def _matches(config: Any, name: str) -> bool:
    return config.target_modules is not None and bool(check_target_module_exists(config, name))


def _ends_with(name: str, targets: Collection[str]) -> bool:
    return any(name == target or name.endswith(f".{target}") for target in targets)
