"""Parses a data source from the command line or a manifest."""

import argparse
import os
import re
from pathlib import Path
from typing import get_args

from pydantic import ValidationError

from slurmtune_api.recipe import DataFormat, Dataset, RowTemplate
from slurmtune_trainer.core.errors import InputError


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a file, folder, quoted glob, URL or Hub id")
    parser.add_argument(
        "--column",
        action="append",
        default=[],
        type=_column,
        metavar="KEY=NAME",
        help="the source's name for a column, such as prompt=Q; may be repeated",
    )
    parser.add_argument(
        "--template",
        action="append",
        default=[],
        type=_template,
        metavar="KEY=TEXT",
        help=r"make the system, prompt or completion from columns, such as 'prompt=Translate:\n{en}'; may be repeated",
    )
    parser.add_argument(
        "--ignore", action="append", default=[], metavar="FIELD", help="a field to leave out; may be repeated"
    )
    parser.add_argument("--format", choices=get_args(DataFormat), help="the shape of the rows (default: detected)")
    parser.add_argument("--split", default="train", help="the split and slice, such as 'train[:64]'")
    parser.add_argument("--config", help="which configuration of a Hub data set to read")
    parser.add_argument("--revision", help="a branch, tag or commit on the Hub")


def _column(text: str) -> tuple[str, str]:
    key, _, name = text.partition("=")
    if not (key and name):
        raise argparse.ArgumentTypeError("write KEY=NAME, such as prompt=Q")
    return key, name


def _template(text: str) -> tuple[str, str]:
    """A shell passes no line break easily, so `\\n` is one, and `\\\\n` is the two characters."""
    key, _, template = text.partition("=")
    if not (key in RowTemplate.model_fields and template):
        raise argparse.ArgumentTypeError("write system=TEXT, prompt=TEXT or completion=TEXT")
    return key, re.sub(r"\\?\\n", lambda found: found[0][1:] if len(found[0]) == 3 else "\n", template)


def dataset_of(arguments: argparse.Namespace) -> Dataset:
    fields = {name: getattr(arguments, name) for name in ("format", "split", "config", "revision", "ignore")}
    for flag in ("column", "template"):
        if len(dict(pairs := getattr(arguments, flag))) < len(set(pairs)):
            raise InputError("InvalidDataset", f"--{flag} gives the same key twice. Keep one.")
    fields |= {"columns": dict(arguments.column), "template": dict(arguments.template) or None}
    try:
        return Dataset(source=resolve_source(arguments.source, Path.cwd()), **fields)
    except ValidationError as error:
        first = error.errors()[0]
        words = [*map(str, first["loc"][:1]), first["msg"].removeprefix("Value error, ")]
        raise InputError("InvalidDataset", ": ".join(words)) from None


def resolve_source(source: str, folder: Path) -> str:
    """A relative path becomes absolute. Anything else is a URL or a Hub id."""
    from slurmtune_trainer.data.sources.locations import is_glob
    from slurmtune_trainer.data.sources.readers import ENDINGS, kind_of

    if "://" in source or not source:
        return source
    path = folder / Path(os.path.expanduser(source))  # noqa: PTH111 (Path's own raises for an unknown user)
    is_path_like = source.startswith((".", "~")) or source.endswith("/") or is_glob(source)
    looks_local = is_path_like or kind_of(source) in (*ENDINGS, ".jinja")
    return os.path.normpath(path) if looks_local or os.path.lexists(path) else source
