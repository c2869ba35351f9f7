"""Decides from the per-request records whether a point can be trusted, and works out its metrics."""

import math
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path

from dynorig_perf.export import TIMINGS, Outcome, Request, Summary, find_records, read_requests, read_summary
from dynorig_perf.result import Point, RequestCounts, higher_is_better
from dynorig_perf.specs import SloSpec

PERCENTILES = (50, 95, 99)


class Tally:
    """One pass over the requests. It keeps four numbers of each complete one, and only sums of the rest."""

    def __init__(self, requests: Iterable[Request]) -> None:
        self.outcomes: Counter[Outcome] = Counter()
        self.errors: Counter[str] = Counter()
        self.timings = {name: array("d") for name in TIMINGS}
        self.sessions = self.in_one_piece = 0
        self.input_tokens = self.output_tokens = 0.0
        self.cached_tokens: float | None = None
        self.start_ns, self.end_ns = math.inf, -math.inf
        for request in requests:
            self._add(request)
        self.sent = self.outcomes.total()
        self.seconds = max(0, self.end_ns - self.start_ns) / 1e9

    def _add(self, request: Request) -> None:
        self.outcomes[request.outcome] += 1
        self.sessions += request.opens_session
        self.start_ns, self.end_ns = min(self.start_ns, request.start_ns), max(self.end_ns, request.end_ns)
        if request.outcome is Outcome.FAILED:
            self.errors[request.error] += 1
        if request.outcome is not Outcome.COMPLETE:
            return
        self.input_tokens += request.input_tokens
        self.output_tokens += request.output_tokens
        if request.cached_tokens is not None:
            self.cached_tokens = (self.cached_tokens or 0) + request.cached_tokens
        # AIPerf gives these a TPOT of 0 and no user rate. Left in, they would flatter the one and not the other.
        in_one_piece = request.timings.get("tpot_ms") == 0
        self.in_one_piece += in_one_piece
        for name, value in request.timings.items():
            if not (in_one_piece and name == "tpot_ms"):
                self.timings[name].append(value)


def judge(
    folder: Path,
    *,
    gpus: int,
    planned: int | None = None,
    forced_length: bool = False,
    max_failed_percent: float = 1,
    problems: Sequence[str] = (),
) -> Point:
    """Judges an AIPerf export, and returns its point.

    `planned` takes the place of the summary's count, and `forced_length` counts where there is no summary.
    `problems` are faults that the records cannot show, such as a worker's restart:
    any makes the point not valid. Raises InputError for a missing, empty or truncated export.
    """
    records = find_records(folder)
    summary = read_summary(records)
    asked = summary or Summary(forced_length=forced_length)
    tally = Tally(read_requests(records, asked))
    planned = planned or asked.planned
    capped = _is_capped(tally, asked, planned)
    found = [*problems, *_request_problems(tally, max_failed_percent), *_ending_problems(tally, asked, planned, capped)]
    if summary is None and planned is None and tally.outcomes[Outcome.COMPLETE]:
        found.append(f"AIPerf's summary is missing, so nothing shows that these {tally.sent:,} requests are all.")
    if not found and tally.seconds == 0:
        found.append("The records span no time, so they give no rate.")
    return Point.model_validate(
        {
            "concurrency": asked.concurrency,
            "valid": not found,
            "problems": found,
            "requests": RequestCounts(
                planned=max(planned or 0, tally.sent),
                complete=tally.outcomes[Outcome.COMPLETE],
                too_long=tally.outcomes[Outcome.TOO_LONG],
                failed=tally.outcomes[Outcome.FAILED],
                cut_short=tally.outcomes[Outcome.CUT_SHORT],
            ),
            "capped": capped,
            "answers_in_one_piece": tally.in_one_piece,
            "output_tokens": round(tally.output_tokens),
            "duration_seconds": tally.seconds,
            "started_at": datetime.fromtimestamp(tally.start_ns / 1e9, UTC),
            **({} if found else _metrics(tally, gpus)),
        }
    )


