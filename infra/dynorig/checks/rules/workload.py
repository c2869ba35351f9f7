"""Checks the workload and the warm-up: every row of a local file, and the lengths of requests against the context."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from dynorig.checks.rules.benchmark import other_hash, workload_problems
from dynorig.config.errors import shown
from dynorig.config.facts import published_workload
from dynorig.config.plan import Plan
from dynorig.config.recipes import PATH_REMEDY, is_url
from dynorig.config.sandbox_layer import HUB
from dynorig_perf.errors import Advice, InputError, Problem
from dynorig_perf.specs import WorkloadSpec
from dynorig_perf.workloads import LONG_TEMPLATE_TOKENS, TEMPLATE_TOKENS, Survey, survey
from dynorig_perf.workloads.sharegpt import DEFAULT_OUTPUT_TOKENS

_KEY = "benchmark.workload"


@dataclass(frozen=True)
class Totals:
    """The size of one point's workload."""

    requests: int
    output_tokens: int
    too_long: int = 0
    scheduled_seconds: float | None = None
    typical_tokens: int | None = None
    """The median of a request's prompt and answer together."""
    longest_tokens: int | None = None
    conversations: int | None = None
    prefill_tokens: int = 0
    """The prompt tokens that no prefix cache can skip. 0 if they are not known offline."""


def examine(plan: Plan) -> tuple[Totals | None, list[Problem]]:
    spec, context = plan.benchmark.workload, plan.deployment.max_request_tokens
    if problems := list(workload_problems(spec)):
        return None, problems
    problems = list(_lengths(spec, context))
    if not spec.source:
        requests, answer = spec.requests or 0, spec.output_tokens or 0
        length = (spec.input_tokens or 0) + answer
        shared = max(0, requests - 1) * (spec.shared_prefix_tokens or 0) * plan.deployment.prefix_caching
        prefill = requests * (spec.input_tokens or 0) - shared
        return Totals(
            requests, requests * answer, typical_tokens=length, longest_tokens=length, prefill_tokens=prefill
        ), problems
    if not is_url(spec.source):
        return _local(plan, Path(spec.source), context, problems), problems
    if not spec.source.startswith(("http://", "https://")):
        remedy = "Use an http:// or https:// address, or the path of a local file."
        return None, [*problems, Problem(f"{_KEY}.source", f"{shown(spec.source)} cannot be fetched.", remedy)]
    if known := published_workload(spec.source, spec.sha256):
        return _published(spec, known, context, problems), problems
    if not spec.source.startswith(HUB):
        message = "is not read offline. Staging checks it before any GPU starts."
        problems.append(Advice(f"{_KEY}.source", message, "To check it now, give a local copy."))
    return _by_ceiling(spec), problems


def warmup_problems(plan: Plan) -> Iterator[Problem]:
    warmup, context = plan.benchmark.warmup, plan.deployment.max_request_tokens
    # The default lengths are shortened to fit.
    chosen = warmup.model_fields_set & {"input_tokens", "output_tokens"}
    if chosen and warmup.requests and (length := warmup.input_tokens + warmup.output_tokens) > context:
        yield Problem(
            "benchmark.warmup.inputTokens",
            f"{warmup.input_tokens:,} in + {warmup.output_tokens:,} out = {length:,} tokens, "
            f"but serving.contextLength is {context:,}.",
            "Shorten the warm-up, or raise the context.",
        )


def _lengths(spec: WorkloadSpec, context: int) -> Iterator[Problem]:
    if spec.kind == "trace":
        return
    prompt, answer = spec.input_tokens or 1, spec.output_tokens or DEFAULT_OUTPUT_TOKENS
    if (spare := context - prompt - answer) < LONG_TEMPLATE_TOKENS:
        yield Problem(
            f"{_KEY}.{'inputTokens' if prompt > answer else 'outputTokens'}",
            f"{prompt:,} in + {answer:,} out = {prompt + answer:,} tokens, and the chat template adds "
            f"{TEMPLATE_TOKENS} to {LONG_TEMPLATE_TOKENS}, but serving.contextLength is {context:,}.",
            f"Shorten the requests, or raise the context, by {LONG_TEMPLATE_TOKENS - spare:,} tokens.",
            warning=spare >= TEMPLATE_TOKENS,
        )


