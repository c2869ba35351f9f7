"""AIPerf's process trees: prepared ahead in a queue, started on demand, and always cleaned up."""

import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from dynorig_perf.errors import TOKENIZER_CODE_ADVICE, InputError, RunError
from dynorig_perf.export import RECORDS, read_requests
from dynorig_perf.records import RequestOutcome
from dynorig_perf.runner import aiperf_hooks
from dynorig_perf.runner.aiperf_command import AiperfCommand
from dynorig_perf.runner.aiperf_hooks import (
    API_KEY_VARIABLE,
    CHATS_VARIABLE,
    ENDED,
    GO,
    MISSED_HOOKS,
    PREPARED,
    QUERY_VARIABLE,
    SIGNALS_VARIABLE,
    STARTED,
)
from dynorig_perf.secrets import redact
from dynorig_perf.specs import BenchmarkSpec
from dynorig_perf.text import printable
from dynorig_perf.workloads.sharegpt import write_with_prefix

SCRIPT = aiperf_hooks.__file__
_CONSOLE = "console.log"
_INHERITED = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|TZ|VIRTUAL_ENV|SSL_CERT_(FILE|DIR)|HF_(HOME|HUB_CACHE)|TIKTOKEN_CACHE_DIR"
    r"|(PYTHON|LC_|LD_|DYLD_|XDG_|AIPERF_)\w+|\w+_NUM_THREADS"
)
"""The variables that AIPerf needs. Any other may hold a secret."""
_MOST_AHEAD = 8
_MEMORY_SHARE = 0.75
_CPUS_TO_SPARE_ONE = 8
_LONGEST_TEMPORARY_FOLDER = 16


