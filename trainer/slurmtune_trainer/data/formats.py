"""Row formats: how each is recognised, and how it becomes a conversation."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from slurmtune_api.recipe import DataFormat
from slurmtune_trainer.data.conversation import Conversation, Json, MalformedRowError
from slurmtune_trainer.data.tools import objects, read_calls, read_tools

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "tool_call": "assistant",
    "tool": "tool",
    "tool_response": "tool",
    "function": "tool",
}
_MEDIA_COLUMNS = ("image", "images", "audio", "audios", "video", "videos")


def _xlam(row: Json) -> Conversation:
    calls = read_calls(row["answers"], "answers")
    answer = {"role": "assistant"} | ({"content": "", "tool_calls": calls} if calls else {"content": "[]"})
    return Conversation([{"role": "user", "content": _text(row["query"], "query")}, answer], read_tools(row["tools"]))


def _alpaca(row: Json) -> Conversation:
    history = row.get("history") or []
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise MalformedRowError("history must be a list of [question, answer] pairs")
    parts = [_text(row.get(column), column) for column in ("instruction", "input", "context")]
    prompt = "\n\n".join(part for part in parts if part.strip())
    messages = [{"role": "system", "content": _text(row["system"], "system")}] if row.get("system") else []
    for question, answer in [*history, (prompt, row["output"])]:
        messages.append({"role": "user", "content": _text(question, "history")})
        messages.append({"role": "assistant", "content": _text(answer, "output")})
    return Conversation(messages, [])


def _messages(row: Json) -> Conversation:
    messages: list[Json] = [{"role": "system", "content": _text(row["system"], "system")}] if row.get("system") else []
    for given in map(_lower_case_keys, objects(row["messages"], "messages")):
        message = _message(given)
        # ms-swift gives each call a message of its own.
        if str(given["role"]).lower() == "tool_call" and messages and messages[-1]["role"] == "assistant":
            messages[-1].setdefault("tool_calls", []).extend(message.get("tool_calls", []))
        else:
            messages.append(message)
    return Conversation(messages, read_tools(row.get("tools") or row.get("functions")))


def _message(given: Json) -> Json:
    role = str(given.get("role")).strip().lower()
    if role not in _ROLES:
        raise MalformedRowError("each message needs a role: system, user, assistant or tool")
    content = given.get("content")
    if content is None and _ROLES[role] != "assistant":
        raise MalformedRowError(f"a {role} message has no content")
    if role == "tool_call":
        return {"role": "assistant", "content": "", "tool_calls": read_calls(content, "a tool_call message")}
    if _ROLES[role] == "tool" and isinstance(content, dict | list) and not _are_text_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    parts = _parts(content)
    reasoning = given.get("reasoning_content") or given.get("reasoning") or given.get("thinking")
    extras = {
        "reasoning_content": _text(reasoning, "reasoning_content") + "".join(parts["reasoning"]),
        "tool_calls": read_calls(given.get("tool_calls") or given.get("function_call"), "tool_calls")
        + read_calls(parts["tool_call"], "a tool_call part"),
        "name": given.get("name"),
        "tool_call_id": given.get("tool_call_id"),
    }
    message = {"role": _ROLES[role], "content": "".join(parts["text"])}
    untrained = {"weight": 0} if 0 in (given.get("weight"), given.get("loss")) else {}
    return message | {key: value for key, value in extras.items() if value} | untrained


def _are_parts(content: Any) -> bool:
    return bool(content) and isinstance(content, list) and all(isinstance(p, dict) and "type" in p for p in content)


def _are_text_parts(content: Any) -> bool:
    return _are_parts(content) and all(part["type"] == "text" for part in content)


def _parts(content: Any) -> dict[str, list[str]]:
    parts: dict[str, list[str]] = {"text": [], "reasoning": [], "tool_call": []}
    for part in content if _are_parts(content) else [{"type": "text", "text": content}]:
        kind = str(part["type"])
        if kind not in parts:
            raise MalformedRowError(f"content has a part of type {kind[:30]}, and only text can be trained on")
        parts[kind].append(_text(part.get("text", part.get("value")), "content"))
    return parts


def _text(value: Any, field: str) -> str:
    if isinstance(value, dict | list):
        raise MalformedRowError(f"{field} must be text")
    if value is None or (isinstance(value, float) and math.isnan(value)):  # pandas writes NaN for an empty cell
        return ""
    return value if isinstance(value, str) else json.dumps(value)


def _lower_case_keys(row: Json) -> Json:
    return {key.strip().lower(): value for key, value in row.items()}


@dataclass(frozen=True)
class Format:
    columns: tuple[str, ...]
    read: Callable[[Json], Conversation]


FORMATS: dict[DataFormat, Format] = {
    "messages": Format(("messages",), _messages),
    "xlam": Format(("query", "answers", "tools"), _xlam),
    "alpaca": Format(("instruction", "output"), _alpaca),
}


def to_conversation(given: Json, name: DataFormat | None = None) -> Conversation:
    row = _lower_case_keys(given)
    if media := [column for column in _MEDIA_COLUMNS if row.get(column)]:
        raise MalformedRowError(f"the row has {media[0]}, and only text can be trained on")
    candidates = {name: FORMATS[name]} if name else FORMATS
    if fitting := [found for found in candidates.values() if all(column in row for column in found.columns)]:
        # In merged tables, the columns of the other formats are there but null.
        return min(fitting, key=lambda found: row[found.columns[0]] is None).read(row)
    needs = "; ".join(f"{key} needs {', '.join(value.columns)}" for key, value in candidates.items())
    raise MalformedRowError(f"the columns {', '.join(key[:30] for key in list(given)[:12])} fit no format ({needs})")
