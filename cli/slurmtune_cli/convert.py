"""Write any supported data as OpenAI-style JSON Lines on standard output."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from itertools import islice

from slurmtune_api.base import Json
from slurmtune_api.recipe import Dataset
from slurmtune_api.text import escape_controls
from slurmtune_cli.output import print_message
from slurmtune_cli.source import add_source_arguments, dataset_of
from slurmtune_trainer.core.errors import InputError

_SAMPLED_ROWS = 20_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument(
        "--optional-answers",
        action="store_true",
        help="read rows as the task rft does: a prompt is enough, and other columns are kept for rewards",
    )


def execute(arguments: argparse.Namespace) -> int:
    is_terminal = sys.stdout.isatty()
    try:
        for row in (_with_other_columns if arguments.optional_answers else _converted)(dataset_of(arguments)):
            line = json.dumps(row, ensure_ascii=False, default=str)
            # As bytes, so that the locale cannot change the encoding.
            sys.stdout.buffer.write((escape_controls(line) if is_terminal else line).encode() + b"\n")
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        # The reader closed the pipe, as `head` does. Python flushes once more at exit, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _converted(dataset: Dataset) -> Iterator[Json]:
    from slurmtune_trainer.data.formats.openai_rows import to_openai
    from slurmtune_trainer.data.sources.dataset import examples_of

    try:
        yield from (to_openai(example) for _, example in examples_of(dataset))
    except InputError as error:
        if "fit no format" in str(error):
            print_message("If the rows are meant to have only prompts, add --optional-answers.")
        raise


def _with_other_columns(dataset: Dataset) -> Iterator[Json]:
    from slurmtune_trainer.data.formats.columns import KNOWN_NAMES
    from slurmtune_trainer.data.formats.openai_rows import to_openai
    from slurmtune_trainer.data.prompting import Prompting
    from slurmtune_trainer.data.sources.dataset import items_of, rows_of

    placed = KNOWN_NAMES | {name.strip().lower() for name in (*dataset.columns.values(), *dataset.ignore)}
    names = {name for _, row in islice(rows_of(dataset), _SAMPLED_ROWS) for name in row}
    prompting = Prompting(columns=frozenset(name for name in names if name.strip().lower() not in placed))
    for _, row, example in items_of(dataset, prompting=prompting):
        yield prompting.graded_part(row) | to_openai(example)
