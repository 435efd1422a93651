"""Normalizes messages from the formats of OpenAI, ShareGPT, Anthropic, Bedrock, Vertex AI, Axolotl and ms-swift."""

import json
from collections.abc import Iterator
from typing import Any

from slurmtune_trainer.data.examples import Json, MalformedRowError
from slurmtune_trainer.data.formats.left_out import LeftOut
from slurmtune_trainer.data.formats.marks import is_mark, says_bad, spelling
from slurmtune_trainer.data.formats.parts import as_parts, split_parts
from slurmtune_trainer.data.formats.tools import read_calls
from slurmtune_trainer.data.formats.values import is_blank, lower_case_keys, objects, pop_first, text_of, text_or_json

_CALL_ROLES = ("tool_call", "function_call")
_RESULT_ROLES = ("tool_response", "function_response", "function_call_output", "observation")
_ROLE_ALIASES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "chatbot", "ai", *_CALL_ROLES),
    "tool": ("tool", "function", "ipython", *_RESULT_ROLES),
}
_ROLES = {spelling: role for role, spellings in _ROLE_ALIASES.items() for spelling in spellings}
_ROLES["reasoning"] = "assistant"
_ROLE_FIELDS = ("role", "from", "speaker", "author", "type")
_CONTENT_FIELDS = ("content", "value", "parts", "text", "message", "output")
_EXCHANGES = (("input", "output"), ("human", "assistant"), ("user", "assistant"), ("question", "answer"))
_THINKING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_CALL_FIELDS = ("tool_calls", "function_call", "function_calls", "toolcalls", "tool_call")
_TRAIN_FLAGS = ("train", "training", "trainable", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask")
_MEDIA_FIELDS = ("image", "images", "image_url", "audio", "audios", "video", "videos")
_SWITCHES = {"on", "off", "true", "false", "enabled", "disabled", "none", "auto", "minimal", "low", "medium", "high"}
_SWITCHES |= {"yes", "no", "0", "1", "think", "no think"}


def read_messages(value: Any, field: str, left_out: LeftOut | None = None) -> list[Json]:
    left_out = left_out or LeftOut()
    messages: list[Json] = []
    thought = ""
    for given in _one_by_one(objects(value, field)):
        role, content = _take_role(given), pop_first(given, *_CONTENT_FIELDS)
        for name in left_out.dropped:
            given.pop(name, None)
        refuse_media(given, "a message")
        if content is None and _ROLES[role] != "assistant":
            raise MalformedRowError(f"a {role} message has no content")
        if role == "reasoning":  # in OpenAI's Responses and in Harmony, thinking comes apart, before its answer
            thought += "".join(_split(content or given.pop("summary", None), "assistant", left_out)[:2])
            left_out.add("message", given)
            continue
        if role in _CALL_ROLES:
            _add_calls(messages, content, given, left_out)
        else:
            messages += _with_results(_ROLES[role], content, given, left_out)
        if thought and messages[-1]["role"] == "assistant":
            messages[-1]["reasoning_content"], thought = messages[-1].get("reasoning_content", "") + thought, ""
    left_out.add("message", {"reasoning": thought})
    return messages


def turn(role: str, content: str) -> Json:
    return {"role": role, "content": content}


def is_message(value: Any) -> bool:
    """Tells a message from other data that has a `role` or a `from`."""
    if not isinstance(value, dict):
        return False
    fields = lower_case_keys(value)
    if {"role", "content"} <= fields.keys() or {"from", "value"} <= fields.keys():
        return True
    if fields.get("type") in ("function_call", "reasoning"):
        return "call_id" in fields or "arguments" in fields or "summary" in fields or "id" in fields
    has_body = any(name in fields for name in (*_CONTENT_FIELDS, *_CALL_FIELDS, *_THINKING_FIELDS, "refusal"))
    return has_body and any(str(fields.get(name)).lower() in _ROLES for name in _ROLE_FIELDS[:-1])


def is_thinking(value: Any) -> bool:
    """A field named `reasoning` may also be a switch or a setting, such as "off" or {"effort": "low"}."""
    return isinstance(value, str) and bool(value) and spelling(value) not in _SWITCHES


def refuse_media(holder: Json, what: str) -> None:
    for field in _MEDIA_FIELDS:
        if holder.get(field) and not is_blank(holder[field]) and holder[field] != "[]":
            raise MalformedRowError(f"{what} has {field}, and only text can be trained on")


def _one_by_one(items: list[Json]) -> Iterator[Json]:
    """Copies with lower-case keys. XTuner, Capybara and others keep a question and its answer in one object."""
    for item in map(lower_case_keys, items):
        if item.keys().isdisjoint(_ROLE_FIELDS) and (
            names := next((n for n in _EXCHANGES if item.keys() >= set(n)), ())
        ):
            if system := item.pop("system", None):
                yield turn("system", system)
            yield turn("user", item.pop(names[0]))
            yield turn("assistant", item.pop(names[1])) | item
        else:
            yield item


def _take_role(given: Json) -> str:
    role = str(pop_first(given, *_ROLE_FIELDS)).strip().lower()
    if role not in _ROLES:
        raise MalformedRowError("each message needs a role: system, user, assistant or tool")
    if given.get("type") == "message":
        del given["type"]
    if role == "assistant" and given.get("channel") in ("analysis", "commentary", "final"):
        return "reasoning" if given.pop("channel") == "analysis" else role
    return role


def _add_calls(messages: list[Json], content: Any, given: Json, left_out: LeftOut) -> None:
    """ms-swift, ShareGPT and OpenAI's Responses give calls messages of their own."""
    weight = _take_weight(given, "assistant")
    if not (messages and messages[-1]["role"] == "assistant") or (weight and "weight" not in messages[-1]):
        messages.append(turn("assistant", "") | weight)
    if content is None and "name" in given:
        content, given = given | {"id": given.pop("call_id", given.get("id"))}, {}
    if calls := read_calls(content, "a call's message", left_out):
        messages[-1].setdefault("tool_calls", []).extend(calls)
    left_out.add("message", given, "assistant")


def _with_results(role: str, content: Any, given: Json, left_out: LeftOut) -> list[Json]:
    """Anthropic, Bedrock and Vertex AI put the results of calls among the parts of the next message."""
    parts = as_parts(content, role) or []
    if not (results := [part for part in parts if part["type"] == "tool_result"]):
        return [_message(role, content, given, left_out)]
    messages = [
        _message("tool", part.pop("content", None), part | {"type": None, "content": None}, left_out)
        for part in results
    ]
    if rest := [part for part in parts if part["type"] != "tool_result"]:
        return [*messages, _message(role, rest, given, left_out)]
    left_out.add("message", given, role)
    return messages


def _message(role: str, content: Any, given: Json, left_out: LeftOut) -> Json:
    text, thoughts, calls = _split(content if content is not None else given.pop("refusal", None), role, left_out)
    if not (given or thoughts or calls):
        return turn(role, text)
    thinking = next((name for name in _THINKING_FIELDS if is_thinking(given.get(name))), "")
    extras = {
        "reasoning_content": given.pop(thinking, "") + thoughts,
        "tool_calls": read_calls(pop_first(given, *_CALL_FIELDS) or None, "tool_calls", left_out) + calls,
        "name": text_of(given.pop("name", None), "name"),
        "tool_call_id": text_of(pop_first(given, "tool_call_id", "tool_use_id", "call_id"), "tool_call_id"),
    }
    if extras["tool_calls"] and role != "assistant":
        raise MalformedRowError(f"a {role} message has tool calls, which only the assistant can make")
    weight = _take_weight(given, role)
    left_out.add("message", {name: value for name, value in given.items() if value != text}, role)
    return turn(role, text) | {key: value for key, value in extras.items() if value} | weight


def _split(content: Any, role: str, left_out: LeftOut) -> tuple[str, str, list[Json]]:
    if (parts := as_parts(content, role)) is not None and not _is_data(content, role):
        return split_parts(parts, role, left_out)
    if role == "tool" and isinstance(content, dict | list):
        return json.dumps(content, ensure_ascii=False), "", []
    if isinstance(content, dict) and content.get("type") == "text":
        return split_parts([dict(content)], role, left_out)
    if isinstance(content, list) and len(content) == 1 and isinstance(content[0], str) and role != "assistant":
        return content[0], "", []
    return (text_or_json if role == "assistant" else text_of)(content, "content"), "", []


def _is_data(content: list[Json], role: str) -> bool:
    """An answer may list things that have a `text`, such as entities with their positions."""
    known = {"text", "thought", "thoughtSignature"}
    return role == "assistant" and any("type" not in one and one.get("text") and one.keys() - known for one in content)


def _take_weight(given: Json, role: str) -> Json:
    weights = [given.pop("weight", None), given.pop("loss", None)]
    flags = [given.pop(name) for name in _TRAIN_FLAGS if name in given]
    spelled = {spelling(value) for value in weights + flags if not is_blank(value)}
    if not spelled <= {"0", "1", "false", "true"}:
        raise MalformedRowError("a message's weight must be the number 0 or 1")
    if role != "assistant":
        if spelled & {"1", "true"} and flags:
            given["train"] = True  # only answers are trained, so it is named as left out
        return {"weight": 0} if 0 in weights else {}
    marks = [name for name, value in given.items() if _is_verdict(name, value)]
    is_bad = [says_bad(name, given.pop(name)) for name in marks]
    return {"weight": 0} if any(is_bad) or spelled & {"0", "false"} else {}


def _is_verdict(name: str, value: Any) -> bool:
    return says_bad(name, value) or (is_mark(name) and spelling(value) in ("true", "false"))
