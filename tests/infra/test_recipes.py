"""Every published flag and figure, written out a second time, so that no recipe drifts from its source."""

import functools
import re
from pathlib import Path

import pytest
import yaml

from dynorig.checks.findings import check
from dynorig.config.load import load_plan
from dynorig.config.resolve import resolve
from dynorig_components.engines import checkpoints
from tests.components.engines import samples
from tests.components.engines.samples import flags

ROOT = Path(__file__).parents[2]
RECIPES = sorted(path.stem for path in (ROOT / "infra/dynorig/recipes").glob("[!_]*.yaml"))
LADDER = ["dgx-spark-q4", "dgx-spark-fp8", "dgx-spark-nvfp4", "dgx-spark"]
NVFP4 = "nvidia/Gemma-4-31B-IT-NVFP4"
BF16 = "google/gemma-4-31B-it"
MTP = {
    "decoding_type": "MTP",
    "max_draft_len": 3,
    "mtp_eagle_one_model": True,
    "speculative_model": "google/gemma-4-31B-it-assistant",
}
PLAIN_VLLM = {
    "--host": "0.0.0.0",
    "--port": "8000",
    "--tensor-parallel-size": "1",
    "--enable-prompt-tokens-details": True,
}


@functools.cache
def plan(stack):
    return load_plan(stack, cwd=ROOT)


def launch(stack):
    return samples.launch(plan(stack).serving)


def published(stack):
    return [point.model_dump(exclude_none=True) for point in plan(stack).published.points]


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_has_a_stack_that_passes_the_check_and_is_documented(name):
    assert (ROOT / f"stacks/Pulumi.{name}.yaml").is_file()
    assert [problem for problem in check(plan(name)).problems if not problem.warning] == []
    assert samples.problems(plan(name).serving, plan(name).hardware.gpu_product) == []
    assert f"| `{name}` |" in (ROOT / "docs/recipes.md").read_text()


@pytest.mark.parametrize("name", RECIPES)
def test_images_and_downloaded_workloads_are_pinned(name):
    workload = plan(name).benchmark.workload

    assert re.search(r":(v?\d+\.\d+\.\d+|.*-b\d+$)", plan(name).serving.image)
    assert workload.kind == "fixed" or (workload.sha256 and re.search(r"/[0-9a-f]{40}/", workload.source))


def test_the_sandbox_stack_serves_the_b200_recipe():
    assert (plan("sandbox").cluster.kind, plan("sandbox").serving) == ("sandbox", plan("b200").serving)


@pytest.mark.parametrize(
    ("name", "model", "workers", "gpus", "batch", "cache", "extra"),
    [
        ("b200", NVFP4, 8, 1, 24, {"dtype": "fp8", "host_cache_size": 137438953472}, {"speculative_config": MTP}),
        ("gb200", NVFP4, 8, 1, 24, {"dtype": "fp8", "host_cache_size": 137438953472}, {"speculative_config": MTP}),
        ("h200", BF16, 2, 4, 16, {"dtype": "auto", "host_cache_size": 68719476736}, {"attn_backend": "FLASHINFER"}),
    ],
)
def test_cloud_workers_start_as_published(name, model, workers, gpus, batch, cache, extra):
    serving, started = plan(name).serving, launch(name)

    assert (serving.name, serving.workers) == (f"gemma4-31b-agg-{name}-agentic", workers)
    assert serving.image == "nvcr.io/nvidia/ai-dynamo/tensorrtllm-runtime:1.5.0-gemma-4-31b-dev.1"
    assert (serving.dynamo, serving.router, serving.shared_memory_gi) == (True, "kv", 40)
    assert started.command == ["/bin/bash", "-lc", 'exec python3 "$@"', "--"]
    assert (started.working_dir, started.env) == ("/workspace/", {"TRTLLM_ENABLE_PDL": "1"})
    assert " ".join(started.args) == (
        f"-m dynamo.trtllm --model-path {model} --served-model-name {model} --tensor-parallel-size {gpus} "
        f"--max-batch-size {batch} --max-num-tokens 12288 --max-seq-len 262144 --extra-engine-args /config/agg.yaml "
        "--dyn-tool-call-parser gemma4 --dyn-reasoning-parser gemma4 "
        "--custom-jinja-template examples/chat_templates/gemma4_tool.jinja --enable-multimodal "
        "--endpoint-types chat --guided-decoding-backend xgrammar"
    )
    assert yaml.safe_load(started.files["agg.yaml"]) == extra | {
        "backend": "pytorch",
        "tensor_parallel_size": gpus,
        "pipeline_parallel_size": 1,
        "max_batch_size": batch,
        "max_num_tokens": 12288,
        "max_seq_len": 262144,
        "enable_chunked_prefill": True,
        "kv_cache_config": cache | {"enable_block_reuse": True, "free_gpu_memory_fraction": 0.93, "avg_seq_len": 24576},
        "cuda_graph_config": {"enable_padding": True, "max_batch_size": batch},
        "multimodal_config": {"encoder_cache_max_bytes": 0},
    }


