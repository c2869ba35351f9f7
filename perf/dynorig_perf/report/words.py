"""How metrics, counts and times are written."""

import json
from collections.abc import Mapping
from typing import Any

from dynorig_perf.result import METRICS, Cause, Diagnosis, Load, MetricsAtLoad, Point, Timeline
from dynorig_perf.text import printable

MISSING = "-"
CAUSES: dict[Cause, str] = {
    "batchLimit": "Batch limit",
    "kvCache": "KV cache",
    "prefill": "Prefill",
    "kvTransfer": "KV transfer",
    "imbalance": "Uneven workers",
    "throttled": "Throttled GPU",
    "client": "The client",
    "spareCapacity": "Spare capacity",
    "unknown": "Unknown",
}


def number(value: float | None, limit: float | None = None) -> str:
    """A value that differs from `limit` gets the digits that show whether it is above or below."""
    if value is None:
        return MISSING
    size = abs(value)
    usual = 0 if size >= 10_000 else 1 if size >= 10 else 2 if size >= 0.1 or not size else 3
    return f"{value:,.{_digits(value, limit, usual)}f}"


def figure(metric: str, value: float | None, limit: float | None = None) -> str:
    """A metric's value, to stand under its label."""
    return dollars(value).removeprefix("$") if value is not None and metric.startswith("usd_") else number(value, limit)


def change(ours: float | None, theirs: float | None, limit_percent: float | None = None) -> str:
    if ours is None or not theirs:
        return MISSING
    percent = round((ours / theirs - 1) * 100, 7)
    digits = _digits(abs(percent), limit_percent or None, 1)
    return f"{round(percent, digits) + 0.0:+,.{digits}f}%"


def _digits(value: float, limit: float | None, digits: int) -> int:
    while limit is not None and value != limit and (round(value, digits) - limit) * (value - limit) <= 0 and digits < 9:
        digits += 1
    return digits


def dollars(value: float | None) -> str:
    return MISSING if value is None else f"${value:,.{2 if value >= 0.1 else 4}f}"


def label(metric: str) -> str:
    return METRICS[metric].label


def unit(metric: str) -> str:
    """A throughput's label as it reads after a number."""
    return label(metric).replace("Output", "output")


def load(value: Load) -> str:
    return str(value) if value.request_rate else str(value.concurrency or MISSING)


def limits(slo: Mapping[str, float]) -> str:
    bounds = {"higher": "at least", "lower": "at most"}
    return ", ".join(f"{label(name)} {bounds[METRICS[name].better]} {limit:,.10g}" for name, limit in slo.items())


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def gpu_time_parts(timeline: Timeline) -> dict[str, float]:
    parts = {
        "worker start": timeline.worker_start_seconds,
        "warm-up": timeline.warmup_seconds,
        "replay": timeline.replay_seconds,
    }
    return {name: seconds for name, seconds in parts.items() if seconds}


def setting(value: Any) -> str:
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False, default=str)


def progress(complete: int, planned: int, *, capped: bool) -> str:
    return f"{complete:,} of {planned:,}" + (", capped" if capped else "")


def requests(point: Point) -> str:
    """How many completed and, a line each, what became of the rest."""
    counts = point.requests
    rest = {
        "too long": counts.too_long,
        "failed": counts.failed - point.hung,
        "hung": point.hung,
        "cut short": counts.cut_short,
    }
    done = progress(counts.complete, counts.planned, capped=point.capped)
    lines = [done, *(f"{count:,} {outcome}" for outcome, count in rest.items() if count)]
    if point.conversations:
        lines.append(f"{point.conversations:,} conversation{'s' * (point.conversations > 1)}")
    if point.achieved_request_rate:
        lines.append(f"sent {number(point.achieved_request_rate)} req/s")
    return "\n".join(lines)


def diagnosis(found: Diagnosis) -> str:
    return printable(f"{found.evidence} {found.advice or ''}".strip())


def verdict(*repeats: Point) -> str:
    """The worst of the repeats' verdicts."""
    return (load_verdict(*repeats) or "valid") if all(point.valid for point in repeats) else "NOT VALID"


def load_verdict(*repeats: MetricsAtLoad) -> str:
    """Empty for a sustained load with no SLO."""
    if any(point.overloaded for point in repeats):
        return "overloaded"
    if any(point.slo_met is False for point in repeats):
        return "SLO missed"
    return "SLO met" if all(point.slo_met for point in repeats) else ""
