"""Publishes what was trained: the adapter, or the whole model."""

from collections.abc import Callable
from pathlib import Path

import torch
from peft import PeftModel
from torch.distributed.tensor import DTensor

from slurmtune_trainer.core.records import Prepared
from slurmtune_trainer.data.store import TokenizedData
from slurmtune_trainer.modeling.export import complete, on_disk, save_whole, stored_dtype
from slurmtune_trainer.modeling.loading import LanguageModel, read_config
from slurmtune_trainer.runtime.workspace import Workspace
from slurmtune_trainer.training.distributed import ProcessGroup


def publish_result(
    model: LanguageModel,
    prepared: Prepared,
    tokens: TokenizedData,
    workspace: Workspace,
    group: ProcessGroup,
    heartbeat: Callable[[], None],
    snapshot: Path | None = None,
) -> None:
    """Every rank calls this. It writes the run's result, unless a snapshot's folder is given."""
    base = Path(prepared.start.model)
    if isinstance(model, PeftModel):
        adapter = model.state_dict()
        for name, weight in model.named_parameters():
            if weight.requires_grad and isinstance(weight, DTensor):
                gathered = weight.full_tensor()
                if group.is_main:
                    adapter[name] = on_disk(gathered, workspace.results)
        group.barrier()
        if group.is_main:
            with workspace.atomic_write(snapshot or workspace.adapter) as draft:
                _save_adapter(model, adapter, prepared, draft)
                complete(draft, base, tokens)
        return
    dtype = stored_dtype(read_config(base, prepared.recipe))
    weights = {}
    for name, weight in model.state_dict().items():
        cast = weight.to(dtype) if weight.is_floating_point() else weight
        gathered = cast.full_tensor() if isinstance(cast, DTensor) else cast
        if group.is_main:
            weights[name] = on_disk(gathered, workspace.results)
        heartbeat()
    group.barrier()  # NCCL only queues a gather, so no rank may leave before rank 0 has everything
    if group.is_main:
        with workspace.atomic_write(snapshot or workspace.model) as draft:
            save_whole(weights, dtype, base, prepared.recipe, draft)
            complete(draft, base, tokens)


def _save_adapter(model: PeftModel, weights: dict[str, torch.Tensor], prepared: Prepared, folder: Path) -> None:
    # Named as the user named it, so that the adapter also opens away from this cluster's cache.
    config = model.peft_config["default"]
    config.base_model_name_or_path, config.revision = prepared.recipe.model.source, prepared.start.commit
    # Left to decide, PEFT would ask the Hub whether the vocabulary changed.
    model.save_pretrained(str(folder), save_embedding_layers=False, state_dict=weights)
