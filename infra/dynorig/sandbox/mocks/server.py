"""An engine's own HTTP server, made of Dynamo's frontend and one mock worker in the same container."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from urllib.request import ProxyHandler, build_opener

from .engine import MockEngine
from .metrics import MetricsRelay
from .mocker import serve

_FRONTEND = ("127.0.0.1", 18000)


def serve_http(engine: MockEngine, host: str, port: int, started: float) -> None:
    os.environ.update(DYN_DISCOVERY_BACKEND="file", DYN_FILE_KV=tempfile.mkdtemp())
    frontend = subprocess.Popen(
        [sys.executable, "-m", "dynamo.frontend", f"--http-host={_FRONTEND[0]}", f"--http-port={_FRONTEND[1]}"]
    )
    threading.Thread(target=lambda: os._exit(frontend.wait() or 1), daemon=True).start()
    relay = MetricsRelay(*_FRONTEND, engine, dynamo=False)
    threading.Thread(target=asyncio.run, args=[_open_when_serving(relay, host, port)], daemon=True).start()
    serve(engine, started)


async def _open_when_serving(relay: MetricsRelay, host: str, port: int) -> None:
    """Dynamo's /health passes with no model, and an engine's own does not."""
    while not _lists_a_model():
        time.sleep(0.2)
    await relay.listen(host, port)


def _lists_a_model() -> bool:
    with suppress(OSError), build_opener(ProxyHandler({})).open("http://{}:{}/v1/models".format(*_FRONTEND)) as answer:
        return bool(json.load(answer)["data"])
    return False
