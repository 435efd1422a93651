"""Parses Hermes tags in message text into tools, calls and results, so that each chat template can render its own."""

import json
import re
from typing import Any

from slurmtune_trainer.data.examples import Json, MalformedRowError
from slurmtune_trainer.data.formats.left_out import LeftOut
from slurmtune_trainer.data.formats.row_limits import check_depth, parser_limits
from slurmtune_trainer.data.formats.tools import read_calls, read_tools
from slurmtune_trainer.data.formats.values import MAX_PYTHON_LITERAL, python_literal

_DECODER = json.JSONDecoder(strict=False)
_GAP = re.compile(r"[\s,]*")


def parse_tags(parts: list[list[Json]], tools: list[Json], left_out: LeftOut) -> tuple[list[list[Json]], list[Json]]:
    """`parts` are one example's message lists: a whole conversation, or a prompt and its two answers."""
    if not any("<tool" in message["content"] for part in parts for message in part):
        return parts, tools
    by_name = {tool["function"]["name"]: tool for tool in tools}
    parts = [[left for message in part for left in _take_tools(message, by_name, left_out)] for part in parts]
    tools = tools + list(by_name.values())[len({tool["function"]["name"] for tool in tools}) :]
    # With neither tools nor results, the tags are a syntax that the prompt itself teaches, and stay text.
    if tools or any(message["role"] == "tool" or _is_result(message) for part in parts for message in part):
        parts = [[new for message in part for new in _take_results(_take_calls(message, left_out))] for part in parts]
    return parts, tools


def _take_tools(message: Json, by_name: dict[str, Json], left_out: LeftOut) -> list[Json]:
    text, blocks = _take_blocks(message["content"], "tools") if message["role"] == "system" else ("", [])
    if not blocks:
        return [message]
    for tool in (tool for block in blocks for tool in read_tools(block, left_out)):
        by_name.setdefault(tool["function"]["name"], tool)
    return [message | {"content": text}] if text else []


def _take_calls(message: Json, left_out: LeftOut) -> Json:
    if message["role"] != "assistant":
        return message
    # A call inside <think> is not a real call.
    thoughts, end, answer = message["content"].partition("</think>")
    if not (end and thoughts.lstrip().startswith("<think>")):
        thoughts, end, answer = "", "", message["content"]
    text, blocks = _take_blocks(answer, "tool_call")
    if not (calls := [call for block in blocks for call in read_calls(block, "<tool_call>", left_out)]):
        return message
    content = "\n\n".join(filter(None, (thoughts + end, text)))
    return message | {"content": content, "tool_calls": message.get("tool_calls", []) + calls}


def _is_result(message: Json) -> bool:
    text = message["content"].lstrip()
    return message["role"] in ("tool", "user") and text.startswith("<tool_response>") and "</tool_response>" in text


def _take_results(message: Json) -> list[Json]:
    if not _is_result(message):
        return [message]
    tagged, _, rest = message["content"].lstrip().removeprefix("<tool_response>").rpartition("</tool_response>")
    results = re.split(r"</tool_response>\s*<tool_response>", tagged)
    # A name or an id can belong to only one result.
    fields = message if message["role"] == "tool" and len(results) == 1 else {}
    after = [message | {"content": rest.strip()}] if rest.strip() else []
    return [fields | {"role": "tool", "content": result.strip()} for result in results] + after


def _take_blocks(text: str, tag: str) -> tuple[str, list[Any]]:
    """The text outside the tags, and the values inside. A tag that holds no JSON is prose about tags."""
    opening = re.compile(rf"<{tag}>\s*(?=[\[{{])")
    prose, values, position = [], [], 0
    while found := opening.search(text, position):
        prose.append(text[position : found.start()].strip())
        inside, position = _read_block(text, found.end(), tag)
        values += inside
    return "\n".join(filter(None, [*prose, text[position:].strip()])), values


def _read_block(text: str, start: int, tag: str) -> tuple[list[Any], int]:
    closing, values, position = f"</{tag}>", [], start
    end = text.find(closing, start)
    if end < 0:
        raise MalformedRowError(f"<{tag}> is never closed")
    # Some of Nous Research's own rows hold Python literals, not JSON.
    if re.compile(r"[\[{\s]*'").match(text, start) and end - start < MAX_PYTHON_LITERAL:
        return [python_literal(text[start:end], f"<{tag}>")], end + len(closing)
    # Value by value, since a string may hold the closing tag.
    while not text.startswith(closing, position):
        try:
            with parser_limits(f"<{tag}>"):
                value, end = _DECODER.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise MalformedRowError(f"<{tag}> does not hold valid JSON ({error.msg})") from error
        check_depth(value, text[position:end], f"<{tag}>")
        values.append(value)
        position = gap.end() if (gap := _GAP.match(text, end)) else end
    return values, position + len(closing)
