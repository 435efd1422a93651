"""A client for an OpenAI-compatible server, which many threads may share."""

import os
import random
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx2

from slurmtune_api.base import Json
from slurmtune_trainer.core.errors import first_line

KEY_VARIABLE = "OPENAI_API_KEY"
_LONGEST_PAUSE_SECONDS = 600
_MOST_TIMEOUTS = 2
_ABORTED = ("error", "abort")


class ServerError(Exception):
    """`problem` follows the server's name in a sentence. `detail` is the server's own words, and may quote a row."""

    def __init__(self, reason: str, problem: str, detail: str = "", cause: str = "") -> None:
        notes = ": ".join(filter(None, [cause, detail]))
        super().__init__(f"{problem} ({notes})" if notes else problem)
        self.reason, self.detail = reason, detail
        self.without_detail = f"{problem} ({cause})" if cause else problem


class SetupError(ServerError):
    """The URL, the model or the key is wrong, so no other request would fare better."""


class RefusedError(ServerError):
    """The server does not take this request as it is written."""


class ChatClient:
    def __init__(
        self, url: str, model: str, key_variable: str | None, timeout: float, backoff_seconds: Sequence[float]
    ) -> None:
        """`backoff_seconds` has the wait before each retry. With no `key_variable`, no key is sent."""
        self._model, self._key_variable, self._backoff_seconds = model, key_variable, backoff_seconds
        self._key = os.environ.get(key_variable, "").strip() if key_variable else ""
        if not (self._key.isascii() and self._key.isprintable()):
            raise SetupError("KeyRefused", f"was not asked, since {key_variable} holds characters that no key has")
        try:
            # Redirects are not followed, so the key goes nowhere else.
            self._client = httpx2.Client(
                base_url=url.rstrip("/").removesuffix("/chat/completions"),
                headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
                timeout=httpx2.Timeout(timeout, connect=10),
                limits=httpx2.Limits(max_connections=None),
            )
        except httpx2.InvalidURL as error:
            raise SetupError("InvalidUrl", "has a URL that is not valid") from error
        self._reached, self._completions, self._paused_until = False, 0, 0.0
        self._closed = threading.Event()

    def close(self) -> None:
        """Threads that wait to retry give up."""
        self._closed.set()
        self._client.close()

    def complete(self, request: Json) -> Json:
        """The response's first choice."""
        response = self._post({"model": self._model} | request)
        if not response.is_success:
            raise self._refusal(response)
        match _body(response):
            case {"choices": [{"message": dict()} as choice, *_]} if choice.get("finish_reason") not in _ABORTED:
                self._completions += 1
                return dict(choice)
        raise ServerError("ServerFailed", "sent no chat completion", self._error_text(response))

    def ping(self) -> None:
        """Raises SetupError unless something answers at the URL. It costs no tokens."""
        try:
            self._client.get("models", timeout=10)
        except httpx2.RequestError as error:
            raise self._unreachable(error) from error

    def _post(self, request: Json) -> httpx2.Response:
        failures = timeouts = 0
        completions = self._completions
        while self._wait_for_turn():
            told = None
            try:
                response = self._client.post("chat/completions", json=request)
            except httpx2.RequestError as error:
                if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout) and not self._reached:
                    raise self._unreachable(error) from error
                cause, detail = type(error).__name__, self._without_key(str(error))
                timeouts += isinstance(error, httpx2.ReadTimeout)
            else:
                self._reached = True
                if response.status_code not in (408, 429) and not response.is_server_error:
                    return response
                cause, detail = f"HTTP {response.status_code}", self._error_text(response)
                told = _retry_after(response.headers.get("Retry-After", ""))
            if told is not None and told > _LONGEST_PAUSE_SECONDS:
                raise SetupError("ServerFailed", f"asks for a pause of {told / 60:.0f} minutes", detail)
            # Under a rate limit, other threads' requests get through. This one is then only waiting for its turn.
            failures = 1 if cause == "HTTP 429" and completions < self._completions else failures + 1
            completions = self._completions
            if failures > len(self._backoff_seconds) or timeouts == _MOST_TIMEOUTS:
                raise ServerError("ServerFailed", f"failed {failures} times", detail, cause)
            if told:
                self._paused_until = max(self._paused_until, time.monotonic() + told)
            else:
                self._closed.wait(self._backoff_seconds[failures - 1] * random.uniform(1, 1.25))
        raise ServerError("ServerFailed", "was given up")

    def _wait_for_turn(self) -> bool:
        """A pause that the server asks of one thread holds for all. False once the client is closed."""
        while (seconds := self._paused_until - time.monotonic()) > 0 and not self._closed.wait(seconds):
            pass
        return not self._closed.is_set()

    def _unreachable(self, error: Exception) -> SetupError:
        return SetupError("ServerUnreachable", "cannot be reached", self._without_key(str(error)))

    def _refusal(self, response: httpx2.Response) -> ServerError:
        status, detail = response.status_code, self._error_text(response)
        if status in (401, 403):
            # The server's message is left out: it often quotes a part of the key.
            problem = f"refuses the key in {self._key_variable}" if self._key else "needs a key"
            return SetupError("KeyRefused", problem, cause=f"HTTP {status}")
        if status == 404 or "model" in detail.lower() or self._model in detail:
            models = self.models()
            if models and self._model not in models:
                return SetupError("ModelNotFound", f"has no model {self._model}", detail)
        if status in (400, 413, 422):
            return RefusedError("RequestRefused", "refuses it", detail, f"HTTP {status}")
        return SetupError("RequestRefused", f"answers HTTP {status}", detail)

    def models(self) -> list[str]:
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
        return self._without_key(text) or response.reason_phrase

    def _without_key(self, text: str) -> str:
        return first_line(text.replace(self._key, "***") if self._key else text).rstrip(".")


def content_text(content: Any) -> str:
    """A message's content, which may be a list of parts."""
    if isinstance(content, list):
        return "".join(content_text(part.get("text")) for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else ""


def _retry_after(header: str) -> float | None:
    """Seconds, from a number or a date."""
    with suppress(ValueError):
        return max(0.0, float(header))
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    return None


def _body(response: httpx2.Response) -> Any:
    try:
        return response.json()
    except (ValueError, RecursionError):
        return None
