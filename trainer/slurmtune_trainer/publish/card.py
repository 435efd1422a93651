"""README.md, the model card. It may become public, so it names no path and no URL, and quotes no row."""

import keyword
import re
from typing import Literal

from huggingface_hub import ModelCardData

from slurmtune_api.recipe import is_hub_id
from slurmtune_trainer.publish import facts
from slurmtune_trainer.publish.story import Story


def render_card(story: Story, kind: Literal["adapter", "model"]) -> str:
    environment = facts.templates(autoescape=False)
    environment.filters["plain"] = _plain
    on_hub = is_hub_id(story.base_model)
    sources = [f"[{_plain(source)}](https://huggingface.co/datasets/{source})" for source in _hub_datasets(story)]
    if others := sum(not is_hub_id(dataset.source) for dataset in story.recipe.datasets):
        sources.append(f"{others} source{'s' if others > 1 else ''} not on the Hub")
    variables = story.recipe.model.chat_template_kwargs
    switches = {name: value for name, value in variables.items() if _is_switch(name, value)}
    return environment.get_template("card.md.jinja").render(
        story=story,
        recipe=story.recipe,
        kind=kind,
        front_matter=_metadata(story, kind).to_yaml(),
        base=f"[{_plain(story.base_model)}](https://huggingface.co/{story.base_model})"
        if on_hub
        else "a base model that is not on the Hub",
        base_on_hub=on_hub,
        sources=sources,
        template_arguments="".join(f", {name}={value!r}" for name, value in switches.items()),
        withheld=[name for name in variables if name not in switches],
        comparisons=facts.comparisons(story.scores),
        settings=facts.settings(story),
    )


def _hub_datasets(story: Story) -> list[str]:
    return list(dict.fromkeys(dataset.source for dataset in story.recipe.datasets if is_hub_id(dataset.source)))


def _metadata(story: Story, kind: str) -> ModelCardData:
    recipe = story.recipe
    derived = is_hub_id(story.base_model) and not recipe.model.from_scratch
    return ModelCardData(
        library_name="peft" if kind == "adapter" else "transformers",
        pipeline_tag="text-generation",
        base_model=story.base_model if derived else None,
        base_model_relation=("adapter" if kind == "adapter" else "finetune") if derived else None,
        datasets=_hub_datasets(story) or None,
        tags=["slurmtune", recipe.task, *([recipe.tuning] if recipe.tuning != "full" else [])],
    )


def _is_switch(name: str, value: object) -> bool:
    """A template variable such as enable_thinking, rather than one that holds the user's own text."""
    return name.isidentifier() and not keyword.iskeyword(name) and bool(re.fullmatch(r"[\w.-]{0,32}", str(value)))


def _plain(text: str) -> str:
    """Text that Markdown shows as it is, on one line."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
