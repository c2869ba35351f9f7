"""Adds what its telemetry shows to a point."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from dynorig_perf.result import Level, Point, ServerSummary, WorkerSummary
from dynorig_perf.telemetry.gpus import mean_watts
from dynorig_perf.telemetry.samples import Series, Signal, Telemetry


def with_telemetry(point: Point, telemetry: Telemetry, gpus: int, cap_seconds: float | None = None) -> Point:
    """The point with `server` and its energy. Its `started_at` must be its first request's, as `judge` gives it."""
    if not point.started_at or not point.duration_seconds:
        return point
    start = point.started_at.timestamp()
    during = telemetry.within(start, start + point.duration_seconds)
    # The power and the throughput must cover the same time.
    seconds = min(point.duration_seconds, cap_seconds) if point.capped and cap_seconds else point.duration_seconds
    watts, rate = mean_watts(during, gpus, start, start + seconds), point.output_tokens_per_second
    energy = {"gpu_watts": watts, "joules_per_output_token": watts / rate if watts and rate else None}
    return point.model_copy(update={"server": summarize_server(during), **(energy if point.valid else {})})


def summarize_server(telemetry: Telemetry) -> ServerSummary | None:
    if not telemetry.series:
        return None
    workers, frontends = telemetry.workers, telemetry.with_role("frontend")
    gpus, client = telemetry.with_role("gpu"), telemetry.with_role("client")
    throttled = [share for each in gpus if (share := each.mean(Signal.THROTTLED)) is not None]
    accepted = _ratio(workers, Signal.ACCEPTED_TOKENS, Signal.DRAFTS)
    # A prefill worker drafts nothing, and a decode worker is handed its prompts' cache.
    decoding, prefilling = telemetry.decoders, telemetry.with_role("aggregated", "prefill")
    lengths = [length for each in decoding for length in each.values(Signal.ACCEPTANCE_LENGTH) if length]
    return ServerSummary(
        engine=telemetry.engine,
        in_flight=_total(frontends, Signal.IN_FLIGHT),
        before_first_token=_total(frontends, Signal.BEFORE_FIRST_TOKEN),
        waiting=_total(workers, Signal.WAITING),
        running=_total(workers, Signal.RUNNING),
        kv_usage_percent=_level(workers, Signal.KV_USAGE, 100),
        preemptions=_count(workers, Signal.PREEMPTIONS),
        prefix_hit_percent=_ratio(prefilling, Signal.PREFIX_HITS, Signal.PREFIX_QUERIES, 100),
        acceptance_length=1 + accepted if accepted is not None else fmean(lengths) if lengths else None,
        kv_transfer_ms=_ratio(workers, Signal.KV_TRANSFER_SECONDS, Signal.KV_TRANSFERS, 1000),
        workers=[_worker(each) for each in workers],
        gpu_utilization_percent=_level(gpus, Signal.UTILIZATION, 100),
        gpu_memory_mib=_level(gpus, Signal.MEMORY_MIB),
        gpu_throttled_percent=100 * max(throttled) if throttled else None,
        client_cpu_cores=_level(client, Signal.CPU_CORES),
        client_busiest_percent=_level(client, Signal.CPU_BUSIEST, 100),
    )


def _worker(series: Series) -> WorkerSummary:
    held = [count for _, count in series.held_requests()]
    return WorkerSummary(
        name=series.source.name,
        role=series.source.role,
        requests=_rounded(fmean(held), max(held)) if held else None,
        waiting=_level([series], Signal.WAITING),
        running=_level([series], Signal.RUNNING),
        kv_usage_percent=_level([series], Signal.KV_USAGE, 100),
        preemptions=_count([series], Signal.PREEMPTIONS),
    )


def _level(sources: Sequence[Series], signal: Signal, scale: float = 1) -> Level | None:
    """The mean of the sources, and the most that one reached."""
    values = [found for each in sources if (found := each.values(signal))]
    return _rounded(scale * fmean(map(fmean, values)), scale * max(map(max, values))) if values else None


def _total(sources: Sequence[Series], signal: Signal) -> Level | None:
    """The sum over the sources. Each keeps its last value until it is sampled again."""
    timed = [found for each in sources if (found := each.timed(signal))]
    if not timed:
        return None
    latest = [each[0][1] for each in timed]
    highest = sum(latest)
    for _, index, value in sorted((at, index, value) for index, each in enumerate(timed) for at, value in each):
        latest[index] = value
        highest = max(highest, sum(latest))
    return _rounded(sum(fmean(value for _, value in each) for each in timed), highest)


def _rounded(mean: float, highest: float) -> Level:
    return Level(mean=round(mean, 2), max=round(highest, 2))


def _count(sources: Iterable[Series], signal: Signal) -> int | None:
    return None if (total := _increase(sources, signal)) is None else round(total)


def _increase(sources: Iterable[Series], signal: Signal) -> float | None:
    increases = [found for each in sources if (found := each.increase(signal)) is not None]
    return sum(increases) if increases else None


def _ratio(sources: Sequence[Series], part: Signal, whole: Signal, scale: float = 1) -> float | None:
    above, below = _increase(sources, part), _increase(sources, whole)
    return scale * above / below if above is not None and below else None
