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

from .engine import Engine
from .mocker import serve
from .relay import Relay

_FRONTEND = ("127.0.0.1", 18000)


def serve_http(engine: Engine, host: str, port: int, started: float) -> None:
    os.environ.update(DYN_DISCOVERY_BACKEND="file", DYN_FILE_KV=tempfile.mkdtemp())
    frontend = subprocess.Popen(
        [sys.executable, "-m", "dynamo.frontend", f"--http-host={_FRONTEND[0]}", f"--http-port={_FRONTEND[1]}"]
    )
    threading.Thread(target=lambda: os._exit(frontend.wait() or 1), daemon=True).start()
    threading.Thread(target=asyncio.run, args=[_open_when_serving(host, port)], daemon=True).start()
    serve(engine, started)


async def _open_when_serving(host: str, port: int) -> None:
    """Dynamo's /health passes with no model, and an engine's own does not."""
    while not _lists_a_model():
        time.sleep(0.2)
    await (await asyncio.start_server(Relay(*_FRONTEND).forward, host, port, backlog=1024)).serve_forever()


def _lists_a_model() -> bool:
    with suppress(OSError), build_opener(ProxyHandler({})).open("http://{}:{}/v1/models".format(*_FRONTEND)) as answer:
        return bool(json.load(answer)["data"])
    return False
