"""Normalizes tool definitions and tool calls to OpenAI's schema."""

import re
from typing import Any

from slurmtune_trainer.data.examples import Json, MalformedRowError
from slurmtune_trainer.data.formats.left_out import LeftOut
from slurmtune_trainer.data.formats.values import decoded, objects

_JSON_TYPES = {
    "string": ("str", "string"),
    "integer": ("int", "integer"),
    "number": ("float", "number"),
    "boolean": ("bool", "boolean"),
    "array": ("list", "array", "tuple", "set"),
    "object": ("dict", "object"),
}
_BY_PYTHON_NAME = {name: json_type for json_type, names in _JSON_TYPES.items() for name in names}
_ARGUMENT_FIELDS = ("arguments", "parameters", "input", "args")  # OpenAI's, Llama's, Anthropic's and Vertex AI's
_SCHEMA_FIELDS = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema")


def read_tools(value: Any, left_out: LeftOut | None = None) -> list[Json]:
    left_out = left_out or LeftOut()
    tools = [declared for tool in objects(value, "tools") for declared in _declared(tool, left_out)]
    return [_tool(_function(tool, "tool", left_out), left_out) for tool in tools]


def read_calls(value: Any, field: str, left_out: LeftOut | None = None) -> list[Json]:
    return [_call(call, left_out or LeftOut()) for call in objects(value, field)]


def _declared(tool: Json, left_out: LeftOut) -> list[Json]:
    """Vertex AI and Bedrock wrap their tools."""
    for key in ("functionDeclarations", "function_declarations", "toolSpec"):
        if key in tool:
            left_out.add("tool", tool | {key: None})
            return objects(tool[key], key)
    return [tool]


def _function(item: Json, what: str, left_out: LeftOut) -> Json:
    """A copy, from which its reader takes fields."""
    function = item.get("function", item)
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise MalformedRowError(f"a {'tool call' if what == 'call' else what} has no name")
    if function is not item:
        read = ("function", "type", "id") if what == "call" else ("function", "type")
        left_out.add(what, {key: value for key, value in item.items() if key not in read})
    return {key: value for key, value in function.items() if key != "type"}


def _call(call: Json, left_out: LeftOut) -> Json:
    function = _function(call, "call", left_out)
    name, _ = function.pop("name"), function.pop("id", None)
    field = next((field for field in _ARGUMENT_FIELDS if field in function), "")
    if not field and any(value is not None for value in function.values()):
        raise MalformedRowError("a tool call has no field named arguments")
    arguments = decoded(function.pop(field, None), "a tool call's arguments")
    if not isinstance(arguments, dict | None):
        raise MalformedRowError("a tool call's arguments must be an object")
    left_out.add("call", function)
    read = {"type": "function", "function": {"name": name, "arguments": arguments or {}}}
    return read | ({"id": str(call["id"])} if call.get("id") else {})


def _tool(function: Json, left_out: LeftOut) -> Json:
    field = next((field for field in _SCHEMA_FIELDS if function.get(field)), "")
    field = field or next((field for field in ("arguments", "args") if isinstance(function.get(field), dict)), "")
    parameters = decoded(function.pop(field, None), "a tool's parameters") or {}
    if field == "inputSchema" and isinstance(parameters, dict) and list(parameters) == ["json"]:  # Bedrock's
        parameters = decoded(parameters["json"], "a tool's parameters")
    if not isinstance(parameters, dict):
        raise MalformedRowError("a tool's parameters must be an object")
    # xLAM maps each parameter's name to its description, with no schema around them.
    if all(isinstance(value, dict) for value in parameters.values()) and not _is_bare_schema(parameters):
        parameters = _schema_from_xlam(parameters)
    else:
        parameters = _with_json_types(parameters)
    name, description = function.pop("name"), function.pop("description", None)
    left_out.add("tool", function)
    described = {"description": description} if description else {}
    return {"type": "function", "function": {"name": name, **described, "parameters": parameters}}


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
