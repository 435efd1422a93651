"""Normalizes messages from the formats of OpenAI, ShareGPT, Anthropic and ms-swift."""

import json
import math
from typing import Any

from slurmtune_trainer.data.examples import Json, MalformedRowError
from slurmtune_trainer.data.formats.tools import objects, read_calls

_CALL_ROLES = ("tool_call", "function_call")
_ROLE_ALIASES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", *_CALL_ROLES),
    "tool": ("tool", "tool_response", "function", "function_response", "observation", "ipython"),
}
_ROLES = {spelling: role for role, spellings in _ROLE_ALIASES.items() for spelling in spellings}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "video", "video_url")
_MEDIA_FIELDS = ("image", "images", "image_url", "audio", "audios", "video", "videos")


def read_messages(value: Any, field: str) -> list[Json]:
    messages: list[Json] = []
    for given in map(lower_case_keys, objects(value, field)):
        refuse_media(given, "a message")
        role = str(given.get("role", given.get("from"))).strip().lower()
        content: Any = given.get("content", given.get("value"))
        if role not in _ROLES:
            raise MalformedRowError("each message needs a role: system, user, assistant or tool")
        if content is None and _ROLES[role] != "assistant":
            raise MalformedRowError(f"a {role} message has no content")
        if role in _CALL_ROLES:
            # ms-swift and ShareGPT give calls messages of their own.
            if not (messages and messages[-1]["role"] == "assistant"):
                messages.append(turn("assistant", "") | _weight(given))
            if calls := read_calls(content, f"a {role} message"):
                messages[-1].setdefault("tool_calls", []).extend(calls)
            continue
        if _are_parts(content) and (results := [part for part in content if part["type"] == "tool_result"]):
            messages += [_message("tool", part.get("content"), part) for part in results]
            if not (content := [part for part in content if part["type"] != "tool_result"]):
                continue
        messages.append(_message(_ROLES[role], content, given))
    return messages


def turn(role: str, content: str) -> Json:
    return {"role": role, "content": content}


def text_of(value: Any, field: str) -> str:
    if isinstance(value, str):
        return value
    if is_blank(value):
        return ""
    if not isinstance(value, int | float):
        raise MalformedRowError(f"{field} must be text")
    return json.dumps(value)


def is_blank(value: Any) -> bool:
    # pandas writes NaN for an empty cell.
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def lower_case_keys(row: Json) -> Json:
    """If a row has both `Text` and `text`, the lower-case one wins."""
    lowered = {key.strip().lower(): value for key, value in row.items()}
    return lowered if len(lowered) == len(row) else {key: row.get(key, value) for key, value in lowered.items()}


def refuse_media(holder: Json, what: str) -> None:
    for field in _MEDIA_FIELDS:
        if holder.get(field) and not is_blank(holder[field]) and holder[field] != "[]":
            raise MalformedRowError(f"{what} has {field}, and only text can be trained on")


def _message(role: str, content: Any, given: Json) -> Json:
    if role == "tool" and _is_data(content):
        content = json.dumps(content, ensure_ascii=False)
    text, thoughts, calls = _split_parts(content if content is not None else given.get("refusal"))
    reasoning = given.get("reasoning_content") or given.get("reasoning") or given.get("thinking")
    extras = {
        "reasoning_content": text_of(reasoning, "reasoning_content") + thoughts,
        "tool_calls": read_calls(given.get("tool_calls") or given.get("function_call"), "tool_calls") + calls,
        "name": text_of(given.get("name"), "name"),
        "tool_call_id": text_of(given.get("tool_call_id") or given.get("tool_use_id"), "tool_call_id"),
    }
    if extras["tool_calls"] and role != "assistant":
        raise MalformedRowError(f"a {role} message has tool calls, which only the assistant can make")
    return turn(role, text) | {key: value for key, value in extras.items() if value} | _weight(given)


def _weight(given: Json) -> Json:
    weights = (given.get("weight"), given.get("loss"))
    if any(weight not in (None, 0, 1) for weight in weights):
        raise MalformedRowError("a message's weight must be the number 0 or 1")
    return {"weight": 0} if 0 in weights else {}


def _are_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _is_data(result: Any) -> bool:
    """A tool may return a list of things that have a `type`, and that are no content parts."""
    if result and _are_parts(result):
        return not all(part["type"] in _TEXT_PARTS + _MEDIA_PARTS for part in result)
    return isinstance(result, dict | list)


def _split_parts(content: Any) -> tuple[str, str, list[Json]]:
    """The text, the reasoning and the calls."""
    if not _are_parts(content):
        return text_of(content, "content"), "", []
    texts, thoughts, calls = [], [], []
    for part in content:
        kind = str(part["type"])
        body = next((part[key] for key in ("text", "value", kind, "content") if part.get(key) is not None), None)
        if kind in ("tool_call", "tool_use"):
            calls += read_calls(body or part, f"a {kind} part")
        elif kind not in (*_TEXT_PARTS, "reasoning", "thinking"):
            raise MalformedRowError(f"content has a part of type {kind[:30]}, and only text can be trained on")
        elif body is None:
            raise MalformedRowError(f"a {kind} part has no text")
        elif kind in _TEXT_PARTS:
            texts.append(text_of(body, "content"))
        else:
            thoughts.append(text_of(body, "content"))
    return "".join(texts), "".join(thoughts), calls
