"""AIPerf runs that are prepared ahead of their turn, so that the GPUs do not wait for them."""

import os
import re
import shutil
import tempfile
from pathlib import Path

from dynorig_perf.errors import RunError
from dynorig_perf.job.aiperf_command import AiperfCommand
from dynorig_perf.job.aiperf_run import AiperfRun
from dynorig_perf.specs import BenchmarkSpec

_MOST_AHEAD = 8
_MEMORY_SHARE = 0.75
_CPUS_TO_SPARE_ONE = 8


class Standby:
    """Prepares one at a time, in order, as far as memory allows."""

    def __init__(self, spec: BenchmarkSpec) -> None:
        self._memory_bytes = _MEMORY_SHARE * min(spec.memory_gi * 8 << 30, _available_bytes())
        self._can_overlap = min(len(os.sched_getaffinity(0)), spec.cpus * 4) >= _CPUS_TO_SPARE_ONE
        self._scratch = Path(tempfile.mkdtemp(prefix="aiperf-"))
        self._expected: dict[Path, AiperfCommand] = {}
        self._runs: dict[Path, AiperfRun] = {}
        self._failed_once: set[Path] = set()

    def expect(self, upcoming: dict[Path, AiperfCommand]) -> None:
        """By their folders, the runs that may come next, the soonest first."""
        self._expected = dict(list(upcoming.items())[:_MOST_AHEAD])
        for folder in self._runs.keys() - self._expected.keys():
            self._runs.pop(folder).discard()

    def tend(self, *, measuring: bool, used_bytes: int) -> None:
        """With few CPUs, whatever stands by is frozen while a point is measured, so that it cannot disturb it."""
        if measuring and not self._can_overlap:
            for run in self._runs.values():
                run.pause()
            return
        self._drop_failed()
        for folder, command in self._expected.items():
            if folder not in self._runs:
                held_bytes = used_bytes + sum(run.command.memory_bytes for run in self._runs.values())
                if held_bytes and held_bytes + command.memory_bytes > self._memory_bytes:
                    return
                self._runs[folder] = AiperfRun(command, folder, self._scratch)
            if not self._runs[folder].prepared:
                self._runs[folder].resume()
                return

    def take(self, folder: Path) -> AiperfRun | None:
        """The run, once it is prepared."""
        self._drop_failed()
        if folder not in self._runs:
            self._runs[folder] = AiperfRun(self._expected[folder], folder, self._scratch)
        if not self._runs[folder].prepared:
            self._runs[folder].resume()
            return None
        del self._expected[folder]
        return self._runs.pop(folder)

    def close(self) -> None:
        self.expect({})
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _drop_failed(self) -> None:
        """Each gets a second try: a long freeze can trip one of AIPerf's own timeouts."""
        for folder, run in list(self._runs.items()):
            if run.exit_code is not None:
                failure = run.failure()
                self._runs.pop(folder).discard()
                if folder in self._failed_once:
                    raise RunError(f"AIPerf could not prepare {folder.name}, so nothing was sent. {failure}")
                self._failed_once.add(folder)


def _available_bytes() -> int:
    found = re.search(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text())
    return int(found[1]) * 1024 if found else 0