def _cut_short(plan: Plan, found: Survey, context: int) -> Problem:
    percent = 100 * found.overflowing / found.rows
    return Problem(
        "serving.contextLength",
        f"is {context:,}: {found.overflowing:,} of {found.rows:,} rows ({percent:.0f}%) leave no room for their whole "
        "answer, and the engine will cut them short. "
        f"A point is not valid with over {plan.benchmark.max_failed_percent:g}%.",
        f"Raise it to {max(found.lengths) + LONG_TEMPLATE_TOKENS}, or use a workload with shorter requests.",
        warning=percent <= plan.benchmark.max_failed_percent,
    )


@lru_cache(maxsize=4)
def _survey(spec: WorkloadSpec, path: Path, context: int, _version: tuple[int, int]) -> Survey:
    """One command may check a plan several times, and a large file is slow to read."""
    return survey(spec, path, context)


def _local(plan: Plan, path: Path, context: int, problems: list[Problem]) -> Totals | None:
    spec = plan.benchmark.workload
    try:
        if not path.is_file():
            problems.append(Problem(f"{_KEY}.source", f"{path} is not a file.", PATH_REMEDY))
            return None
        found = _survey(spec, path, context, (path.stat().st_mtime_ns, path.stat().st_size))
    except (InputError, OSError) as error:
        problems.append(Problem(f"{_KEY}.source", str(error), ""))
        return None
    if spec.sha256 and spec.sha256 != found.sha256:
        problems.append(other_hash(_KEY, spec.sha256, path, found.sha256))
    rejects = plan.deployment.groups[-1].options.engine.rejects_long_answers
    if too_long := found.too_long + rejects * found.overflowing:
        share = f"{too_long:,} of {found.rows:,} rows ({too_long / found.rows:.0%})"
        problems.append(_too_long(share, context, mostly=too_long * 2 > found.rows))
    # Only a trace forces the length of its answers.
    if found.overflowing and not rejects and spec.kind == "trace":
        problems.append(_cut_short(plan, found, context))
    # Staging reads the file again, and puts these in the result's notes.
    problems += [Advice(f"{_KEY}.source", warning, "") for warning in found.warnings]
    typical, longest = (statistics.median_high(found.lengths), max(found.lengths)) if found.lengths else (None, None)
    prefill = found.input_tokens - found.shared_tokens * plan.deployment.prefix_caching
    return Totals(
        found.rows,
        found.output_tokens,
        too_long,
        found.scheduled_seconds,
        typical,
        longest,
        found.conversations,
        prefill,
    )


def _published(spec: WorkloadSpec, known: dict[str, Any], context: int, problems: list[Problem]) -> Totals | None:
    if spec.sha256 and spec.sha256 != known["sha256"]:
        problems.append(other_hash(_KEY, spec.sha256, "the published file", known["sha256"]))
    if spec.kind != known["kind"]:
        problems.append(Problem(f"{_KEY}.kind", f"is {spec.kind}, but the file is not.", f"Use {known['kind']}."))
        return None
    if "rows" not in known:
        return _by_ceiling(spec)
    rows, measured = known["rows"], known["tooLong"]
    requests = spec.requests or rows
    if requests > rows:
        message = f"is {requests:,}, but the trace has {rows:,} rows."
        problems.append(Problem(f"{_KEY}.requests", message, f"Use {rows} or fewer."))
        return None
    if context <= known["medianInputTokens"]:
        share = f"the median prompt has {known['medianInputTokens']:,} tokens, so half or more of the rows"
        problems.append(_too_long(share, context, mostly=True))
    elif context < measured["contextLength"]:
        problems.append(_too_long(f"at least {measured['rows']} of {rows:,} rows", context, mostly=False))
    too_long = measured["rows"] if (context, requests) == (measured["contextLength"], rows) else 0
    return Totals(
        requests, round(known["outputTokens"] * requests / rows), too_long, typical_tokens=known["medianInputTokens"]
    )


def _by_ceiling(spec: WorkloadSpec) -> Totals | None:
    if spec.kind == "sharegpt" and spec.requests:
        return Totals(spec.requests, spec.requests * (spec.output_tokens or DEFAULT_OUTPUT_TOKENS))
    return None


def _too_long(share: str, context: int, *, mostly: bool) -> Problem:
    remedy = "Raise it, or use a workload with shorter prompts."
    if not mostly:
        remedy = "The result counts them as too long, not as failed."
    message = f"is {context:,}: {share} are too long for it, and will be rejected."
    return Problem("serving.contextLength", message, remedy, warning=not mostly)
