"""Prints results and messages. Control characters are escaped, so that a user's data cannot act on the terminal."""

import json
import logging
import sys
from typing import Any

from rich.console import Console
from ruamel.yaml import YAML

from slurmtune_api.text import escape_controls

_UNWRAPPED = 10**6


def stdout_console() -> Console:
    """For standard output. Only a terminal has a width: in a pipe, a line break would cut a path in two."""
    return Console(highlight=False, width=None if sys.stdout.isatty() else _UNWRAPPED)


def print_result(result: Any, output: str | None, text: str | None = None) -> None:
    """Without an `output` format, prints `text` if there is one, and otherwise YAML."""
    if output is None and text is not None:
        print_text(text)
    elif output == "json":
        print(json.dumps(result, indent=2))
    else:
        yaml = YAML()
        yaml.width = _UNWRAPPED
        yaml.dump(result, sys.stdout, transform=escape_controls)


def format_table(rows: list[list[str]]) -> str:
    """Left-aligned columns, never wrapped or cut."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def print_text(text: str) -> None:
    print(escape_controls(text))


def print_message(message: str) -> None:
    print(escape_controls(message), file=sys.stderr)


class WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_message(record.getMessage())
