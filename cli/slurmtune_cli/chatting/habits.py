"""What a run's prompts had in common. Asked without it, a tuned model does not act as it was scored."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from slurmtune_api.base import Json
from slurmtune_api.recipe import Dataset, Recipe
from slurmtune_cli.cluster.results import Result
from slurmtune_cli.stored_scores import copy_of, prepared_in
from slurmtune_trainer.core.errors import StageError
from slurmtune_trainer.core.records import Prepared
from slurmtune_trainer.data.examples import Conversation, MalformedRowError, Pair, UnusableRowError
from slurmtune_trainer.data.formats.row_reader import RowReader
from slurmtune_trainer.data.prompting import Prompting
from slurmtune_trainer.tasks.base import task_for

_MOST_TOOLS = 16
_COLUMN = re.compile(r"\{[\w .\[\]-]+\}")


class Habits(NamedTuple):
    system: str | None = None
    tools: list[Json] = []
    has_other_systems: bool = False
    """The rows had system prompts, but not one and the same."""
    has_other_tools: bool = False
    prompt_template: str | None = None
    completes_text: bool = False


def read_habits(result: Result) -> tuple[Prepared, Habits]:
    with copy_of(result, with_scores=False) as copy:
        prepared, rows = prepared_in(copy, result), [one.row for found in copy.eval_sets() for one in found.asked]
    return prepared, _habits(prepared.recipe, rows)


def _habits(recipe: Recipe, rows: list[Json]) -> Habits:
    if recipe.task == "pretrain":
        return Habits(completes_text=True)
    prompting = None if task_for(recipe).needs_answers else Prompting(columns=frozenset().union(*rows))
    prompts = [prompt for dataset in recipe.datasets for prompt in _prompts(dataset, rows, prompting)]
    templates = [dataset.template for dataset in recipe.datasets]
    systems = {messages[0]["content"] if messages[0]["role"] == "system" else None for messages, _ in prompts}
    if not prompts:
        systems = {template.system if template else None for template in templates}
    system = next(iter(systems)) if len(systems) == 1 else None
    system = None if system and not prompts and _COLUMN.search(system) else system
    tools = {tool["function"]["name"]: tool for _, offered in prompts for tool in offered}
    forms = [one.prompt for one in templates if one and one.prompt and not _COLUMN.fullmatch(one.prompt)]
    return Habits(
        system=system,
        tools=list(tools.values()) if len(tools) <= _MOST_TOOLS else [],
        has_other_systems=not system and any(systems),
        has_other_tools=len(tools) > _MOST_TOOLS,
        prompt_template=next(iter(forms), None),
    )


def _prompts(
    dataset: Dataset, rows: list[Json], prompting: Prompting | None
) -> Iterator[tuple[list[Json], list[Json]]]:
    """The messages and the tools of those rows that can be read as this source's."""
    reader = RowReader(dataset, lambda: rows, prompting=prompting)
    for row in filter(None, rows):
        with suppress(MalformedRowError, UnusableRowError, StageError):
            match reader.read(row).example:
                case Conversation(messages, tools) | Pair(messages, _, _, tools) if messages:
                    yield messages, tools
