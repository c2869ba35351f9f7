"""The rules, on points from a small model of a server. `test_planted_causes.py` has recordings from the sandbox."""

import heapq
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dynorig_perf.records import RequestOutcome, RequestRecord
from dynorig_perf.result import Point, RequestCounts
from dynorig_perf.telemetry.diagnosis import diagnose
from dynorig_perf.telemetry.samples import (
    GroupSettings,
    Series,
    ServerSettings,
    SettingNames,
    Signal,
    Source,
    Telemetry,
    TimedSample,
)

START = 1_800_000_000
NAMES = SettingNames(batch="`batch`", step_tokens="`step`", kv_cache="`cache`", workers="`workers`")
quickly = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def closed_loop(concurrency, room, *, waves=8, prefill=0.02, decode=4.0, prompt=100, spread=0.0, gap=0.0, seed=0):
    """A server that runs `room` requests at once, and reads one prompt at a time."""
    chance, requests = random.Random(seed), []
    users, places, reader = [0.0] * concurrency, [0.0] * room, 0.0
    for _ in range(waves * concurrency):
        sent = heapq.heappop(users)
        reader = max(sent, heapq.heappop(places), reader) + prefill
        length = chance.uniform(1 - spread, 1 + spread)
        ended = reader + decode * length
        heapq.heappush(places, ended)
        heapq.heappush(users, ended + gap)
        start_ns, end_ns = (START + sent) * 1e9, (START + ended) * 1e9
        times = {"issued_ns": start_ns, "start_ns": start_ns, "end_ns": end_ns, "ttft_ms": (reader - sent) * 1000}
        requests.append(
            RequestRecord(RequestOutcome.COMPLETE, input_tokens=prompt, output_tokens=100 * length, **times)
        )
    return requests


def steady(role, name="one", engine=None, per_second=(), **values):
    """Gauges that stay level, and counters that grow `per_second`."""
    samples = [
        TimedSample(START + at, values | {counter: rate * at for counter, rate in dict(per_second).items()})
        for at in range(400)
    ]
    return Series(Source(name, role, engine), samples)


def deployed(replicas=1, limit=None, **more):
    group = GroupSettings(role="aggregated", replicas=replicas, max_requests=limit, names=NAMES, **more)
    return ServerSettings(groups=[group])


def diagnosed(concurrency, requests, series=(), server=None, **point):
    counts = RequestCounts(planned=len(requests), complete=len(requests), too_long=0, failed=0, cut_short=0)
    point = Point(**{"concurrency": concurrency, "valid": True, "requests": counts} | point)
    return diagnose(point, requests, Telemetry(list(series)), server or ServerSettings())


def test_a_full_batch_is_named_with_its_figures_and_the_users_key():
    workers = [steady("aggregated", name, "vllm", running=4, waiting=6, kvUsage=0.38) for name in "ab"]

    found = diagnosed(20, closed_loop(20, 8), workers, deployed(2, 4))

    assert (found.cause, found.advice) == ("batchLimit", "Try raising `batch`.")
    assert found.evidence == (
        "Requests waited for a batch slot: the 2 workers ran 4 of 4 with more waiting for 100% of the time, "
        "with the KV cache 38% full."
    )


@pytest.mark.parametrize(
    ("engine", "cache", "cause"),
    [
        ("llamacpp", {}, "batchLimit"),
        ("vllm", {"kvUsage": 0.2}, "batchLimit"),
        ("vllm", {"kvUsage": 0.95}, "kvCache"),
        ("vllm", {"kvUsage": 0.6}, "unknown"),
        ("vllm", {}, "unknown"),
    ],
)
def test_a_server_whose_limit_is_not_stated_is_advised_in_its_engines_flags(engine, cache, cause):
    worker = steady("aggregated", engine=engine, running=2, waiting=6, **cache)

    found = diagnosed(8, closed_loop(8, 2), [worker], ServerSettings(flags={engine: NAMES}))

    assert found.cause == cause
    assert {"batchLimit": "`batch`", "kvCache": "`cache`", "unknown": "None"}[cause] in str(found.advice)


def test_preemptions_name_the_cache():
    worker = steady("aggregated", engine="vllm", running=8, waiting=0, kvUsage=0.8, per_second={"preemptions": 1})

    assert diagnosed(8, closed_loop(8, 8), [worker], deployed(1, 64)).cause == "kvCache"


