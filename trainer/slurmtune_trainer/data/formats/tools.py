"""Normalizes tool definitions and tool calls to OpenAI's schema."""

import json
import re
from typing import Any

from slurmtune_trainer.data.examples import Json, MalformedRowError
from slurmtune_trainer.data.formats.row_limits import check_depth, parser_limits

_JSON_TYPES = {
    "string": ("str", "string"),
    "integer": ("int", "integer"),
    "number": ("float", "number"),
    "boolean": ("bool", "boolean"),
    "array": ("list", "array", "tuple", "set"),
    "object": ("dict", "object"),
}
_BY_PYTHON_NAME = {name: json_type for json_type, names in _JSON_TYPES.items() for name in names}
_ARGUMENT_FIELDS = ("arguments", "parameters", "input")  # OpenAI's, Llama's and Anthropic's


def decoded(value: Any, field: str) -> Any:
    """Data sets often keep nested JSON as a string."""
    if not isinstance(value, str):
        return value
    try:
        with parser_limits(field):
            parsed = json.loads(value) if value.strip() else None
    except json.JSONDecodeError as error:
        raise MalformedRowError(f"{field} is not valid JSON ({error.msg}, at character {error.pos + 1})") from error
    check_depth(parsed, value, field)
    return parsed


def objects(value: Any, field: str) -> list[Json]:
    value = decoded(value, field)
    items = [] if value is None else value if isinstance(value, list) else [value]
    items = [decoded(item, field) for item in items]
    if not all(isinstance(item, dict) for item in items):
        raise MalformedRowError(f"{field} must be a list of objects")
    return items


def read_tools(value: Any) -> list[Json]:
    return [_tool(_function(tool, "a tool")) for tool in objects(value, "tools")]


def read_calls(value: Any, field: str) -> list[Json]:
    return [_call(call) for call in objects(value, field)]


def _function(item: Json, what: str) -> Json:
    function = item.get("function", item)
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise MalformedRowError(f"{what} has no name")
    return function


def _call(call: Json) -> Json:
    function = _function(call, "a tool call")
    field = next((field for field in _ARGUMENT_FIELDS if field in function), "")
    if not field and function.keys() - {"name", "id", "type"}:
        raise MalformedRowError("a tool call has no field named arguments")
    arguments = decoded(function.get(field), "a tool call's arguments")
    if not isinstance(arguments, dict | None):
        raise MalformedRowError("a tool call's arguments must be an object")
    read = {"type": "function", "function": {"name": function["name"], "arguments": arguments or {}}}
    return read | ({"id": str(call["id"])} if call.get("id") else {})


def _tool(function: Json) -> Json:
    given = function.get("parameters") or function.get("input_schema") or function.get("inputSchema")
    parameters = decoded(given, "a tool's parameters") or {}
    if not isinstance(parameters, dict):
        raise MalformedRowError("a tool's parameters must be an object")
    # xLAM maps each parameter's name to its description, with no schema around them.
    if all(isinstance(value, dict) for value in parameters.values()) and not _is_bare_schema(parameters):
        parameters = _schema_from_xlam(parameters)
    else:
        parameters = _with_json_types(parameters)
    described = {"description": function["description"]} if function.get("description") else {}
    return {"type": "function", "function": {"name": function["name"], **described, "parameters": parameters}}


def _with_json_types(schema: Any) -> Any:
    """Some data sets write `dict` and `float` inside what is otherwise JSON Schema."""
    if not isinstance(schema, dict):
        return schema
    schema = dict(schema)
    if isinstance(schema.get("type"), str):
        schema["type"] = _BY_PYTHON_NAME.get(schema["type"].lower(), schema["type"])
    if isinstance(schema.get("properties"), dict):
        schema["properties"] = {name: _with_json_types(child) for name, child in schema["properties"].items()}
    if "items" in schema:
        schema["items"] = _with_json_types(schema["items"])
    return schema


def _is_bare_schema(parameters: Json) -> bool:
    return list(parameters) == ["properties"] and all(isinstance(v, dict) for v in parameters["properties"].values())


def _schema_from_xlam(parameters: Json) -> Json:
    properties, required = {}, []
    for name, parameter in parameters.items():
        annotation = str(parameter.get("type", ""))
        properties[name] = _schema_of(annotation) | {key: value for key, value in parameter.items() if key != "type"}
        if "default" not in parameter and not re.search("optional|default", annotation, re.IGNORECASE):
            required.append(name)
    return {"type": "object", "properties": properties} | ({"required": required} if required else {})


def _schema_of(annotation: str) -> Json:
    """`List[int], optional` as JSON Schema. A type that JSON lacks allows anything."""
    match = re.match(r"\s*(\w+)(?:\[(.*)\])?", annotation)
    if not match or match[1].lower() not in _BY_PYTHON_NAME:
        return {}
    items = _schema_of(match[2]) if match[2] and match[1].lower() == "list" else {}
    return {"type": _BY_PYTHON_NAME[match[1].lower()]} | ({"items": items} if items else {})
