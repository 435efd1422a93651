"""A result, loaded on this machine by the code of an endpoint's transformers engine."""

import asyncio
import os
import tempfile
from collections.abc import Callable
from contextlib import aclosing

import torch

from slurmtune_api.base import Json
from slurmtune_api.job_spec import JobSpec
from slurmtune_api.units import format_size
from slurmtune_cli.cluster.errors import CommandError
from slurmtune_cli.machine import visible_gpus
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.records import Prepared
from slurmtune_trainer.data.tokenize.chat_template import training_template
from slurmtune_trainer.data.tokenize.encoder import Encoder
from slurmtune_trainer.hub.model_files import ModelFiles
from slurmtune_trainer.planning.memory import weights_bytes
from slurmtune_trainer.serving.catalog import Catalog, ServedModel
from slurmtune_trainer.serving.chat_codec import ChatCodec, read_request
from slurmtune_trainer.serving.gateway import RequestError
from slurmtune_trainer.serving.token_streamer import TokenStreamer
from slurmtune_trainer.serving.transformers_engine import Completion

_SHARE_FOR_WEIGHTS = 0.85


def gpus_for(prepared: Prepared) -> int:
    """0 is the CPU. It is asked before any download, and refuses a model that this machine cannot hold."""
    gpus = visible_gpus() if torch.cuda.is_available() else []
    on_gpus = weights_bytes(prepared.shape, prepared.recipe, width=2 if all(gpu.has_bf16 for gpu in gpus) else 4)
    for count in (1, len(gpus)) if gpus else ():
        if on_gpus <= _SHARE_FOR_WEIGHTS * sum(gpu.memory_bytes or 0 for gpu in gpus[:count]):
            return count
    needed = weights_bytes(prepared.shape, prepared.recipe, width=4)
    if needed > _SHARE_FOR_WEIGHTS * (memory := os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")):
        raise CommandError(
            f"the weights would take {format_size(needed)} of this machine's {format_size(memory)}. "
            "Serve the run with a FineTuneEndpoint (docs/serving.md), and chat with that"
        )
    return 0


class LocalModel:
    def __init__(self, files: ModelFiles, prepared: Prepared, gpus: int, has_tools: bool) -> None:
        recipe = prepared.recipe
        template = training_template(files, recipe, has_tools)
        with tempfile.TemporaryDirectory() as folder:
            template.tokenizer.save_pretrained(folder)
            served = ServedModel(
                name="result",
                adapter=str(files.adapter) if files.adapter else None,
                tokenizer=folder,
                template_variables=template.variables,
                call_syntax=template.call_syntax,
                stop_token=Encoder(template).stop_token,
            )
            self._codec = ChatCodec(served, recipe.model.trust_remote_code)
            spec = JobSpec(job="chat", stage="serve", recipe=recipe, directory="", scratch="", cache="", gpus=gpus)
            catalog = Catalog(model=str(files.model), recipe=recipe, size_bytes=0, served=[served])
            self._streamer = TokenStreamer(catalog, spec)

    def __call__(self, request: Json, on_chunk: Callable[[Json], None]) -> None:
        try:
            completion = Completion(read_request(request | {"model": "result"}), self._codec, self._streamer)
        except RequestError as error:
            raise InputError("RequestRefused", str(error)) from error

        async def generate() -> None:
            async with aclosing(completion.chunks()) as chunks:
                async for chunk in chunks:
                    on_chunk(chunk)

        asyncio.run(generate())
