"""Parsers for the syntaxes in which model families write tool calls. None repairs a call: it parses whole, or fails."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from slurmtune_trainer.data.examples import Json
from slurmtune_trainer.metrics.tool_calls import (
    CallParser,
    ParsedCalls,
    after_thinking,
    json_at,
    parse_hermes,
    parse_json,
    parse_json_list,
)

_NAME = r"[^\s<>\[\]{}(),\"']+(?: [^\s<>\[\]{}(),\"']+)*?"
_STRING = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_PYTHON_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f", "\\": "\\", "'": "'", '"': '"'}

ReadArguments = Callable[[str, int, Json], tuple[Any, int]]
"""Takes a text, where the arguments start in it, and the tool's parameters by name. Returns them, and their end."""


@dataclass(frozen=True)
class NamedCalls:
    """A syntax in which each call is a head that holds the tool's name, then the arguments, then a tail."""

    mark: str
    """Shows that an answer attempts a call. Every head starts with it."""
    head: str
    read_arguments: ReadArguments
    tail: str

    def __call__(self, answer: str, tools: list[Json]) -> ParsedCalls:
        answer, calls, position = after_thinking(answer), [], 0
        try:
            while mark := re.compile(self.mark).search(answer, position):
                head = _expect(f"(?:{self.mark}){self.head}", answer, mark.start())
                arguments, end = self.read_arguments(answer, head.end(), _parameters(tools, head["name"]))
                calls.append({"name": head["name"], "arguments": arguments})
                position = _expect(self.tail, answer, end).end()
        except ValueError:
            return ParsedCalls(True, [])
        return ParsedCalls(bool(calls), calls)


def _expect(pattern: str, text: str, position: int) -> re.Match[str]:
    if found := re.compile(pattern, re.DOTALL).match(text, position):
        return found
    raise ValueError("not this syntax")


def _parameters(tools: list[Json], name: str) -> Json:
    schema: Json = next((tool["function"]["parameters"] for tool in tools if tool["function"]["name"] == name), {})
    return properties if isinstance(properties := schema.get("properties"), dict) else {}


def _json_arguments(text: str, position: int, _parameters: Json) -> tuple[Any, int]:
    return json_at(text, position)


def _tagged_arguments(tag: str, text: str, position: int, parameters: Json) -> tuple[Any, int]:
    """One tag for each argument. A string stands bare in it, so only an attribute or the schema tells "5" from 5."""
    arguments = {}
    while found := re.compile(rf"\s*{tag}", re.DOTALL).match(text, position):
        key, value, position = found["key"], found["value"], found.end()
        if is_string := found.groupdict().get("is_string"):
            arguments[key] = value if is_string == "true" else parse_json(value)
        else:
            arguments[key] = _typed(value, parameters.get(key))
    return arguments, position


def _typed(text: str, schema: Any) -> Any:
    types = set(_types(schema))
    with suppress(ValueError):
        value = _literal(text)
        kinds = {bool: {"boolean"}, int: {"integer", "number"}, float: {"number"}, list: {"array"}, dict: {"object"}}
        if not isinstance(value, str) and ("string" not in types or types & kinds.get(type(value), {"null"})):
            return value
    return text


def _types(schema: Any) -> Iterator[str]:
    if isinstance(schema, dict):
        declared = schema.get("type")
        yield from map(str, declared if isinstance(declared, list) else [declared])
        for options in (schema.get("anyOf"), schema.get("oneOf")):
            for option in options if isinstance(options, list) else ():
                yield from _types(option)
        if isinstance(values := schema.get("enum"), list) and all(isinstance(value, str) for value in values):
            yield "string"


def _literal(text: str) -> Any:
    """JSON, or Python's notation for the same values. Templates mix the two, even in one value."""

    def as_json(token: re.Match[str]) -> str:
        with suppress(ValueError):
            return json.dumps(parse_json(token[0]))
        return _PYTHON_WORDS.get(token[0]) or json.dumps(_unescaped(token[0][1:-1]))

    return parse_json(re.sub(rf"{_STRING}|\b(?:True|False|None)\b", as_json, text, flags=re.DOTALL))


def _unescaped(text: str) -> str:
    def character(escape: re.Match[str]) -> str:
        return chr(int(escape[1][1:], 16)) if len(escape[1]) > 1 else _PYTHON_ESCAPES.get(escape[1], escape[0])

    return re.sub(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)", character, text)


