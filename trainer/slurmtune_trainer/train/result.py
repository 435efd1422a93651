"""Publishes what was trained: the adapter, or the whole model."""

from pathlib import Path

from peft import PeftModel
from torch.distributed.tensor import DTensor

from slurmtune_trainer.data.store import Tokens
from slurmtune_trainer.job import Job
from slurmtune_trainer.models import LanguageModel, read_config
from slurmtune_trainer.records import Prepared
from slurmtune_trainer.train.ranks import Ranks
from slurmtune_trainer.weights import complete, on_disk, save_whole, stored_dtype


def publish_result(job: Job, prepared: Prepared, tokens: Tokens, model: LanguageModel, ranks: Ranks) -> None:
    """Every rank calls this."""
    workspace, base = job.workspace, Path(prepared.start.model)
    if isinstance(model, PeftModel):
        if ranks.is_first:
            with workspace.publishing(workspace.adapter) as draft:
                _save_adapter(model, prepared, draft)
                complete(draft, base, tokens)
        return
    dtype = stored_dtype(read_config(base, prepared.recipe))
    weights = {}
    for name, weight in model.state_dict().items():
        own = weight.to(dtype) if weight.is_floating_point() else weight
        whole = own.full_tensor() if isinstance(own, DTensor) else own
        if ranks.is_first:
            weights[name] = on_disk(whole, workspace.results)
        job.beat()
    ranks.total(0)  # NCCL only queues a gather, so no rank may leave before the first has all
    if ranks.is_first:
        with workspace.publishing(workspace.model) as draft:
            save_whole(weights, dtype, base, prepared.recipe, draft)
            complete(draft, base, tokens)


def _save_adapter(model: PeftModel, prepared: Prepared, folder: Path) -> None:
    # Named as the user named it, so that the adapter also opens away from this cluster's cache.
    config = model.peft_config["default"]
    config.base_model_name_or_path, config.revision = prepared.recipe.model.source, prepared.start.commit
    # Told not to guess, PEFT would ask the Hub whether the vocabulary changed.
    model.save_pretrained(str(folder), save_embedding_layers=False)