def meets(point: Point, slo: SloSpec) -> bool:
    """Whether the point is within every limit that is set. A missing metric misses its limit."""
    for name, bound in slo:
        if bound is None:
            continue
        value = getattr(point, name)
        if value is None or (value < bound if higher_is_better(name) else value > bound):
            return False
    return point.valid


def percentile(ordered: Sequence[float], percent: float) -> float:
    """Linear between the two nearest values, as AIPerf has it."""
    position = (len(ordered) - 1) * percent / 100
    low, high = ordered[math.floor(position)], ordered[math.ceil(position)]
    return low + (high - low) * (position % 1)


def _is_capped(tally: Tally, asked: Summary, planned: int | None) -> bool:
    """No flag says that the cap was reached: the run lasted that long, and had more to send."""
    if asked.cap_seconds is None or asked.cancelled or (planned is not None and tally.sent >= planned):
        return False
    return max(asked.seconds, tally.seconds) >= asked.cap_seconds * 0.98


def _request_problems(tally: Tally, max_failed_percent: float) -> list[str]:
    failed, cut, too_long = (tally.outcomes[kind] for kind in (Outcome.FAILED, Outcome.CUT_SHORT, Outcome.TOO_LONG))
    found = []
    if (failed + cut) * 100 > max_failed_percent * tally.sent:
        causes = ", ".join(f"{count:,} {error}" for error, count in tally.errors.most_common(3))
        found.append(
            f"Of {tally.sent:,} requests, {failed:,} failed and {cut:,} {'was' if cut == 1 else 'were'} cut short: "
            f"{(failed + cut) * 100 / tally.sent:.3g}%, over the limit of {max_failed_percent:g}%."
            + (f" Errors: {causes}." if causes else "")
        )
    if too_long * 2 > tally.sent:
        found.append(
            f"{too_long:,} of {tally.sent:,} requests were too long for the model's context. "
            "Raise the context length, or use a workload that fits."
        )
    if not tally.outcomes[Outcome.COMPLETE]:
        found.append(f"None of the {tally.sent:,} requests completed.")
    return found


def _ending_problems(tally: Tally, asked: Summary, planned: int | None, capped: bool) -> list[str]:
    progress = f"{tally.sent:,} of {planned:,} requests" if planned else f"{tally.sent:,} requests"
    if asked.cancelled:
        return [f"The run was cancelled after {progress}."]
    if capped and asked.cap_seconds:
        # Requests in flight at the cap leave no record, so a server that hangs would keep the rate it had before.
        silence = asked.cap_seconds - tally.seconds
        slowest = max(tally.timings["e2e_ms"], default=0) / 1000
        if silence > max(3 * slowest, asked.cap_seconds / 10):
            return [
                f"The server stalled after {progress}: none ended in the last {silence:,.0f} s "
                f"before the {asked.cap_seconds:,g} s cap, and the slowest had taken {slowest:,.1f} s."
            ]
        return []
    if planned is not None:
        return [f"The run stopped early, after {progress}."] if tally.sent < planned else []
    if asked.sessions is not None:
        stopped = f"The run stopped early, after {tally.sessions:,} of {asked.sessions:,} conversations."
        return [stopped] if tally.sessions < asked.sessions else []
    if asked.cap_seconds is not None:
        return [f"The run stopped early, after {tally.seconds:,.0f} of {asked.cap_seconds:,g} s."]
    return []


def _metrics(tally: Tally, gpus: int) -> dict[str, float]:
    metrics = {
        "output_tokens_per_second": tally.output_tokens / tally.seconds,
        "requests_per_second": tally.outcomes[Outcome.COMPLETE] / tally.seconds,
    }
    if gpus:
        metrics["output_tokens_per_second_per_gpu"] = metrics["output_tokens_per_second"] / gpus
    if tally.input_tokens:
        metrics["prefill_tokens_per_second"] = tally.input_tokens / tally.seconds
        if tally.cached_tokens is not None:
            metrics["cache_hit_percent"] = 100 * tally.cached_tokens / tally.input_tokens
    for name, values in tally.timings.items():
        if ordered := sorted(values):
            metrics |= {f"{name}_p{percent}": percentile(ordered, percent) for percent in PERCENTILES}
    return metrics
