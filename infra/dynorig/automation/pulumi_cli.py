"""The Pulumi CLI, run so that only dynorig decides when it receives a Ctrl-C."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path

from pulumi import automation
from pulumi.automation.errors import create_command_error
from semver import VersionInfo

_UPDATES = {"up", "preview", "refresh", "destroy"}
_running_updates: set[subprocess.Popen[str]] = set()


class PulumiCli(automation.PulumiCommand):
    def __init__(self, program: Path, version: str = "") -> None:
        """Without `version`, the program is asked for it."""
        self.command = str(program)
        self.commands_run = 0
        version = version or self.run(["version"], str(program.parent), {"PULUMI_SKIP_UPDATE_CHECK": "true"}).stdout
        self.version = VersionInfo.parse(version.strip().removeprefix("v"))

    def run(
        self,
        args: list[str],
        cwd: str,
        additional_env: Mapping[str, str],
        on_output: Callable[[str], object] | None = None,
        on_error: Callable[[str], object] | None = None,
    ) -> automation.CommandResult:
        """Collects the output without streaming it, because progress comes from Pulumi's events."""
        self.commands_run += 1
        is_update = bool(_UPDATES.intersection(args))
        # The Kubernetes provider copies the kubeconfig, with its token, to a temporary file and never removes it.
        with (
            tempfile.TemporaryDirectory(prefix="dynorig-pulumi-", ignore_cleanup_errors=True) as temporary,
            subprocess.Popen(
                [self.command, "--non-interactive", *args],
                cwd=cwd,
                env={**os.environ, **additional_env, "TMPDIR": temporary},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                encoding="utf-8",
                errors="replace",
                start_new_session=True,
            ) as process,
        ):
            if is_update:
                _running_updates.add(process)
            try:
                with _reaper(process.pid, temporary) if is_update else nullcontext():
                    stdout, stderr = process.communicate()
            finally:
                _running_updates.discard(process)
        result = automation.CommandResult(stdout=stdout.rstrip(), stderr=stderr.rstrip(), code=process.returncode)
        if result.code:
            raise create_command_error(result)
        return result


def _reaper(leader: int, folder: str) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-m", "dynorig.automation.reaper", str(leader), folder]
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)


def interrupt_updates() -> bool:
    """Asks a running update to stop once its current steps end. Returns False if none is running."""
    running = list(_running_updates)
    for process in running:
        process.send_signal(signal.SIGINT)
    return bool(running)
