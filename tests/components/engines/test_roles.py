"""Prefill and decode workers, SGLang, and the spellings of one setting."""

import json

import pytest
import yaml

from dynorig.checks.rules.serving import deployment_problems
from dynorig_components.deployment.render import resolve_deployment
from dynorig_components.engines import checkpoints
from tests.components.engines.samples import flags, launch, problems, serving


def split(engine, config=None, **prefill):
    deployment = resolve_deployment(serving(engine, config, dynamo=True, workers=5, prefill={"workers": 3} | prefill))
    return deployment, {group.role: flags(group.pod["containers"][0]["args"]) for group in deployment.groups}


@pytest.mark.parametrize("engine", ["trtllm", "vllm", "sglang"])
def test_prefill_workers_make_the_others_decode_and_all_gpus_count(engine):
    deployment, given = split(engine, gpusPerWorker=2)

    assert {role: each["--disaggregation-mode"] for role, each in given.items()} == {role: role for role in given}
    assert [(group.role, group.replicas, group.gpus) for group in deployment.groups] == [
        ("prefill", 3, 2),
        ("decode", 5, 1),
    ]
    assert deployment.gpus == 11
    assert [each["type"] for each in deployment.manifest["spec"]["components"]] == ["frontend", "prefill", "decode"]
    assert deployment_problems(deployment) == []


def test_each_engine_gets_its_own_way_to_move_the_kv_cache():
    assert {role: json.loads(given["--kv-transfer-config"]) for role, given in split("vllm")[1].items()} == {
        "prefill": {"kv_connector": "NixlConnector", "kv_role": "kv_producer"},
        "decode": {"kv_connector": "NixlConnector", "kv_role": "kv_consumer"},
    }
    for given in split("sglang")[1].values():
        assert (given["--disaggregation-transfer-backend"], given["--host"]) == ("nixl", "0.0.0.0")
    assert (
        split("sglang", {"disaggregation-transfer-backend": "mooncake"})[1]["decode"][
            "--disaggregation-transfer-backend"
        ]
        == "mooncake"
    )


def test_the_prefill_engine_file_is_merged_over_the_shared_one():
    shared = {"max_batch_size": 64, "stream_interval": 4, "kv_cache_config": {"dtype": "fp8", "max_tokens": 9}}
    own = {"max_batch_size": 2, "stream_interval": None, "kv_cache_config": {"max_tokens": 5}}
    deployment, given = split("trtllm", shared, engineConfig=own)
    files = {name: yaml.safe_load(text) for data in deployment.config_maps.values() for name, text in data.items()}
    common = {"cache_transceiver_config": {"backend": "DEFAULT"}, "tensor_parallel_size": 1, "max_seq_len": 4096}

    assert given["prefill"]["--extra-engine-args"] == "/config/prefill.yaml"
    assert files["decode.yaml"] == shared | common
    assert files["prefill.yaml"] == common | {
        "max_batch_size": 2,
        "disable_overlap_scheduler": True,
        "kv_cache_config": {"dtype": "fp8", "max_tokens": 5},
    }


def test_plain_sglang_listens_beyond_loopback_and_takes_any_spelling():
    spec = serving("sglang", {"tp": 2, "mem_fraction_static": 0.8, "speculative-algo": "EAGLE3"}, gpus_per_worker=2)
    started = launch(spec)

    assert started.command == ["python3", "-m", "sglang.launch_server"]
    assert flags(started.args) == {
        "--model-path": "acme/model",
        "--served-model-name": "acme/model",
        "--tp-size": "2",
        "--context-length": "4096",
        "--host": "0.0.0.0",
        "--port": str(started.port),
        "--enable-metrics": True,
        "--mem-fraction-static": "0.8",
        "--speculative-algorithm": "EAGLE3",
    }
    assert problems(spec) == []


def test_sglang_publishes_kv_events_only_when_asked():
    spec = serving("sglang", dynamo=True, kv_events=True)

    assert json.loads(flags(launch(spec).args)["--kv-events-config"])["publisher"] == "zmq"
    assert "--kv-events-config" not in launch(serving("sglang", dynamo=True)).args


