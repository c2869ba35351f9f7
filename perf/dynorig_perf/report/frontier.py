"""The efficient frontier of TTFT against request rate."""

from collections.abc import Sequence
from typing import TypeVar

from dynorig_perf.result import Metrics

Row = TypeVar("Row", bound=Metrics)


def frontier(rows: Sequence[Row], ttft: str = "ttft_ms_p95") -> list[Row]:
    """The rows that no other beats in one of rate and latency while matching it in the other, slowest rate first."""
    placed = [
        (row.requests_per_second, getattr(row, ttft), row)
        for row in rows
        if row.requests_per_second is not None and getattr(row, ttft) is not None
    ]
    kept: list[tuple[float, float, Row]] = []
    for rate, latency, row in sorted(placed, key=lambda entry: (-entry[0], entry[1])):
        if not kept or latency < kept[-1][1] or (rate, latency) == kept[-1][:2]:
            kept.append((rate, latency, row))
    return [row for _, _, row in reversed(kept)]
