"""Takes vLLM's place, which needs a GPU. It tells how it was started, streams, and dies when asked."""

import os
import sys

from aiohttp import web


async def answer(request):
    if request.path == "/die":
        os._exit(3)
    if request.method == "GET":
        return web.json_response(
            {"arguments": sys.argv, "environment": dict(os.environ), "headers": dict(request.headers)}
        )
    await (response := web.StreamResponse(status=201, headers={"Content-Type": "text/event-stream"})).prepare(request)
    await response.write(await request.read())
    return response


if "--unknown" in sys.argv:
    sys.exit(2)
application = web.Application()
application.router.add_route("*", "/{path:.*}", answer)
web.run_app(application, path=sys.argv[-1], print=None)
