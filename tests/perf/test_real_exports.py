"""The verdict on exports that AIPerf wrote. The `record_*` scripts say how those in `fixtures` were made."""

import json

import pytest

from dynorig_perf.records import TIMINGS
from dynorig_perf.verdict import judge
from tests.perf.exports import counts
from tests.perf.record_sandbox_exports import FIXTURES

SANDBOX = FIXTURES / "sandbox"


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
