"""The model card's code, which loads a result as it was trained and scored. It runs from the result's folder."""

import keyword
import re
from typing import Literal

from slurmtune_api.recipe import Recipe
from slurmtune_trainer.core.records import ModelShape
from slurmtune_trainer.reporting.report_data import templates
from slurmtune_trainer.tasks.base import task_for


def loading_snippet(recipe: Recipe, kind: Literal["adapter", "model"], shape: ModelShape | None) -> str:
    """If `shape` names no class, as in the records of 0.1.0, the code finds it from the model's config."""
    switches = template_switches(recipe)
    code = templates(autoescape=False).get_template("snippet.py.jinja")
    return code.render(
        is_adapter=kind == "adapter",
        model_class=shape and shape.model_class,
        quantization=shape.dequantized_from if shape and kind == "adapter" else None,
        grown_to=shape.vocabulary if shape and shape.is_grown else None,
        trust=", trust_remote_code=True" if recipe.model.trust_remote_code else "",
        completes_text=task_for(recipe).row_kind == "blocks",
        template_arguments="".join(f", {name}={value!r}" for name, value in switches.items()),
    )


def template_switches(recipe: Recipe) -> dict[str, object]:
    """Template variables such as enable_thinking, without those that hold the user's own text."""
    return {
        name: value
        for name, value in recipe.model.chat_template_kwargs.items()
        if name.isidentifier() and not keyword.iskeyword(name) and re.fullmatch(r"[\w.-]{0,32}", str(value))
    }
