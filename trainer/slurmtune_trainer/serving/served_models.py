"""The transformers engine's base model with all its adapters, of which one is active at a time."""

import weakref
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel

from slurmtune_api.job_spec import JobSpec
from slurmtune_trainer.engine.compatibility import find_unsupported
from slurmtune_trainer.engine.generation import stop_ids
from slurmtune_trainer.metrics.evaluator import evaluation_engine
from slurmtune_trainer.modeling.device import choose_device
from slurmtune_trainer.modeling.loading import load_base, setting
from slurmtune_trainer.modeling.lora import load_adapter
from slurmtune_trainer.modeling.mesh import RankInfo
from slurmtune_trainer.modeling.vocabulary import grow, rows_for_adapter, vocabulary_of
from slurmtune_trainer.serving.catalog import Catalog, ServedModel
from slurmtune_trainer.serving.chat_codec import ChatCodec


class ServedModels:
    def __init__(self, catalog: Catalog, spec: JobSpec) -> None:
        options = {"device_map": "auto"} if spec.cuda and spec.gpus > 1 else {}
        self._base: Any = load_base(catalog.model, catalog.recipe, choose_device(spec, RankInfo()), **options)
        self.max_length: int | None = setting(self._base.config, "max_position_embeddings")
        self._eos_token_ids = self._base.generation_config.eos_token_id
        self._tuned: PeftModel | None = None
        # PEFT takes no dot in an adapter's name.
        self._names = {one.adapter: f"adapter{index}" for index, one in enumerate(catalog.served) if one.adapter}
        # The tables grow for the adapter with the most new tokens. No other model may write those.
        size = vocabulary_of(self._base)
        rows = {folder: rows_for_adapter(self._base, Path(folder)) for folder in self._names}
        grow(self._base, longest := max(rows.values(), key=len, default=[]))
        self._foreign_tokens = {
            one.name: slice(size + len(rows.get(one.adapter or "", [])), size + len(longest)) for one in catalog.served
        }
        for folder, name in self._names.items():
            self._tuned = load_adapter(self._tuned or self._base, folder, name=name)
        self.engine = evaluation_engine(self._base)
        # Where a batch's longest row decides how positions are scaled, one request would change another's answer.
        if "sharedPrefix" in find_unsupported(self._base, trains=False):
            self.engine.configure([name for name in self.engine.optimizations if name == "groupedExperts"])
        self._selected: str | None = None
        self._selection = ExitStack()
        weakref.finalize(self, self.engine.close)
        weakref.finalize(self, self._selection.close)

    def stops(self, codec: ChatCodec) -> list[int]:
        return stop_ids(codec.tokenizer, codec.served.stop_token, self._eos_token_ids)

    def select(self, served: ServedModel) -> None:
        """From now on the engine computes this model."""
        if served.name == self._selected:
            return
        self._selection.close()
        self._selected = None
        if self._tuned and served.adapter:
            self._tuned.set_adapter(self._names[served.adapter], inference_mode=True)
        elif self._tuned:
            self._selection.enter_context(self._tuned.disable_adapter())
        suppress = partial(_suppress, self._foreign_tokens[served.name])
        self._selection.enter_context(self._base.register_forward_hook(suppress))
        self._selected = served.name


def _suppress(tokens: slice, _: object, __: object, output: Any) -> None:
    output.logits[..., tokens].fill_(-torch.inf)