@pytest.mark.parametrize(("blocks", "cause"), [(100, "kvCache"), (1000, "unknown"), (20, "unknown")])
def test_without_engine_metrics_only_a_plausibly_full_cache_is_named(blocks, cause):
    frontend = steady("frontend", inFlight=30, batchLimit=64, kvBlocks=blocks)

    found = diagnosed(30, closed_loop(30, 10, prompt=2000), [frontend, steady("router", decodeBlocks=285)], deployed())

    assert found.cause == cause


@pytest.mark.parametrize(("limit", "blocks"), [({}, 100), ({"batchLimit": 64}, 130)])
def test_an_estimate_does_not_name_the_cache_if_the_batch_may_be_full_or_another_request_fits(limit, blocks):
    series = [steady("frontend", inFlight=30, kvBlocks=blocks, **limit), steady("router", decodeBlocks=285)]

    assert diagnosed(30, closed_loop(30, 10, prompt=2000), series, deployed()).cause == "unknown"


def test_a_queue_of_long_prompts_that_would_not_fit_the_cache_is_still_prefill():
    frontend = steady("frontend", inFlight=30, batchLimit=64, kvBlocks=100)
    requests = closed_loop(30, 64, prefill=0.5, decode=1, prompt=20_000)

    found = diagnosed(30, requests, [frontend, steady("router", decodeBlocks=285)], deployed())

    assert (found.cause, found.advice) == ("prefill", "Try raising `workers`, or else `step`.")


@pytest.mark.parametrize(("signal", "cause"), [("throttled", "throttled"), ("powerCapped", "spareCapacity")])
def test_a_hot_gpu_is_a_cause_and_one_at_its_power_limit_is_not(signal, cause):
    assert diagnosed(4, closed_loop(4, 64), [steady("gpu", **{signal: 1})], deployed(1, 64)).cause == cause


@pytest.mark.parametrize(("seconds", "cause"), [(0.3, "kvTransfer"), (0.01, "unknown")])
def test_a_transfer_is_the_cause_when_it_takes_most_of_the_ttft(seconds, cause):
    transfers = {"kvTransfers": 1, "kvTransferSeconds": seconds}
    decoder = steady("decode", engine="vllm", running=1, waiting=0, per_second=transfers)

    assert diagnosed(1, closed_loop(1, 1, prefill=0.4), [decoder]).cause == cause


@pytest.mark.parametrize("signal", ["cpuBusiest", "cpuWaiting"])
@pytest.mark.parametrize("valid", [True, False])
def test_a_busy_client_comes_before_any_cause_in_the_server(signal, valid):
    client = steady("client", **{signal: 0.97})

    assert diagnosed(20, closed_loop(20, 8), [client], deployed(2, 4), valid=valid).cause == "client"


def test_gaps_between_requests_blame_the_client_unless_they_are_a_conversations_delays():
    requests = closed_loop(8, 64, gap=4)

    assert diagnosed(8, requests).cause == "client"
    assert diagnosed(8, requests, conversations=8).cause == "unknown"


def test_a_point_that_is_not_valid_names_nothing_in_the_server():
    assert diagnosed(20, closed_loop(20, 8), server=deployed(2, 4), valid=False) is None


def test_more_load_is_not_advised_where_the_slo_is_missed():
    assert diagnosed(4, closed_loop(4, 64), server=deployed(1, 64), slo_met=False).cause == "unknown"


@pytest.mark.parametrize("held", [2, 200])
def test_metrics_of_another_server_or_of_other_traffic_name_nothing(held):
    worker = steady("aggregated", engine="llamacpp", running=1, waiting=held - 1)

    assert diagnosed(20, closed_loop(20, 8), [worker]).cause == "unknown"


@pytest.mark.parametrize("frontend", [[], [steady("frontend", inFlight=8)]])
def test_an_idle_server_is_left_out_unless_it_is_one_of_the_deployed_workers(frontend):
    busy = steady("aggregated", "busy", "vllm", running=2, waiting=6, kvUsage=0.2)
    idle = steady("aggregated", "idle", "vllm", running=0, waiting=0, kvUsage=0)

    alone, beside = (diagnosed(8, closed_loop(8, 2), [*frontend, *each]) for each in ([busy], [busy, idle]))

    assert (beside.cause, beside.evidence) == ("batchLimit", f"{alone.evidence} Left out for having no request: idle.")
    assert diagnosed(8, closed_loop(8, 2), [*frontend, busy, idle], deployed(2, 2)).cause == "imbalance"


