"""One answer as it is written, in the shapes of OpenAI's chat and text completions."""

import json
import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing

from slurmtune_trainer.data.conversation import Json, TooLongError
from slurmtune_trainer.serve.front import RefusalError
from slurmtune_trainer.serve.requests import Request
from slurmtune_trainer.serve.voices import Voice, before_any_call, tools_of
from slurmtune_trainer.serve.writer import Writer

_DEFAULT_LIMIT = 4096


class Reply:
    def __init__(self, request: Request, voice: Voice, writer: Writer) -> None:
        self._request, self._voice, self._writer = request, voice, writer
        self._is_chat, self._tools = request.prompt is None, tools_of(request)
        try:
            self._prompt = voice.prompt(request, self._tools, writer.positions)
        except TooLongError as error:
            raise _wrong_length(f"at least {error.at_least}", writer.positions) from error
        room = writer.positions - len(self._prompt) if writer.positions else _DEFAULT_LIMIT
        if room <= 0 or not self._prompt:
            raise _wrong_length(str(len(self._prompt)), writer.positions)
        self._limit = min(request.max_completion_tokens or request.max_tokens or _DEFAULT_LIMIT, room)
        self._head = {"id": f"cmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": request.model}
        self._written, self._finish = 0, "length"
        self._calls: list[Json] = []

    async def whole(self) -> Json:
        content = "".join([piece async for piece in self._content()])
        message: Json = {"role": "assistant", "content": content if content or not self._calls else None}
        message |= {"tool_calls": self._calls} if self._calls else {}
        body = self._body("chat.completion", {"message": message}, content, self._finish)
        return body | {"usage": self._usage()}

    async def chunks(self) -> AsyncGenerator[Json]:
        kind = "chat.completion.chunk"
        yield self._body(kind, {"delta": {"role": "assistant"}}, "")
        async with aclosing(self._content()) as pieces:
            async for piece in pieces:
                yield self._body(kind, {"delta": {"content": piece}}, piece)
        for index, call in enumerate(self._calls):
            yield self._body(kind, {"delta": {"tool_calls": [call | {"index": index}]}}, "")
        yield self._body(kind, {"delta": {}}, "", self._finish)
        if self._request.stream_options.include_usage:
            yield self._body(kind, {}, "") | {"choices": [], "usage": self._usage()}

    async def _content(self) -> AsyncGenerator[str]:
        """Text is held back for as long as it may turn out to be a call, a stop text or half a character."""
        held, sent, text = max(map(len, self._request.stop_texts), default=0), 0, ""
        async with aclosing(self._texts()) as texts:
            async for text in texts:
                sure = text[: max(len(text) - held, 0)].rstrip("\ufffd")
                sure = before_any_call(sure).rstrip() if self._tools else sure
                if len(sure) > sent:
                    yield sure[sent:]
                    sent = len(sure)
        content, calls = self._voice.answer(text, self._tools)
        calls = calls if self._request.parallel_tool_calls else calls[:1]
        if calls and self._finish == "stop":
            text, self._calls, self._finish = content.rstrip(), list(map(_tool_call, calls)), "tool_calls"
        if text[sent:]:
            yield text[sent:]

    async def _texts(self) -> AsyncGenerator[str]:
        """All the text so far, after each token."""
        # Some tokenizers drop the space that starts a text, and a completion starts none.
        tokens, stops = [] if self._is_chat else self._prompt[-4:], self._writer.stops(self._voice)
        before = len(self._voice.tokenizer.decode(tokens))
        async with aclosing(self._writer.tokens(self._voice, self._prompt, self._limit, self._request)) as stream:
            async for token in stream:
                self._written += 1
                tokens += [] if token in stops else [token]
                text = str(self._voice.tokenizer.decode(tokens))[before:]
                ends = [text.index(stop) for stop in self._request.stop_texts if stop in text]
                yield text[: min(ends, default=None)]
                if ends or token in stops:
                    self._finish = "stop"
                    return

    def _body(self, chat_kind: str, chat: Json, text: str, finish: str | None = None) -> Json:
        choice = {"index": 0, **(chat if self._is_chat else {"text": text}), "logprobs": None, "finish_reason": finish}
        return self._head | {"object": chat_kind if self._is_chat else "text_completion", "choices": [choice]}

    def _usage(self) -> Json:
        read = len(self._prompt)
        return {"prompt_tokens": read, "completion_tokens": self._written, "total_tokens": read + self._written}


def _wrong_length(tokens: str, positions: int | None) -> RefusalError:
    message = f"The prompt has {tokens} tokens, and the model takes 1 to {positions}."
    return RefusalError(message, code="context_length_exceeded")


def _tool_call(call: Json) -> Json:
    function = {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
    return {"id": uuid.uuid4().hex[:9], "type": "function", "function": function}  # Mistral's templates take only nine
