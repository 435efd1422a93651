"""The door of an endpoint, the same for both engines: it checks the key, and notes that requests come."""

import errno
import hmac
import random
from collections.abc import Awaitable, Callable

from aiohttp import web

from slurmtune_api.base import digest
from slurmtune_api.report import JOB_HEADER, PORTS
from slurmtune_trainer.serve.idleness import Idleness

Engine = Callable[[web.Request], Awaitable[web.StreamResponse]]
MAX_REQUEST_BYTES = 32 * 2**20
_SECONDS_TO_FINISH = 10


class RefusalError(Exception):
    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
        self.response = web.json_response({"error": error}, status=status)


def front(engine: Engine, key: str, job: str, idleness: Idleness) -> web.AppRunner:
    async def handle(request: web.Request) -> web.StreamResponse:
        if (request.method, request.path) == ("GET", "/health"):
            return web.Response(headers={JOB_HEADER: digest(job)})
        try:
            _check_key(request, key)
            if request.method != "POST":  # a monitor that lists the models must not hold GPUs for ever
                return await engine(request)
            with idleness.request():
                return await engine(request)
        except RefusalError as refusal:
            return refusal.response

    application = web.Application(client_max_size=MAX_REQUEST_BYTES, handler_args={"auto_decompress": False})
    application.router.add_route("*", "/{path:.*}", handle)
    return web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=_SECONDS_TO_FINISH)


async def listen(runner: web.AppRunner, host: str | None) -> int:
    """On a free one of the ports that the operator accepts."""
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
        raise RefusalError("The API key is missing or wrong.", 401, "invalid_api_key")
