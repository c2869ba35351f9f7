"""Work that needs the server besides the points: the probes before them, and the accuracy check after."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from dynorig_perf.job.inputs import BenchmarkInput
from dynorig_perf.runner.accuracy import AccuracyCheck
from dynorig_perf.runner.probe_step import probe_server
from dynorig_perf.runner.result_writer import ResultWriter


@dataclass(frozen=True)
class RunContext:
    """What every part of one run shares."""

    job: BenchmarkInput
    """The endpoint, the spec and the staged workload."""
    folder: Path
    """Where `result.json` and AIPerf's files go."""
    writer: ResultWriter
    log: Callable[[str], None]
    aiperf_python: str
    """The interpreter that has AIPerf."""


Step = Callable[[RunContext], None]
"""Records what it finds with `context.writer.update`. Raising RunError ends the run and makes it invalid."""


@dataclass(frozen=True)
class Steps:
    before: Sequence[Step] = ()
    """Run once the server is serving, ahead of the first point, even if every point is reused."""
    after: AccuracyCheck | None = None
    """Prepared ahead like a point, and run after the last one. The GPUs are released after its last request."""


def steps_for(job: BenchmarkInput) -> Steps:
    """The steps that the spec asks for."""
    accuracy = None
    if spec := job.benchmark.accuracy:
        assert job.questions, "benchmark.accuracy is set, but no questions were staged"
        accuracy = AccuracyCheck(job, spec, job.questions)
    return Steps(before=[probe_server] if job.benchmark.probes else [], after=accuracy)
