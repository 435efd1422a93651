"""Marks from another model, behind an OpenAI-compatible server."""

import hashlib
import json
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from pathlib import Path

from slurmtune_api.graders import Grader
from slurmtune_api.units import seconds
from slurmtune_trainer.core.files import write_text
from slurmtune_trainer.metrics.chat_client import (
    KEY_VARIABLE,
    ChatClient,
    RefusedError,
    ServerError,
    SetupError,
    content_text,
)
from slurmtune_trainer.metrics.graders.judge_prompt import Question, question_of
from slurmtune_trainer.metrics.graders.marks import GraderError, Sample

BACKOFF_SECONDS: Sequence[float] = (0.5, 1, 2, 4, 8, 16)
CONCURRENCY = 8
_TIMEOUT = "2m"


def judge_all(
    grader: Grader, samples: Sequence[Sample], cache: Path, heartbeat: Callable[[], None]
) -> list[float | GraderError]:
    """Equal questions are asked once, and only if the cache has no mark for them."""
    questions = [question_of(grader.prompt, sample) for sample in samples]
    files = {question: _cache_file(cache, grader, question) for question in questions}
    results: dict[Question, float | GraderError] = {}
    for question, file in files.items():
        heartbeat()
        with suppress(OSError, ValueError):
            if 0 <= (mark := float(json.loads(file.read_bytes()))) <= 1:
                results[question] = mark
    if missing := {question: file for question, file in files.items() if question not in results}:
        try:
            with closing(_client_of(grader)) as client:
                results |= _Judge(client).ask_all(missing, heartbeat)
        except SetupError as error:
            results |= dict.fromkeys(missing, _as_grader_error(error))
    return [results[question] for question in questions]


def check_reachable(grader: Grader) -> None:
    """For marks that came from the cache, which say nothing of whether the server is still there."""
    try:
        with closing(_client_of(grader)) as client:
            client.ping()
    except SetupError as error:
        raise _as_grader_error(error) from error


def _client_of(grader: Grader) -> ChatClient:
    variable, timeout = grader.key_variable or KEY_VARIABLE, seconds(grader.timeout or _TIMEOUT)
    return ChatClient(str(grader.url), str(grader.model), variable, timeout, BACKOFF_SECONDS)


def _cache_file(cache: Path, grader: Grader, question: Question) -> Path:
    parts = [grader.url, grader.model, question.instructions, question.request]
    key = hashlib.sha256(json.dumps(parts).encode()).hexdigest()
    return cache / "marks" / key[:2] / key


def _as_grader_error(error: ServerError) -> GraderError:
    return GraderError(f"the judge {error.without_detail}", error.detail)


class _Judge:
    def __init__(self, client: ChatClient) -> None:
        self._client = client
        self._system_role = self._greedy = True
        self._failures_in_a_row = 0
        self._lock = threading.Lock()
        self._given_up: GraderError | None = None

    def ask_all(
        self, files: dict[Question, Path], heartbeat: Callable[[], None]
    ) -> dict[Question, float | GraderError]:
        pool = ThreadPoolExecutor(CONCURRENCY)
        try:
            futures = {question: pool.submit(self._mark, question, file) for question, file in files.items()}
            pending = set(futures.values())
            while pending and not self._given_up:
                pending = wait(pending, timeout=0.2).not_done
                heartbeat()
            return {question: self._result_of(future) for question, future in futures.items()}
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _result_of(self, future: Future[float | GraderError]) -> float | GraderError:
        return self._given_up if self._given_up and not future.done() else future.result()

    def _mark(self, question: Question, file: Path) -> float | GraderError:
        if self._given_up:
            return self._given_up
        try:
            mark = question.mark_in(self._reply(question))
        except GraderError as error:
            return error
        except ServerError as error:
            return self._failed(error)
        with suppress(OSError):  # a cache that cannot be written only costs another request
            write_text(file, json.dumps(mark))
        return mark

    def _failed(self, error: ServerError) -> GraderError:
        """Gives up on all once the setup is wrong, or a whole round of requests has failed with no reply between."""
        with self._lock:
            self._failures_in_a_row += not isinstance(error, RefusedError)
            if isinstance(error, SetupError) or self._failures_in_a_row >= CONCURRENCY:
                self._given_up = self._given_up or _as_grader_error(error)
        return _as_grader_error(error)

    def _reply(self, question: Question) -> str:
        system_role, greedy = self._system_role, self._greedy
        request = {"messages": question.messages(system_role=system_role)} | ({"temperature": 0} if greedy else {})
        try:
            choice = self._client.complete(request)
        except RefusedError as error:
            # OpenAI's reasoning models take no temperature, and Gemma 2's template no system prompt.
            if greedy and "temperature" in error.detail.lower():
                self._greedy = False
            elif system_role and any(word in error.detail.lower() for word in ("system", "role")):
                self._system_role = False
            else:
                raise
            return self._reply(question)
        self._failures_in_a_row = 0
        reply = content_text(choice["message"].get("content"))
        if choice.get("finish_reason") == "length":
            raise GraderError("the judge's reply was cut off", reply)
        return reply
