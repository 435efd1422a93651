"""The sizes of data from the length of its text, to plan for a model of which only the config is at hand."""

import json
import math

from slurmtune_api.recipe import Recipe
from slurmtune_api.results import DataSummary
from slurmtune_trainer.data.conversation import Document, Example, Json, Pair
from slurmtune_trainer.data.holdout import holdout_size
from slurmtune_trainer.data.sources import examples_of
from slurmtune_trainer.data.store import Sizes

_BYTES_A_TOKEN = 4


def guessed_sizes(recipe: Recipe, most_blocks: float) -> Sizes:
    length = recipe.data.max_length
    rows = tokens = answers = longest = longest_answer = 0
    for dataset in recipe.datasets:
        for _, example in examples_of(dataset, prefer_pairs=recipe.task == "dpo"):
            whole, answer = _guess(example)
            rows, tokens, answers = rows + 1, tokens + whole, answers + answer
            longest, longest_answer = max(longest, whole), max(longest_answer, answer)
            if tokens >= most_blocks * length:
                break
    if recipe.task == "pretrain":
        rows, answers, longest, longest_answer = math.ceil(tokens / length), tokens, length, length
    held = rows if recipe.task == "evaluate" else min(holdout_size(recipe.data.holdout_rows, rows), rows - 1)
    counted = (rows - held or rows) / rows
    summary = DataSummary(
        rows=rows,
        train_rows=rows - held,
        holdout_rows=held,
        skipped_rows=0,
        tokens=math.ceil(tokens * counted),
        supervised_tokens=math.ceil(answers * counted),
    )
    return Sizes(summary=summary, longest=min(longest, length), longest_answer=min(longest_answer, length))


def _guess(example: Example) -> tuple[int, int]:
    """Tokens in all, and in answers."""
    if isinstance(example, Document):
        return _tokens(example.text), _tokens(example.text)
    messages = example.prompt + example.chosen + example.rejected if isinstance(example, Pair) else example.messages
    return _tokens(messages + example.tools), _tokens([turn for turn in messages if turn["role"] == "assistant"])


def _tokens(content: str | list[Json]) -> int:
    return math.ceil(len(json.dumps(content, ensure_ascii=False).encode()) / _BYTES_A_TOKEN)