@pytest.mark.parametrize(
    ("name", "instance", "nodes", "region", "concurrency", "per_gpu", "per_user", "ttft"),
    [
        ("b200", "p6-b200.48xlarge", 1, "us-east-2", 192, 1096.75, 57.22, 3052.24),
        ("gb200", "p6e-gb200.36xlarge", 2, "us-east-1", 192, 1037.40, 49.98, 2893.94),
        ("h200", "p5en.48xlarge", 1, "us-east-2", 32, 153.02, 63.02, 979.09),
    ],
)
def test_cloud_recipes_are_measured_as_published(name, instance, nodes, region, concurrency, per_gpu, per_user, ttft):
    hardware, benchmark = plan(name).hardware, plan(name).benchmark

    assert (hardware.instance_type, hardware.nodes, plan(name).region) == (instance, nodes, region)
    assert (hardware.gpu_product, plan(name).gpus, plan(name).storage.size_gi) == (f"NVIDIA-{name.upper()}", 8, 1200)
    assert (benchmark.name, benchmark.image) == ("gemma4-31b-bench", "nvcr.io/nvidia/ai-dynamo/aiperf:0.11.0")
    assert (benchmark.concurrency, benchmark.cpus, benchmark.memory_gi) == ([concurrency], 4, 8)
    assert (benchmark.request_timeout_seconds, benchmark.timeout_minutes) == (600, 180)
    assert benchmark.warmup.model_dump() == {"requests": 5, "inputTokens": 8000, "outputTokens": 400}
    assert (benchmark.workload.kind, benchmark.workload.requests) == ("trace", None)
    assert benchmark.workload.source.endswith("/64k_400_90kv_agent_new_noschedule_short_15perc.jsonl")
    assert benchmark.workload.sha256 == "f20d3f2bc83dd1306cda659fbe34e7c4d85ca5497626c98bc0b1c4d2211379d0"
    assert published(name) == [
        {
            "concurrency": concurrency,
            "outputTokensPerSecondPerGpu": per_gpu,
            "userTokensPerSecondP50": per_user,
            "ttftMsP50": ttft,
        }
    ]


@pytest.mark.parametrize(
    ("name", "model", "extra"),
    [
        ("dgx-spark-fp8", "RedHatAI/gemma-4-31B-it-FP8-Dynamic", {}),
        ("dgx-spark-nvfp4", NVFP4, {}),
        (
            "dgx-spark",
            NVFP4,
            {
                "--speculative-config": '{"method":"eagle3","model":"RedHatAI/gemma-4-31B-it-speculator.eagle3",'
                '"num_speculative_tokens":3}'
            },
        ),
    ],
)
def test_vllm_on_a_spark_starts_as_published(name, model, extra):
    started = launch(name)

    assert [*started.command, started.args[0]] == ["vllm", "serve", model]
    assert flags(started.args) == PLAIN_VLLM | extra | {
        "--served-model-name": model,
        "--max-model-len": "65536",
        "--gpu-memory-utilization": "0.85",
        "--max-num-seqs": "32",
    }


def test_llamacpp_on_a_spark_starts_as_published():
    started, commit = launch("dgx-spark-q4"), "c1ac76e99d5513b141e8adde7288b85c3f9c32ec"

    assert (started.command, started.port) == (["/app/llama-server"], 8080)
    assert flags(started.args) == {
        "--model": f"/model-cache/pinned/unsloth/gemma-4-31B-it-GGUF/{commit}/gemma-4-31B-it-Q4_K_M.gguf",
        "--alias": "unsloth/gemma-4-31B-it-GGUF",
        "--host": "0.0.0.0",
        "--port": "8080",
        "--n-gpu-layers": "99",
        "--ctx-size": "65536",
        "--parallel": "32",
        "--cont-batching": True,
        "--metrics": True,
    }