def test_a_limit_for_each_rank_is_not_taken_for_the_workers():
    assert diagnosed(20, closed_loop(20, 8), server=deployed(1, 8, has_one_batch=False)).cause == "unknown"
    assert diagnosed(20, closed_loop(20, 16), server=deployed(1, 8)).cause == "unknown"


@quickly
@given(st.integers(1, 4), st.integers(2, 16), st.integers(1, 100), st.floats(0, 0.8), st.integers(0, 99))
def test_the_records_alone_name_the_batch_limit_only_above_it(workers, limit, concurrency, spread, seed):
    slots = workers * limit
    requests = closed_loop(concurrency, slots, spread=spread, seed=seed)

    cause = diagnosed(concurrency, requests, server=deployed(workers, limit)).cause

    if concurrency > slots:
        assert cause == "batchLimit"
    else:
        assert cause in ({"spareCapacity"} if 2 * concurrency <= slots else {"spareCapacity", "unknown"})


@quickly
@given(st.integers(2, 30), st.floats(1.5, 4), st.floats(1.2, 10), st.integers(100, 30_000), st.integers(0, 99))
def test_a_limit_that_no_metric_shows_is_unknown(room, load, slots, prompt, seed):
    concurrency = round(room * load)
    requests = closed_loop(concurrency, room, prompt=prompt, spread=0.5, seed=seed)

    assert diagnosed(concurrency, requests, server=deployed(1, round(room * slots) + 1)).cause == "unknown"


@quickly
@given(st.integers(2, 8), st.integers(4, 30), st.sampled_from([1, 0.9, 0.7, 0.25, 0.1]), st.randoms())
def test_a_worker_is_named_only_if_it_is_far_slower(workers, held, speed, chance):
    rates = [held / 4 * speed, *[held / 4] * (workers - 1)]
    series = [steady("aggregated", f"w{n}", inFlight=held, per_second={"requests": r}) for n, r in enumerate(rates)]
    chance.shuffle(series)

    found = diagnosed(workers * held, closed_loop(workers * held, 999, prefill=0.001), series, deployed(workers, 999))

    assert (found.cause == "imbalance", "w0" in found.evidence) == (speed < 0.5, speed < 0.5)


figures = st.sampled_from([0, 0.5, 1, 3, 1e6, -1])
any_series = st.builds(
    lambda role, name, engine, values: steady(role, name, engine, **values),
    st.sampled_from(["frontend", "aggregated", "prefill", "decode", "router", "gpu", "client"]),
    st.sampled_from("abc"),
    st.sampled_from([None, "vllm", "llamacpp"]),
    st.dictionaries(st.sampled_from([each.value for each in Signal]), figures),
)
any_request = st.builds(
    lambda outcome, sent, seconds, ttft, tokens: RequestRecord(
        outcome,
        issued_ns=(START + sent) * 1e9,
        start_ns=(START + sent) * 1e9,
        end_ns=(START + sent + seconds) * 1e9,
        ttft_ms=ttft,
        input_tokens=tokens,
        output_tokens=tokens,
    ),
    st.sampled_from([RequestOutcome.COMPLETE, RequestOutcome.COMPLETE, RequestOutcome.FAILED]),
    st.integers(0, 20),
    st.integers(0, 20),
    st.sampled_from([None, 0, 10, 1e6]),
    st.sampled_from([0, 1, 10_000]),
)


@settings(quickly, max_examples=200)
@given(st.lists(any_request, min_size=1, max_size=12), st.lists(any_series, max_size=6), st.booleans())
def test_any_records_and_metrics_give_one_answer_whatever_the_records_order(requests, series, is_deployed):
    server = deployed(2, 3) if is_deployed else None

    found = diagnosed(3, requests, series, server)

    assert found == diagnosed(3, requests[::-1], series, server)
    assert found is None or (found.advice is None) == (found.cause == "unknown")
