"""The line that a refusal tells the user to write, for a manifest and for the command line."""

import json
import re
import shlex
from collections.abc import Iterable, Mapping

from slurmtune_trainer.data.examples import MalformedRowError

_NOT_TEXT_IN_YAML = ("y", "n", "yes", "no", "on", "off", "true", "false", "null")


class SourceError(MalformedRowError):
    """The fault is with the source as a whole, so the message has its own advice."""


def columns_line(columns: Mapping[str, str]) -> str:
    flags = [f"--column {key}={shlex.quote(name)}" for key, name in columns.items()]
    return _line(f"columns: {_mapping(columns)}", flags)


def template_line(texts: Mapping[str, str]) -> str:
    escaped = {key: text.replace("\\n", "\\\\n").replace("\n", "\\n") for key, text in texts.items()}
    flags = [f"--template {key}={shlex.quote(text)}" for key, text in escaped.items()]
    return _line(f"template: {_mapping(texts)}", flags)


def ignore_line(names: Iterable[str]) -> str:
    names = list(dict.fromkeys(names))
    return _line(f"ignore: [{', '.join(map(_scalar, names))}]", [f"--ignore {shlex.quote(name)}" for name in names])


def format_line(name: str) -> str:
    return _line(f"format: {name}", [f"--format {name}"])


def listed(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(name[:30] for name in names[:20]) + (", ..." if len(names) > 20 else "")


def _line(setting: str, flags: list[str]) -> str:
    return f"`{setting}` (on the command line, {' '.join(flags)})"


def _mapping(values: Mapping[str, str]) -> str:
    return "{" + ", ".join(f"{key}: {_scalar(value)}" for key, value in values.items()) + "}"


def _scalar(text: str) -> str:
    is_plain = re.fullmatch(r"[^\W\d]\w*", text) and text.lower() not in _NOT_TEXT_IN_YAML
    return text if is_plain else json.dumps(text, ensure_ascii=False)
