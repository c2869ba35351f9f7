"""Boots the node and forwards the host's connections to the API server. When it exits, the whole sandbox ends."""

import asyncio
import json
import os
import socket
import sys
import threading
import traceback
from typing import NoReturn

from dynorig.sandbox.mocks.relay import Relay
from dynorig.sandbox.node.boot import boot
from dynorig.sandbox.settings import API_PORT, NODE_IP, NodeSettings


def main() -> None:
    settings = NodeSettings(**json.loads(sys.stdin.readline()))
    threading.Thread(target=_exit_with_owner, daemon=True).start()
    try:
        boot(settings, _fail)
        asyncio.run(_forward_api(settings.api_socket))
    except Exception as error:
        _fail("".join(traceback.format_exception_only(error)) + (getattr(error, "stderr", None) or ""))


def _exit_with_owner() -> None:
    if sys.stdin.readline() != "detach\n":
        os._exit(0)


async def _forward_api(descriptor: int) -> None:
    api = await asyncio.start_server(Relay(NODE_IP, API_PORT).forward, sock=socket.socket(fileno=descriptor))
    print("ready", flush=True)
    await api.serve_forever()


def _fail(reason: str) -> NoReturn:
    print(reason, file=sys.stderr, flush=True)
    os._exit(1)
