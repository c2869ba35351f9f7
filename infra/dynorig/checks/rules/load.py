"""Checks that a benchmark's own settings agree with each other. `measure` applies these too, with no plan."""

from collections.abc import Iterator

from dynorig_perf.errors import Problem
from dynorig_perf.open_loop import FEW_ARRIVALS
from dynorig_perf.specs import BenchmarkSpec, SearchSpec, WorkloadSpec
from dynorig_perf.workloads import unreachable_load

_KEY = "benchmark.workload"
_NEEDED = {"trace": ["source"], "sharegpt": ["source"], "fixed": ["requests", "inputTokens", "outputTokens"]}
_TRACE_ONLY = ["schedule", "speedup", "timeUnit", "blockTokens"]
_UNUSED = {
    "trace": ["inputTokens", "outputTokens", "sharedPrefixTokens", "turns"],
    "sharegpt": ["inputTokens", "sharedPrefixTokens", *_TRACE_ONLY],
    "fixed": ["source", "sha256", "turns", *_TRACE_ONLY],
}


def workload_problems(spec: WorkloadSpec) -> Iterator[Problem]:
    """Keys that are missing, or that would have no effect."""
    given = spec.model_dump(exclude_none=True)
    for name in _NEEDED[spec.kind]:
        if not given.get(name):
            yield Problem(f"{_KEY}.{name}", f"is not set, and a {spec.kind} workload needs it.", "Set it.")
    for name in _UNUSED[spec.kind]:
        if name in given:
            message = f"is set, but a {spec.kind} workload would not use it."
            yield Problem(f"{_KEY}.{name}", message, f"Remove it, or change {_KEY}.kind.")
    if spec.kind == "trace" and spec.speedup and not spec.schedule:
        yield Problem(f"{_KEY}.speedup", "has no effect without a schedule.", f"Set {_KEY}.schedule to timestamps.")
    if spec.schedule and spec.time_cap_seconds:
        remedy = f"Remove it, and cut the trace with {_KEY}.requests."
        yield Problem(f"{_KEY}.timeCapSeconds", "cannot end a replay on timestamps.", remedy)
    if spec.input_tokens and (prefix := spec.shared_prefix_tokens or 0) >= spec.input_tokens:
        message = f"is {prefix:,}, but it is part of the {spec.input_tokens:,} inputTokens."
        yield Problem(
            f"{_KEY}.sharedPrefixTokens", message, f"Set inputTokens to {prefix:,} plus the rest of a prompt."
        )


def problems(spec: BenchmarkSpec, requests: int | None, conversations: int | None = None) -> Iterator[Problem]:
    """`requests` is how many a point sends, if that is known, and `conversations` how many chats they form."""
    yield from _one_pace(spec)
    if spec.goodput and not spec.goodput.model_dump(exclude_none=True):
        yield Problem("benchmark.goodput", "has no limit.", "Set ttftMs, tpotMs or e2eMs in it.")
    if spec.slo and spec.slo.good_percent and not spec.goodput:
        remedy = "Set benchmark.goodput, such as {ttftMs: 2000, tpotMs: 25}."
        yield Problem("benchmark.slo.goodPercent", "is set, but nothing says which requests are good.", remedy)
    listed = spec.request_rate or spec.concurrency
    if spec.search:
        yield from _search(spec, spec.search)
    elif len(set(listed)) < len(listed):
        message = f"[{', '.join(f'{load:g}' for load in listed)}] lists a number twice."
        yield Problem(f"benchmark.{spec.pace}", message, "List each once, and set benchmark.repeats.")
    if requests and (problem := unreachable_load(spec, conversations or requests)):
        yield problem
    if requests and spec.pace == "requestRate" and requests < FEW_ARRIVALS:
        yield Problem(
            f"{_KEY}.requests",
            f"is {requests}, so the rate of its random arrivals will be off by about {requests**-0.5:.0%}.",
            "Send several hundred requests to trust a point or to see an overload.",
            warning=True,
        )


def _one_pace(spec: BenchmarkSpec) -> Iterator[Problem]:
    given = {
        "concurrency": "concurrency" in spec.model_fields_set and spec.concurrency != [1] and not spec.search,
        "requestRate": spec.request_rate and not spec.search,
        "search": spec.search,
        "workload.schedule": spec.workload.schedule,
    }
    first, *others = [key for key, value in given.items() if value] or [""]
    if others:
        message = f"is set together with benchmark.{others[0]}, and each decides when requests are sent."
        yield Problem(f"benchmark.{first}", message, "Keep one of the two.")


def _search(spec: BenchmarkSpec, search: SearchSpec) -> Iterator[Problem]:
    if not (spec.slo and spec.slo.model_dump(exclude_none=True)):
        remedy = f"Set benchmark.slo, such as {{userTokensPerSecondP50: 50}}, or list benchmark.{spec.pace} instead."
        yield Problem("benchmark.search", "has no SLO to guide it.", remedy)
    if search.min > search.max:
        yield Problem("benchmark.search.min", f"is {search.min:g}, above the max of {search.max:g}.", "Swap the two.")
    for name in ("min", "max", "step") if spec.pace == "concurrency" else ():
        if (value := getattr(search, name)) % 1:
            remedy = "Use a whole number, or set benchmark.search.over to requestRate."
            yield Problem(f"benchmark.search.{name}", f"is {value:g}, which is not a concurrency.", remedy)
