"""Write any supported data as OpenAI-style JSON Lines on standard output."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import get_args

from pydantic import ValidationError

from slurmtune_api.recipe import DataFormat, Dataset
from slurmtune_trainer.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a file, folder, quoted glob, URL or Hub id")
    parser.add_argument(
        "--column",
        action="append",
        default=[],
        type=_column,
        metavar="KEY=NAME",
        help="the source's name for a column, such as prompt=Q; may be repeated",
    )
    parser.add_argument("--format", choices=get_args(DataFormat), help="the shape of the rows (default: detected)")
    parser.add_argument("--split", default="train", help="the split and slice, such as 'train[:64]'")
    parser.add_argument("--config", help="which configuration of a Hub data set to read")
    parser.add_argument("--revision", help="a branch, tag or commit on the Hub")


def execute(arguments: argparse.Namespace) -> int:
    from slurmtune_trainer.data.openai_rows import to_openai
    from slurmtune_trainer.data.sources import examples_of

    try:
        for _, example in examples_of(_dataset(arguments)):
            # As bytes, so that the locale cannot change the encoding.
            sys.stdout.buffer.write(json.dumps(to_openai(example), ensure_ascii=False).encode() + b"\n")
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        # The reader has had enough. Python flushes once more as it exits, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _column(text: str) -> tuple[str, str]:
    key, _, name = text.partition("=")
    if not (key and name):
        raise argparse.ArgumentTypeError("write KEY=NAME, such as prompt=Q")
    return key, name


def _dataset(arguments: argparse.Namespace) -> Dataset:
    fields = {name: getattr(arguments, name) for name in ("format", "split", "config", "revision")}
    columns = dict(arguments.column)
    if len(columns) < len(arguments.column):
        raise InputError("InvalidDataset", "--column gives the same key twice. Keep one.")
    try:
        return Dataset(source=_anchored(arguments.source), columns=columns, **fields)
    except ValidationError as error:
        first = error.errors()[0]
        words = [*map(str, first["loc"][:1]), first["msg"].removeprefix("Value error, ")]
        raise InputError("InvalidDataset", ": ".join(words)) from None


def _anchored(source: str) -> str:
    """A relative path becomes absolute. Anything else is a URL or a Hub id."""
    from slurmtune_trainer.data.locations import is_glob
    from slurmtune_trainer.data.readers import ENDINGS, kind_of

    if "://" in source or not source:
        return source
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's own raises for an unknown user)
    looks_local = source.startswith((".", "~")) or source.endswith("/") or is_glob(source) or kind_of(source) in ENDINGS
    return str(path.absolute()) if looks_local or os.path.lexists(path) else source
