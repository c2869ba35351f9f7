"""A sandbox whose hub, operator and API can be made to fail.

This file also runs as that sandbox's node. It swaps in faulty parts, and takes commands on a Unix socket.
"""

import contextlib
import json
import os
import socket
import socketserver
import sys
import threading
import time
from dataclasses import asdict
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))

from dynorig.sandbox import launch
from dynorig.sandbox.cluster import ControllerClient
from dynorig.sandbox.handle import Sandbox
from dynorig.sandbox.mocks.relay import Relay
from dynorig.sandbox.node import boot, main
from dynorig.sandbox.operator import admission
from tests.faults.hub import FaultyHub, HubRule


class FaultySandbox(Sandbox):
    def pause_operator(self):
        """Nothing is reconciled and the webhook is down, until `resume_operator`."""
        self._send("pause_operator", True)

    def resume_operator(self):
        self._send("pause_operator", False)

    def interrupt_api(self, seconds):
        """Drops the host's connections to the API, and new ones for this long. Returns at once; 0 ends an outage."""
        self._send("interrupt_api", seconds)

    def set_hub(self, rules):
        """Replaces the hub's rules, which go by repository id."""
        self._send("set_hub", {repository: asdict(rule) for repository, rule in rules.items()})

    def hub_requests(self):
        return [(method, path) for method, path in self._send("hub_requests")]

    def _send(self, *command):
        with _socket_path(self.folder) as path, socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(60)
            connection.connect(path)
            connection.sendall(json.dumps(command).encode() + b"\n")
            with connection.makefile() as reply:
                return json.loads(reply.readline())


@contextlib.contextmanager
def faulty_sandbox(folder, hardware):
    with launch.start(folder, hardware=hardware, progress=print, node_program=[__file__]) as sandbox:
        yield FaultySandbox(sandbox.folder)


@contextlib.contextmanager
def _socket_path(folder):
    """A socket's path is limited to 107 bytes, so this one goes through a descriptor of its folder."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/faults.sock"
    finally:
        os.close(descriptor)


class Faults(socketserver.StreamRequestHandler):
    """Holds the faults in class attributes, because a node has only one set."""

    hub = None
    operator_lock = threading.Lock()
    operator_paused = False
    api_down_until = 0.0
    api_connections = set()

    def handle(self):
        command, *arguments = json.loads(self.rfile.readline())
        self.wfile.write(json.dumps(getattr(self, command)(*arguments)).encode() + b"\n")

    def pause_operator(self, paused):
        if paused and not Faults.operator_paused:
            self.operator_lock.acquire()
            Faults.operator_paused = True
        elif Faults.operator_paused and not paused:
            Faults.operator_paused = False
            self.operator_lock.release()

    def interrupt_api(self, seconds):
        Faults.api_down_until = time.monotonic() + seconds
        for connection in list(self.api_connections) if seconds else ():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def set_hub(self, rules):
        self.hub.set_rules({name: HubRule(**rule) for name, rule in rules.items()})

    def hub_requests(self):
        return list(self.hub.requests)


class PausableCluster(ControllerClient):
    def control(self, kinds, reconcile):
        def unless_paused():
            with Faults.operator_lock:
                reconcile()

        return super().control(kinds, unless_paused if "DynamoGraphDeployment" in kinds else reconcile)


class InterruptibleRelay(Relay):
    async def forward(self, from_client, to_client):
        if time.monotonic() < Faults.api_down_until:
            to_client.close()
            return
        Faults.api_connections.add(connection := to_client.get_extra_info("socket"))
        try:
            await super().forward(from_client, to_client)
        finally:
            Faults.api_connections.discard(connection)


class PausableWebhook(admission._GraphWebhook):
    def do_POST(self):  # noqa: N802
        if not Faults.operator_paused:
            super().do_POST()


def _faulty_hub(*arguments):
    Faults.hub = FaultyHub(*arguments)
    return Faults.hub


if __name__ == "__main__":
    boot.Hub, boot.ControllerClient, main.Relay = _faulty_hub, PausableCluster, InterruptibleRelay
    admission._GraphWebhook = PausableWebhook
    with _socket_path(Path.cwd()) as address:
        server = socketserver.UnixStreamServer(address, Faults)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    main.main()
