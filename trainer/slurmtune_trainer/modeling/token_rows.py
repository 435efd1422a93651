"""An adapter's own rows of the embeddings and the LM head. Only the pass is ours: weights, names and files are PEFT's.

PEFT copies the whole table at every call, and takes the gradient of all of it. Here only the trained rows have one.
"""

from functools import partial
from typing import Any

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor
from torch.nn.functional import embedding, linear


def spare_the_tables(model: torch.nn.Module) -> None:
    """Call it after an adapter is added."""
    for layer in model.modules():
        if isinstance(layer, TrainableTokensLayer) and not getattr(layer.base_layer, "max_norm", None):
            vars(layer)["forward"] = partial(_forward, layer, {})


def _forward(layer: Any, cached_ids: dict[tuple[str, torch.device], Tensor], inputs: Tensor) -> Tensor:
    active = [name for name in layer.active_adapters if name in layer.trainable_tokens_delta]
    if layer.disable_adapters or layer.merged or len(active) != 1:
        return TrainableTokensLayer.forward(layer, inputs)
    # Like PEFT, this never calls the table's module: FSDP would gather it once for each chunk of a rank's own rows.
    table, (name,) = layer.base_layer, active
    device = table.weight.device
    if (name, device) not in cached_ids:  # a copy from the host waits for the GPU
        with torch.inference_mode(False):
            cached_ids[name, device] = torch.tensor(layer.token_indices[name], device=device)
    ids, rows, inputs = cached_ids[name, device], layer.trainable_tokens_delta[name].to(table.weight), inputs.to(device)
    if isinstance(table, torch.nn.Linear):
        logits = linear(inputs, table.weight, table.bias)
        return logits.index_copy_(-1, ids, linear(inputs, rows, None if table.bias is None else table.bias[ids]))
    is_trained, place = (inputs.unsqueeze(-1) == ids).max(-1)
    found = torch.where(is_trained.unsqueeze(-1), embedding(place, rows), embedding(inputs, table.weight))
    scale = layer._get_embed_scale()
    return found if scale is None else found * scale.to(found.dtype)