@pytest.mark.parametrize(
    ("name", "rate", "complete"), list(zip(LADDER, [78.5, 147.6, 167.0, 264.7], [322, 603, 672, 1000], strict=True))
)
def test_the_ladder_shares_one_machine_volume_and_workload(name, rate, complete):
    rung, top = plan(name), plan("dgx-spark")
    workload = rung.benchmark.workload
    [point] = rung.published.points

    assert (rung.hardware, rung.storage, rung.cluster, rung.benchmark) == (
        top.hardware,
        top.storage,
        top.cluster,
        top.benchmark,
    )
    assert (rung.hardware.arch, rung.hardware.unified_memory, rung.gpus) == ("arm64", True, 1)
    assert (rung.cluster.access_mode, rung.serving.dynamo, rung.benchmark.concurrency) == ("ReadWriteOnce", False, [32])
    assert (workload.requests, workload.output_tokens, workload.time_cap_seconds) == (1000, 256, 900)
    assert workload.source.endswith("/ShareGPT_V3_unfiltered_cleaned_split.json")
    assert (point.concurrency, point.output_tokens_per_second, point.complete, point.planned) == (
        32,
        rate,
        complete,
        1000,
    )
    assert "another load generator" in rung.published.note


def test_the_top_of_the_ladder_has_every_published_figure():
    [point] = plan("dgx-spark").published.points

    assert (point.prefill_tokens_per_second, point.requests_per_second) == (307.7, 1.14)
    assert (point.ttft_ms_p50, point.tpot_ms_p50, point.duration_seconds) == (706, 108.8, 876)
    assert plan("dgx-spark").published.load_seconds == 394


def test_vllm_on_an_rtx5090_starts_as_published():
    assert plan("rtx5090").serving.image == "vllm/vllm-openai:v0.28.0"
    assert launch("rtx5090").args[0] == "nvidia/Gemma-4-26B-A4B-NVFP4"
    assert flags(launch("rtx5090").args) == PLAIN_VLLM | {
        "--served-model-name": "nvidia/Gemma-4-26B-A4B-NVFP4",
        "--dtype": "bfloat16",
        "--kv-cache-dtype": "fp8",
        "--max-num-seqs": "32",
        "--max-model-len": "9216",
        "--max-num-batched-tokens": "16384",
        "--gpu-memory-utilization": "0.88",
        "--enable-chunked-prefill": True,
        "--async-scheduling": True,
        "--no-enable-prefix-caching": True,
        "--speculative-config": '{"method":"mtp","model":"google/gemma-4-26B-A4B-it-assistant",'
        '"num_speculative_tokens":4}',
    }


def test_the_rtx5090_has_all_six_published_rows():
    benchmark = plan("rtx5090").benchmark
    columns = ("concurrency", "requestsPerSecond", "outputTokensPerSecond", "ttftMsP95", "tpotMsP95", "e2eMsP95")

    assert (benchmark.workload.input_tokens, benchmark.workload.output_tokens) == (1024, 256)
    assert benchmark.concurrency == [1, 4, 8, 16]
    assert [tuple(row[column] for column in columns) for row in published("rtx5090")] == [
        (1, 0.80, 205.3, 43, 8.39, 2179),
        (4, 2.68, 687.2, 76.2, 9.64, 2511.3),
        (8, 4.78, 1224.2, 132, 10.89, 2835.3),
        (16, 7.84, 2007.4, 444.8, 12.85, 3387.1),
        (16, 7.76, 1985.4, 451.3, 13.05, 3419.3),
        (16, 8.05, 2060.5, 440.7, 12.62, 3351.9),
    ]


@pytest.mark.parametrize("name", ["dgx-spark-q4", "dgx-spark-fp8", "rtx5090"])
def test_what_a_source_leaves_open_is_marked_as_our_choice(name):
    assert "our choice" in plan(name).published.note


@pytest.mark.parametrize(
    ("name", "repositories"),
    [
        ("b200", [NVFP4, "google/gemma-4-31B-it-assistant"]),
        ("h200", [BF16]),
        ("dgx-spark", [NVFP4, "RedHatAI/gemma-4-31B-it-speculator.eagle3"]),
        ("cpu", ["bartowski/SmolLM2-135M-Instruct-GGUF", "HuggingFaceTB/SmolLM2-135M-Instruct"]),
    ],
)
def test_every_checkpoint_that_a_recipe_names_is_downloaded(name, repositories):
    assert [checkpoint.repository for checkpoint in checkpoints(plan(name).serving)] == repositories


def test_the_cpu_recipe_needs_no_gpu_and_shows_the_engines_own_counters():
    assert plan("cpu").gpus == 0
    assert "--metrics" in launch("cpu").args


def test_the_documented_recipe_for_your_own_model_passes_the_check(tmp_path):
    page = (ROOT / "docs/recipes.md").read_text()
    (tmp_path / "mine.yaml").write_text(re.search(r"```yaml\n(# recipes/qwen3-8b\.yaml.*?)```", page, re.S)[1])

    mine = resolve("mine", {"dynorig:recipe": "mine.yaml"}, root=tmp_path)

    assert mine.serving.model == "Qwen/Qwen3-8B"
    assert [problem for problem in check(mine).problems if not problem.warning] == []
