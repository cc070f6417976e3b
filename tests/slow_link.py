"""A network between a client and a server on loopback: it adds latency, counts what passes, and can go silent."""

import asyncio
import contextlib
import threading


class SlowLink:
    """Listens on `endpoint`, and passes everything on to `port` of 127.0.0.1."""

    def __init__(self, port, latency=0.0):
        self._port, self.latency = port, latency
        self.requests = self.bytes_down = self.open_requests = self.most_open_requests = 0
        self.is_silent = False
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(asyncio.start_server(self._connect, "127.0.0.1", 0, backlog=512))
        self.endpoint = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self.environment = {"AWS_ENDPOINT_URL": self.endpoint, "AWS_ENDPOINT_URL_S3": self.endpoint}
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    async def _connect(self, from_client, to_client):
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(to_client):
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self._port)
            with contextlib.closing(to_server):
                await asyncio.gather(self._up(from_client, to_server), self._down(from_server, to_client))

    async def _up(self, reader, writer):
        while request := await reader.read(1 << 16):  # one without a body comes in one piece
            self.requests, self.open_requests = self.requests + 1, self.open_requests + 1
            self.most_open_requests = max(self.most_open_requests, self.open_requests)
            await asyncio.sleep(self.latency)
            while self.is_silent:
                await asyncio.sleep(0.05)
            self.open_requests -= 1
            writer.write(request)
        writer.close()

    async def _down(self, reader, writer):
        while answer := await reader.read(1 << 16):
            self.bytes_down += len(answer)
            writer.write(answer)
            await writer.drain()
        writer.close()

    def close(self):
        async def end():
            self._server.close()
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(end(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
