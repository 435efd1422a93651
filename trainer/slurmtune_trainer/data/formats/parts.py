"""The parts of a message's content, as OpenAI, Anthropic, Bedrock and Vertex AI write them."""

from typing import Any

from slurmtune_trainer.data.examples import Json, MalformedRowError
from slurmtune_trainer.data.formats.left_out import LeftOut
from slurmtune_trainer.data.formats.tools import read_calls
from slurmtune_trainer.data.formats.values import pop_first, text_of

_TEXT = ("text", "input_text", "output_text", "refusal")
_THINKING = ("reasoning", "thinking", "reasoning_text", "summary_text")
_MEDIA = ("image", "image_url", "input_image", "audio", "input_audio", "video", "video_url")
# Bedrock and Vertex AI give a part no type. Its key says what it is.
_CALL_KEYS = ("toolUse", "functionCall", "function_call")
_RESULT_KEYS = ("toolResult", "functionResponse", "function_response")
_OTHER_KEYS = ("text", "reasoningContent", "cachePoint", "document", "inlineData", "fileData", "inline_data")
_KEYS = frozenset({*_CALL_KEYS, *_RESULT_KEYS, *_OTHER_KEYS, *_MEDIA, "file_data"})
_RENAMED = {"toolUseId": "id", "response": "content"}


def as_parts(content: Any, role: str) -> list[Json] | None:
    """Copies that each have a type, or None if the content is no list of parts."""
    if not (isinstance(content, list) and all(isinstance(part, dict) for part in content)):
        return None
    if role == "tool" and not (content and all(_is_part_of_result(part) for part in content)):
        return None  # a tool may return any list of things
    if not all("type" in part or not _KEYS.isdisjoint(part) for part in content):
        return None
    return [dict(part) if "type" in part else _with_type(part) for part in content]


def are_parts_of_answer(value: Any) -> bool:
    """Stricter, for a column, where a list of objects may as well be the data that the model is to write."""
    return bool(value) and isinstance(value, list) and all(map(_is_part_of_answer, value))


def split_parts(parts: list[Json], role: str, left_out: LeftOut, joint: str = "") -> tuple[str, str, list[Json]]:
    """The text, the reasoning and the calls."""
    texts: list[str] = []
    thoughts: list[str] = []
    calls = []
    for part in parts:
        kind = str(part.pop("type"))
        if kind not in (*_TEXT, *_THINKING, "tool_call", "tool_use", "cachePoint"):
            raise MalformedRowError(f"content has a part of type {kind[:30]}, and only text can be trained on")
        body = None if kind == "cachePoint" else pop_first(part, "text", "value", kind, "content")
        if kind in ("tool_call", "tool_use"):
            calls += read_calls(body or part, f"a {kind} part", left_out)
            part = part if body else {}
        elif body is not None:
            (texts if kind in _TEXT else thoughts).append(text_of(body, "content"))
        elif kind != "cachePoint":
            raise MalformedRowError(f"a {kind} part has no text")
        left_out.add("part", part, role)
    return joint.join(texts), "".join(thoughts), calls


def _is_part_of_result(part: Json) -> bool:
    return part.get("type") in (*_TEXT, *_MEDIA, "tool_result") or any(key in part for key in _RESULT_KEYS)


def _is_part_of_answer(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in (*_TEXT, *_THINKING, *_MEDIA, "tool_use", "tool_call")


def _with_type(given: Json) -> Json:
    part = {key: value for key, value in given.items() if value is not None}
    kind = next((key for key in part if key in _KEYS), "text")
    if kind == "text":
        return {"type": "thinking" if part.pop("thought", None) else "text"} | part
    if not isinstance(inner := part.pop(kind), dict):
        raise MalformedRowError(f"a {kind} part must be an object")
    if kind == "reasoningContent":
        thought = inner.get("reasoningText", inner)
        return {"type": "thinking"} | part | (thought if isinstance(thought, dict) else {"text": thought})
    inner = {_RENAMED.get(key, key): value for key, value in inner.items()}
    if kind in _CALL_KEYS:
        return {"type": "tool_use", "value": inner} | part
    if kind in _RESULT_KEYS:
        answered = {"tool_use_id": inner.pop("id", None), "content": _result(inner.pop("content", None))}
        return part | inner | answered | {"type": "tool_result"}
    return part | {"type": kind, kind: inner}


def _result(content: Any) -> Any:
    """Bedrock wraps a result in blocks, of text or of JSON."""
    if not (isinstance(content, list) and all(isinstance(block, dict) and len(block) == 1 for block in content)):
        return content
    if len(content) == 1 and "json" in content[0]:
        return content[0]["json"]
    return content if any("json" in block for block in content) else as_parts(content, "user") or content
