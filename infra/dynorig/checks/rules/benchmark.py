"""Checks that a benchmark's load, probes and accuracy questions agree with each other. `measure` applies these too."""

import json
from collections.abc import Iterator
from pathlib import Path

from dynorig.config.errors import shown
from dynorig.config.plan import Plan
from dynorig.config.recipes import PATH_REMEDY, is_url
from dynorig.config.sandbox_layer import HUB
from dynorig_perf.errors import Advice, InputError, Problem
from dynorig_perf.quality import wilson_interval
from dynorig_perf.significance import FEW_ARRIVALS
from dynorig_perf.specs import AccuracySpec, BenchmarkSpec, SearchSpec, WorkloadSpec
from dynorig_perf.workloads import sha256_of, unreachable_load
from dynorig_perf.workloads.questions import GSM8K_ROWS, read_questions

_WORKLOAD = "benchmark.workload"
_NEEDED = {"trace": ["source"], "sharegpt": ["source"], "fixed": ["requests", "inputTokens", "outputTokens"]}
_TRACE_ONLY = ["schedule", "speedup", "timeUnit", "blockTokens"]
_UNUSED = {
    "trace": ["inputTokens", "outputTokens", "sharedPrefixTokens", "turns"],
    "sharegpt": ["inputTokens", "sharedPrefixTokens", *_TRACE_ONLY],
    "fixed": ["source", "sha256", "turns", *_TRACE_ONLY],
}
_ACCURACY = "benchmark.accuracy"
_FEW_QUESTIONS = 100
_PARSERS = {"tools": "tool-call-parser", "reasoning": "reasoning-parser"}


def workload_problems(spec: WorkloadSpec) -> Iterator[Problem]:
    """Keys that are missing, or that would have no effect."""
    given = spec.model_dump(exclude_none=True)
    for name in _NEEDED[spec.kind]:
        if not given.get(name):
            yield Problem(f"{_WORKLOAD}.{name}", f"is not set, and a {spec.kind} workload needs it.", "Set it.")
    for name in _UNUSED[spec.kind]:
        if name in given:
            message = f"is set, but a {spec.kind} workload would not use it."
            yield Problem(f"{_WORKLOAD}.{name}", message, f"Remove it, or change {_WORKLOAD}.kind.")
    if spec.kind == "trace" and spec.speedup and not spec.schedule:
        yield Problem(
            f"{_WORKLOAD}.speedup", "has no effect without a schedule.", f"Set {_WORKLOAD}.schedule to timestamps."
        )
    if spec.schedule and spec.time_cap_seconds:
        remedy = f"Remove it, and cut the trace with {_WORKLOAD}.requests."
        yield Problem(f"{_WORKLOAD}.timeCapSeconds", "cannot end a replay on timestamps.", remedy)
    if spec.input_tokens and (prefix := spec.shared_prefix_tokens or 0) >= spec.input_tokens:
        message = f"is {prefix:,}, but it is part of the {spec.input_tokens:,} inputTokens."
        yield Problem(
            f"{_WORKLOAD}.sharedPrefixTokens", message, f"Set inputTokens to {prefix:,} plus the rest of a prompt."
        )


def load_problems(spec: BenchmarkSpec, requests: int | None, conversations: int | None = None) -> Iterator[Problem]:
    """Checks the loads. `requests` is how many a point sends, if known, and `conversations` the chats they form."""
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
            f"{_WORKLOAD}.requests",
            f"is {requests}, so the rate of its random arrivals will be off by about {requests**-0.5:.0%}.",
            "Send several hundred requests to trust a point or to see an overload.",
            warning=True,
        )


def quality_problems(plan: Plan) -> Iterator[Problem]:
    """Settings that cannot work with this deployment."""
    if not plan.benchmark.enabled:
        if plan.benchmark.accuracy:
            message = "is not checked, because benchmark.enabled is false."
            yield Problem(_ACCURACY, message, "Remove it, or enable the benchmark.", warning=True)
        return
    deployment = plan.deployment
    if deployment.groups[0].options.engine.chooses_parsers:
        return
    # A parser may be a flag, an engine option or an environment variable.
    settings = json.dumps([deployment.manifest, deployment.config_maps])
    for probe, parser in _PARSERS.items():
        if probe in plan.benchmark.probes and parser not in settings.lower().replace("_", "-"):
            flag = f"--dyn-{parser}" if deployment.dynamo else f"--{parser}"
            message = f"has `{probe}`, which is likely to fail, because the workers have no {flag}."
            yield Advice("benchmark.probes", message, "Add that argument, or remove the probe.")


def examine(benchmark: BenchmarkSpec, context_length: int | None) -> tuple[int | None, list[Problem]]:
    """Returns the number of questions, if it is known offline, and their problems."""
    if not (spec := benchmark.accuracy):
        return None, []
    count, found = _count(spec)
    if context_length and (spec.output_tokens or 0) >= context_length:
        message = f"is {spec.output_tokens:,}, which leaves no room for a question in a context of {context_length:,}."
        found.append(Problem(f"{_ACCURACY}.outputTokens", message, "Lower it."))
    if spec.min and count and count < _FEW_QUESTIONS:
        low, high = wilson_interval(round(spec.min * count), count)
        message = f"is judged on only {count} questions, so a score at that limit could be {low:.0%} to {high:.0%}."
        found.append(Problem(f"{_ACCURACY}.min", message, f"Ask {_FEW_QUESTIONS} or more.", warning=True))
    return count, found


def other_hash(section: str, given: str, file: object, actual: str) -> Problem:
    return Problem(
        f"{section}.sha256", f"is {given}, but {file} has {actual}.", "Use the right file, or correct the hash."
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


def _count(spec: AccuracySpec) -> tuple[int | None, list[Problem]]:
    key = f"{_ACCURACY}.source"
    if not spec.source or spec.source.startswith(HUB):
        if (spec.requests or 0) <= GSM8K_ROWS:
            return spec.requests or GSM8K_ROWS, []
        message = f"is {spec.requests:,}, but GSM8K has {GSM8K_ROWS:,} questions."
        return None, [Problem(f"{_ACCURACY}.requests", message, f"Use {GSM8K_ROWS} or fewer.")]
    if spec.source.startswith(("http://", "https://")):
        message = "is not read offline. Staging checks it before any GPU starts."
        return spec.requests, [Advice(key, message, "To check it now, give a local copy.")]
    if is_url(spec.source) or not Path(spec.source).is_file():
        return None, [Problem(key, f"{shown(spec.source)} is neither a file nor an http(s) URL.", PATH_REMEDY)]
    try:
        count = len(read_questions(spec, Path(spec.source), spec.source))
    except InputError as error:
        return None, [Problem(key, str(error), "")]
    if spec.sha256 and (actual := sha256_of(Path(spec.source))) != spec.sha256.lower():
        return count, [other_hash(_ACCURACY, spec.sha256, spec.source, actual)]
    return count, []
