"""Runs the real `aiperf_hooks` over a mock AIPerf, which asks the test's server what each run records."""

import asyncio
import json
import os
import resource
import signal
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

from dynorig_perf.runner import aiperf_hooks


def flag(name):
    return sys.argv[sys.argv.index(f"--{name}") + 1]


class SystemController:
    async def _start_profiling_all_services(self):
        # Every test starts several of these processes, and urllib is slow to import.
        asked, (host, port) = json.dumps(sys.argv), flag("url").removeprefix("http://").split(":")
        with socket.socket() as server:
            server.connect((host, int(port)))
            server.sendall(f"POST /replay HTTP/1.0\r\nContent-Length: {len(asked)}\r\n\r\n{asked}".encode())
            self.exit_code = json.loads(server.makefile("rb").read().partition(b"\r\n\r\n")[2])

    async def _process_credits_complete_message(self, message):
        pass


def app(arguments):
    if flag("tokenizer") == "absent":
        sys.exit("OSError: Tokenizer 'absent' is not present")
    signal.signal(signal.SIGINT, lambda *_: os._exit(0))
    (Path(flag("artifact-dir")) / "inputs.json").touch()
    controller = SystemController()
    asyncio.run(controller._start_profiling_all_services())
    asyncio.run(controller._process_credits_complete_message(None))
    if controller.exit_code == "crash":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()
    return signal.pause() if controller.exit_code == "hang" else controller.exit_code


if __name__ == "__main__":
    sys.modules["aiperf.controller.system_controller"] = SimpleNamespace(SystemController=SystemController)
    sys.modules["aiperf.cli"] = SimpleNamespace(app=app)
    aiperf_hooks.main()
