"""The KV cache, the context, prefill workers and a swapped model, as `dynorig check` reports them."""

import json

import pytest

from dynorig.checks.rules.model import download_limits

MIB = 2**20
OWN_MODEL = "serving.model=acme/model"


def kv_cache(project, stack, *sets):
    return json.loads(project.review(stack, *sets).as_json())["kvCache"]


@pytest.mark.parametrize(
    ("stack", "sets", "per_token", "per_sequence"),
    [
        ("b200", [], 40_960, 400 * MIB),
        ("h200", [], 81_920, 800 * MIB),
        # The full-attention layers have 4 KV heads, so 8 GPUs hold each twice.
        ("h200", ["serving.workers=1", "serving.gpusPerWorker=8"], 163_840, 800 * MIB),
        ("rtx5090", [], 10_240, 100 * MIB),
        ("cpu", [], 23_040, 0),
    ],
)
def test_the_kv_cache_is_summed_layer_by_layer(project, stack, sets, per_token, per_sequence):
    found = kv_cache(project, stack, *sets)

    assert (found["bytesPerToken"], found["bytesPerSequence"]) == (per_token, per_sequence)


def test_check_says_how_many_typical_and_longest_requests_fit(project):
    pool = 0.93 * (177 * 2**30 - 33.64e9)
    (worker,) = kv_cache(project, "b200")["workers"]

    assert worker["typicalRequests"] == pool // (64_000 * 40_960 + 400 * MIB) == 47
    assert worker["longestRequests"] == pool // (262_144 * 40_960 + 400 * MIB) == 13
    assert "47 requests of 64,000 tokens" in project.review("b200").as_text()


def test_only_a_cache_that_cannot_hold_one_request_is_rejected(project):
    def found(gpu_memory_gi):
        problems = project.review("b200", f"hardware.gpuMemoryGi={gpu_memory_gi}").findings.problems
        return [problem.warning for problem in problems if "KV cache" in problem.message]

    # The weights take 31.3 GiB, and the longest request needs 10.4 GiB in 93% of the rest.
    assert (found(42), found(43), found(45)) == ([False], [True], [])


def test_an_unknown_kind_of_layer_is_not_sized(project):
    facts = "models=[{repository: acme/model, weightsGb: 10, layers: [{count: 2, kind: unknown}, {count: 2}]}]"

    assert kv_cache(project, "rtx5090", OWN_MODEL, facts) == {
        "bytesPerToken": None,
        "bytesPerSequence": None,
        "workers": [],
    }
    assert "KV cache   unknown" in project.review("rtx5090", OWN_MODEL, facts).as_text()


def test_a_context_beyond_the_models_is_rejected_unless_rope_is_scaled(project):
    assert "supports 262,144" in project.errors("b200", "serving.contextLength=1048576")["serving.contextLength"]
    longer = ["serving.contextLength=300000", 'serving.env={VLLM_ALLOW_LONG_MAX_MODEL_LEN: "1"}']
    assert "RoPE" in project.warnings("rtx5090", *longer)["serving.contextLength"]


def test_a_large_model_is_rejected_once_its_size_is_known_and_until_then_by_the_download(project):
    limits = download_limits(project.plan("rtx5090", OWN_MODEL))

    assert (limits.weight_bytes, limits.context_length) == (int((31.8 * 0.88 - 2) * 2**30), 9216)
    assert "serving.model" in project.errors("rtx5090", OWN_MODEL, "models=[{repository: acme/model, weightsGb: 812}]")
    assert download_limits(project.plan("rtx5090")).weight_bytes is None
    assert (
        download_limits(project.plan("rtx5090", OWN_MODEL, "serving.engineConfig.quantization=fp8")).weight_bytes
        is None
    )


@pytest.mark.parametrize(
    ("width", "gpus", "expert_parallel", "remedy"),
    [
        ("expertWidth", 4, False, None),
        ("expertWidth", 8, False, "Use one of 1, 2, 4, or set enable-expert-parallel."),
        ("expertWidth", 8, True, None),
        ("mlpWidth", 8, True, "Use one of 1, 2, 4, or another checkpoint."),
    ],
)
def test_each_gpu_must_get_whole_fp8_blocks(project, width, gpus, expert_parallel, remedy):
    errors = project.errors(
        "l4",
        "hardware.instanceType=g6.48xlarge",
        OWN_MODEL,
        f"models=[{{repository: acme/model, weightsGb: 1, weightBlockSize: 128, {width}: 1536}}]",
        f"serving.gpusPerWorker={gpus}",
        f"serving.engineConfig.enable-expert-parallel={json.dumps(expert_parallel)}",
    )

    assert list(errors) == (["serving.gpusPerWorker"] if remedy else [])
    assert all(text.endswith(remedy) for text in errors.values())


