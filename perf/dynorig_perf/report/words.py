"""How metrics, counts and times are written."""

import json
import re
from typing import Any

from dynorig_perf.result import Point, Timeline

LABELS = {
    "output_tokens_per_second_per_gpu": "tok/s/GPU",
    "output_tokens_per_second": "Output tok/s",
    "prefill_tokens_per_second": "Prefill tok/s",
    "requests_per_second": "req/s",
    **{
        f"{name}_p{percent}": label.format(percent)
        for name, label in {
            "user_tokens_per_second": "User tok/s P{}",
            "ttft_ms": "TTFT P{} ms",
            "tpot_ms": "TPOT P{} ms",
            "e2e_ms": "E2E P{} ms",
        }.items()
        for percent in (50, 95, 99)
    },
    "cache_hit_percent": "Cache hit %",
    "usd_per_million_output_tokens": "USD per M tokens",
}
MISSING = "-"

# Control characters, halves of surrogate pairs, and the marks that reverse the direction of what follows.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]+")


def plain(text: str) -> str:
    """One line, with nothing that a terminal would act on."""
    return _UNPRINTABLE.sub(" ", text)


def number(value: float | None) -> str:
    if value is None:
        return MISSING
    size = abs(value)
    return f"{value:,.{0 if size >= 10_000 else 1 if size >= 10 else 2 if size >= 0.1 or not size else 3}f}"


def change(ours: float | None, theirs: float | None) -> str:
    if ours is None or not theirs:
        return MISSING
    return f"{round((ours / theirs - 1) * 100, 1) + 0.0:+,.1f}%"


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
    rest = {"too long": counts.too_long, "failed": counts.failed, "cut short": counts.cut_short}
    done = progress(counts.complete, counts.planned, capped=point.capped)
    return "\n".join([done, *(f"{count:,} {fate}" for fate, count in rest.items() if count)])


def verdict(point: Point) -> str:
    if not point.valid:
        return "NOT VALID"
    return {None: "valid", True: "SLO met", False: "SLO missed"}[point.slo_met]
