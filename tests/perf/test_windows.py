"""Time caps and the loaded window, on a server whose slots each stream 50 tok/s."""

import heapq
import itertools
from bisect import bisect
from itertools import accumulate
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynorig_perf.specs import GoodputSpec
from dynorig_perf.streams import Arrivals
from dynorig_perf.verdict import judge
from tests.perf.exports import START_NS, record, result, write_export
from tests.perf.test_reports import shown, squeezed

SLOTS = 8
MIXED = [50, 50, 100, 50, 3000, 50, 200]


def closed_loop(lengths, count, *, cap=1e9, tpot_ms=lambda _: 20):
    free, records = [0] * SLOTS, []
    for number, tokens in zip(range(count), itertools.cycle(lengths)):
        if (start := heapq.heappop(free)) >= cap * 1000:
            break
        tpot = tpot_ms(start / 1000)
        heapq.heappush(free, start + tokens * tpot)
        row = record(tokens=tokens, asked=tokens, ttft=tpot, tpot=tpot, session_num=number)
        times = {"request_start_ns": start, "request_end_ns": start + tokens * tpot}
        row["metadata"] |= {key: START_NS + round(ms * 1e6) for key, ms in times.items()}
        row["metrics"]["request_latency"] = {"value": tokens * tpot}
        row["metrics"]["inter_chunk_latency"] = {"value": [tpot] * (tokens - 1)}
        records.append(row)
    return records


def judged(folder, records, goodput=None, **phase):
    point = judge(write_export(folder, records, seconds=10_000, **phase), gpus=2, goodput=goodput)
    assert point.valid, point.problems
    return point


@pytest.mark.parametrize("cap", [10, 45, 200])
@pytest.mark.parametrize("tpot", [20, 20 / 1.35], ids=["baseline", "35% faster"])
def test_a_capped_rate_is_what_was_streamed_until_the_cap_however_long_the_answers(tmp_path, cap, tpot):
    records = closed_loop(MIXED, 5000, cap=cap, tpot_ms=lambda _: tpot)

    point = judged(tmp_path, records, GoodputSpec(ttft_ms=50), requests=5000, duration=cap)

    assert point.capped
    assert point.output_tokens_per_second == pytest.approx(SLOTS * 1000 / tpot, rel=0.005)
    assert point.output_tokens_per_second_per_gpu * 2 == pytest.approx(point.output_tokens_per_second)
    assert point.goodput_requests_per_second == pytest.approx(point.requests_per_second)
    assert point.e2e_ms_p99 == pytest.approx(3000 * tpot)


def test_the_rate_does_not_drop_when_the_last_request_is_sent_just_before_the_cap(tmp_path):
    point = judged(tmp_path, closed_loop(MIXED, 5000, cap=45), duration=45)

    assert (point.capped, point.output_tokens_per_second) == (True, pytest.approx(400, rel=0.005))


def test_an_export_that_lost_its_long_answers_at_the_cap_has_no_rate(tmp_path):
    records = closed_loop(MIXED, 5000, cap=100)
    ended = [row for row in records if row["metadata"]["request_end_ns"] <= START_NS + 100 * 10**9]

    point = judged(tmp_path, ended, requests=5000, duration=100)

    assert (point.output_tokens_per_second, point.loaded, point.user_tokens_per_second_p50) == (None, None, 50)
    assert "cancelled at the time cap" in point.null_metrics["outputTokensPerSecond"]


def test_a_cap_that_passes_before_the_first_token_is_named(tmp_path):
    point = judge(write_export(tmp_path, [record(ttft=900.0)], requests=50, duration=0.5), gpus=1)

    assert (point.valid, point.output_tokens_per_second) == (False, None)
    assert "No token arrived within the time cap" in point.problems[0]


def test_the_loaded_rate_leaves_out_the_drain_that_the_headline_includes(tmp_path):
    point = judged(tmp_path, closed_loop(MIXED, 420), GoodputSpec(ttft_ms=50))

    assert point.output_tokens_per_second < 385
    assert point.loaded.output_tokens_per_second == pytest.approx(400, rel=0.002)
    assert (point.loaded.user_tokens_per_second_p50, point.loaded.good_percent, point.loaded.steady) == (50, 100, True)
    assert "At concurrency 8: 200.0 tok/s/GPU" in squeezed(" ".join(shown(result(point)).split()))


@pytest.mark.parametrize(
    "records",
    [closed_loop(MIXED, 100), closed_loop([50], 800, tpot_ms=lambda second: 40 - second / 5)],
    ids=["short for its longest answers", "speeding up"],
)
def test_a_window_that_is_short_or_has_a_trend_is_not_steady(tmp_path, records):
    point = judged(tmp_path, records)

    assert not point.loaded.steady
    assert "not steady" in " ".join(shown(result(point)).split())


def test_a_point_that_is_all_ramp_and_drain_has_no_loaded_metrics(tmp_path):
    assert judged(tmp_path, closed_loop([50], 2 * SLOTS)).loaded is None


@given(st.integers(2, 3000), st.integers(0, 99), st.floats(0, 1.1))
def test_the_share_that_had_arrived_is_exact_for_a_short_answer_and_close_for_a_long_one_that_stalls(
    chunks, seed, part
):
    times = list(accumulate(Random(seed).choices([0, 5, 20, 3000], [10, 50, 39, 1], k=chunks)))
    at_ms = part * times[-1]

    error = abs(Arrivals(times).share_by(at_ms) * chunks - bisect(times, at_ms))

    assert error < (0.001 if chunks < 64 else min(16, chunks / 32))
