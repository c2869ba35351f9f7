"""Gives a mock the `/metrics` of its engine. Dynamo's mock worker always has vLLM's names."""

import asyncio
import os
import re
import threading
from contextlib import closing, suppress
from urllib.request import ProxyHandler, build_opener

from .engine import MockEngine
from .relay import Relay

_MOCKERS_PORT = 18001
_RENAMED = {
    "sglang": {
        "vllm:num_requests_waiting": "sglang:num_queue_reqs",
        "vllm:num_requests_running": "sglang:num_running_reqs",
        "vllm:kv_cache_usage_perc": "sglang:token_usage",
        "vllm:num_preemptions_total": "sglang:num_retracted_requests_total",
    },
    "llamacpp": {
        "vllm:num_requests_waiting": "llamacpp:requests_deferred",
        "vllm:num_requests_running": "llamacpp:requests_processing",
    },
}


def engine_page(page: str, names: str | None, *, dynamo: bool) -> str:
    """The mock worker's page with the engine's names. Only a Dynamo worker keeps Dynamo's own metrics."""
    lines = []
    for line in page.splitlines(keepends=True):
        name = re.split(r"[{ ]", line, maxsplit=1)[0]
        if renamed := _RENAMED.get(names or "", {}).get(name):
            lines.append(renamed + line.removeprefix(name))
        elif (names == "vllm" and name.startswith("vllm:")) or (dynamo and name.startswith("dynamo_")):
            lines.append(line)
    return "".join(lines)


class MetricsRelay(Relay):
    """Answers a connection that opens with `GET /metrics`, and forwards any other."""

    def __init__(self, host: str, port: int, engine: MockEngine, *, dynamo: bool) -> None:
        super().__init__(host, port)
        self._names, self._dynamo = engine.metric_names, dynamo
        os.environ["DYN_SYSTEM_PORT"] = str(_MOCKERS_PORT)

    async def answer(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        with closing(to_client), suppress(OSError, EOFError):
            first = await from_client.readline()
            if not first.startswith(b"GET /metrics "):
                await self.forward(from_client, to_client, first)
                return
            await from_client.readuntil(b"\r\n\r\n")
            page = engine_page(await asyncio.to_thread(_mockers_page), self._names, dynamo=self._dynamo)
            status = "200 OK" if self._dynamo or self._names else "404 Not Found"
            to_client.write(f"HTTP/1.0 {status}\r\nContent-Type: text/plain\r\n\r\n{page}".encode())
            await to_client.drain()

    async def listen(self, host: str, port: int) -> None:
        await (await asyncio.start_server(self.answer, host, port, backlog=1024)).serve_forever()


def relay_system_port(engine: MockEngine) -> None:
    """Takes the port on which a Dynamo worker would show names that its engine does not have."""
    port = int(os.environ.get("DYN_SYSTEM_PORT", 0))
    if port > 0 and port != _MOCKERS_PORT and engine.metric_names != "vllm":
        relay = MetricsRelay("127.0.0.1", _MOCKERS_PORT, engine, dynamo=True)
        threading.Thread(target=asyncio.run, args=[relay.listen("0.0.0.0", port)], daemon=True).start()


def _mockers_page() -> str:
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{_MOCKERS_PORT}/metrics", timeout=5) as answer:
        return str(answer.read().decode())
