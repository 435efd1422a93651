"""Requests to an OpenAI-compatible server. One that fails for good ends the command: it is not a wrong answer."""

import os
import random
import threading
from typing import Any

import httpx2

from slurmtune_api.exits import Exit
from slurmtune_trainer.data.conversation import Json
from slurmtune_trainer.errors import InputError, StageError, first_line

PAUSES = (0.5, 1, 2, 4, 8, 16)
"""Seconds before each further try."""
_LONGEST_PAUSE = 60
_BROKEN_OFF = ("error", "abort")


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

    def complete(self, request: Json, place: str) -> Json:
        """The answer's first choice. `place` is the row that errors name."""
        response = self._post({"model": self._model} | request, place)
        if not response.is_success:
            raise self._refusal(response, place)
        match _body(response):
            case {"choices": [{"message": dict()} as choice, *_]} if choice.get("finish_reason") not in _BROKEN_OFF:
                return dict(choice)
        raise _failure(f"{self._url} sent no chat completion: {self._words(response)}", place)

    def _post(self, request: Json, place: str) -> httpx2.Response:
        for pause in (*PAUSES, None):
            asked_pause = ""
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
                problem = f"HTTP {response.status_code}: {self._words(response)}"
                asked_pause = response.headers.get("Retry-After", "")
            if pause is None:
                break
            seconds = float(asked_pause) if asked_pause.isdecimal() else pause * random.uniform(1, 1.25)
            if self._closed.wait(min(seconds, _LONGEST_PAUSE)):
                break
        raise _failure(f"{self._url} failed {len(PAUSES) + 1} times ({problem})", place)

    def _refusal(self, response: httpx2.Response, place: str) -> InputError:
        status, words = response.status_code, self._words(response)
        if status in (401, 403):
            # Not the server's words: they often quote a part of the key.
            advice = "refuses the key in OPENAI_API_KEY" if self._key else "needs a key. Set OPENAI_API_KEY"
            return InputError("KeyRefused", f"{self._url} {advice} (HTTP {status}).")
        if status == 404 or "model" in words.lower() or self._model in words:
            models = self._models()
            if models and self._model not in models:
                served = f"It lists {', '.join(models[:10])}{', ...' * (len(models) > 10)}"
                return InputError("ModelNotFound", f"{self._url} has no model {self._model} ({words}). {served}.")
        if status in (400, 413, 422):
            return RefusedError("RequestRefused", f"the server refuses it (HTTP {status}: {words}).", location=place)
        return InputError("RequestRefused", f"{self._url} answers HTTP {status} ({words}). Check --url and --model.")

    def _models(self) -> list[str]:
        try:
            return [str(model["id"]) for model in _body(self._client.get("models", timeout=10))["data"]]
        except (httpx2.RequestError, KeyError, TypeError):
            return []

    def _words(self, response: httpx2.Response) -> str:
        match _body(response):
            case {"error": {"message": words}} | {"error": words} | {"message": words} | {"detail": words}:
                text = str(words)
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


def _failure(problem: str, place: str) -> StageError:
    return StageError(Exit.CRASHED, f"{problem}. Nothing is scored.", reason="ServerFailed", location=place)
