"""Prompts and answers that have columns of their own, as text, as data or as messages."""

import re
from contextlib import suppress
from os.path import commonprefix
from typing import Any

from slurmtune_trainer.data.examples import Json, MalformedRowError
from slurmtune_trainer.data.formats.columns import Columns
from slurmtune_trainer.data.formats.messages import is_message, is_thinking, read_messages, turn
from slurmtune_trainer.data.formats.parts import are_parts_of_answer, as_parts, split_parts
from slurmtune_trainer.data.formats.values import decoded, is_blank, objects, text_of, text_or_json, unpacked

_MESSAGES_IN_TEXT = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|from|content|value|type|name|tool_calls)["']\s*:""")


def with_system(row: Columns, messages: list[Json]) -> list[Json]:
    system = turn("system", _system_text(row))
    is_there = bool(messages) and messages[0]["role"] == "system" and messages[0]["content"] == system["content"]
    return [system, *messages] if system["content"] and not is_there else messages


def _system_text(row: Columns) -> str:
    value = row.take("system")
    if isinstance(value, str) and _are_system_blocks(blocks := unpacked(value)):
        value = blocks
    if isinstance(value, dict):  # Vertex AI's
        row.left_out.add("system", {key: value[key] for key in value if key not in ("role", "parts")}, "system")
        value = value.get("parts", value)
    if (parts := as_parts(value, "system")) is not None:
        return split_parts(parts, "system", row.left_out, joint="\n\n")[0]
    return text_of(value, "system")


def _are_system_blocks(value: Any) -> bool:
    blocks = value.get("parts") if isinstance(value, dict) else value
    return isinstance(blocks, list) and all(
        isinstance(block, dict) and "text" in block and block.keys() <= {"type", "text", "cache_control"}
        for block in blocks
    )


def holds_messages(*values: Any) -> bool:
    """Whether all are messages written as text, as in a CSV file."""
    return all(
        isinstance(value, str) and _MESSAGES_IN_TEXT.match(value) and _begins_as_messages(value) for value in values
    )


def _begins_as_messages(text: str) -> bool:
    try:
        return is_message(objects(text, "")[0])
    except MalformedRowError:
        # Broken messages are an error, and must not be learned as text.
        return bool(re.match(r"""\s*\[\s*\{\s*["'](role|from|content)""", text))


def _role_at(value: Any, index: int) -> str | None:
    """For text that is messages from start to end."""
    if holds_messages(value):
        with suppress(MalformedRowError, IndexError):
            return str(read_messages(value, "")[index]["role"])
    return None


def read_prompt(row: Columns, column: str, *, as_messages: bool = False) -> list[Json]:
    """The turns before the answer. `input` and `context` follow the text of the question."""
    value = row.take(column)
    # Beside a plain answer, a finished conversation in a cell is a text to be judged or summarised.
    if as_messages or isinstance(value, list) or is_message(value) or _role_at(value, -1) in ("user", "tool"):
        return _history(row) + read_messages(value, column, row.left_out)
    parts = [value, *(row.take(name) for name in ("input", "context") if name != column)]
    texts = [text_or_json(part, column) for part in parts]
    return [*_history(row), turn("user", "\n\n".join(text for text in texts if text.strip()))]


def read_answer(row: Columns, column: str, *, as_messages: bool = False) -> list[Json]:
    value = row.take(column)
    first = value[0] if isinstance(value, list) and value else value
    if as_messages or is_message(first) or _role_at(value, 0) == "assistant":
        return read_messages(value, column, row.left_out)
    if are_parts_of_answer(value):
        return read_messages({"role": "assistant", "content": value}, column, row.left_out)
    return [turn("assistant", text_or_json(value, column))]


def with_reasoning(row: Columns, messages: list[Json]) -> list[Json]:
    """Gives the last answer the thinking that has a column of its own."""
    if not (messages and messages[-1]["role"] == "assistant" and row.has("reasoning")):
        return messages
    if not row.is_mapped("reasoning"):
        for name in ("reasoning", "reasoning_content", "thinking"):
            if not is_thinking(row.values.get(name)):
                row.values.pop(name, None)
    if "reasoning_content" not in messages[-1] and (reasoning := text_of(row.take("reasoning"), "reasoning")):
        messages[-1]["reasoning_content"] = reasoning
    return messages


def common_prefix(one: str, other: str) -> str:
    """Block by block, since `commonprefix` alone takes seconds on a huge row."""
    blocks = (slice(start, start + 4096) for start in range(0, len(one), 4096))
    if block := next((block for block in blocks if one[block] != other[block]), None):
        return one[: block.start] + commonprefix([one[block], other[block]])  # noqa: RUF071 (these are no paths)
    return one


def _history(row: Columns) -> list[Json]:
    if is_blank(history := row.take("history")) or not (history := decoded(history, "history")):
        return []
    if isinstance(history, list) and is_message(history[0]):
        return read_messages(history, "history", row.left_out)
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise MalformedRowError("history must be a list of [question, answer] pairs")
    roles = ("user", "assistant")
    return [turn(role, text_of(text, "history")) for pair in history for role, text in zip(roles, pair, strict=True)]
