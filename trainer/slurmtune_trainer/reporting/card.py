"""README.md, the model card. It may become public, so it names no path and no URL, and quotes no row."""

import re
from typing import Literal

from huggingface_hub import ModelCardData

from slurmtune_api.recipe import is_hub_id
from slurmtune_trainer.core.records import ModelShape
from slurmtune_trainer.reporting import report_data
from slurmtune_trainer.reporting.comparisons import score_sheets
from slurmtune_trainer.reporting.report_data import ReportData
from slurmtune_trainer.reporting.snippet import loading_snippet, template_switches
from slurmtune_trainer.reporting.summary import summarize


def render_card(run: ReportData, kind: Literal["adapter", "model"], shape: ModelShape | None = None) -> str:
    environment = report_data.templates(autoescape=False)
    environment.filters["plain"] = _escape
    on_hub = is_hub_id(run.base_model)
    base_link = f"[{_escape(run.base_model)}](https://huggingface.co/{run.base_model})"
    sources = [f"[{_escape(source)}](https://huggingface.co/datasets/{source})" for source in _hub_datasets(run)]
    if others := sum(not is_hub_id(dataset.source) for dataset in run.recipe.datasets):
        sources.append(f"{others} source{'s' if others > 1 else ''} not on the Hub")
    switches, sheets = template_switches(run.recipe), score_sheets(run)
    return environment.get_template("card.md.jinja").render(
        run=run,
        recipe=run.recipe,
        kind=kind,
        snippet=loading_snippet(run.recipe, kind, shape),
        front_matter=_metadata(run, kind).to_yaml(),
        base=base_link if on_hub else "a base model that is not on the Hub",
        base_on_hub=on_hub,
        sources=sources,
        withheld=[name for name in run.recipe.model.chat_template_kwargs if name not in switches],
        summary=summarize(run, sheets),
        sheets=sheets,
        settings=report_data.settings(run),
    )


def _hub_datasets(run: ReportData) -> list[str]:
    return list(dict.fromkeys(dataset.source for dataset in run.recipe.datasets if is_hub_id(dataset.source)))


def _metadata(run: ReportData, kind: str) -> ModelCardData:
    recipe = run.recipe
    derived = is_hub_id(run.base_model) and not recipe.model.from_scratch
    return ModelCardData(
        library_name="peft" if kind == "adapter" else "transformers",
        pipeline_tag="text-generation",
        base_model=run.base_model if derived else None,
        base_model_relation=("adapter" if kind == "adapter" else "finetune") if derived else None,
        datasets=_hub_datasets(run) or None,
        tags=["slurmtune", recipe.task, *([recipe.tuning] if recipe.tuning != "full" else [])],
    )


def _escape(text: str) -> str:
    """Escapes text for Markdown, on one line."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
