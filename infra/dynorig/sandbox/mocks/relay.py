"""Forwards TCP connections to another address."""

import asyncio
from contextlib import closing, suppress


class Relay:
    def __init__(self, host: str, port: int) -> None:
        self._target = (host, port)

    async def forward(
        self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter, read: bytes = b""
    ) -> None:
        """`read` is what was already taken from the client."""
        with closing(to_client), suppress(OSError):
            from_server, to_server = await asyncio.open_connection(*self._target)
            to_server.write(read)
            await asyncio.gather(_copy(from_client, to_server), _copy(from_server, to_client))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
    writer.close()
