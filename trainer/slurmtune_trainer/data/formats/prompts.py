"""Prompts and answers that have columns of their own, as text or as messages."""

import re
from os.path import commonprefix
from typing import Any

from slurmtune_trainer.data.examples import Json, MalformedRowError
from slurmtune_trainer.data.formats.columns import cell
from slurmtune_trainer.data.formats.messages import read_messages, text_of, turn
from slurmtune_trainer.data.formats.tools import decoded

_MESSAGES_AS_JSON = re.compile(r'\s*\[\s*\{\s*"(role|from|content)"\s*:')


def with_system(row: Json, messages: list[Json]) -> list[Json]:
    system = turn("system", text_of(cell(row, "system"), "system"))
    is_there = bool(messages) and messages[0]["role"] == "system" and messages[0]["content"] == system["content"]
    return [system, *messages] if system["content"] and not is_there else messages


def holds_messages(*values: Any) -> bool:
    """Whether all are lists of messages written as JSON, as in a CSV file. One alone may be a text about them."""
    return all(isinstance(value, str) and _MESSAGES_AS_JSON.match(value) for value in values)


def read_prompt(row: Json, column: str, *, as_json: bool = False) -> list[Json]:
    """The turns before the answer. `input` and `context` follow the text of the question."""
    value = cell(row, column)
    if as_json or isinstance(value, list):
        return read_messages(value, column)
    parts = [text_of(value, column)] + [text_of(row.get(name), name) for name in ("input", "context") if name != column]
    return [*_history(row), turn("user", "\n\n".join(part for part in parts if part.strip()))]


def read_answer(value: Any, column: str, *, as_json: bool = False) -> list[Json]:
    first = value[0] if isinstance(value, list) and value else value
    if as_json or (isinstance(first, dict) and {"role", "from"} & {key.lower() for key in first}):
        return read_messages(value, column)
    return [turn("assistant", text_of(value, column))]


def common_prefix(one: str, other: str) -> str:
    """Block by block, since `commonprefix` alone takes seconds on a huge row."""
    blocks = (slice(start, start + 4096) for start in range(0, len(one), 4096))
    if block := next((block for block in blocks if one[block] != other[block]), None):
        return one[: block.start] + commonprefix([one[block], other[block]])  # noqa: RUF071 (these are no paths)
    return one


def _history(row: Json) -> list[Json]:
    history = decoded(cell(row, "history"), "history") or []
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise MalformedRowError("history must be a list of [question, answer] pairs")
    roles = ("user", "assistant")
    return [turn(role, text_of(text, "history")) for pair in history for role, text in zip(roles, pair, strict=True)]
