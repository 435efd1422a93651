"""Estimates token counts from the length of the text, to plan for a model that has a config but no tokenizer."""

import json
import math

from slurmtune_api.recipe import Recipe
from slurmtune_api.results import DataSummary
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.records import DataSizes
from slurmtune_trainer.data.examples import Document, Example, Json, Pair
from slurmtune_trainer.data.prompting import Prompting
from slurmtune_trainer.data.sources.dataset import items_of
from slurmtune_trainer.data.sources.findings import Findings, warnings_of
from slurmtune_trainer.data.tokenize.holdout import holdout_size
from slurmtune_trainer.tasks.base import task_for

_BYTES_PER_TOKEN = 4


def guessed_sizes(recipe: Recipe, max_blocks: float, prompting: Prompting | None = None) -> DataSizes:
    length, kind = recipe.data.max_length, task_for(recipe).row_kind
    rows = tokens = answers = longest = longest_answer = 0
    skipped: list[str] = []
    findings = [Findings(dataset, lambda _, cause: skipped.append(cause)) for dataset in recipe.datasets]
    for dataset, found in zip(recipe.datasets, findings, strict=True):
        for _, _, example in items_of(dataset, kind, findings=found, prompting=prompting):
            total, answer = _guess_tokens(example)
            if prompting:
                total, answer = total - answer, 0
            rows, tokens, answers = rows + 1, tokens + total, answers + answer
            longest, longest_answer = max(longest, total), max(longest_answer, answer)
            if tokens >= max_blocks * length:
                break
    if not rows:
        raise InputError("NoTrainableTokens", f"No row can be used. For the first: {skipped[0]}. Fix that.")
    if kind == "blocks":
        rows, answers, longest, longest_answer = math.ceil(tokens / length), tokens, length, length
    holdout = min(holdout_size(recipe.data.holdout_rows, rows), rows - 1) if recipe.trains else rows
    counted = (rows - holdout or rows) / rows
    summary = DataSummary(
        rows=rows + len(skipped),
        train_rows=rows - holdout,
        holdout_rows=holdout,
        skipped_rows=len(skipped),
        tokens=math.ceil(tokens * counted),
        supervised_tokens=math.ceil(answers * counted),
        formats=[found.format for found in findings],
    )
    return DataSizes(
        summary=summary,
        longest=min(longest, length),
        longest_answer=min(longest_answer, length),
        longest_prompt=min(longest, length) if prompting else 0,
        warnings=warnings_of(findings),
    )


def _guess_tokens(example: Example) -> tuple[int, int]:
    """Tokens in all, and in answers."""
    if isinstance(example, Document):
        return _tokens(example.text), _tokens(example.text)
    messages = example.prompt + example.chosen + example.rejected if isinstance(example, Pair) else example.messages
    return _tokens(messages + example.tools), _tokens([turn for turn in messages if turn["role"] == "assistant"])


def _tokens(content: str | list[Json]) -> int:
    return math.ceil(len(json.dumps(content, ensure_ascii=False).encode()) / _BYTES_PER_TOKEN)
