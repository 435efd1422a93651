"""A client for an OpenAI-compatible server. A request that fails after retries ends the command: it is not scored."""

import os
import random
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import httpx2

from slurmtune_api.exits import Exit
from slurmtune_trainer.core.errors import InputError, StageError, first_line
from slurmtune_trainer.data.examples import Json
from slurmtune_trainer.metrics.tool_calls import ParsedCalls, parse_hermes, parse_json, parse_json_list

BACKOFF_SECONDS = (0.5, 1, 2, 4, 8, 16)
"""The wait before each retry."""
_MAX_BACKOFF_SECONDS = 60
_ABORTED = ("error", "abort")


class RefusedError(InputError):
    """The server does not take this request as it is written."""


class Server:
    def __init__(self, url: str, model: str, timeout: float) -> None:
        self._model = model
        self._key = os.environ.get("OPENAI_API_KEY", "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError("KeyRefused", "OPENAI_API_KEY holds characters that no key has. Set it again.")
        address = _address(url)
        self._url = str(address.copy_with(userinfo=b""))
        self._client = httpx2.Client(
            base_url=address,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx2.Timeout(timeout, connect=10),
            limits=httpx2.Limits(max_connections=None),
        )
        self._reached = False
        self._closed = threading.Event()

    def close(self) -> None:
        self._closed.set()
        self._client.close()

    def complete(self, request: Json, location: str) -> Json:
        """The response's first choice. `location` is the row's location, for error messages."""
        response = self._post({"model": self._model} | request, location)
        if not response.is_success:
            raise self._refusal(response, location)
        match _body(response):
            case {"choices": [{"message": dict()} as choice, *_]} if choice.get("finish_reason") not in _ABORTED:
                return dict(choice)
        raise _failure(f"{self._url} sent no chat completion: {self._error_text(response)}", location)

    def _post(self, request: Json, location: str) -> httpx2.Response:
        for pause in (*BACKOFF_SECONDS, None):
            retry_after = ""
            try:
                response = self._client.post("chat/completions", json=request)
            except httpx2.RequestError as error:
                problem = first_line(error) or type(error).__name__
                if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout) and not self._reached:
                    advice = "Check --url, and that the server is running."
                    raise InputError("ServerUnreachable", f"Cannot reach {self._url} ({problem}). {advice}") from error
            else:
                self._reached = True
                if response.status_code not in (408, 429) and not response.is_server_error:
                    return response
                problem = f"HTTP {response.status_code}: {self._error_text(response)}"
                retry_after = response.headers.get("Retry-After", "")
            if pause is None:
                break
            seconds = float(retry_after) if retry_after.isdecimal() else pause * random.uniform(1, 1.25)
            if self._closed.wait(min(seconds, _MAX_BACKOFF_SECONDS)):
                break
        raise _failure(f"{self._url} failed {len(BACKOFF_SECONDS) + 1} times ({problem})", location)

    def _refusal(self, response: httpx2.Response, location: str) -> InputError:
        status, detail = response.status_code, self._error_text(response)
        if status in (401, 403):
            # The server's message is left out: it often quotes a part of the key.
            advice = "refuses the key in OPENAI_API_KEY" if self._key else "needs a key. Set OPENAI_API_KEY"
            return InputError("KeyRefused", f"{self._url} {advice} (HTTP {status}).")
        if status == 404 or "model" in detail.lower() or self._model in detail:
            models = self._models()
            if models and self._model not in models:
                served = f"It lists {', '.join(models[:10])}{', ...' * (len(models) > 10)}"
                return InputError("ModelNotFound", f"{self._url} has no model {self._model} ({detail}). {served}.")
        if status in (400, 413, 422):
            return RefusedError(
                "RequestRefused", f"the server refuses it (HTTP {status}: {detail}).", location=location
            )
        return InputError("RequestRefused", f"{self._url} answers HTTP {status} ({detail}). Check --url and --model.")

    def _models(self) -> list[str]:
        try:
            return [str(model["id"]) for model in _body(self._client.get("models", timeout=10))["data"]]
        except (httpx2.RequestError, KeyError, TypeError):
            return []

    def _error_text(self, response: httpx2.Response) -> str:
        match _body(response):
            case {"error": {"message": detail}} | {"error": detail} | {"message": detail} | {"detail": detail}:
                text = str(detail)
            case _:
                text = response.text
        return first_line(text.replace(self._key, "***") if self._key else text).rstrip(".") or response.reason_phrase


def _address(url: str) -> httpx2.URL:
    try:
        address = httpx2.URL(url.rstrip("/"))
    except httpx2.InvalidURL:
        address = httpx2.URL()
    if address.scheme not in ("http", "https") or not address.host or not address.raw_path.endswith(b"/v1"):
        raise InputError("InvalidUrl", "--url must start with http or https and end in /v1: http://localhost:8000/v1")
    return address


def _body(response: httpx2.Response) -> Any:
    try:
        return response.json()
    except ValueError:
        return None


def _failure(problem: str, location: str) -> StageError:
    return StageError(Exit.CRASHED, f"{problem}. Nothing is scored.", reason="ServerFailed", location=location)


@dataclass(frozen=True)
class Answer:
    parsed: ParsedCalls
    capped: bool
    in_text: bool
    """The server left the call in `content`."""


class ToolCallClient:
    def __init__(self, server: Server, max_new_tokens: int) -> None:
        self._server = server
        self._max_new_tokens = max_new_tokens
        self._limit_field = "max_tokens"

    def ask(self, messages: list[Json], tools: list[Json], location: str) -> Answer:
        """Tools are renamed only if the server refuses their names, since those are what a tuned model has learned."""
        aliases = _aliases([tool["function"]["name"] for tool in tools])
        try:
            return self._request(messages, tools, location)
        except RefusedError:
            if all(name == alias for name, alias in aliases.items()):
                raise
        answer = self._request(
            [_renamed(turn, aliases) for turn in messages], [_renamed(t, aliases) for t in tools], location
        )
        names = {alias: name for name, alias in aliases.items()}
        calls = [
            call | {"name": names.get(str(call.get("name")))} if isinstance(call, dict) else call
            for call in answer.parsed.calls
        ]
        return replace(answer, parsed=replace(answer.parsed, calls=calls))

    def _request(self, messages: list[Json], tools: list[Json], location: str) -> Answer:
        field = self._limit_field
        request = {"messages": messages, "tools": tools, "temperature": 0, field: self._max_new_tokens}
        try:
            return _read(self._server.complete(request, location), tools)
        except RefusedError as error:
            # Some models take only the newer name, and some servers ignore it.
            if field != "max_tokens" or "max_completion_tokens" not in str(error):
                raise
        self._limit_field = "max_completion_tokens"
        return self._request(messages, tools, location)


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
    text = _text(choice["message"].get("content"))
    in_content = parse_hermes(text, tools)
    if calls := choice["message"].get("tool_calls"):
        # A broken call that the server's parser passed over spoils the answer, as it does in a run.
        whole = isinstance(calls, list) and (bool(in_content.calls) or not in_content.attempted)
        return Answer(ParsedCalls(True, list(map(_call, calls)) if whole else []), capped, in_text=False)
    # A JSON list that holds no calls is an ordinary answer.
    if not in_content.attempted and '"name"' in text and re.search('"(arguments|parameters)"', text):
        in_content = parse_json_list(text, tools)
    return Answer(in_content, capped, in_text=in_content.attempted)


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
