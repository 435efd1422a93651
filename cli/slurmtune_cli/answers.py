"""Asking a server one question, and reading the calls in its answer."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from slurmtune_cli.server import RefusedError, Server
from slurmtune_trainer.data.conversation import Json
from slurmtune_trainer.evaluate.calls import Reading, parse_json, read_hermes, read_json_list


@dataclass(frozen=True)
class Answer:
    reading: Reading
    capped: bool
    in_text: bool
    """The server left the call in `content`."""


class Asker:
    def __init__(self, server: Server, max_new_tokens: int) -> None:
        self._server = server
        self._max_new_tokens = max_new_tokens
        self._limit_field = "max_tokens"

    def ask(self, messages: list[Json], tools: list[Json], place: str) -> Answer:
        """Tools keep their names where the server allows, since those are what a tuned model has learnt."""
        aliases = _aliases([tool["function"]["name"] for tool in tools])
        try:
            return self._ask(messages, tools, place)
        except RefusedError:
            if all(name == alias for name, alias in aliases.items()):
                raise
        answer = self._ask([_renamed(turn, aliases) for turn in messages], [_renamed(t, aliases) for t in tools], place)
        names = {alias: name for name, alias in aliases.items()}
        calls = [
            call | {"name": names.get(str(call.get("name")))} if isinstance(call, dict) else call
            for call in answer.reading.calls
        ]
        return replace(answer, reading=replace(answer.reading, calls=calls))

    def _ask(self, messages: list[Json], tools: list[Json], place: str) -> Answer:
        field = self._limit_field
        request = {"messages": messages, "tools": tools, "temperature": 0, field: self._max_new_tokens}
        try:
            return _read(self._server.complete(request, place), tools)
        except RefusedError as error:
            # Some models take only the newer name, and some servers ignore it.
            if field != "max_tokens" or "max_completion_tokens" not in str(error):
                raise
        self._limit_field = "max_completion_tokens"
        return self._ask(messages, tools, place)


def _aliases(names: list[str]) -> dict[str, str]:
    """A distinct name for each tool, of the kind that OpenAI's API accepts."""
    aliases = {name: name for name in names if re.fullmatch(r"[\w-]{1,64}", name, re.ASCII)}
    for name in names:
        if name not in aliases:
            stem = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:60]
            candidates = (stem, *(f"{stem}_{number}" for number in range(2, len(names) + 2)))
            aliases[name] = next(alias for alias in candidates if alias not in aliases.values())
    return aliases


def _renamed(item: Json, aliases: dict[str, str]) -> Json:
    """A message, a tool or a call."""
    if "function" in item:
        return item | {"function": _renamed(item["function"], aliases)}
    if "tool_calls" in item:
        return item | {"tool_calls": [_renamed(call, aliases) for call in item["tool_calls"]]}
    return item | {"name": aliases[item["name"]]} if item.get("name") in aliases else item


def _read(choice: Json, tools: list[Json]) -> Answer:
    capped = choice.get("finish_reason") == "length"
    text = _text(choice["message"].get("content"))
    written = read_hermes(text, tools)
    if calls := choice["message"].get("tool_calls"):
        # A broken call that the server's parser passed over spoils the answer, as it does in a run.
        whole = isinstance(calls, list) and (bool(written.calls) or not written.tried)
        return Answer(Reading(True, list(map(_call, calls)) if whole else []), capped, in_text=False)
    # A list of other things than calls is an ordinary answer.
    if not written.tried and '"name"' in text and re.search('"(arguments|parameters)"', text):
        written = read_json_list(text, tools)
    return Answer(written, capped, in_text=written.tried)


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(_text(part.get("text")) for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else ""


def _call(call: Any) -> Json | None:
    match call:
        case {"function": {"name": name, "arguments": str(arguments)}}:
            with suppress(ValueError):
                return {"name": name, "arguments": parse_json(arguments)}
        case {"function": {"name": name, "arguments": arguments}}:
            return {"name": name, "arguments": arguments}
    return None
