"""Runs the real `aiperf_hooks` over a mock AIPerf, which asks the test's server what each run records."""

import asyncio
import json
import os
import resource
import signal
import sys
from pathlib import Path
from types import SimpleNamespace
from urllib.request import ProxyHandler, build_opener

from dynorig_perf.runner import aiperf_hooks


def flag(name):
    return sys.argv[sys.argv.index(f"--{name}") + 1]


class SystemController:
    async def _start_profiling_all_services(self):
        asked = json.dumps(sys.argv).encode()
        self.exit_code = json.load(build_opener(ProxyHandler({})).open(flag("url") + "/replay", asked))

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
