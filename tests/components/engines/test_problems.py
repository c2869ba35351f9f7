import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynorig_components.engines import ENGINES, checkpoints, engine_named
from dynorig_components.engines._settings import merged
from tests.components.engines.samples import group, launch, problems, serving

PUBLISHED_IMAGE = "nvcr.io/nvidia/ai-dynamo/tensorrtllm-runtime:1.5.0-gemma-4-31b-dev.1"
VLLM_RUNTIME = "nvcr.io/nvidia/ai-dynamo/vllm-runtime:1.5.0"
MTP = {"decoding_type": "MTP", "max_draft_len": 3}


@pytest.mark.parametrize(
    "spec",
    [
        *(serving(engine) for engine in ENGINES),
        serving("trtllm", {"tensor_parallel_size": 1, "max_seq_len": "4096", "pipeline_parallel_size": 1}),
        serving("trtllm", {"moe_config": {"backend": "CUTLASS"}}, args=["--trtllm.new_key", "1"]),
        serving("trtllm", image="example.com:5000/engine:nightly", runtime_version="1.5.0"),
        serving("trtllm", image=f"{PUBLISHED_IMAGE}@sha256:{'0' * 64}"),
        serving("vllm", {"dyn-tool-call-parser": "gemma4", "max-num-batched-tokens": "16k"}, dynamo=True),
        serving("vllm", {"tool-call-parser": "gemma4"}, image="vllm/vllm-openai:cu130-nightly"),
        serving("vllm", dynamo=True, image=VLLM_RUNTIME, args=["--router-mode", "kv", "--max-num-seq", "8"]),
        serving("llamacpp", {"flash-attn": "on", "no-mmap": True}, args=["--seed", "-1"]),
    ],
)
def test_sound_settings_pass(spec):
    assert problems(spec) == []


