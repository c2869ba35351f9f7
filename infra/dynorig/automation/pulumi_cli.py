"""The Pulumi CLI, run so that only dynorig decides when it hears a Ctrl-C."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path

from pulumi import automation
from pulumi.automation.errors import create_command_error

_LONG_COMMANDS = {"up", "preview", "refresh", "destroy"}
_running: set[subprocess.Popen[str]] = set()


class Engine(automation.PulumiCommand):
    def __init__(self, program: Path) -> None:
        self.command = str(program)
        reported = self.run(["version"], str(program.parent), {"PULUMI_SKIP_UPDATE_CHECK": "true"}).stdout
        self.version = automation._cmd.VersionInfo.parse(reported.strip().removeprefix("v"))  # type: ignore[attr-defined]

    def run(
        self,
        args: list[str],
        cwd: str,
        additional_env: Mapping[str, str],
        on_output: Callable[[str], object] | None = None,
        on_error: Callable[[str], object] | None = None,
    ) -> automation.CommandResult:
        """Progress comes from the engine's events, so output is only collected."""
        with subprocess.Popen(
            [self.command, "--non-interactive", *args],
            cwd=cwd,
            env={**os.environ, **additional_env},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        ) as process:
            _running.add(process)
            try:
                with _reaper(process.pid) if _LONG_COMMANDS.intersection(args) else nullcontext():
                    stdout, stderr = process.communicate()
            finally:
                _running.discard(process)
        result = automation.CommandResult(stdout=stdout.rstrip(), stderr=stderr.rstrip(), code=process.returncode)
        if result.code:
            raise create_command_error(result)
        return result


def _reaper(session: int) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-m", "dynorig.automation.reaper", str(session)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)


def interrupt_engine() -> bool:
    """Asks a running update to stop after its steps in flight. False if none runs."""
    for process in list(_running):
        process.send_signal(signal.SIGINT)
    return bool(_running)
