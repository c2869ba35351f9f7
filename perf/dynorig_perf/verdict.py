"""Decides from the per-request records whether a point can be trusted."""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from dynorig_perf import consistency, open_loop
from dynorig_perf.consistency import PromptPlan, check_prompts
from dynorig_perf.export import find_records, read_requests, read_summary
from dynorig_perf.metrics import (
    RATES,
    CompletedRequests,
    Window,
    count_outcomes,
    cut_off_share,
    loaded_metrics,
    rates_within,
)
from dynorig_perf.records import STREAM_ERROR, ExportSummary, RequestOutcome, RequestRecord
from dynorig_perf.repeats import mean, stored_name, throughput
from dynorig_perf.result import METRICS, Metrics, MetricsAtLoad, Point, RequestCounts
from dynorig_perf.specs import GoodputSpec, SloSpec

_MOST_CUT_OFF = 0.05


def judge(
    folder: Path,
    *,
    gpus: int,
    planned: int | None = None,
    forced_length: bool = False,
    max_failed_percent: float = 1,
    problems: Sequence[str] = (),
    goodput: GoodputSpec | None = None,
    scheduled_seconds: float | None = None,
    prompts: PromptPlan | None = None,
    served_model: str | None = None,
) -> Point:
    """Judges an AIPerf export, and returns its point.

    `planned` replaces the summary's count, and `forced_length` applies where there is no summary.
    `problems` are faults that the records cannot show, such as a worker's restart. Any makes the point not valid.
    `scheduled_seconds` is the time from the first to the last first turn of a trace that ran on its timestamps.
    `served_model` is the name under which the server answered before this point.
    Raises InputError for an export that is missing, damaged or not of one run.
    """
    records = find_records(folder)
    summary = read_summary(records)
    asked = summary or ExportSummary(forced_length=forced_length)
    requests = check_prompts(list(read_requests(records, asked)), prompts or PromptPlan())
    consistency.require_one_run(records, requests, summary)
    planned, seconds, answers = (
        planned or asked.planned,
        consistency.span_seconds(requests),
        CompletedRequests(requests),
    )
    rate = asked.request_rate
    if scheduled_seconds and planned:
        rate = float(f"{planned / scheduled_seconds:.3g}")
    is_open_loop = bool(rate or asked.on_timestamps)
    capped = _is_capped(requests, asked, planned)
    # By AIPerf's default, requests in flight at the cap may leave no record. That is normal unless they had hung:
    # waited longer than both three times the slowest complete request and a tenth of the cap.
    patience = max(3 * answers.slowest_seconds, (asked.cap_seconds or 0) / 10) if capped else 0
    hung = consistency.count_hung(requests, patience) if capped or (planned is None and not asked.cancelled) else 0
    counts = count_outcomes(requests, planned, hung)

    # A known fault, such as a lost worker, explains broken streams better than the forced length does.
    may_be_forcing = asked.forced_length and not problems
    found = [*problems, *_request_problems(requests, counts, hung, max_failed_percent, may_be_forcing)]
    in_order = sorted(requests, key=lambda request: request.start_ns)
    models = list(dict.fromkeys(filter(None, [served_model, *(name for each in in_order for name in each.models)])))
    if len(models) > 1:
        found.append(f"The model changed: the server answered as {models[0]!r}, and then as {models[1]!r}.")
    if capped:
        found += _stall_problems(requests, asked, answers, max(patience, 10 / rate if rate else 0))
    else:
        found += _ending_problems(requests, asked, planned)
    if summary is None and planned is None and counts.complete:
        found.append(f"AIPerf's summary is missing, so nothing shows that these {len(requests):,} requests are all.")
    if not found and seconds == 0:
        found.append("The records span no time, so they give no rate.")
    if not found and (problem := consistency.clock_problem(requests, asked)):
        found.append(problem)
    if not found and is_open_loop and (problem := open_loop.schedule_problem(requests, asked, scheduled_seconds)):
        found.append(problem)

    metrics = {} if found else answers.metrics(seconds, gpus)
    metrics |= answers.goodput(goodput, seconds, counts) if goodput and not found else {}
    null_metrics = {} if found else answers.null_metrics(goodput)
    if capped and not found:
        start_ns = in_order[0].start_ns
        until_cap = Window(start_ns, start_ns + min(seconds, asked.cap_seconds or seconds) * 1e9)
        metrics |= rates_within(until_cap, requests, gpus, metrics.get("good_percent"))
        if not metrics["output_tokens_per_second"]:
            found.append(
                f"No token arrived within the time cap of {asked.cap_seconds:g} s. Raise it, or lower the load."
            )
            metrics, null_metrics = {}, {}
        elif (share := cut_off_share(until_cap, requests)) > _MOST_CUT_OFF:
            reason = f"Answers that were cancelled at the time cap left no record, and were {share:.0%} of the load."
            null_metrics |= {stored_name(name): reason for name in RATES if metrics.pop(name, None) is not None}
    overloaded = is_open_loop and open_loop.is_overloaded(requests)
    has_rate = "output_tokens_per_second" in metrics

    conversations = sum(request.opens_session for request in requests)
    return Point.model_validate(
        {
            "concurrency": asked.concurrency,
            "request_rate": rate,
            "achieved_request_rate": open_loop.achieved_rate(requests) if is_open_loop else None,
            "overloaded": overloaded,
            "valid": not found,
            "problems": found,
            "requests": counts,
            "hung": hung,
            "conversations": conversations if conversations < len(requests) else None,
            "capped": capped,
            "served_model": models[-1] if models else None,
            "untimed_answers": answers.untimed,
            "null_metrics": null_metrics,
            "loaded": loaded_metrics(requests, gpus, goodput, overloaded=overloaded) if has_rate else None,
            "answers_in_one_piece": answers.in_one_piece,
            "tokens_per_chunk": answers.tokens_per_chunk,
            "output_tokens": round(answers.output_tokens),
            "duration_seconds": seconds,
            "started_at": datetime.fromtimestamp(min(request.start_ns for request in requests) / 1e9, UTC),
            **metrics,
        }
    )


