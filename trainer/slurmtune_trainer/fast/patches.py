"""What the savings have in common: each changes parts of a loaded model for a while, whatever its family."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import PeftModel
from transformers import PreTrainedModel

from slurmtune_trainer.models import LanguageModel


def bare(model: LanguageModel) -> PreTrainedModel:
    """Without PEFT's wrapper. The adapter's layers are inside all the same."""
    found: Any = model.get_base_model() if isinstance(model, PeftModel) else model
    assert isinstance(found, PreTrainedModel)
    return found


def layers_of(model: LanguageModel) -> list[torch.nn.Module]:
    decoder = bare(model).get_decoder()
    count = decoder.config.get_text_config().num_hidden_layers
    stacks = (part for part in decoder.modules() if isinstance(part, torch.nn.ModuleList) and len(part) == count)
    return list(next(stacks, []))


@contextmanager
def forward_replaced(module: torch.nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """The module's hooks, such as FSDP's, still run around it."""
    earlier = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        vars(module).update({"forward": earlier} if earlier else {})
