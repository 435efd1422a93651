"""Stands between the operator and the API server on loopback, to show faults that the server cannot be made to."""

import asyncio
import ssl
import threading

from localcluster.daemons import wait_until

_UNAUTHORIZED = b"HTTP/1.1 401 Unauthorized\r\nContent-Type: application/json\r\nContent-Length: 2\r\n\r\n{}"


class KubernetesProxy:
    def __init__(self, cluster):
        self._cluster, self.port = cluster, None
        self._watches, self._silenced = set(), set()
        self._refuse, self.refusals = False, 0
        self._loop = self._stop = None

    def silence_watches_and_refuse_the_next(self):
        wait_until(lambda: self._watches)
        self._silenced, self._refuse = set(self._watches), True

    def __enter__(self):
        threading.Thread(target=asyncio.run, args=(self._serve(),), daemon=True).start()
        wait_until(lambda: self.port)
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stop.set)

    async def _serve(self):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._connect, "127.0.0.1", 0, ssl=self._tls(ssl.Purpose.CLIENT_AUTH))
        self.port = server.sockets[0].getsockname()[1]
        await self._stop.wait()

    def _tls(self, purpose):
        control_plane = self._cluster.kubernetes
        context = ssl.create_default_context(purpose, cafile=control_plane.certificate)
        context.load_cert_chain(control_plane.certificate, control_plane.key)
        return context

    async def _connect(self, client_reader, client):
        port, tls = self._cluster.ports["apiserver"], self._tls(ssl.Purpose.SERVER_AUTH)
        server_reader, server = await asyncio.open_connection("127.0.0.1", port, ssl=tls)

        async def requests():
            while data := await client_reader.read(65536):
                is_watch = b"finetuneruns?" in data and b"watch=true" in data
                if is_watch and self._refuse:
                    self._refuse, self.refusals = False, self.refusals + 1
                    client.write(_UNAUTHORIZED)
                    continue
                if is_watch:
                    self._watches.add(client)
                server.write(data)
            server.close()

        async def replies():
            while data := await server_reader.read(65536):
                if client not in self._silenced:
                    client.write(data)

        await asyncio.gather(requests(), replies(), return_exceptions=True)
