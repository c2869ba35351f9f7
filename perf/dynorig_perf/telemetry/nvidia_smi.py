"""Follows nvidia-smi. As a program, it serves the readings from a worker's container, on any Python from 3.8."""

from __future__ import annotations

import json
import os
import pty
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FIELDS = "uuid,driver_version,power.draw,utilization.gpu,memory.used,clocks_throttle_reasons.active"
PORT = 19400
"""The first that is tried. A pod that names it for something else gets a later one."""


class NvidiaSmi:
    """A running nvidia-smi that prints every GPU's `FIELDS` once a second."""

    def __init__(self, *options: str) -> None:
        self._rows: dict[str, tuple[float, str]] = {}
        reader, writer = pty.openpty()  # Into a pipe, its lines could be held back.
        command = ["nvidia-smi", f"--query-gpu={FIELDS}", "--format=csv,noheader,nounits", "--loop=1", *options]
        self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=writer, stderr=subprocess.DEVNULL)
        os.close(writer)
        threading.Thread(target=self._follow, args=[reader], daemon=True).start()

    def rows(self) -> list[tuple[float, str]]:
        """Each GPU's last line, after its age in seconds."""
        return [(time.monotonic() - at, row) for at, row in list(self._rows.values())]

    def _follow(self, reader: int) -> None:
        with suppress(OSError), os.fdopen(reader, errors="replace") as lines:
            for line in lines:
                self._rows[line.partition(",")[0]] = time.monotonic(), line.strip()


def serve(port: int) -> None:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"rows": gpus.rows()}).encode())

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET

    server = Server(("", port), Handler)  # First, so that a port in use leaves no nvidia-smi behind.
    gpus = NvidiaSmi()
    server.serve_forever()


if __name__ == "__main__" and not os.fork():
    os.setsid()
    for stream in range(3):  # The kubelet waits until a hook's streams are closed.
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    serve(int(sys.argv[1]))
