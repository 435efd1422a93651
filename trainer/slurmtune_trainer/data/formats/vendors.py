"""Moves what vendors and well-known data sets keep in places of their own to the columns that formats read."""

import json
import re
from itertools import cycle
from typing import Any

from slurmtune_trainer.data.examples import Json, MalformedRowError
from slurmtune_trainer.data.formats.columns import Columns
from slurmtune_trainer.data.formats.messages import is_message, turn
from slurmtune_trainer.data.formats.values import decoded, holds_nothing, objects, text_of, unpacked

_GLAIVE_SPEAKER = re.compile(r"(?:\A\s*|\n\n+|(?<=<\|endoftext\|>)\s*)(SYSTEM|USER|ASSISTANT|FUNCTION RESPONSE): ?")
_GLAIVE_ROLES = {"SYSTEM": "system", "USER": "user", "ASSISTANT": "assistant", "FUNCTION RESPONSE": "tool"}
# Its arguments are JSON between single quotes, with no escapes for them.
_GLAIVE_CALL = re.compile(r"""\s*\{\s*"name":\s*"([^"]+)",\s*"arguments":\s*'(.*)'\s*\}\s*""", re.DOTALL)
_DECODER = json.JSONDecoder(strict=False)


def unwrap(row: Columns) -> None:
    values = row.values
    if not (row.has("messages") or row.has("conversations") or row.mapped - {"system", "tools"}):
        for key in ("contents", "chat"):  # Vertex AI's and Glaive's
            if is_chat(values.get(key)):
                row.put("messages", values.pop(key), row.sources[key])
    if _is_transcript(values.get("messages")):
        _glaive(row)
    if are_bare_turns(values.get("messages")):
        values["messages"] = list(map(turn, cycle(("user", "assistant")), values["messages"]))
    if row.has("chosen") or isinstance(values.get("input"), dict):
        request = unpacked(values.get("input"))
        if isinstance(request, dict) and "messages" in request:  # OpenAI's preference rows
            _lift(row, "input", {"messages": "prompt", "tools": "tools"})
    if "instructions" in values and _is_response(row) and not row.is_filled("system"):
        row.put("system", values.pop("instructions"), row.sources["instructions"])
    if not holds_nothing(values.get("toolconfig")):  # Bedrock's
        _lift(row, "toolconfig", {"tools": "tools"})
    if not holds_nothing(values.get("chat_template_kwargs")):  # SmolTalk2's
        places = {"custom_instructions": "system", "xml_tools": "tools", "python_tools": "tools", "tools": "tools"}
        _lift(row, "chat_template_kwargs", places)
    _tools_of_first_message(row)


def _is_transcript(value: Any) -> bool:
    return isinstance(value, str) and bool(_GLAIVE_SPEAKER.match(value)) and "ASSISTANT:" in value


def is_chat(value: Any) -> bool:
    listed = unpacked(value)
    return _is_transcript(value) or (isinstance(listed, list) and bool(listed) and is_message(listed[0]))


def are_bare_turns(value: Any) -> bool:
    """As in UltraChat: texts that the user and the assistant say in turn."""
    is_list = isinstance(value, list) and len(value) > 1
    return is_list and all(isinstance(text, str) and not text.lstrip().startswith("{") for text in value)


def _is_response(row: Columns) -> bool:
    """Whether `instructions` is the system prompt, as in OpenAI's Responses, and not a recipe's steps."""
    return not row.mapped and not row.has("instruction") and (row.has("input") or row.has("messages"))


def _lift(row: Columns, key: str, places: dict[str, str]) -> None:
    source = row.sources[key]
    if not isinstance(inner := decoded(row.remove(key), source), dict):
        raise MalformedRowError(f"{source} must be an object")
    rest = {name: value for name, value in inner.items() if name not in row.left_out.dropped}
    for name, column in places.items():
        if holds_nothing(rest.get(name)) or row.is_mapped(column):
            continue
        value = rest.pop(name)
        if column == "tools":
            value = objects(row.take("tools") or None, "tools") + _tools_in(value, f"{source}.{name}")
        elif column == "system":
            value = "\n\n".join(filter(None, [text_of(row.take("system"), "system"), text_of(value, name)]))
        row.put(column, value)
    row.left_out.add(source, rest)


def _tools_in(value: Any, field: str) -> list[Json]:
    """A text may hold several tools, a line each, and may have Hermes tags around them."""
    tools = []
    for entry in value if isinstance(value, list) else [value]:
        if isinstance(entry, str):
            entry = entry.strip().removeprefix("<tools>").removesuffix("</tools>").strip()
        try:
            tools += objects(entry, field)
        except MalformedRowError:
            if not isinstance(entry, str):
                raise
            tools += [tool for line in entry.splitlines() for tool in objects(line, field)]
    return tools


def _tools_of_first_message(row: Columns) -> None:
    """Phi and Olmo list the tools in a field of the system message."""
    messages = unpacked(row.values.get("messages"))
    first = messages[0] if isinstance(messages, list) and messages and isinstance(messages[0], dict) else {}
    key = "tools" if first.get("tools") else "functions"
    if first.get(key) and key not in row.left_out.dropped and not row.is_filled("tools"):
        row.put("tools", first[key])
        row.values["messages"] = [first | {key: None}, *messages[1:]]


def _glaive(row: Columns) -> None:
    pieces = _GLAIVE_SPEAKER.split(row.values["messages"])[1:]
    spoken = list(zip(pieces[::2], pieces[1::2], strict=True))
    if isinstance(system := row.peek("system"), str) and system.startswith("SYSTEM:"):
        spoken.insert(0, ("SYSTEM", row.take("system").removeprefix("SYSTEM:")))
        row.put("system", None)
    messages = []
    for speaker, words in spoken:
        role, text = _GLAIVE_ROLES[speaker], words.strip().removesuffix("<|endoftext|>").strip()
        if role == "system" and not row.is_filled("tools"):
            text, tools = _take_functions(text)
            row.put("tools", tools or None)
        if role == "assistant" and "<functioncall>" in text:
            text, *calls = text.split("<functioncall>")
            messages.append(turn(role, text.strip()) | {"tool_calls": list(map(_glaive_call, calls))})
        elif text or role != "system":
            messages.append(turn(role, text))
    row.values["messages"] = messages


def _take_functions(text: str) -> tuple[str, list[Json]]:
    """The prose of a system prompt, and the functions that stand in it one after another."""
    opening = re.compile(r'\{\s*"name"\s*:')
    prose, functions, position = [], [], 0
    while found := opening.search(text, position):
        prose.append(text[position : found.start()].strip())
        try:
            function, position = _DECODER.raw_decode(text, found.start())
        except (ValueError, RecursionError) as error:
            raise MalformedRowError("a function in the system prompt is not valid JSON") from error
        functions.append(function)
    return "\n".join(filter(None, [*prose, text[position:].strip()])), functions


def _glaive_call(text: str) -> Any:
    found = _GLAIVE_CALL.fullmatch(text)
    return {"name": found[1], "arguments": found[2].replace("\\'", "'")} if found else decoded(text, "<functioncall>")
