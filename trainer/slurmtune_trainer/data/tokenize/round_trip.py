"""Checks that what goes into a chat template comes out of it. Each check returns what was lost, or None.

A search for a row's own texts finds what a template loses because of their content. It would also find "4" in today's
date, so a stand-in for the row is rendered too: the same shape, with a unique word in each place.
"""

import html
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from slurmtune_trainer.data.examples import Conversation, Json, calls_of
from slurmtune_trainer.data.tokenize.thinking import THINK_TAGS, split_answer

THINKING = "an answer's thinking"
_TEXTS = {"system": "a system message", "user": "a user's message", "tool": "a tool's result", "assistant": "an answer"}
_CODE_POINT = re.compile(r"\\+u([0-9a-fA-F]{4})")
# Escapes, punctuation, and the switches that some templates take out of a message.
_NOT_WORDS = re.compile(r"\\+[nrtbf]|</?think>|/(?:no_?)?think\b|/system_override|[\W\U00010000-\U0010ffff]")


class Shape(NamedTuple):
    """What a template can tell about a message without reading its texts."""

    role: str
    has_text: bool
    has_thinking_field: bool
    has_think_tags: bool
    has_name: bool
    calls: tuple[int | None, ...]
    """For each call, the number of its id."""
    answers: int | None
    """For a result, the number of its call's id."""


def lost_from_prompt(messages: list[Json], tools: list[Json], prompt: str) -> str | None:
    """Earlier turns may lose their thinking."""
    for message in messages:
        if lost := _lost_from(message, split_answer(message)[1], prompt):
            return lost
    return None if all(_holds(prompt, text) for text in _tool_texts(tools)) else "part of a tool's definition"


def lost_from_answer(message: Json, answer: str) -> str | None:
    thinking, text = split_answer(message)
    if lost := _lost_from(message, text, answer):
        return lost
    return None if _holds(answer, thinking) else "the thinking before a tool call" if calls_of(message) else THINKING


def _lost_from(message: Json, text: str, rendered: str) -> str | None:
    calls = calls_of(message)
    if not all(_holds(rendered, part) for call in calls for part in (call["name"], *_leaves(call["arguments"]))):
        return "one of several tool calls" if len(calls) > 1 else "a tool call"
    if not _holds(rendered, text):
        return "the text beside a tool call" if calls else _TEXTS[message["role"]]
    return None


def _leaves(value: Any) -> Iterator[str]:
    """Keys, strings and whole numbers. Other values have several spellings."""
    if isinstance(value, dict | list):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif type(value) in (str, int):
        yield str(value)


def _tool_texts(tools: list[Json]) -> Iterator[str]:
    for function in (tool["function"] for tool in tools):
        yield from (function["name"], str(function.get("description", "")))
        parameters = function["parameters"].get("properties")
        for name, schema in parameters.items() if isinstance(parameters, dict) else ():
            yield name
            if isinstance(schema, dict) and isinstance(description := schema.get("description"), str):
                yield description


def _holds(rendered: str, text: str) -> bool:
    """Templates trim, escape and JSON-encode text, so the last resort compares only letters and digits."""
    return (
        text.strip() in rendered
        or json.dumps(text, ensure_ascii=False)[1:-1] in rendered
        or _words(text) in _words(rendered)
    )


def _words(text: str) -> str:
    decoded = _CODE_POINT.sub(lambda escape: chr(int(escape[1], 16)), text)
    return _NOT_WORDS.sub("", html.unescape(html.unescape(decoded)))


def shapes_of(messages: list[Json]) -> list[Shape]:
    numbers: dict[str, int] = {}

    def number(call_id: str | None) -> int | None:
        return numbers.setdefault(call_id, len(numbers)) if call_id else None

    shapes = []
    for message in messages:
        text = split_answer(message)[1]
        shapes.append(
            Shape(
                role=message["role"],
                has_text=bool(text.strip()),
                has_thinking_field="reasoning_content" in message,
                has_think_tags=text != message["content"],
                has_name="name" in message,
                calls=tuple(number(call.get("id")) for call in message.get("tool_calls", ())),
                answers=number(message.get("tool_call_id")),
            )
        )
    return shapes


def stand_in(shapes: tuple[Shape, ...], has_tools: bool) -> Conversation:
    """A conversation of those shapes, in which no text can be found by accident."""
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "parameter0x"}}}
    tool = {
        "type": "function",
        "function": {"name": "tool0x", "description": "description0x", "parameters": parameters},
    }
    return Conversation([_stand_in(shape, turn) for turn, shape in enumerate(shapes)], [tool] * has_tools)


def _stand_in(shape: Shape, turn: int) -> Json:
    tags = THINK_TAGS.around(f"thought{turn}x") if shape.has_think_tags else ""
    calls = [
        {"type": "function", "function": {"name": "tool0x", "arguments": {"key": f"value{turn}x{place}x"}}}
        | ({} if number is None else {"id": f"{number:09}"})
        for place, number in enumerate(shape.calls)
    ]
    extras = {
        "reasoning_content": shape.has_thinking_field and f"thought{turn}x",
        "name": shape.has_name and "tool0x",
        "tool_calls": calls,
        "tool_call_id": shape.answers is not None and f"{shape.answers:09}",
    }
    content = tags + (f"text{turn}x" if shape.has_text else "")
    return {"role": shape.role, "content": content} | {key: value for key, value in extras.items() if value}


def repeats_earlier_turns(answer: str, turn: int) -> bool:
    """Whether the answer at that turn of a stand-in holds another message's words, which would then be trained."""
    return any(int(number) != turn for number in re.findall(r"(?:text|thought|value)(\d+)x", answer))
