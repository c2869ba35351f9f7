"""The verdict on exports that AIPerf wrote. The `record_*` scripts say how those in `fixtures` were made."""

import json

import pytest

from dynorig_perf.records import TIMINGS
from dynorig_perf.verdict import judge
from tests.perf.exports import counts
from tests.perf.record_sandbox_exports import FIXTURES

SANDBOX, TIMED = FIXTURES / "sandbox", FIXTURES / "timed"
RELEASES = ["0.5.0", "0.11.0", "0.13.0"]


def assert_verdict(folder, requests, tokens, rates):
    """`rates` are output tok/s, user tok/s P50 and TTFT P50, or None for a point that is not valid."""
    judged = judge(folder, gpus=2)

    assert (judged.requests, judged.output_tokens) == (requests, tokens)
    assert (judged.valid, judged.capped) == (rates is not None, folder.name == "time-capped"), judged.problems
    metrics = (judged.output_tokens_per_second, judged.user_tokens_per_second_p50, judged.ttft_ms_p50)
    assert metrics == (pytest.approx(rates, abs=0.006) if rates else (None, None, None))


@pytest.mark.parametrize(
    ("case", "requests", "tokens", "rates"),
    [
        ("clean", counts(24, 24), 996, (159.24, 47.45, 130.16)),
        ("over-context", counts(24, 22, too_long=2), 914, (150.32, 47.21, 128.30)),
        ("worker-killed", counts(24, 22, cut_short=2), 918, None),
        ("frontend-killed", counts(24, 8, failed=16), 268, None),
        ("all-failed", counts(24, 0, failed=24), 0, None),
        ("fixed", counts(16, 16), 512, (166.06, 49.16, 106.70)),
        ("time-capped", counts(200, 24), 768, (156.83, 47.10, 121.97)),
    ],
)
def test_the_sandboxs_exports_get_their_true_counts_and_rates(case, requests, tokens, rates):
    assert_verdict(SANDBOX / case, requests, tokens, rates)


@pytest.mark.parametrize(
    ("case", "requests", "tokens", "rates"),
    [
        ("clean", counts(), 4796, (887.25, 134.85, 56.43)),
        ("over-context", counts(48, 44, too_long=4), 4394, (846.42, 133.20, 63.87)),
        ("worker-killed", counts(48, 46, cut_short=2), 4542, None),
        ("frontend-killed", counts(48, 16, failed=32), 1378, None),
        ("all-failed", counts(48, 0, failed=48), 0, None),
        ("fixed-1024-256", counts(24, 24), 6144, (632.41, 167.12, 61.20)),
        ("time-capped", counts(60, 20), 5120, (652.87, 171.43, 38.60)),
    ],
)
def test_the_reference_exports_get_their_true_counts_and_rates(reference, case, requests, tokens, rates):
    assert_verdict(reference("data/aiperf") / case, requests, tokens, rates)


def test_percentiles_and_cache_hits_agree_with_aiperf_on_a_clean_run():
    theirs = json.loads((SANDBOX / "clean/profile_export_aiperf.json").read_text())

    judged = judge(SANDBOX / "clean", gpus=1)

    assert judged.cache_hit_percent == pytest.approx(theirs["overall_usage_prompt_cache_read_pct"]["avg"])
    for name, key in TIMINGS.items():
        for rank in ("p50", "p95", "p99"):
            assert getattr(judged, f"{name}_{rank}") == pytest.approx(theirs[key][rank])


@pytest.mark.parametrize("release", RELEASES)
def test_each_release_of_aiperf_measures_the_servers_known_speed(release):
    judged = judge(TIMED / f"{release}-closed-loop", gpus=1)

    assert (judged.valid, judged.concurrency, judged.requests) == (True, 4, counts(12, 11, too_long=1)), judged.problems
    assert (judged.user_tokens_per_second_p50, judged.tpot_ms_p50) == pytest.approx((50, 20), rel=0.02)
    # Eleven requests of 0.88 s, four at a time, take three rounds. The client needs a little time between them.
    assert 0.9 < judged.output_tokens_per_second / (440 / (3 * 0.88)) < 1


@pytest.mark.parametrize("release", RELEASES)
def test_each_release_of_aiperf_shows_a_rate_and_a_short_answer(release):
    judged = judge(TIMED / f"{release}-open-loop", gpus=1, max_failed_percent=5)

    assert (judged.valid, judged.request_rate, judged.overloaded) == (True, 8, False), judged.problems
    assert (judged.concurrency, judged.requests) == (None, counts(20, 19, cut_short=1))


def test_a_rate_beyond_the_servers_slots_is_overloaded():
    judged = judge(TIMED / "0.11.0-overloaded", gpus=1)

    assert (judged.valid, judged.overloaded) == (True, True)


@pytest.mark.parametrize("source", ["ours", "reference"])
def test_twenty_tokens_to_a_chunk_do_not_inflate_the_user_rate(reference, source):
    judged = judge(TIMED / "0.11.0-chunked" if source == "ours" else reference("data/cases/chunked-stream"), gpus=1)

    assert (judged.user_tokens_per_second_p50, judged.tpot_ms_p50) == pytest.approx((50, 20), rel=0.02)
    assert judged.tokens_per_chunk == 20


@pytest.mark.parametrize(("source", "hung"), [("ours", 2), ("reference", 5)])
def test_requests_that_hung_until_the_cap_count_as_failed(reference, source, hung):
    folder = TIMED / "0.11.0-hung" if source == "ours" else reference("data/cases/frozen-worker")

    judged = judge(folder, gpus=2, max_failed_percent=2)

    assert (judged.valid, judged.hung) == (False, hung)
    assert f"{hung} hung" in judged.problems[0]


def test_sglangs_rejections_count_as_too_long(reference):
    assert judge(reference("data/cases/sglang-too-long"), gpus=1).requests == counts(12, 10, too_long=2)