@pytest.mark.parametrize(
    ("spec", "key", "words"),
    [
        (serving("trtllm", {"tensor_parallel_size": 2}), "engineConfig.tensor_parallel_size", "gpusPerWorker"),
        (serving("trtllm", {"pipeline_parallel_size": 2}), "engineConfig.pipeline_parallel_size", "more GPUs"),
        (serving("trtllm", {"max_seq_len": 8}), "engineConfig.max_seq_len", "make it 4096"),
        (serving("trtllm", {"max_bacth_size": 8}), "engineConfig.max_bacth_size", "mean max_batch_size?"),
        (serving("trtllm", {"maxBatchSize": 8}), "engineConfig.maxBatchSize", "mean max_batch_size?"),
        (serving("trtllm", {"host_cache_size": 8}), "engineConfig.host_cache_size", "kv_cache_config.host_cache_size?"),
        (serving("trtllm", {"kv_cache_config.dtype": "fp8"}), "engineConfig.kv_cache_config.dtype", "inside its map"),
        (serving("trtllm", {"kv_cache_config": {"dtyp": "fp8"}}), "engineConfig.kv_cache_config.dtyp", ".dtype?"),
        (serving("trtllm", {"kv_cache_config": {"dtype": "fp9"}}), "engineConfig.kv_cache_config.dtype", "fp8"),
        (serving("trtllm", {"kv_cache_config": "fp8"}), "engineConfig.kv_cache_config", "a map"),
        (
            serving("trtllm", {"kv_cache_config": {"host_cache_size": "128Gi"}}),
            "engineConfig.kv_cache_config.host_cache_size",
            "whole number",
        ),
        (serving("trtllm", {"max_batch_size": 0}), "engineConfig.max_batch_size", "1 or more"),
        (serving("trtllm", {"max_batch_size": 1.5}), "engineConfig.max_batch_size", "whole number"),
        (serving("trtllm", {"speculative_config": {}}), "engineConfig.speculative_config.decoding_type", "missing"),
        (serving("trtllm", context_length=9000), "engineConfig.enable_chunked_prefill", "(8,192)"),
        (serving("trtllm", dynamo=False), "dynamo", "only as a Dynamo worker"),
        (serving("trtllm", gpus_per_worker=0), "gpusPerWorker", "needs a GPU"),
        (serving("trtllm", args=["--max-batch-size=32"]), "args", "serving.engineConfig"),
        (serving("trtllm", args=["--port", "1"]), "args", "frontend serves HTTP"),
        (serving("trtllm", image="example.com/engine:latest"), "runtimeVersion", "1.5.0"),
        (serving("trtllm", image="example.com/engine:25.08.1"), "runtimeVersion", "1.5.0"),
        (serving("trtllm", image="example.com/engine:1.5.0-rc.01"), "runtimeVersion", "1.5.0"),
        (serving("trtllm", env={"POD_UID": "1"}), "env.POD_UID", "already set"),
        (serving("trtllm", image="example.com:5000/engine"), "runtimeVersion", "1.5.0"),
        (serving("trtllm", image=f"example.com/engine@sha256:{'0' * 64}"), "runtimeVersion", "1.5.0"),
        (serving("trtllm", env={"HF_HOME": "/elsewhere"}), "env.HF_HOME", "fetches it again"),
        (serving("vllm", {"host": "0.0.0.0"}, dynamo=True), "engineConfig.host", "frontend serves HTTP"),
        (serving("vllm", {"tool-call-parser": "x"}, dynamo=True), "engineConfig.tool-call-parser", "dyn-tool-call"),
        (serving("vllm", dynamo=True, args=["--port", "1"]), "args", "frontend serves HTTP"),
        (serving("vllm", dynamo=True, image="vllm/vllm-openai:v0.28.0"), "image", "no Dynamo"),
        (serving("vllm", image=PUBLISHED_IMAGE), "image", "holds trtllm"),
        (serving("vllm", {"port": 9}), "engineConfig.port", "8000"),
        (serving("vllm", {"max_model_len": 8}), "engineConfig.max-model-len", "contextLength"),
        (serving("vllm", args=["-tp", "2"]), "args", "gpusPerWorker"),
        (serving("vllm", {"max-num-seqs": 4}, args=["--max-num-seqs", "8"]), "args", "one place"),
        (serving("vllm", args=["--turbo"], image="vllm/vllm-openai:v0.28.0"), "args", "does not take it"),
        (serving("vllm", {"max-num-sqs": 8}), "engineConfig.max-num-sqs", "mean max-num-seqs?"),
        (serving("vllm", {"turbo": True}, image="vllm/vllm-openai:v0.28.0"), "engineConfig.turbo", "not take it"),
        (serving("vllm", {"gpu-memory-utilization": 85}), "engineConfig.gpu-memory-utilization", "at most 1"),
        (serving("vllm", {"enforce-eager": "no"}), "engineConfig.enforce-eager", "true or false"),
        (serving("vllm", {"speculative-config": "{oops"}), "engineConfig.speculative-config", "a map"),
        (
            serving("vllm", {"max-num-batched-tokens": 512, "enable-chunked-prefill": False}),
            "engineConfig.max-num-batched-tokens",
            "4,096",
        ),
        (
            serving("vllm", {"max-num-batched-tokens": 8, "max-num-seqs": 9}),
            "engineConfig.max-num-batched-tokens",
            "(9)",
        ),
        (serving("vllm", kv_events=True), "kvEvents", "only Dynamo"),
        (serving("vllm", {"enable-prefix-caching": False}, dynamo=True, kv_events=True), "kvEvents", "cache is off"),
        (serving("vllm", model_file="m.gguf"), "modelFile", "llamacpp"),
        (serving("llamacpp", dynamo=True), "dynamo", "not a Dynamo backend"),
        (serving("llamacpp", model_file=None), "modelFile", "GGUF"),
        (serving("llamacpp", model_file="../m.gguf"), "modelFile", "GGUF"),
        (serving("llamacpp", model_file="m-00002-of-00003.gguf"), "modelFile", "00001"),
        (serving("llamacpp", tokenizer=None), "tokenizer", "AIPerf"),
        (serving("llamacpp", {"flash-attn": True}), "engineConfig.flash-attn", "quotes"),
        (serving("llamacpp", {"paralel": 2}), "engineConfig.paralel", "mean parallel?"),
        (serving("llamacpp", args=["-c", "8"]), "args", "contextLength"),
        (serving("llamacpp", image="ghcr.io/ggml-org/llama.cpp:server-b11681"), "image", "GPU idle"),
    ],
)
def test_a_mistake_is_refused_once_by_key_with_a_way_out(spec, key, words):
    [problem] = problems(spec)

    assert (problem.key, problem.warning) == (f"serving.{key}", False)
    assert words in str(problem)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (serving("vllm", {"turbo": True}), "not a known option"),
        (serving("trtllm", args=["--enable-multimodel"]), "enable-multimodal?"),
        (serving("trtllm", {"speculative_config": MTP | {"speculative_model": "/draft"}}), "does not download"),
        (serving("vllm", {"spec-model": "/draft"}), "does not download"),
        (serving("trtllm", kv_events=True, router="random"), "does not read"),
        (serving("vllm", gpus_per_worker=3), "attention heads"),
    ],
)
def test_what_may_be_meant_is_only_a_warning(spec, words):
    [problem] = problems(spec)

    assert problem.warning
    assert words in str(problem)