def meets(point: MetricsAtLoad, slo: SloSpec) -> bool:
    """Whether the point has a throughput, and is within every limit at a load that the server can sustain."""
    return bool(throughput([point])) and not point.overloaded and not missed_limits(point, slo)


def known_limits(slo: SloSpec | None, rows: Sequence[Metrics]) -> SloSpec:
    """The limits on the metrics that these rows have. What nobody published or predicted is no miss."""
    return SloSpec(**{name: limit for name, limit in slo or () if mean(rows, name) is not None})


def missed_limits(metrics: Metrics, slo: SloSpec) -> dict[str, float]:
    """The limits that these metrics miss, by field name. A missing metric misses its limit."""
    limits = ((name, limit, getattr(metrics, name)) for name, limit in slo if limit is not None)
    return {
        name: limit
        for name, limit, value in limits
        if value is None or (value < limit if METRICS[name].better == "higher" else value > limit)
    }


def _is_capped(requests: Sequence[RequestRecord], asked: ExportSummary, planned: int | None) -> bool:
    """No flag says that the cap was reached: the run lasted that long, and had more to send or to stream."""
    if asked.cap_seconds is None or asked.cancelled:
        return False
    if planned is not None and len(requests) >= planned:
        return consistency.span_seconds(requests) > asked.cap_seconds
    return max(asked.seconds, consistency.span_seconds(requests)) >= asked.cap_seconds * 0.98


def _request_problems(
    requests: Sequence[RequestRecord], counts: RequestCounts, hung: int, limit: float, forced: bool
) -> list[str]:
    failed, cut, sent = counts.failed, counts.cut_short, len(requests) + hung
    found = []
    if (failed + cut) * 100 > limit * sent:
        failures = [
            request for request in requests if request.outcome in (RequestOutcome.FAILED, RequestOutcome.CUT_SHORT)
        ]
        messages = {request.error: f" ({request.message})" if request.message else "" for request in failures}
        errors = Counter(request.error for request in failures).most_common(3)
        causes = [f"{count:,} {error}{messages[error]}" for error, count in errors]
        causes += [f"{hung:,} hung until the run ended, and left no record"] if hung else []
        found.append(
            f"Of {sent:,} requests, {failed:,} failed and {cut:,} {'was' if cut == 1 else 'were'} cut short: "
            f"{(failed + cut) * 100 / sent:.3g}%, over the limit of {limit:g}%."
            + (f" Errors: {'; '.join(causes)}." if causes else "")
        )
        if forced and any(request.error == STREAM_ERROR and request.arrivals.chunks for request in failures):
            found.append("If the server cannot go past an answer's end, set benchmark.workload.forceLength to false.")
    if counts.too_long * 2 > sent:
        found.append(
            f"{counts.too_long:,} of {sent:,} requests were too long for the model's context. "
            "Raise the context length, or use a workload that fits."
        )
    if not counts.complete:
        found.append(f"None of the {sent:,} requests completed.")
    return found


def _stall_problems(
    requests: Sequence[RequestRecord], asked: ExportSummary, answers: CompletedRequests, patience: float
) -> list[str]:
    """A server that stops answering before the cap would keep the rate that it had until then."""
    silence = (asked.cap_seconds or 0) - consistency.span_seconds(requests)
    if silence <= patience:
        return []
    return [
        f"The server stalled after {len(requests):,} requests: none ended in the last {silence:,.0f} s "
        f"before the {asked.cap_seconds:,g} s cap, and the slowest had taken {answers.slowest_seconds:,.1f} s."
    ]


def _ending_problems(requests: Sequence[RequestRecord], asked: ExportSummary, planned: int | None) -> list[str]:
    progress = f"{len(requests):,} of {planned:,} requests" if planned else f"{len(requests):,} requests"
    if asked.cancelled:
        return [f"The run was cancelled after {progress}."]
    if planned is not None:
        return [f"The run stopped early, after {progress}."] if len(requests) < planned else []
    if asked.sessions is not None:
        opened = sum(request.opens_session for request in requests)
        stopped = f"The run stopped early, after {opened:,} of {asked.sessions:,} conversations."
        return [stopped] if opened < asked.sessions else []
    if asked.cap_seconds is not None and not asked.on_timestamps:
        return [f"The run stopped early, after {consistency.span_seconds(requests):,.0f} of {asked.cap_seconds:,g} s."]
    return []
