"""The HTTP gateway in front of both engines: it checks the API key, reads request bodies and tracks idle time."""

import asyncio
import errno
import hmac
import json
import random
import re
import time
import zlib
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from aiohttp import web

from slurmtune_api.base import digest
from slurmtune_api.job_spec import JobSpec
from slurmtune_api.report import JOB_HEADER, PORTS
from slurmtune_trainer.core.files import write_text

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
MAX_REQUEST_BYTES = 32 * 2**20
_SHUTDOWN_SECONDS = 10
_ESCAPED_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")


def idle_file(spec: JobSpec) -> Path:
    return Path(spec.directory, "idle-seconds")


class IdleTimer:
    def __init__(self, file: Path) -> None:
        self._file, self._open_requests, self._since = file, 0, time.monotonic()
        with suppress(OSError, ValueError):
            self._since -= float(file.read_text(encoding="utf-8"))

    @property
    def seconds(self) -> float:
        return 0 if self._open_requests else time.monotonic() - self._since

    @contextmanager
    def request(self) -> Iterator[None]:
        self._open_requests += 1
        try:
            yield
        finally:
            self._open_requests, self._since = self._open_requests - 1, time.monotonic()

    def store(self) -> None:
        with suppress(OSError):  # a full disk is no reason to stop answering
            write_text(self._file, f"{self.seconds:.0f}")


class RequestError(Exception):
    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
        self.response = web.json_response({"error": error}, status=status)


def gateway(engine: Handler, key: str, job: str, idle_timer: IdleTimer) -> web.AppRunner:
    async def handle(request: web.Request) -> web.StreamResponse:
        if (request.method, request.path) == ("GET", "/health"):
            return web.Response(headers={JOB_HEADER: digest(job)})
        try:
            _check_key(request, key)
            if request.method != "POST":  # a monitor that lists the models must not hold GPUs for ever
                return await engine(request)
            with idle_timer.request():
                return await engine(request)
        except RequestError as refusal:
            return refusal.response

    application = web.Application(client_max_size=MAX_REQUEST_BYTES, handler_args={"auto_decompress": False})
    application.router.add_route("*", "/{path:.*}", handle)
    return web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=_SHUTDOWN_SECONDS)


async def listen(runner: web.AppRunner, host: str | None) -> int:
    """Listens on a free port among those that the operator accepts."""
    await runner.setup()
    for port in random.sample(PORTS, len(PORTS)):
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            return port
    raise OSError(f"no port from {PORTS[0]} to {PORTS[-1]} is free")


def _check_key(request: web.Request, key: str) -> None:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(errors="replace"), key.encode()):
        raise RequestError("The API key is missing or wrong.", 401, "invalid_api_key")


async def read_body(request: web.Request) -> bytes:
    """The body, decompressed and as UTF-8."""
    try:
        body = await request.read()
    except web.HTTPRequestEntityTooLarge as error:
        raise _too_large() from error
    if encoding := request.headers.get("Content-Encoding"):
        body = await asyncio.to_thread(_decompressed, body, encoding.lower())
    return body if is_upload(request) else await asyncio.to_thread(_as_utf8, body, request.charset or "utf-8")


def is_upload(request: web.Request) -> bool:
    return request.content_type == "multipart/form-data"


def _decompressed(body: bytes, encoding: str) -> bytes:
    """aiohttp could decompress too, but it answers a wrong Content-Encoding in plain text, not as OpenAI does."""
    if encoding in ("br", "zstd"):
        raise RequestError(f"Content-Encoding {encoding} is not supported. Use gzip, or none.")
    if not body or encoding not in ("gzip", "deflate"):
        return body
    # Some clients send deflate without zlib's header.
    window_bits = 16 + zlib.MAX_WBITS if encoding == "gzip" else zlib.MAX_WBITS * (1 if body[0] & 15 == 8 else -1)
    stream, wrong_encoding = zlib.decompressobj(window_bits), f"The body is not {encoding}. Correct Content-Encoding."
    try:
        body = stream.decompress(body, MAX_REQUEST_BYTES + 1)
    except zlib.error as error:
        raise RequestError(wrong_encoding) from error
    if len(body) > MAX_REQUEST_BYTES:
        raise _too_large()
    if not stream.eof:
        raise RequestError(wrong_encoding)
    return body


def _as_utf8(body: bytes, charset: str) -> bytes:
    try:
        body = body.decode(charset).encode()
    except (LookupError, ValueError) as error:
        message = "The body is not in the charset of its Content-Type, or that is unknown. Use UTF-8."
        raise RequestError(message) from error
    if _ESCAPED_SURROGATE.search(body):
        try:
            json.dumps(json.loads(body), ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            raise RequestError("The body holds half a character (a lone surrogate). Remove it.") from error
        except (ValueError, RecursionError) as error:
            raise RequestError("The body is not valid JSON.") from error
    return body


def _too_large() -> RequestError:
    return RequestError(f"The body is over the limit of {MAX_REQUEST_BYTES >> 20} MiB.", 413)
