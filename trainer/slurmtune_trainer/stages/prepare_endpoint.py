"""An endpoint's first stage, with no GPU: find the weights, and refuse what could not be served together."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig

from slurmtune_api.base import digest
from slurmtune_api.job_spec import JobSpec
from slurmtune_api.recipe import BaseModelSpec, Recipe
from slurmtune_api.report import Report
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.files import atomic_write
from slurmtune_trainer.data.tokenize.chat_template import tokenizer_of, training_template
from slurmtune_trainer.data.tokenize.encoder import Encoder
from slurmtune_trainer.hub import fingerprint, model_files
from slurmtune_trainer.modeling.adapter_names import read_adapter, write_renamed
from slurmtune_trainer.modeling.export import write_end_tokens
from slurmtune_trainer.modeling.loading import from_config, quantization_of, read_config
from slurmtune_trainer.modeling.vocabulary import trained_rows
from slurmtune_trainer.planning.memory import weights_bytes
from slurmtune_trainer.serving import vllm
from slurmtune_trainer.serving.catalog import Catalog, ServedModel, catalog_file
from slurmtune_trainer.serving.gateway import idle_file
from slurmtune_trainer.stages import resolve
from slurmtune_trainer.stages.job import Job
from slurmtune_trainer.stages.lineage import continued
from slurmtune_trainer.stages.serve import api_key, stamp_file, stamp_of

_WEIGHTS_SHARE_OF_MEMORY = 0.85


class _Source(NamedTuple):
    name: str
    recipe: Recipe
    files: model_files.ModelFiles


def prepare(job: Job) -> None:
    spec, cache = job.spec, job.workspace.cache
    assert spec.serving
    api_key()
    job.reporter.set_activity("fetching the weights")
    sources = _sources(spec, cache)
    first = sources[0]
    _check_one_base(sources, cache)
    # As they were scored: in 4 bits only if every adapter was trained on that form.
    in_4_bits = spec.serving.engine == "transformers" and all(one.recipe.tuning == "qlora" for one in sources)
    recipe = first.recipe.model_copy(update={"method": "qlora" if in_4_bits else "lora"})
    shape = resolve.shape_of(recipe, first.files, cache)
    _check_fits(weights_bytes(shape, recipe, width=2), spec)

    model_type = ""
    if spec.serving.engine == "vllm":
        config = read_config(first.files.model, recipe)
        model_type = config.model_type
        vllm.check_prompt(model_type, is_as_published=all(_is_as_published(source, config) for source in sources))
        sources = [_with_the_models_names(source, Path(spec.directory)) for source in sources]
    served = [_served(source, Path(spec.directory), cache) for source in sources]
    base = None if spec.serving.runs and any(not one.adapter for one in served) else str(first.recipe.model.source)
    if base and all(one.adapter for one in served):
        untuned = _served(_without_adapter(first), Path(spec.directory), cache) if _adds_tokens(first) else served[0]
        served.append(untuned.model_copy(update={"name": base, "adapter": None}))
    catalog = Catalog(model=str(first.files.model), recipe=recipe, size_bytes=shape.size_bytes, served=served)
    if spec.serving.engine == "vllm":
        options = vllm.options(catalog, spec, model_type)
        catalog.vllm = [*vllm.program(spec, job.reporter.set_activity), *options]
    job.workspace.store(catalog_file(spec), catalog)
    job.workspace.write(stamp_file(spec), stamp_of(catalog))
    idle_file(spec).unlink(missing_ok=True)
    job.reporter.report(Report(next="serve", base=base))


def _sources(spec: JobSpec, cache: Path) -> list[_Source]:
    assert spec.serving
    model = spec.recipe.model
    recipes = {
        name: continued(spec.recipe.model_copy(update={"model": BaseModelSpec(from_run=name)}), folder, cache)
        for name, folder in spec.serving.runs.items()
    } or {spec.serving.name if model.adapter else str(model.source): spec.recipe}
    sources = [_Source(name, recipe, model_files.find(recipe.model)) for name, recipe in recipes.items()]
    for source in sources:
        resolve.weights_digest(source.recipe, source.files, cache)
    return sources


def _check_one_base(sources: list[_Source], cache: Path) -> None:
    weights = [fingerprint.content_digest(model_files.weight_files(source.files.model), cache) for source in sources]
    if other := next((source for source, own in zip(sources, weights, strict=True) if own != weights[0]), None):
        first = sources[0]
        raise InputError(
            "DifferentBaseModels",
            f"{first.name} needs the weights {first.recipe.model.source} and {other.name} needs those of "
            f"{other.recipe.model.source}, which differ. Give each base model, and each full tuning, an endpoint.",
        )


def _check_fits(size_bytes: float, spec: JobSpec) -> None:
    memory = spec.hardware.memory_bytes
    if memory and size_bytes > _WEIGHTS_SHARE_OF_MEMORY * memory * spec.hardware.gpus:
        message = f"The weights leave no room for requests on {spec.hardware.gpus} GPUs. Raise resources.gpus."
        raise InputError("ModelTooLarge", message)


def _is_as_published(source: _Source, config: PreTrainedConfig) -> bool:
    """Of gpt-oss, which is published in MXFP4. A merged or fully tuned one is in 16 bits."""
    model = source.recipe.model
    has_own_prompts = model.chat_template or model.chat_template_kwargs or model.tokenizer
    return bool(quantization_of(config)) and not (source.files.adapter or has_own_prompts)


def _with_the_models_names(source: _Source, directory: Path) -> _Source:
    """vLLM ignores an adapter's weights for layers that it cannot find, and would serve the untuned model."""
    if not (adapter := source.files.adapter):
        return source
    config = read_config(source.files.model, source.recipe)
    with torch.device("meta"):
        renamed, key_mapping = read_adapter(from_config(config, source.recipe), adapter)
    if not key_mapping:
        return source
    with atomic_write(folder := directory / "adapters" / fingerprint.stamp(adapter), with_manifest=True) as draft:
        write_renamed(renamed, key_mapping, adapter, draft)
    return source._replace(files=replace(source.files, adapter=folder))


def _adds_tokens(source: _Source) -> bool:
    """Whether its tokenizer has tokens whose embeddings only the adapter holds."""
    files, model = source.files, source.recipe.model
    assert files.adapter
    if not (trained := trained_rows(files.adapter)) or not model_files.has_tokenizer(files.model):
        return False
    return max(map(max, trained)) >= len(tokenizer_of(_without_adapter(source).files, model))


def _without_adapter(source: _Source) -> _Source:
    return source._replace(files=replace(source.files, adapter=None, tokenizer=source.files.model))


def _served(source: _Source, directory: Path, cache: Path) -> ServedModel:
    template = training_template(source.files, source.recipe, has_tools=True)
    tokenizer, stop_token = template.tokenizer, Encoder(template).stop_token
    identity = [fingerprint.settings_digest(source.files, cache), tokenizer.chat_template, stop_token]
    with atomic_write(folder := directory / "tokenizers" / digest(identity), with_manifest=True) as draft:
        tokenizer.save_pretrained(draft)
        write_end_tokens(draft, source.files.model, tokenizer.get_vocab()[stop_token])
    return ServedModel(
        name=source.name,
        adapter=str(source.files.adapter) if source.files.adapter else None,
        tokenizer=str(folder),
        template_variables=template.variables,
        call_syntax=template.call_syntax,
        stop_token=stop_token,
    )