@pytest.mark.parametrize(
    ("spec", "key", "words"),
    [
        (serving("sglang", {"tensor-parallel-size": 4}), "engineConfig.tp-size", "gpusPerWorker"),
        (serving("sglang", {"max-runing-requests": 4}), "engineConfig.max-runing-requests", "max-running-requests?"),
        (serving("sglang", {"ep": 2}), "engineConfig.ep-size", "does not divide"),
        (serving("sglang", args=["--page_size", "8"]), "args", "with dashes"),
        (serving("sglang", {"dp": 2}), "engineConfig.dp-size", "needs 2 GPUs"),
        (serving("sglang", {"speculative-draft-model": "a/b"}), "engineConfig.speculative-algorithm", "no effect"),
        (
            serving("sglang", {"attention-backend": "flashinfer"}, model="google/gemma-4-31B-it"),
            "engineConfig.attention-backend",
            "triton",
        ),
        (serving("sglang", dynamo=True, image="lmsysorg/sglang:v0.5.18"), "image", "no Dynamo"),
        *(
            (serving(engine, dynamo=True, args=["--disaggregation-mode", "prefill"]), "args", "serving.prefill")
            for engine in ("trtllm", "vllm", "sglang")
        ),
        (serving("vllm", {"headless": True}, dynamo=True), "engineConfig.headless", "no chat request"),
        (serving("vllm", prefill={}), "prefill", "only Dynamo"),
        (serving("vllm", router="random"), "router", "no effect"),
        (serving("vllm", args=["--max-num-seqs 8"]), "args", "two items"),
        (serving("vllm", args=["serve", "--enforce-eager"]), "args", "not a flag"),
        (serving("vllm", args=["--enforce-eager", "true"]), "args", "takes no value"),
        (serving("vllm", args=["-max-num-seqs", "8"]), "args", "one dash"),
        (serving("vllm", args=["--max-num-seqs"]), "args", "without a value"),
        (serving("vllm", model_path="ours", revision="v2"), "revision", "modelPath"),
    ],
)
def test_what_cannot_start_or_has_no_effect_is_named(spec, key, words):
    [problem] = problems(spec)

    assert problem.key == f"serving.{key}"
    assert words in str(problem)


@pytest.mark.parametrize(
    "spec",
    [
        serving("trtllm", {"speculative_config": {"decoding_type": "Eagle3", "speculative_model_dir": "acme/draft"}}),
        serving(
            "trtllm",
            {"speculative_config": {"decoding_type": "MTP"}},
            args=["--trtllm.speculative_config.speculative_model", "acme/draft"],
        ),
        serving(
            "trtllm",
            args=[
                "--override-engine-args",
                '{"speculative_config": {"decoding_type": "MTP", "speculative_model": "acme/draft"}}',
            ],
        ),
        serving("vllm", {"-sc": '{"model": "acme/draft"}'}),
        serving("sglang", {"speculative-algorithm": "EAGLE", "--speculative_draft_model": "acme/draft"}),
    ],
)
def test_a_draft_model_is_downloaded_in_any_spelling(spec):
    assert problems(spec) == []
    assert [each.repository for each in checkpoints(spec)] == ["acme/model", "acme/draft"]


def test_the_memory_rules_read_every_spelling():
    def group(*args, **changes):
        return resolve_deployment(serving(*args, **changes)).groups[0]

    assert group("trtllm", args=["--trtllm.kv_cache_config.host_cache_size", "1000"]).host_cache_bytes == 1000
    assert (
        group("sglang", {"enable-hierarchical-cache": True, "hicache_size": 3}, gpus_per_worker=2).host_cache_bytes
        == 6e9
    )
    assert group("vllm", args=["--kv_cache_dtype=fp8"]).kv_dtype == "fp8"
    assert group("vllm", args=["--cpu-offload-gb", "20"]).offloads_weights
    assert group("vllm", {"--cpu_offload_gb": 20}).offloads_weights
    assert group("llamacpp", {"gpu-layers": 0}).offloads_weights
    assert not group("vllm", {"cpu-offload-gb": 0}).offloads_weights
    assert not any(group(engine, {"offload-group-size": -1}).offloads_weights for engine in ("vllm", "sglang"))


@pytest.mark.parametrize("engine", ["trtllm", "vllm", "sglang"])
def test_a_folder_on_the_volume_is_served_under_the_models_name_and_not_downloaded(engine):
    deployment = resolve_deployment(serving(engine, model_path="models/ours/"))
    args = deployment.groups[0].pod["containers"][0]["args"]

    assert "/model-cache/models/ours" in args
    assert flags(args)["--served-model-name"] == "acme/model"
    assert (deployment.checkpoints, deployment.model_folders) == ((), ("models/ours",))
    assert deployment.tokenizer == "/model-cache/models/ours"
