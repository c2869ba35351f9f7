"""Boots the node, serves the host, and ends everything by ending."""

import asyncio
import json
import os
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from dynorig.sandbox.control import control_address
from dynorig.sandbox.hub.rules import HubRule
from dynorig.sandbox.node.boot import Services, boot
from dynorig.sandbox.orders import API_PORT, NODE_IP, Orders
from dynorig.sandbox.standins.relay import Relay


def end(code: int) -> NoReturn:
    sys.stderr.flush()
    os._exit(code)


def follow_owner() -> None:
    if sys.stdin.readline() != "detach\n":
        end(0)


async def serve_host(orders: Orders, services: Services) -> None:
    relay = Relay(NODE_IP, API_PORT)
    commands: dict[str, Callable[..., object]] = {
        "stop": lambda: end(0),
        "pause_operator": services.operator.pause,
        "resume_operator": services.operator.resume,
        "interrupt_api": relay.interrupt,
        "set_hub": lambda rules: services.hub.set_rules({name: HubRule(**rule) for name, rule in rules.items()}),
        "hub_requests": lambda: list(services.hub.requests),
    }

    async def obey(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        command, *arguments = json.loads(await reader.readline())
        writer.write(json.dumps(commands[command](*arguments)).encode() + b"\n")
        writer.close()

    with control_address(Path(orders.folder)) as address:
        await asyncio.start_unix_server(obey, address)
    api = await asyncio.start_server(relay.carry, sock=socket.socket(fileno=orders.api_socket))
    print("ready", flush=True)
    await api.serve_forever()


def fail(reason: str) -> NoReturn:
    print(reason, file=sys.stderr)
    end(1)


if __name__ == "__main__":
    given = Orders(**json.loads(sys.stdin.readline()))
    threading.Thread(target=follow_owner, daemon=True).start()
    try:
        asyncio.run(serve_host(given, boot(given, fail)))
    except Exception as error:
        fail("".join(traceback.format_exception_only(error)) + (getattr(error, "stderr", None) or ""))
