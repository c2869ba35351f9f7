"""Open-loop points and goodput, on queues whose behaviour is known."""

import heapq
import random

import pytest

from dynorig_perf.open_loop import is_overloaded
from dynorig_perf.records import RequestOutcome, RequestRecord
from dynorig_perf.repeats import summarize
from dynorig_perf.result import Load
from dynorig_perf.specs import GoodputSpec, SloSpec
from dynorig_perf.verdict import judge, meets
from tests.perf.exports import START_NS, counts, in_a_row, point, record, write_export

SLOTS = 8
"""Each request holds one for a second, so the server's capacity is 8 req/s."""


def served(arrivals, *, late_seconds=0):
    free, records = [0.0] * SLOTS, []
    for number, arrival in enumerate(arrivals):
        begin = max(arrival, heapq.heappop(free))
        heapq.heappush(free, begin + 1)
        times = {"credit_issued_ns": arrival - late_seconds, "request_start_ns": arrival, "request_end_ns": begin + 1}
        row = record(ttft=(begin - arrival) * 1000 + 10, session_num=number)
        row["metadata"] |= {key: START_NS + round(seconds * 1e9) for key, seconds in times.items()}
        row["metrics"]["request_latency"]["value"] = (begin + 1 - arrival) * 1000
        records.append(row)
    return records


def poisson(rate, count, seed=0):
    chance, now = random.Random(seed), 0
    return [now := now + chance.expovariate(rate) for _ in range(count)]


def at_rate(folder, rate, records, **options):
    return judge(write_export(folder, records, concurrency=None, rate=rate, seconds=10_000), gpus=1, **options)


def test_a_rate_point_records_the_offered_and_the_achieved_rate(tmp_path):
    judged = at_rate(tmp_path, 4, served([step / 3.8 for step in range(39)]))

    assert (judged.valid, judged.load, judged.overloaded) == (True, Load(None, 4), False)
    assert judged.achieved_request_rate == pytest.approx(3.8)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("rate", "overloaded"), [(2, False), (6.5, False), (10, True), (30, True)])
def test_only_a_rate_beyond_the_capacity_is_overloaded_and_chance_never_looks_late(tmp_path, rate, overloaded, seed):
    judged = at_rate(tmp_path, rate, served(poisson(rate, 200, seed)))

    assert (judged.valid, judged.overloaded) == (True, overloaded)
    assert meets(judged, SloSpec(ttft_ms_p50=1e6)) != overloaded


def batched(arrivals, lengths, *, full_speed_up_to):
    """A continuous batch at 200 tok/s for each request. It queues nothing, and shares its rate when it is full."""
    now, waiting, left, done = 0, list(enumerate(arrivals))[::-1], {}, []
    while waiting or left:
        speed = 200 * min(1, full_speed_up_to / max(1, len(left)))
        next_end = now + min(left.values(), default=1e12) / speed
        until = min(next_end, waiting[-1][1]) if waiting else next_end
        left, now = {number: tokens - (until - now) * speed for number, tokens in left.items()}, until
        for number in [number for number, tokens in left.items() if tokens < 1e-6]:
            del left[number]
            times = {"start_ns": arrivals[number] * 1e9, "ttft_ms": 5, "e2e_ms": (now - arrivals[number]) * 1000}
            done.append(RequestRecord(RequestOutcome.COMPLETE, output_tokens=lengths[number], **times))
        if until < next_end:
            number, _ = waiting.pop()
            left[number] = lengths[number]
    return done


@pytest.mark.parametrize("lengths", [[64], [8, 24, 160]], ids=["equal", "mixed"])
@pytest.mark.parametrize(("rate", "overloaded"), [(5, False), (10, False), (17, True), (40, True), (200, True)])
def test_a_batch_that_slows_every_request_is_overloaded_beyond_its_12_a_second(rate, overloaded, lengths):
    points = [batched(poisson(rate, 300, seed), lengths * 300, full_speed_up_to=4) for seed in range(10)]

    assert [is_overloaded(requests) for requests in points] == [overloaded] * 10


def test_a_server_that_is_still_filling_up_at_full_speed_is_not_overloaded():
    assert not is_overloaded(batched(poisson(10, 200), [1400] * 200, full_speed_up_to=1000))


@pytest.mark.parametrize(
    ("records", "said"),
    [
        (served(poisson(2, 200)), "req/s of the 4 offered"),
        (served(poisson(4, 200), late_seconds=1.5), "200 of 200 requests left over 1 s late"),
    ],
)
def test_a_point_whose_client_fell_behind_is_not_valid(tmp_path, records, said):
    judged = at_rate(tmp_path, 4, records)

    assert (judged.valid, judged.output_tokens_per_second) == (False, None)
    assert "The client fell behind its schedule" in judged.problems[0]
    assert said in judged.problems[0]


@pytest.mark.parametrize(("scheduled", "valid"), [(99, True), (90, False)])
def test_a_trace_must_be_sent_within_its_scheduled_span(tmp_path, scheduled, valid):
    folder = write_export(tmp_path, in_a_row(100), concurrency=None, type="fixed_schedule")

    judged = judge(folder, gpus=1, scheduled_seconds=scheduled)

    assert (judged.valid, judged.request_rate) == (valid, round(100 / scheduled, 2))


def test_turns_are_requests_and_think_time_is_neither_lateness_nor_a_clock_jump(tmp_path):
    records = [record(60 * turn + session, turn_index=turn) for turn in range(3) for session in range(4)]

    for judged in (at_rate(tmp_path, 1, records), judge(write_export(tmp_path, records, seconds=200), gpus=1)):
        assert (judged.valid, judged.conversations, judged.requests) == (True, 4, counts(12, 12))


def test_goodput_counts_each_request_against_its_own_limits_and_failures_against_the_share(tmp_path):
    odd = [
        {"ttft": 101.0},
        {"tpot": 26.0},
        {"error": {"type": "ClientOSError"}},
        {"tokens": None},
        {"error": {"code": 400, "message": "context_length_exceeded"}},
    ]
    records = [record(second, **options) for second, options in enumerate([*odd, *[{"ttft": 100.0}] * 12])]
    folder = write_export(tmp_path, records)

    judged = judge(folder, gpus=1, max_failed_percent=20, goodput=GoodputSpec(ttft_ms=100, tpot_ms=25))

    assert (judged.goodput_requests_per_second, judged.good_percent) == (12 / 17, 75)
    assert (meets(judged, SloSpec(good_percent=75)), meets(judged, SloSpec(good_percent=76))) == (True, False)
    assert judge(folder, gpus=1, max_failed_percent=20).good_percent is None


def test_repeats_are_grouped_by_rate():
    points = [point(None, tokens, request_rate=rate) for rate, tokens in [(4, 90), (0.5, 10), (4, 110), (0.5, 12)]]

    means = [(each.request_rate, each.figures["outputTokensPerSecond"].mean) for each in summarize(points)]

    assert means == [(0.5, 11), (4, 100)]
