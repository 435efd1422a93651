"""The routes of the transformers engine."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager

from aiohttp import web

from slurmtune_trainer.evaluate.calls import parse_json
from slurmtune_trainer.job import Job
from slurmtune_trainer.serve.bodies import read_body
from slurmtune_trainer.serve.front import Engine, RefusalError
from slurmtune_trainer.serve.menu import Menu
from slurmtune_trainer.serve.replies import Reply
from slurmtune_trainer.serve.requests import Request, read_request
from slurmtune_trainer.serve.voices import Voice
from slurmtune_trainer.serve.writer import Writer


@asynccontextmanager
async def running(job: Job, menu: Menu) -> AsyncIterator[Engine]:
    with job.moving(menu.size_bytes):
        writer = Writer(job, menu)
    voices = {served.name: Voice(served, menu.recipe.model.trust_remote_code) for served in menu.served}
    models = [{"id": name, "object": "model", "created": int(time.time()), "owned_by": "slurmtune"} for name in voices]

    def reply_to(path: str, body: bytes) -> tuple[Request, Reply]:
        request = _request(path, body)
        if request.model not in voices:
            raise RefusalError(f"There is no such model. There are: {', '.join(voices)}.", 404, "model_not_found")
        return request, Reply(request, voices[request.model], writer)

    # Off the event loop, so that /health answers meanwhile. One thread, so that large prompts do not add up in memory.
    tokenising = ThreadPoolExecutor(1)

    async def handle(http: web.Request) -> web.StreamResponse:
        if (http.method, http.path) == ("GET", "/v1/models"):
            return web.json_response({"object": "list", "data": models})
        if http.method != "POST" or http.path not in ("/v1/chat/completions", "/v1/completions"):
            raise RefusalError("This engine has /v1/models, /v1/chat/completions and /v1/completions.", 404)
        body = await read_body(http)
        request, reply = await asyncio.get_running_loop().run_in_executor(tokenising, reply_to, http.path, body)
        return await _stream(reply, http) if request.stream else web.json_response(await reply.whole())

    yield handle


def _request(path: str, body: bytes) -> Request:
    try:
        request = read_request(parse_json(body.decode()))
    except ValueError as error:
        raise RefusalError("The body is not valid JSON.") from error
    is_chat = "chat" in path
    if (bool(request.messages), request.prompt is None) != (is_chat, is_chat):
        raise RefusalError(f"{path} takes {'messages, and no prompt' if is_chat else 'a prompt, and no messages'}.")
    return request


async def _stream(reply: Reply, http: web.Request) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    await response.prepare(http)
    async with aclosing(reply.chunks()) as chunks:
        async for chunk in chunks:
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
    await response.write(b"data: [DONE]\n\n")
    return response