def test_another_model_drops_the_published_rows_and_names_what_stays(project):
    found = project.review("b200", "serving.model=Qwen/Qwen3-32B-FP8")
    warnings = " ".join(map(str, found.findings.problems))

    assert (found.ok, found.plan.published.points) == (True, [])
    assert "the draft model google/gemma-4-31B-it-assistant, dyn-tool-call-parser, dyn-reasoning-parser" in warnings


def test_prompt_template_and_answer_must_fit_together(project):
    def lengths(prompt):
        return f"benchmark.workload={{inputTokens: {prompt}, outputTokens: 1024}}"

    assert "chat template" in project.errors("rtx5090", lengths(8192))["benchmark.workload.inputTokens"]
    assert "benchmark.workload.inputTokens" in project.warnings("rtx5090", lengths(8160))
    assert project.review("rtx5090", lengths(8128)).findings.problems == []


@pytest.mark.parametrize(("stack", "words"), [("rtx5090", "will be rejected"), ("b200", "cut them short")])
def test_trace_rows_whose_answers_do_not_fit_are_counted_as_the_engine_does(project, stack, words):
    project.write("t.jsonl", '{"input_length": 9000, "output_length": 1000}\n' * 20)
    sets = ["serving.contextLength=9216", "benchmark.workload={kind: trace, source: t.jsonl}"]

    assert words in project.errors(stack, *sets)["serving.contextLength"]


def test_the_default_warm_up_never_fails_a_short_context(project):
    assert project.errors("rtx5090", "serving.contextLength=4096", "benchmark.warmup=null") == {}


def test_prefill_workers_count_toward_the_pool_and_their_risks_are_named(project):
    sets = ["serving.workers=5", "serving.prefill.workers=3", "serving.transport=tcp"]
    warnings = [problem.message for problem in project.review("b200", *sets).findings.problems]

    assert project.errors("b200", *sets) == {}
    assert [("TCP" in message, "cannot be disaggregated" in message) for message in warnings] == [
        (False, True),
        (True, False),
    ]
    assert "3 prefill workers x 1 GPU + 8 decode" in project.errors("b200", sets[1])["serving.workers"]


def test_a_prefill_setting_has_its_own_key_and_null_removes_an_inherited_one(project):
    sets = ["serving.workers=4", "serving.prefill.engineConfig={max_batch_size: 0, speculative_config: null}"]
    sets.append("serving.transport=tcp")
    files = project.plan("b200", *sets).deployment.config_maps.values()

    assert list(project.errors("b200", *sets)) == ["serving.prefill.engineConfig.max_batch_size"]
    assert {name: "speculative_config" in text for data in files for name, text in data.items()} == {
        "prefill.yaml": False,
        "decode.yaml": True,
    }


def test_a_model_folder_needs_a_pvc_that_can_have_it(project):
    folder, claim = "serving.modelPath=models/ours", "cluster={namespace: team, claim: cache}"

    assert "starts empty" in project.warnings("rtx5090", folder)["serving.modelPath"]
    assert project.warnings("rtx5090", folder, claim) == {}
    assert "serving.modelPath" in project.errors("rtx5090", "serving.modelPath=../etc", claim)


def test_a_pin_for_a_repository_that_is_not_downloaded_is_named(project):
    pins = f"download.commits={{google/gemma-4-31B-it-assistant: {'a' * 40}, acme/other: {'a' * 40}}}"

    assert "pins acme/other," in project.warnings("b200", pins)["download.commits"]


def test_a_pin_cannot_put_other_weights_under_the_name_of_a_commit(project):
    pin = f"download.commits={{Qwen/Qwen3-0.6B: {'a' * 40}}}"

    assert "but the workers ask for" in project.errors("l4", pin, f"serving.revision={'b' * 40}")["download.commits"]
    for revision in ("a" * 40, "next"):
        assert "download.commits" not in project.errors("l4", pin, f"serving.revision={revision}")
