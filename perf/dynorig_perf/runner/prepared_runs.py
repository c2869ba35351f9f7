"""AIPerf runs that are prepared ahead of their turn, so that the GPUs do not wait for them."""

import os
import shutil
import tempfile
from pathlib import Path

import psutil

from dynorig_perf.errors import RunError
from dynorig_perf.runner.aiperf_command import AiperfCommand
from dynorig_perf.runner.aiperf_run import AiperfRun
from dynorig_perf.specs import BenchmarkSpec

_MOST_AHEAD = 8
_MEMORY_SHARE = 0.75
_CPUS_TO_SPARE_ONE = 8
_LONGEST_TEMPORARY_FOLDER = 16


class PreparedRuns:
    """Prepares one at a time, in order, as far as memory allows."""

    def __init__(self, spec: BenchmarkSpec, python: str) -> None:
        self._python = python
        cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._memory_bytes = _MEMORY_SHARE * min(spec.memory_limit_gi << 30, psutil.virtual_memory().available)
        self._can_overlap = min(cpus, spec.cpus * 4) >= _CPUS_TO_SPARE_ONE
        # AIPerf makes Unix sockets in this folder, and their paths are limited to about 100 bytes.
        is_short = len(tempfile.gettempdir()) <= _LONGEST_TEMPORARY_FOLDER
        self._scratch = Path(tempfile.mkdtemp(prefix="aiperf-", dir=None if is_short else "/tmp"))
        self._expected: dict[Path, AiperfCommand] = {}
        self._runs: dict[Path, AiperfRun] = {}
        self._failed_once: set[Path] = set()

    def expect(self, upcoming: dict[Path, AiperfCommand]) -> None:
        """Sets the runs that may come next, by folder, the soonest first."""
        self._expected = dict(list(upcoming.items())[:_MOST_AHEAD])
        for folder in self._runs.keys() - self._expected.keys():
            self._runs.pop(folder).discard()

    def advance(self, *, measuring: bool, used_bytes: int) -> None:
        """With few CPUs, the waiting runs are paused while a point is measured, so that they cannot disturb it."""
        if measuring and not self._can_overlap:
            for run in self._runs.values():
                run.pause()
            return
        self._drop_failed()
        for folder, command in self._expected.items():
            if folder not in self._runs:
                total_bytes = used_bytes + sum(run.command.memory_bytes for run in self._runs.values())
                if total_bytes and total_bytes + command.memory_bytes > self._memory_bytes:
                    return
                self._runs[folder] = AiperfRun(command, folder, self._scratch, self._python)
            if not self._runs[folder].prepared:
                self._runs[folder].resume()
                return

    def take(self, folder: Path) -> AiperfRun | None:
        """The run, once it is prepared."""
        self._drop_failed()
        if folder not in self._runs:
            self._runs[folder] = AiperfRun(self._expected[folder], folder, self._scratch, self._python)
        if not self._runs[folder].prepared:
            self._runs[folder].resume()
            return None
        del self._expected[folder]
        return self._runs.pop(folder)

    def close(self) -> None:
        self.expect({})
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _drop_failed(self) -> None:
        """Each gets a second try: a long pause can trip one of AIPerf's own timeouts."""
        for folder, run in list(self._runs.items()):
            if run.exit_code is not None:
                failure = run.failure()
                self._runs.pop(folder).discard()
                if folder in self._failed_once:
                    raise RunError(f"AIPerf could not prepare {folder.name}, so nothing was sent. {failure}")
                self._failed_once.add(folder)
