"""Carries TCP connections to another address."""

import asyncio
import time
from contextlib import suppress


class Relay:
    def __init__(self, host: str, port: int) -> None:
        self._target = (host, port)
        self._clients: set[asyncio.StreamWriter] = set()
        self._down_until = 0.0

    def interrupt(self, seconds: float) -> None:
        self._down_until = time.monotonic() + seconds
        for client in self._clients if seconds else ():
            client.transport.abort()

    async def carry(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        self._clients.add(to_client)
        try:
            if time.monotonic() >= self._down_until:
                with suppress(OSError):
                    from_server, to_server = await asyncio.open_connection(*self._target)
                    await asyncio.gather(_copy(from_client, to_server), _copy(from_server, to_client))
        finally:
            self._clients.discard(to_client)
            to_client.close()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
    writer.close()