@pytest.mark.parametrize(("image", "warning"), [(PUBLISHED_IMAGE, False), ("example.com/engine:1.6.0", True)])
def test_blackwell_settings_are_refused_on_h200_and_only_there(image, warning):
    config = {"kv_cache_config": {"dtype": "fp8"}, "speculative_config": MTP}
    spec = serving("trtllm", config, model="nvidia/Gemma-4-31B-IT-NVFP4", image=image)

    assert problems(spec, "NVIDIA-GB200") == problems(spec) == []
    assert {problem.key: problem.warning for problem in problems(spec, "NVIDIA-H200")} == {
        "serving.model": warning,
        "serving.engineConfig.kv_cache_config.dtype": warning,
        "serving.engineConfig.attn_backend": warning,
        "serving.engineConfig.speculative_config": warning,
    }


@pytest.mark.parametrize("engine", ["vllm", "llamacpp"])
def test_a_token_given_as_a_flag_is_refused_and_not_echoed(engine):
    found = problems(serving(engine, {"hf-token": "marker"}, args=["--hf-token=marker"]))

    assert [problem.warning for problem in found] == [False, False]
    assert "marker" not in str(found)


_KEYS = st.text(max_size=4) | st.sampled_from(
    [
        "kv_cache_config",
        "host_cache_size",
        "speculative_config",
        "speculative_model",
        "model",
        "cuda_graph_config",
        "max_batch_size",
        "max_num_tokens",
        "gpu-memory-utilization",
        "kv-offloading-size",
        "max-num-batched-tokens",
        "parallel",
        "cache-ram",
        "dtype",
    ]
)
_SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
_VALUES = st.recursive(
    _SCALARS | st.sampled_from(["nan", "1e308", "é/é", "a/é", "a/b\n", "[1]", 10**400]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYS, inner, max_size=3),
    max_leaves=4,
)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
@given(config=st.dictionaries(_KEYS, _VALUES, max_size=4), args=st.lists(st.text("-=.a_", max_size=5), max_size=2))
def test_no_engine_config_crashes_an_engine(engine, config, args):
    spec = serving(engine, config, args=args)

    assert all(problem.key.startswith("serving") and problem.remedy for problem in problems(spec, "NVIDIA-H200"))
    assert all(isinstance(arg, str) for arg in launch(spec).args)
    assert checkpoints(spec)[0].repository == "acme/model"
    assert group(spec).host_cache_bytes >= 0
    assert isinstance(group(spec).memory_fraction, float | None)


@pytest.mark.parametrize("engine", ENGINES)
def test_each_predicted_setting_changes_what_a_prediction_reads(engine):
    def read(config):
        options = group(serving(engine, config)).options
        shares = [options.get("memory_fraction"), options.get("free_memory_fraction")]
        return [*shares, *map(options.text, ("max_requests", "max_tokens", "kv_dtype")), options.prefix_caching]

    for key in engine_named(engine).predicted_settings:
        if engine_named(engine).file_options and "-" in key:
            continue  # A flag, which a recipe sets through the engine file.
        assert any(read(merged({}, {key: value})) != read({}) for value in (7, True, False)), key


def test_a_batch_size_in_args_counts():
    assert group(serving("llamacpp", args=["--batch-size", "64"])).options.count("max_tokens") == 64


def test_a_runtime_version_with_a_leading_zero_is_rejected_as_the_operator_would():
    with pytest.raises(ValueError, match=r"runtime_?[vV]ersion"):
        serving("trtllm", runtime_version="1.05.0")
