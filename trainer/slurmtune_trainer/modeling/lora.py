"""Making a base model trainable: by a new LoRA adapter, by an earlier one, or as a whole."""

import logging
import re
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from slurmtune_api.base import Json
from slurmtune_api.recipe import Lora
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.modeling.adapter_names import read_adapter
from slurmtune_trainer.modeling.expert_lora import act_on_activations
from slurmtune_trainer.modeling.loading import LanguageModel, towers, unwrap
from slurmtune_trainer.modeling.token_rows import spare_the_tables
from slurmtune_trainer.modeling.vocabulary import token_tables

log = logging.getLogger(__name__)
_DUPLICATE_COSINE, _NEGLIGIBLE_NORM = 0.999, 0.01
# PEFT's errors, which list every weight. The last is the KeyError for a trainable token or a module to save.
_MISFITS = {
    r"size mismatch for (\S+):": "{} has another size",
    r"unexpected adapter keys: \['(.+?)'": "the model has no place for {}",
    r"missing adapter keys: \['(.+?)'": "it lacks {}",
    r"^'(base_model\..+)'$": "it lacks {}",
}


def lora_config(
    base: PreTrainedModel,
    lora: Lora,
    untrained_token: int | None = None,
    targets: Json | None = None,
    new_rows: Collection[int] = (),
) -> LoraConfig:
    """`targets` are the settings that targets.py chose. `new_rows` are trained in every table of tokens."""
    settings: dict[str, Any] = {
        "task_type": "CAUSAL_LM",
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": lora.targets or "all-linear",
    }
    if excluded := towers(base):
        settings["exclude_modules"] = rf"({'|'.join(map(re.escape, excluded))})(\..*)?"
    if untrained_token is not None and "modules_to_save" not in lora.overrides:
        embeddings = {name: layer for name, layer in base.named_modules() if layer in _embeddings(base)}
        if not any(name.endswith(target) for name in embeddings for target in lora.targets):
            tokens = [untrained_token]
            tied = base.config.get_text_config().tie_word_embeddings
            settings["trainable_token_indices"] = tokens if tied else dict.fromkeys(embeddings, tokens)
    settings |= lora.overrides | (targets or {})
    if new_rows:
        rows = sorted({*new_rows, *([] if untrained_token is None else [untrained_token])})
        # Also a tied LM head is named. PEFT then ties its rows if it sees the tie, and trains them apart if not.
        settings["trainable_token_indices"] = dict.fromkeys(token_tables(base), rows)
    return LoraConfig(**settings)


def add_adapter(base: PreTrainedModel, config: LoraConfig, seed: int) -> PeftModel:
    torch.manual_seed(seed)
    _unshard_embeddings(base, config)
    with _without_needless_bitsandbytes(base):
        model = get_peft_model(base, config)
    assert isinstance(model, PeftModel)
    act_on_activations(model)
    spare_the_tables(model)
    return model


def load_adapter(
    model: LanguageModel, folder: str | Path, *, trainable: bool = False, name: str = "default"
) -> PeftModel:
    """Adds the adapter to a base model, or to one that has others. Raises unless every one of its weights loads."""
    base = unwrap(model)
    config, key_mapping = read_adapter(base, Path(folder))
    config.inference_mode = not trainable
    _unshard_embeddings(base, config)
    options: dict[str, Any] = {"is_trainable": trainable, "key_mapping": key_mapping, "strict_adapter_check": "error"}
    try:
        with _without_needless_bitsandbytes(base):
            if isinstance(model, PeftModel):
                model.add_adapter(name, config)
                model.load_adapter(str(folder), name, torch_device="cpu", **options)
            else:
                model = PeftModel.from_pretrained(base, folder, name, config=config, torch_device="cpu", **options)
    except (KeyError, RuntimeError) as error:
        for pattern, cause in _MISFITS.items():
            if found := re.search(pattern, str(error)):
                key = found[1].removeprefix("base_model.model.").replace(f".{name}", "").removesuffix(".weight")
                what = f"The adapter {folder} is incomplete, or was trained on a model of another shape"
                raise InputError("InvalidModel", f"{what}: {cause.format(key)}. Check model.source.") from error
        raise
    act_on_activations(model)
    spare_the_tables(model)
    return model


def _without_needless_bitsandbytes(base: PreTrainedModel) -> AbstractContextManager[Any]:
    """PEFT imports it wherever it is installed, and the import asks the Hub for a kernel. PEFT has no switch."""
    if getattr(base, "is_quantized", False):
        return nullcontext()
    return mock.patch.multiple(
        "peft.tuners.lora.model", is_bnb_available=lambda: False, is_bnb_4bit_available=lambda: False
    )


def freeze_towers(model: PreTrainedModel) -> PreTrainedModel:
    for name in towers(model):
        model.get_submodule(name).requires_grad_(False)
    return model


def without_dropout(model: LanguageModel) -> LanguageModel:
    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0
    return model


@torch.no_grad()
def if_untrained(base: PreTrainedModel, token: int) -> int | None:
    """The token, if the LM head cannot tell it from another, as with the end-of-turn token of many base models.

    No adapter below the head could make the model generate it, so its embeddings have to be trained.
    """
    weight = base.get_output_embeddings().weight
    head = weight.full_tensor() if isinstance(weight, DTensor) else weight
    norms = torch.linalg.vector_norm(head, dim=1).float()
    # In parts, since a whole head in fp32 takes gigabytes, and bf16 is too coarse for this.
    cosines = torch.cat([torch.cosine_similarity(part.float(), head[token, None].float()) for part in head.split(8192)])
    if (cosines > _DUPLICATE_COSINE).sum() < 2 and norms[token] > _NEGLIGIBLE_NORM * norms.median():
        return None
    log.info("The model has never learned its end token, %d, so that token's embeddings are trained too", token)
    return token


def _embeddings(base: PreTrainedModel) -> list[torch.nn.Module]:
    return [base.get_input_embeddings(), base.get_output_embeddings()]


def _unshard_embeddings(base: PreTrainedModel, config: Any) -> None:
    """PEFT reads trainable tokens' embeddings without calling the module, so FSDP would not know to unshard it."""
    owners = (layer if isinstance(layer, FSDPModule) else base for layer in token_tables(base).values())
    sharded = [owner for owner in owners if isinstance(owner, FSDPModule)]

    def gather(*_: object) -> None:
        for owner in sharded:
            owner.unshard()

    if sharded and config.trainable_token_indices:
        base.requires_grad_(False)  # PEFT would freeze only the gathered copies
        gather()
        base.get_decoder().register_forward_pre_hook(gather)