def _end_of_value(text: str, position: int, string: str, ends: str) -> int:
    """The first of the characters `ends` that is outside every string and bracket."""
    depth = 0
    for token in re.compile(rf"{string}|[][(){{}},]", re.DOTALL).finditer(text, position):
        if depth == 0 and token[0] in ends:
            return token.start()
        depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
    raise ValueError("cut off")


def _gemma_arguments(quote: str, text: str, position: int, _parameters: Json) -> tuple[Any, int]:
    """JSON with bare keys, and a special token for the quotation mark."""
    string = f"{re.escape(quote)}(.*?){re.escape(quote)}"
    end = _end_of_value(text, position, string, "}")

    def as_json(token: re.Match[str]) -> str:
        return "null" if token[0] == "None" else json.dumps(token[2].strip() if token[1] is None else token[1])

    bare_key = r"""(?<=[{,])([^][{},:<"]+)(?=:)"""
    inside = re.sub(rf"{string}|{bare_key}|\bNone\b", as_json, "{" + text[position:end] + "}", flags=re.DOTALL)
    return parse_json(inside), end


def _parse_python_calls(strings: str, answer: str, tools: list[Json]) -> ParsedCalls:
    """`name(key=value)`, as Olmo 3, LFM2 and Llama 4 write. `strings` is escaped, raw, or raw and used for any type."""
    answer, calls = after_thinking(answer), []
    frames = {r"<function_calls>": "</function_calls>", r"<\|tool_call_start\|>\s*\[": r"\]\s*<\|tool_call_end\|>"}
    frames |= {rf"(?m:^|<\|python_(?:start|end|tag)\|>)\s*\[(?=\s*{_NAME}\((?:\)|[^=()]+=))": r"\]"}
    opening, closing = next(
        ((found, end) for start, end in frames.items() if (found := re.search(start, answer))), (None, "")
    )
    if not opening:
        return ParsedCalls(False, [])
    position = opening.end()
    try:
        while head := re.compile(rf"[\s,]*(?P<name>{_NAME})\(").match(answer, position):
            arguments, position = _keywords(strings, answer, head.end(), _parameters(tools, head["name"]))
            calls.append({"name": head["name"], "arguments": arguments})
        _expect(rf"\s*{closing}", answer, position)
    except ValueError:
        return ParsedCalls(True, [])
    return ParsedCalls(True, calls)


def _keywords(strings: str, text: str, position: int, parameters: Json) -> tuple[Json, int]:
    # A string that is not escaped ends at the first quote that another argument or the call's end follows.
    raw = re.compile(rf"""(["'])(.*?)\1(?=,\s*[^\s=(),"']+=|\)\s*(?:\]|,\s*{_NAME}\())""", re.DOTALL)
    arguments = {}
    while key := re.compile(r"\s*([^=(),]+?)\s*=\s*").match(text, position):
        if strings != "escaped" and (string := raw.match(text, key.end())):
            value, end = _typed(string[2], parameters.get(key[1])) if strings == "any" else string[2], string.end()
        else:
            end = _end_of_value(text, key.end(), _STRING, ",)")
            value = _literal(text[key.end() : end])
        arguments[key[1]], position = value, _expect(r",|(?=\))", text, end).end()
    return arguments, _expect(r"\s*\)", text, position).end()


def _parse_json_calls(mark: str, name: str, arguments: str, answer: str, _tools: list[Json]) -> ParsedCalls:
    """JSON objects, or a list of them, after each `mark`. `name` and `arguments` are the syntax's keys for those."""
    answer, found, position = after_thinking(answer), [], 0
    try:
        while start := re.compile(mark).search(answer, position):
            value, position = json_at(answer, start.end())
            found += value if isinstance(value, list) else [value]
    except ValueError:
        return ParsedCalls(True, [])
    keys, ids = {name: "name", arguments: "arguments"}, {"id", "tool_call_id"}
    if not all(isinstance(call, dict) and call.keys() - ids == keys.keys() for call in found):
        return ParsedCalls(True, [])
    return ParsedCalls(bool(found), [{ours: call[theirs] for theirs, ours in keys.items()} for call in found])