class AiperfRun:
    def __init__(self, command: AiperfCommand, folder: Path, scratch: Path, python: str) -> None:
        """`scratch` is on local disk, and is shared by the runs of one benchmark."""
        self.command = command
        self.folder = folder
        self.seed = secrets.randbelow(2**31)
        """A new seed changes every prompt, and keeps the pattern of what they share."""
        self.told_to_start_at: float | None = None
        self._exited_at: float | None = None
        self._signals: dict[str, float] = {}
        self._scratch = Path(tempfile.mkdtemp(prefix="", dir=scratch))
        folder.mkdir(parents=True, exist_ok=True)
        own = ["--random-seed", str(self.seed), "--artifact-dir", str(folder)]
        own_env = {"TMPDIR": str(self._scratch), "HF_MODULES_CACHE": str(self._scratch / "modules"), "COLUMNS": "200"}
        own_env[SIGNALS_VARIABLE] = str(self._scratch)
        if key := command.api_key:
            own_env[API_KEY_VARIABLE] = json.dumps([key.headers, key.pattern, key.is_short])
        if query := command.query:
            own_env[QUERY_VARIABLE] = json.dumps([query.value.get_secret_value(), query.pattern])
        arguments = list(command.arguments)
        if command.needs_prefix:
            place = arguments.index("--input-file") + 1
            staged, copy = Path(arguments[place]), self._scratch / Path(arguments[place]).name
            write_with_prefix(staged, copy, self.seed)
            arguments[place] = own_env[CHATS_VARIABLE] = str(copy)
        inherited = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
        with (folder / _CONSOLE).open("wb") as console:
            self._process = subprocess.Popen(
                [python, "-P", SCRIPT, *arguments, *own],  # -P keeps our modules off its import path.
                env=inherited | command.env | own_env,
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                process_group=0,
            )

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def prepared(self) -> bool:
        return self._signalled_at(PREPARED) is not None

    @property
    def started_at(self) -> float | None:
        return self._signalled_at(STARTED)

    @property
    def ended_at(self) -> float | None:
        """When its last request ended, or else when it exited."""
        return self._signalled_at(ENDED) or (None if self.exit_code is None else self._exited_at)

    @property
    def silent_seconds(self) -> float:
        """The time since its last request ended or it last wrote a record, whichever is later."""
        records = self.folder / RECORDS
        return time.time() - max(self.ended_at or time.time(), records.stat().st_mtime if records.exists() else 0)

    @property
    def exit_code(self) -> int | None:
        if self._process.poll() is not None and self._exited_at is None:
            self._exited_at = time.time()
            self._signal_all(signal.SIGKILL)  # Its services ignore SIGTERM, and outlive a crashed parent.
        return self._process.returncode

    @property
    def crashed_on_exit(self) -> bool:
        """ZeroMQ sometimes crashes as AIPerf shuts down. The records still show whether the run is complete."""
        return self.exit_code in (-signal.SIGSEGV, -signal.SIGABRT) and self._signalled_at(ENDED) is not None

    def missed_hooks(self) -> list[str]:
        """A warning for each of dynorig's hooks that this AIPerf has no place for. Known once it is prepared."""
        return (self._scratch / MISSED_HOOKS).read_text().splitlines()

    def start(self) -> None:
        self.told_to_start_at = time.time()
        (self._scratch / GO).touch()
        self.resume()

    def pause(self) -> None:
        self._signal_all(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal_all(signal.SIGCONT)

    def cancel(self) -> None:
        """Ends the requests in flight. AIPerf then writes what it has, and exits."""
        self._process.send_signal(signal.SIGINT)

    def wait(self, seconds: float) -> None:
        """Kills it if it has not exited by then."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, seconds))
        if self.exit_code is None:
            self._signal_all(signal.SIGKILL)
            self._process.wait()

    def close(self) -> None:
        self.wait(0)
        for name in (STARTED, ENDED):
            self._signalled_at(name)
        shutil.rmtree(self._scratch, ignore_errors=True)
        (self.folder / "inputs.json").unlink(missing_ok=True)

    def discard(self) -> None:
        self.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def outcomes(self) -> Counter[RequestOutcome]:
        """Counts the requests recorded so far."""
        outcomes: Counter[RequestOutcome] = Counter()
        with suppress(InputError):  # There are none yet, or the last is half written.
            for request in read_requests(self.folder / RECORDS, None):
                outcomes[request.outcome] += 1
        return outcomes

    def failure(self) -> str:
        """How it exited, with what it printed about the cause."""
        if self.exit_code == -signal.SIGKILL:
            return "AIPerf was killed. If it ran out of memory, raise benchmark.memoryGi or lower benchmark.processes."
        console = printable((self.folder / _CONSOLE).read_text(errors="replace"), lines=True)
        text = re.sub(r"[\u2500-\u257f]", " ", console)  # The borders of its panels.
        lines = [" ".join(line.split()) for line in text.splitlines() if line.strip()]
        if re.search(r"trust.remote.code", text) and "--tokenizer-trust-remote-code" not in self.command.arguments:
            return TOKENIZER_CODE_ADVICE
        causes = [line for line in lines if re.search(r"Reason:|\w*Error\b|ERROR", line)]
        return f"AIPerf exited with code {self.exit_code}: {redact(' '.join((causes or lines)[-3:]))[:600]}"

    def _signalled_at(self, name: str) -> float | None:
        if name not in self._signals:
            with suppress(FileNotFoundError):
                self._signals[name] = (self._scratch / name).stat().st_mtime
        return self._signals.get(name)

    def _signal_all(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)


class PreparedRuns:
    """Prepares the upcoming runs in order, as far as memory allows."""

    def __init__(self, spec: BenchmarkSpec, python: str) -> None:
        self._python = python
        cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._memory_bytes = _MEMORY_SHARE * min(spec.memory_limit_gi << 30, psutil.virtual_memory().available)
        self._cpus = min(cpus, spec.cpus * 4)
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
        if measuring and self._cpus < _CPUS_TO_SPARE_ONE:
            for run in self._runs.values():
                run.pause()
            return
        self._drop_failed()
        # Preparing takes about one core, so two share a gap.
        room = 1 if measuring or self._cpus < 2 else 2
        for folder, command in self._expected.items():
            if folder not in self._runs:
                total_bytes = used_bytes + sum(run.command.memory_bytes for run in self._runs.values())
                if total_bytes and total_bytes + command.memory_bytes > self._memory_bytes:
                    return
                self._runs[folder] = AiperfRun(command, folder, self._scratch, self._python)
            if not self._runs[folder].prepared:
                self._runs[folder].resume()
                room -= 1
                if not room:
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
