"""Asks the model that `score` measures. A request that fails after retries ends the command: it is not scored."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import httpx2

from slurmtune_api.exits import Exit
from slurmtune_trainer.core.errors import InputError, StageError
from slurmtune_trainer.core.redact import public_name
from slurmtune_trainer.data.examples import Json
from slurmtune_trainer.data.tokenize.thinking import split_inline
from slurmtune_trainer.metrics.chat_client import ChatClient, RefusedError, ServerError, content_text
from slurmtune_trainer.metrics.tool_calls import ParsedCalls, parse_hermes, parse_json, parse_json_list

BACKOFF_SECONDS = (0.5, 1, 2, 4, 8, 16)
"""The wait before each retry."""


@dataclass(frozen=True)
class Answer:
    text: str
    """Without its thinking."""
    parsed: ParsedCalls
    capped: bool
    in_text: bool
    """The server left the call in `content`."""


class Server:
    def __init__(self, url: str, model: str, key_variable: str | None, timeout: float, max_new_tokens: int) -> None:
        _check_url(url)
        self._url, self._key_variable = public_name(url.rstrip("/")), key_variable
        self._max_new_tokens, self._limit_field = max_new_tokens, "max_tokens"
        try:
            self._client = ChatClient(url, model, key_variable, timeout, BACKOFF_SECONDS)
        except ServerError as error:
            raise self._as_stage_error(error, None) from error

    def close(self) -> None:
        self._client.close()

    def ask(self, messages: list[Json], tools: list[Json], location: str) -> Answer:
        """`location` is the row's, for error messages."""
        try:
            return self._ask(messages, tools)
        except ServerError as error:
            raise self._as_stage_error(error, location) from error

    def _as_stage_error(self, error: ServerError, location: str | None) -> StageError:
        url, problem = self._url, f"{self._url} {error}"
        match error.reason:
            case "ServerFailed":
                return StageError(
                    Exit.CRASHED, f"{problem}. Nothing is scored.", reason=error.reason, location=location
                )
            case _ if isinstance(error, RefusedError):
                return InputError(error.reason, f"the server {error}.", location=location)
            case "ServerUnreachable":
                message = f"Cannot reach {url} ({error.detail}). Check --url, and that the server is running."
            case "ModelNotFound":
                models = self._client.models()
                message = f"{problem}. It lists {', '.join(models[:10])}{', ...' * (len(models) > 10)}."
            case "KeyRefused" if self._key_variable:
                message = f"{problem}. Set {self._key_variable} to its key."
            case "KeyRefused":
                message = f"{problem}. OPENAI_API_KEY goes only to the judge, so name a variable in --key-variable."
            case _:
                message = f"{problem}. Check --url and --model."
        return InputError(error.reason, message)

    def _ask(self, messages: list[Json], tools: list[Json]) -> Answer:
        """Tools are renamed only if the server refuses their names, since those are what a tuned model has learned."""
        aliases = _aliases([tool["function"]["name"] for tool in tools])
        try:
            return self._request(messages, tools)
        except RefusedError:
            if all(name == alias for name, alias in aliases.items()):
                raise
        answer = self._request([_renamed(turn, aliases) for turn in messages], [_renamed(t, aliases) for t in tools])
        names = {alias: name for name, alias in aliases.items()}
        calls = [
            call | {"name": names.get(str(call.get("name")))} if isinstance(call, dict) else call
            for call in answer.parsed.calls
        ]
        return replace(answer, parsed=replace(answer.parsed, calls=calls))

    def _request(self, messages: list[Json], tools: list[Json]) -> Answer:
        field = self._limit_field
        request = {"messages": messages, "temperature": 0, field: self._max_new_tokens}
        try:
            return _read(self._client.complete(request | ({"tools": tools} if tools else {})), tools)
        except RefusedError as error:
            # Some models take only the newer name, and some servers ignore it.
            if field != "max_tokens" or "max_completion_tokens" not in error.detail:
                raise
        self._limit_field = "max_completion_tokens"
        return self._request(messages, tools)


def origin_of(url: str) -> tuple[str, str, int | None]:
    try:
        address = httpx2.URL(url)
    except httpx2.InvalidURL:
        address = httpx2.URL()
    return address.scheme, address.host, address.port


def _check_url(url: str) -> None:
    scheme, host, _ = origin_of(url)
    if scheme not in ("http", "https") or not host or not url.rstrip("/").endswith("/v1"):
        raise InputError("InvalidUrl", "--url must start with http or https and end in /v1: http://localhost:8000/v1")


def _aliases(names: list[str]) -> dict[str, str]:
    """A distinct name for each tool, of the kind that OpenAI's API accepts."""
    aliases = {name: name for name in names if re.fullmatch(r"[\w-]{1,64}", name, re.ASCII)}
    for name in names:
        if name not in aliases:
            base = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:60]
            candidates = (base, *(f"{base}_{number}" for number in range(2, len(names) + 2)))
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
    content = content_text(choice["message"].get("content"))
    # Thinking that never ends says nothing to the user.
    text = "" if (text := split_inline(content)[1]).lstrip().startswith("<think>") else text.strip()
    in_content = parse_hermes(content, tools)
    if calls := choice["message"].get("tool_calls"):
        # A broken call that the server's parser passed over spoils the answer, as it does in a run.
        whole = isinstance(calls, list) and (bool(in_content.calls) or not in_content.attempted)
        return Answer(text, ParsedCalls(True, list(map(_call, calls)) if whole else []), capped, in_text=False)
    if not tools:
        return Answer(text, ParsedCalls(False, []), capped, in_text=False)
    # A JSON list that holds no calls is an ordinary answer.
    if not in_content.attempted and '"name"' in content and re.search('"(arguments|parameters)"', content):
        in_content = parse_json_list(content, tools)
    return Answer(text, in_content, capped, in_text=in_content.attempted)


def _call(call: Any) -> Json | None:
    match call:
        case {"function": {"name": name, "arguments": str(arguments)}}:
            with suppress(ValueError):
                return {"name": name, "arguments": parse_json(arguments)}
        case {"function": {"name": name, "arguments": arguments}}:
            return {"name": name, "arguments": arguments}
    return None