_DEEPSEEK = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", r"\s*<｜tool▁call▁end｜>"  # noqa: RUF001 (its own characters)
_PARAMETER = r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
_ARG_KEY = r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"
_NAMED_PARAMETER = (
    r'<(?P<prefix>[^<>/]*)parameter name="(?P<key>[^"]*)"(?: string="(?P<is_string>true|false)")?>'
    r"(?P<value>.*?)</(?P=prefix)parameter>"
)
_CALL_TAG = r"(?i:[<\[]\|?(?:(?:tool|function)_?calls?|start_action)\|?[>\]])"

PARSERS: dict[str, CallParser] = {
    "Hermes": parse_hermes,
    "Mistral": NamedCalls(r"\[TOOL_CALLS\]", r"\s*(?P<name>[^[]+)(?:\[CALL_ID\][^[]*)?\[ARGS\]", _json_arguments, ""),
    "Qwen3-Coder, Nemotron": NamedCalls(
        r"<(?:seed:)?tool_call>",
        r"\s*<function=(?P<name>[^>\n]+)>",
        partial(_tagged_arguments, _PARAMETER),
        r"\s*</function>\s*</(?:seed:)?tool_call>",
    ),
    "GLM, Laguna": NamedCalls(
        "<tool_call>", rf"\s*(?P<name>{_NAME})(?=\s*<)", partial(_tagged_arguments, _ARG_KEY), r"\s*</tool_call>"
    ),
    "DeepSeek-V4, Muse, MiniMax": NamedCalls(
        r"<[^<>/]*invoke name=",
        r'"(?P<name>[^"]+)">',
        partial(_tagged_arguments, _NAMED_PARAMETER),
        r"\s*</[^<>]*invoke>",
    ),
    "DeepSeek-V3": NamedCalls(
        _DEEPSEEK[0], rf"function{_DEEPSEEK[1]}(?P<name>[^\n]+)\n```json", _json_arguments, rf"\s*```{_DEEPSEEK[2]}"
    ),
    "DeepSeek-V3.1": NamedCalls(_DEEPSEEK[0], rf"(?P<name>[^<]+){_DEEPSEEK[1]}", _json_arguments, _DEEPSEEK[2]),
    "Kimi": NamedCalls(
        r"<\|tool_call_begin\|>",
        r"\s*(?:functions\.)?(?P<name>[^<]+?)(?::\d+)?\s*<\|tool_call_argument_begin\|>",
        _json_arguments,
        r"\s*<\|tool_call_end\|>",
    ),
    # The recipient stands before the channel in the template, and after it in what the model writes by itself.
    "gpt-oss": NamedCalls(
        r"\bto=functions\.",
        r"(?P<name>[^<]+?)\s*(?:<\|channel\|>\w+)?\s*(?:<\|constrain\|>)?(?:(?<=[\s>])json)?<\|message\|>",
        _json_arguments,
        r"\s*(?:<\|call\|>|\Z)",
    ),
    "Gemma 4": NamedCalls(
        r"<\|tool_call>", r"call:(?P<name>[^{]+)\{", partial(_gemma_arguments, '<|"|>'), r"\}<tool_call\|>"
    ),
    "FunctionGemma": NamedCalls(
        "<start_function_call>",
        r"call:(?P<name>[^{]+)\{",
        partial(_gemma_arguments, "<escape>"),
        r"\}<end_function_call>",
    ),
    "Olmo 3, LFM2": partial(_parse_python_calls, "escaped"),
    "early LFM2.5": partial(_parse_python_calls, "raw"),
    "Llama 4": partial(_parse_python_calls, "any"),
    "Llama 3": partial(
        _parse_json_calls, r'(?=\{\s*"name"\s*:\s*"[^"]*"\s*,\s*"(?:parameters|arguments)")', "name", "parameters"
    ),
    "Inkling": partial(_parse_json_calls, r"<\|content_invoke_tool_json\|>", "name", "args"),
    "early Mistral, Granite, Phi-4": partial(_parse_json_calls, _CALL_TAG, "name", "arguments"),
    "Command": partial(_parse_json_calls, _CALL_TAG, "tool_name", "parameters"),
    "xLAM": parse_json_list,
}
"""By the families that write them. Of two that fit a model equally well, the first is taken."""
