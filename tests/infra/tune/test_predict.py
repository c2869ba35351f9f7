"""Predictions, on Dynamo's real replay."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from dynorig.checks.roofline import Roofline
from dynorig.config.facts import bundled_model, gpu_rates
from dynorig.config.load import load_plan
from dynorig.tune.predict import Entry, Shortlist, predict, predict_or_explain, ranked
from dynorig.tune.replay_inputs import replay_arguments, trace_of, unseen
from dynorig.tune.trials import Prediction
from dynorig.tune.variants import Variant
from dynorig_components.kv_cache import kv_size
from dynorig_perf.specs import WorkloadSpec

ROOT = Path(__file__).parents[3]
FIXED = "benchmark.workload={kind: fixed, requests: 64, inputTokens: 1000, outputTokens: 100}"
PREFILL = ["serving.workers=5", "serving.prefill={workers: 3}"]


def plan_of(stack, *sets, sandbox=False):
    return load_plan(stack, sets=sets, sandbox=sandbox, cwd=ROOT)


def predicted(*plans):
    return predict(plans, lambda _: None)


def roofline(repository, **more):
    model = bundled_model(repository)
    rates = {"memory_gb_per_second": 8000, "teraflops": gpu_rates("NVIDIA-B200")["teraflops"]}
    return Roofline(
        model=model, weight_bytes=model.weight_bytes(), kv=kv_size(model, "fp8", 1), gpus=1, **rates, **more
    )


def test_a_decode_step_reads_the_weights_and_each_requests_cache():
    read = 32.7e9 + 24 * (64_000 * 40_960 + 400 * 2**20)

    assert roofline("nvidia/Gemma-4-31B-IT-NVFP4").decode_ms(24, 64_000) == pytest.approx(1000 * read / 5.6e12 + 1)


def test_a_long_prefill_is_limited_by_compute():
    flops = 2 * 31.3e9 + 4 * 32 * (10 * 512 * 50_000 + 50 * 256 * 1024)

    milliseconds = roofline("nvidia/Gemma-4-31B-IT-NVFP4").prefill_ms(10_000, 50_000)

    assert milliseconds == pytest.approx(1000 * 10_000 * flops / 2.25e15 + 1)


def test_one_request_reads_only_its_own_experts():
    experts = roofline("nvidia/Gemma-4-26B-A4B-NVFP4")

    assert experts.decode_ms(1, 1) == pytest.approx(1000 * 18.8e9 * 4 / 26 / 5.6e12 + 1, rel=1e-3)
    assert experts.decode_ms(64, 1) == pytest.approx(1000 * 18.8e9 / 5.6e12 + 1, rel=1e-2)


@pytest.mark.parametrize(("product", "rate"), [("NVIDIA-L4", 300), ("NVIDIA-L40S", 864), ("NVIDIA-H100-PCIe", None)])
def test_a_gpu_never_gets_the_rates_of_one_with_a_similar_name(product, rate):
    assert (gpu_rates(product) or {}).get("memoryGbPerSecond") == rate


def test_a_later_turn_is_replayed_with_its_history_and_shares_its_blocks(tmp_path):
    rows = [{"session_id": "a", "input_length": 1000, "output_length": 100}] * 2
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, [*rows, {"input_length": 600, "output_length": 1}])))

    first, second, other = trace_of(WorkloadSpec(kind="trace", source=str(tmp_path / "t.jsonl"))).rows

    assert (second["input_length"], len(second["hash_ids"])) == (2100, 5)
    assert second["hash_ids"][0] == first["hash_ids"][0]
    assert not set(other["hash_ids"]) & set(second["hash_ids"])


@pytest.mark.slow
def test_one_request_at_a_time_runs_at_the_speed_of_the_timing_table():
    sets = [FIXED, "benchmark.concurrency=1", "serving.engineConfig.speculative_config=null"]

    (point,) = predicted(plan_of("b200", *sets))

    assert point.tpot_ms_p50 == pytest.approx(roofline("nvidia/Gemma-4-31B-IT-NVFP4").decode_ms(1, 1050), rel=0.03)
    assert not point.generated_trace


@pytest.mark.slow
def test_kv_events_hit_the_cache_more_often_than_round_robin():
    events, turns = predicted(
        *(
            plan_of("b200", "benchmark.concurrency=16", setting, sandbox=True)
            for setting in ("serving.kvEvents=true", "serving.router=round-robin")
        )
    )

    assert events.cache_hit_percent > turns.cache_hit_percent + 5
    assert events.output_tokens_per_second_per_gpu > turns.output_tokens_per_second_per_gpu


@pytest.mark.slow
def test_the_best_load_is_the_best_within_the_slo():
    sweep = [FIXED, "benchmark.concurrency=[1, 8, 64]"]

    free, limited, missed = predicted(
        plan_of("b200", *sweep),
        plan_of("b200", *sweep, "benchmark.slo.ttftMsP95=100"),
        plan_of("b200", *sweep, "benchmark.slo.ttftMsP95=1"),
    )

    assert [(each.concurrency, each.slo_met) for each in (free, limited, missed)] == [(64, None), (8, True), (1, False)]


@pytest.mark.slow
def test_a_rate_that_the_workers_cannot_sustain_is_never_the_best_and_meets_no_slo():
    long = "benchmark.workload={kind: fixed, requests: 300, inputTokens: 30000, outputTokens: 20}"

    swept, flooded = predicted(
        plan_of("b200", long, "benchmark.requestRate=[1, 60]"),
        plan_of("b200", long, "benchmark.requestRate=60", "benchmark.slo.userTokensPerSecondP50=0.001"),
    )

    assert (swept.request_rate, swept.overloaded) == (1, False)
    assert (flooded.overloaded, flooded.slo_met) == (True, False)


@pytest.mark.slow
def test_an_open_loop_and_prefill_workers_are_replayed():
    sets = [FIXED, "benchmark.requestRate=4", *PREFILL]

    (point,) = predicted(plan_of("b200", *sets))

    assert point.request_rate == 4
    assert point.requests_per_second == pytest.approx(4, rel=0.25)
    assert point.output_tokens_per_second_per_gpu == pytest.approx(point.output_tokens_per_second / 8)


@pytest.mark.parametrize(
    ("stack", "sets", "reason"),
    [
        ("rtx5090", [], "peak rates of its GPU"),
        ("dgx-spark", [], "lengths of a chat's answers"),
        ("b200", [FIXED, "serving.model=some/model"], "shape of some/model"),
        ("b200", ["benchmark.workload.source=https://example.com/t.jsonl"], "not read offline"),
        ("b200", [FIXED, *PREFILL, "serving.transport=tcp"], "transport is tcp"),
        ("b200", [FIXED, *PREFILL, "cluster.kind=existing"], "transport is unknown"),
        ("b200", [FIXED, *PREFILL, "hardware.efaGbps=null"], "Set hardware.efaGbps"),
    ],
)
def test_what_is_not_modelled_gets_a_reason_and_no_number(stack, sets, reason):
    (outcome,) = predict_or_explain([plan_of(stack, *sets)], lambda _: None)

    assert reason in outcome


@pytest.mark.parametrize(
    ("sets", "gb_per_second"),
    [([], 50), (["hardware.instanceType=p6-b300.48xlarge"], 100), (["hardware.efaGbps=400"], 6.25)],
)
def test_the_kv_cache_moves_at_the_workers_share_of_the_nodes_efas(sets, gb_per_second):
    plan = plan_of("b200", FIXED, *PREFILL, *sets)

    arguments = replay_arguments(plan, trace_of(plan.benchmark.workload), 0)

    assert arguments["prefill_engine_args"]["kv_transfer_bandwidth"] == gb_per_second


def test_speculation_and_the_host_cache_are_unseen():
    blind = ["serving.engineConfig.speculative_config", "serving.engineConfig.kv_cache_config.host_cache_size"]
    seen = ["serving.kvEvents", "serving.prefill.workers", "serving.engineConfig.max-num-seqs", "benchmark.concurrency"]

    assert unseen([*seen, *blind]) == blind


def entry(throughput, *sets, **more):
    point = Prediction(concurrency=192, output_tokens_per_second_per_gpu=throughput, **more)
    return Entry(Variant({}, plan_of("b200", *sets)), point)


def test_a_difference_under_five_percent_is_a_tie_and_a_missed_slo_comes_last():
    entries = [entry(960), entry(2000, slo_met=False), entry(940), entry(1000)]

    assert [(each.rank, each.throughput) for each in ranked(entries)] == [(1, 1000), (1, 960), (3, 940), (4, 2000)]


def test_an_overloaded_variant_has_no_rank():
    entries = ranked([entry(3000, "serving.kvEvents=true", overloaded=True), entry(900)])

    assert [(each.rank, each.throughput) for each in entries] == [(1, 900), (None, 3000)]
    assert Shortlist(entries, [], []).as_table().rows[-1].cells[-1] == "overloaded"


def test_only_the_published_settings_are_compared_with_the_published_row():
    shortlist = Shortlist(ranked([entry(1096.75 * 1.1), entry(900, "serving.kvEvents=true")]), [], [])

    own, other = shortlist.as_json()["predictions"]

    assert own["errorPercent"] == {"outputTokensPerSecondPerGpu": pytest.approx(10)}
    assert (other["published"], other["errorPercent"]) == (None, {})
    assert shortlist.as_table().heading == "Ranking (predicted)"
    assert [row.cells[3] for row in shortlist.as_table().rows] == ["1,206.4", "1,096.8", "+10.0%", "900.0"]


@pytest.mark.slow
def test_the_command_ranks_variants_and_names_what_it_cannot_see():
    draft = "serving.engineConfig.speculative_config.max_draft_len"
    vary = ["--vary", "serving.engineConfig.max_batch_size=[1,24]", "--vary", f"{draft}=[1,3]"]
    load = ["--set", "benchmark.concurrency=64"]
    command = [Path(sys.executable).with_name("dynorig"), "predict", "b200", "--set", FIXED, *load, *vary, "--json"]

    found = json.loads(subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout)

    ranks = [(each["rank"], each["overrides"]["serving.engineConfig.max_batch_size"]) for each in found["predictions"]]
    assert ranks == [(1, 24), (1, 24), (3, 1), (3, 1)]
    assert found["unseen"] == [draft]
