"""An endpoint's first stage, with no GPU: find the weights, and refuse what could not be served together."""

from pathlib import Path
from typing import NamedTuple

from slurmtune_api.base import digest
from slurmtune_api.order import Order
from slurmtune_api.recipe import BaseModelSpec, Recipe
from slurmtune_api.report import Report
from slurmtune_trainer import fingerprint, inputs, origin
from slurmtune_trainer.data.encode import Encoder
from slurmtune_trainer.data.template import training_template
from slurmtune_trainer.errors import InputError
from slurmtune_trainer.files import publishing
from slurmtune_trainer.job import Job
from slurmtune_trainer.lineage import continued
from slurmtune_trainer.planning.memory import weights_bytes
from slurmtune_trainer.serve import vllm
from slurmtune_trainer.serve.idleness import idle_file
from slurmtune_trainer.serve.menu import Menu, Served, menu_file
from slurmtune_trainer.serve.stage import api_key, stamp_file, stamp_of
from slurmtune_trainer.weights import write_end_tokens

_WEIGHTS_SHARE_OF_MEMORY = 0.85


class _Source(NamedTuple):
    name: str
    recipe: Recipe
    files: origin.Origin


def prepare(job: Job) -> None:
    order, cache = job.order, job.workspace.cache
    assert order.serving
    api_key()
    job.busy("fetching the weights")
    sources = _sources(order, cache)
    first = sources[0]
    _check_one_base(sources, cache)
    # As they were scored: in 4 bits only if every adapter was trained on that form.
    in_4_bits = order.serving.engine == "transformers" and all(one.recipe.tuning == "qlora" for one in sources)
    recipe = first.recipe.model_copy(update={"method": "qlora" if in_4_bits else "lora"})
    shape = inputs.shape_of(recipe, first.files, cache)
    _check_fits(weights_bytes(shape, recipe, width=2), order)

    served = [_served(source, Path(order.directory), cache) for source in sources]
    base = None if order.serving.runs and any(not one.adapter for one in served) else str(first.recipe.model.source)
    if base and all(one.adapter for one in served):
        served.append(served[0].model_copy(update={"name": base, "adapter": None}))
    menu = Menu(model=str(first.files.model), recipe=recipe, size_bytes=shape.size_bytes, served=served)
    if order.serving.engine == "vllm":
        options = vllm.options(menu, order)
        menu.vllm = [*vllm.program(order, job.busy), *options]
    job.workspace.store(menu_file(order), menu)
    job.workspace.write(stamp_file(order), stamp_of(menu))
    idle_file(order).unlink(missing_ok=True)
    job.report(Report(next="serve", base=base))


def _sources(order: Order, cache: Path) -> list[_Source]:
    assert order.serving
    own = order.recipe.model
    recipes = {
        name: continued(order.recipe.model_copy(update={"model": BaseModelSpec(from_run=name)}), folder, cache)
        for name, folder in order.serving.runs.items()
    } or {order.serving.name if own.adapter else str(own.source): order.recipe}
    sources = [_Source(name, recipe, origin.find(recipe.model)) for name, recipe in recipes.items()]
    for source in sources:
        inputs.weights_digest(source.recipe, source.files, cache)
    return sources


def _check_one_base(sources: list[_Source], cache: Path) -> None:
    weights = [fingerprint.content_digest(origin.weight_files(source.files.model), cache) for source in sources]
    if other := next((source for source, own in zip(sources, weights, strict=True) if own != weights[0]), None):
        first = sources[0]
        raise InputError(
            "DifferentBaseModels",
            f"{first.name} needs the weights {first.recipe.model.source} and {other.name} needs those of "
            f"{other.recipe.model.source}, which differ. Give each base model, and each full tuning, an endpoint.",
        )


def _check_fits(size_bytes: float, order: Order) -> None:
    memory = order.hardware.memory_bytes
    if memory and size_bytes > _WEIGHTS_SHARE_OF_MEMORY * memory * order.hardware.gpus:
        message = f"The weights leave no room for requests on {order.hardware.gpus} GPUs. Raise resources.gpus."
        raise InputError("ModelTooLarge", message)


def _served(source: _Source, directory: Path, cache: Path) -> Served:
    template = training_template(source.files, source.recipe, has_tools=True)
    tokenizer, stop_token = template.tokenizer, Encoder(template).stop_token
    identity = [fingerprint.settings_digest(source.files, cache), tokenizer.chat_template, stop_token]
    with publishing(folder := directory / "tokenizers" / digest(identity), with_manifest=True) as draft:
        tokenizer.save_pretrained(draft)
        write_end_tokens(draft, source.files.model, tokenizer.get_vocab()[stop_token])
    return Served(
        name=source.name,
        adapter=str(source.files.adapter) if source.files.adapter else None,
        tokenizer=str(folder),
        template_variables=template.variables,
        call_syntax=template.call_syntax,
        stop_token=stop_token,
    )
