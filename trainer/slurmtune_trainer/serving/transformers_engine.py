"""The transformers engine: OpenAI's chat and text completions, streamed or not."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager

from aiohttp import web

from slurmtune_api.job_spec import JobSpec
from slurmtune_trainer.data.examples import Json, TooLongError
from slurmtune_trainer.metrics.tool_calls import parse_json
from slurmtune_trainer.runtime.reporter import Reporter
from slurmtune_trainer.serving.catalog import Catalog
from slurmtune_trainer.serving.chat_codec import ApiRequest, ChatCodec, before_any_call, read_request, tools_of
from slurmtune_trainer.serving.gateway import Handler, RequestError, read_body
from slurmtune_trainer.serving.token_streamer import TokenStreamer

_DEFAULT_MAX_TOKENS = 4096


class Completion:
    """One answer as it is generated, as a whole response or as streamed chunks."""

    def __init__(self, request: ApiRequest, codec: ChatCodec, streamer: TokenStreamer) -> None:
        self._request, self._codec, self._streamer = request, codec, streamer
        self._is_chat, self._tools = request.prompt is None, tools_of(request)
        try:
            self._prompt = codec.prompt(request, self._tools, streamer.max_length)
        except TooLongError as error:
            raise _length_error(f"at least {error.at_least}", streamer.max_length) from error
        room = streamer.max_length - len(self._prompt) if streamer.max_length else _DEFAULT_MAX_TOKENS
        if room <= 0 or not self._prompt:
            raise _length_error(str(len(self._prompt)), streamer.max_length)
        self._max_tokens = min(request.max_completion_tokens or request.max_tokens or _DEFAULT_MAX_TOKENS, room)
        self._head = {"id": f"cmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": request.model}
        self._generated, self._finish = 0, "length"
        self._calls: list[Json] = []

    async def response(self) -> Json:
        content = "".join([delta async for delta in self._content()])
        message: Json = {"role": "assistant", "content": content if content or not self._calls else None}
        message |= {"tool_calls": self._calls} if self._calls else {}
        body = self._body("chat.completion", {"message": message}, content, self._finish)
        return body | {"usage": self._usage()}

    async def chunks(self) -> AsyncGenerator[Json]:
        kind = "chat.completion.chunk"
        yield self._body(kind, {"delta": {"role": "assistant"}}, "")
        async with aclosing(self._content()) as deltas:
            async for delta in deltas:
                yield self._body(kind, {"delta": {"content": delta}}, delta)
        for index, call in enumerate(self._calls):
            yield self._body(kind, {"delta": {"tool_calls": [call | {"index": index}]}}, "")
        yield self._body(kind, {"delta": {}}, "", self._finish)
        if self._request.stream_options.include_usage:
            yield self._body(kind, {}, "") | {"choices": [], "usage": self._usage()}

    async def _content(self) -> AsyncGenerator[str]:
        """Text deltas. Text is held back while it may still be a tool call, a stop string or half a character."""
        held, sent, text = max(map(len, self._request.stop_strings), default=0), 0, ""
        async with aclosing(self._texts()) as texts:
            async for text in texts:
                said = self._codec.content(text) if self._is_chat else text
                safe = said[: max(len(said) - held, 0)].rstrip("\ufffd")
                safe = before_any_call(safe).rstrip() if self._tools else safe
                if len(safe) > sent:
                    yield safe[sent:]
                    sent = len(safe)
        content, calls = self._codec.answer(text, self._tools)
        calls = calls if self._request.parallel_tool_calls else calls[:1]
        if calls and self._finish == "stop":
            text, self._calls, self._finish = content.rstrip(), list(map(_tool_call, calls)), "tool_calls"
        elif self._is_chat:
            text = self._codec.content(text) if calls else content
        if text[sent:]:
            yield text[sent:]

    async def _texts(self) -> AsyncGenerator[str]:
        """All the text so far, after each token."""
        # Some tokenizers drop a leading space when decoding, so a completion is decoded after the prompt's last tokens.
        tokens, stops = [] if self._is_chat else self._prompt[-4:], self._streamer.stops(self._codec)
        before = len(self._codec.tokenizer.decode(tokens))
        stream = self._streamer.tokens(self._codec, self._prompt, self._max_tokens, self._request)
        async with aclosing(stream):
            async for token in stream:
                self._generated += 1
                tokens += [] if token in stops else [token]
                text = str(self._codec.tokenizer.decode(tokens))[before:]
                ends = [text.index(stop) for stop in self._request.stop_strings if stop in text]
                yield text[: min(ends, default=None)]
                if ends or token in stops:
                    self._finish = "stop"
                    return

    def _body(self, chat_kind: str, chat: Json, text: str, finish: str | None = None) -> Json:
        choice = {"index": 0, **(chat if self._is_chat else {"text": text}), "logprobs": None, "finish_reason": finish}
        return self._head | {"object": chat_kind if self._is_chat else "text_completion", "choices": [choice]}

    def _usage(self) -> Json:
        read = len(self._prompt)
        return {"prompt_tokens": read, "completion_tokens": self._generated, "total_tokens": read + self._generated}


@asynccontextmanager
async def running(catalog: Catalog, spec: JobSpec, reporter: Reporter) -> AsyncIterator[Handler]:
    with reporter.slow_io(catalog.size_bytes):
        streamer = TokenStreamer(catalog, spec)
    codecs = {served.name: ChatCodec(served, catalog.recipe.model.trust_remote_code) for served in catalog.served}
    models = [{"id": name, "object": "model", "created": int(time.time()), "owned_by": "slurmtune"} for name in codecs]

    def parse(path: str, body: bytes) -> tuple[ApiRequest, Completion]:
        request = _request(path, body)
        if request.model not in codecs:
            raise RequestError(f"There is no such model. There are: {', '.join(codecs)}.", 404, "model_not_found")
        return request, Completion(request, codecs[request.model], streamer)

    # Off the event loop, so that /health answers meanwhile. One thread, so that large prompts do not add up in memory.
    tokenizing = ThreadPoolExecutor(1)

    async def handle(http: web.Request) -> web.StreamResponse:
        if (http.method, http.path) == ("GET", "/v1/models"):
            return web.json_response({"object": "list", "data": models})
        if http.method != "POST" or http.path not in ("/v1/chat/completions", "/v1/completions"):
            raise RequestError("This engine has /v1/models, /v1/chat/completions and /v1/completions.", 404)
        body = await read_body(http)
        request, completion = await asyncio.get_running_loop().run_in_executor(tokenizing, parse, http.path, body)
        return await _stream(completion, http) if request.stream else web.json_response(await completion.response())

    yield handle


def _request(path: str, body: bytes) -> ApiRequest:
    try:
        request = read_request(parse_json(body.decode()))
    except ValueError as error:
        raise RequestError("The body is not valid JSON.") from error
    is_chat = "chat" in path
    if (bool(request.messages), request.prompt is None) != (is_chat, is_chat):
        raise RequestError(f"{path} takes {'messages, and no prompt' if is_chat else 'a prompt, and no messages'}.")
    return request


async def _stream(completion: Completion, http: web.Request) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    await response.prepare(http)
    async with aclosing(completion.chunks()) as chunks:
        async for chunk in chunks:
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
    await response.write(b"data: [DONE]\n\n")
    return response


def _length_error(tokens: str, max_length: int | None) -> RequestError:
    message = f"The prompt has {tokens} tokens, and the model takes 1 to {max_length}."
    return RequestError(message, code="context_length_exceeded")


def _tool_call(call: Json) -> Json:
    function = {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
    return {"id": uuid.uuid4().hex[:9], "type": "function", "function": function}  # Mistral's templates take only nine
