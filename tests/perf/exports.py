"""Makes AIPerf exports and results whose true metrics are known."""

import json
from datetime import datetime, timedelta

from dynorig_perf.quality import Accuracy
from dynorig_perf.result import Point, Provenance, Published, PublishedPoint, RequestCounts, Result

START_NS = 1_770_000_000 * 10**9

RTX_5090 = Published(
    source="a blog post",
    note="Measured with another load generator.",
    points=[
        PublishedPoint(
            concurrency=concurrency, requests_per_second=rate, output_tokens_per_second=tokens, ttft_ms_p95=ttft
        )
        for concurrency, rate, tokens, ttft in [
            (1, 0.80, 205.3, 43),
            (4, 2.68, 687.2, 76.2),
            (8, 4.78, 1224.2, 132),
            (16, 7.84, 2007.4, 444.8),
            (16, 7.76, 1985.4, 451.3),
            (16, 8.05, 2060.5, 440.7),
        ]
    ],
)


def record(second=0, *, tokens=100, asked=100, usage=True, ttft=10.0, tpot=10.0, cached=None, error=None, **metadata):
    """A request that takes one second. With `tokens=None` its stream broke before the usage block."""
    metrics = {"time_to_first_token": ttft, "request_latency": 1000.0, "usage_prompt_cache_read_tokens": cached}
    if tokens is not None:
        metrics |= {
            "input_sequence_length": 1000,
            "output_sequence_length": tokens,
            "usage_completion_tokens": tokens if usage else None,
            "osl_mismatch_diff_pct": (tokens - asked) / asked * 100,
            "inter_token_latency": tpot,
            "output_token_throughput_per_user": 1000 / tpot if tpot else None,
        }
    times = {"request_start_ns": START_NS + second * 10**9, "request_end_ns": START_NS + (second + 1) * 10**9}
    if error:
        return {"metadata": times | metadata, "metrics": {}, "error": error}
    values = {name: {"value": value} for name, value in metrics.items() if value is not None}
    return {"metadata": times | metadata, "metrics": values}


def in_a_row(count, **options):
    return [record(second, **options) for second in range(count)]


def write_export(folder, records, *, forced=True, server_counts=True, seconds=None, cancelled=False, **phase):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "profile_export.jsonl").write_text("".join(json.dumps(row) + "\n" for row in records))
    measured = [row for row in records if row["metadata"].get("benchmark_phase") != "warmup"]
    errors = sum("error" in row for row in measured)
    start = datetime(2026, 3, 1)
    summary = {
        "request_count": {"avg": float(len(measured) - errors)},
        "error_request_count": {"avg": float(errors)},
        "was_cancelled": cancelled,
        "start_time": start.isoformat(),
        "end_time": (start + timedelta(seconds=seconds or len(measured))).isoformat(),
        "input_config": {
            "endpoint": {"use_server_token_count": server_counts, "extra": {"ignore_eos": True} if forced else {}},
            "phases": [
                {"name": "warmup", "exclude_from_results": True, "requests": 4, "concurrency": 1},
                {"name": "profiling", "concurrency": 8, "requests": len(measured)} | phase,
            ],
        },
    }
    (folder / "profile_export_aiperf.json").write_text(json.dumps(summary, indent=2))
    return folder


def counts(planned=48, complete=48, too_long=0, failed=0, cut_short=0):
    return RequestCounts(planned=planned, complete=complete, too_long=too_long, failed=failed, cut_short=cut_short)


def point(concurrency=8, rate=1000.0, **fields):
    metrics = {
        "output_tokens_per_second": rate,
        "output_tokens_per_second_per_gpu": rate,
        "requests_per_second": rate / 256,
        "user_tokens_per_second_p50": 55.5,
        "ttft_ms_p50": 120.0,
        "ttft_ms_p95": 300.0,
    }
    return Point(**{"concurrency": concurrency, "valid": True, "requests": counts()} | metrics | fields)


def broken_point(concurrency=8):
    return Point(
        concurrency=concurrency, valid=False, problems=["A worker restarted."], requests=counts(48, 46, cut_short=2)
    )


def result(*points, **fields):
    points = list(points) or [point()]
    usual = {"stack": "b200", "run_id": "r1", "simulated": False, "provenance": Provenance(gpus=1)}
    return Result(**usual | {"valid": all(each.valid for each in points), "points": points} | fields)


def accuracy(correct, total=200, **fields):
    score = correct / total
    return Accuracy(
        task="gsm8k", score=score, low=score - 0.1, high=score + 0.1, correct=correct, total=total, **fields
    )
