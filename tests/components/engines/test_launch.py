import json
import subprocess
import sys
from fnmatch import fnmatch

import pytest
import yaml

from dynorig_components.engines import DYNAMO_COMMAND, ENGINES, checkpoints
from dynorig_perf.errors import InputError
from tests.components.engines.samples import flags, group, launch, serving


def test_an_unknown_engine_is_refused_with_the_known_ones():
    with pytest.raises(InputError, match=r"serving\.engine: '_rules'.*llamacpp, sglang, trtllm, vllm"):
        launch(serving("_rules"))


def test_the_engine_file_and_the_flags_come_from_one_value():
    config = {"max_batch_size": 7, "cuda_graph_config": {"enable_padding": True}}
    started = launch(serving("trtllm", config, gpus_per_worker=2))

    assert yaml.safe_load(started.files["agg.yaml"]) == {
        "tensor_parallel_size": 2,
        "max_seq_len": 4096,
        "max_batch_size": 7,
        "cuda_graph_config": {"enable_padding": True, "max_batch_size": 7},
    }
    assert (
        flags(started.args).items()
        >= {"--tensor-parallel-size": "2", "--max-seq-len": "4096", "--max-batch-size": "7"}.items()
    )


@pytest.mark.parametrize("graphs", [{"max_batch_size": 4}, {"batch_sizes": [1, 2]}])
def test_cuda_graph_sizes_that_the_user_gives_are_kept(graphs):
    started = launch(serving("trtllm", {"max_batch_size": 7, "cuda_graph_config": graphs}))

    assert yaml.safe_load(started.files["agg.yaml"])["cuda_graph_config"] == graphs


@pytest.mark.parametrize(
    ("engine", "typed", "from_pulumi"),
    [
        (
            "trtllm",
            {"max_batch_size": 24, "kv_cache_config": {"host_cache_size": 2**37, "free_gpu_memory_fraction": 0.9}},
            {
                "kv_cache_config": {"free_gpu_memory_fraction": "0.9", "host_cache_size": 2.0**37},
                "max_batch_size": 24.0,
            },
        ),
        (
            "vllm",
            {"max-num-seqs": 8, "speculative-config": {"model": "a/b", "method": "mtp"}},
            {"speculative-config": {"method": "mtp", "model": "a/b"}, "max-num-seqs": 8.0},
        ),
    ],
)
def test_the_order_and_number_types_that_pulumi_hands_over_change_nothing(engine, typed, from_pulumi):
    assert launch(serving(engine, from_pulumi)) == launch(serving(engine, typed))


def test_null_removes_a_recipes_key_and_its_draft_model():
    spec = serving("trtllm", {"speculative_config": None, "kv_cache_config": {"dtype": None}})

    assert "null" not in launch(spec).files["agg.yaml"]
    assert len(checkpoints(spec)) == 1


@pytest.mark.parametrize(
    ("engine", "flag", "value"),
    [("trtllm", "--publish-kv-events", True), ("vllm", "--kv-events-config", '{"enable_kv_cache_events":true}')],
)
def test_one_key_turns_kv_events_on(engine, flag, value):
    assert flag not in launch(serving(engine, dynamo=True)).args
    assert flags(launch(serving(engine, dynamo=True, kv_events=True)).args)[flag] == value


def test_vllm_under_dynamo_gets_no_flag_of_its_http_server():
    started = launch(serving("vllm", {"max-num-seqs": 32}, dynamo=True))

    assert (started.command, started.working_dir) == (list(DYNAMO_COMMAND), "/workspace/")
    assert started.args[:2] == ["-m", "dynamo.vllm"]
    assert flags(started.args) == {
        "--model": "acme/model",
        "--served-model-name": "acme/model",
        "--tensor-parallel-size": "1",
        "--max-model-len": "4096",
        "--max-num-seqs": "32",
    }


@pytest.mark.parametrize(
    ("engine", "config", "expected"),
    [
        ("vllm", {"enable_prefix_caching": False}, ["--no-enable-prefix-caching"]),
        ("vllm", {"--no-enable-prefix-caching": True}, ["--no-enable-prefix-caching"]),
        ("vllm", {"max-num-seqs": 32, "max_num_seqs": 9}, ["--max-num-seqs", "9"]),
        ("vllm", {"disable-log-stats": False}, []),
        ("vllm", {"cudagraph-capture-sizes": [2, 16]}, ["--cudagraph-capture-sizes", "2", "16"]),
        ("llamacpp", {"metrics": False}, []),
        ("llamacpp", {"jinja": False}, ["--no-jinja"]),
        ("llamacpp", {"ngl": "all"}, ["--n-gpu-layers", "all"]),
    ],
)
def test_a_setting_becomes_a_flag_that_the_engine_has(engine, config, expected):
    always = launch(serving(engine)).args

    assert [arg for arg in launch(serving(engine, config)).args if arg not in always] == expected


@pytest.mark.parametrize(
    ("config", "total"), [({}, "4096"), ({"parallel": 8}, "32768"), ({"parallel": 8, "kv-unified": True}, "4096")]
)
def test_each_llamacpp_slot_can_hold_the_whole_context(config, total):
    assert flags(launch(serving("llamacpp", config)).args)["--ctx-size"] == total


@pytest.mark.parametrize("engine", ENGINES)
def test_args_and_env_reach_the_worker_as_written(engine):
    started = launch(serving(engine, args=["--extra", "a b"], env={"A": "1"}))

    assert (started.args[-2:], started.env["A"]) == (["--extra", "a b"], "1")


def test_the_login_shell_passes_arguments_as_text(tmp_path):
    texts = ["$(echo a)", "`echo b`; *", '{"c": "d e"}', ""]
    show = ["-c", "import json, sys; print(json.dumps(sys.argv[1:]))"]
    (tmp_path / ".bash_profile").write_text(f'PATH="{sys.exec_prefix}/bin:$PATH"\n')

    output = subprocess.check_output([*DYNAMO_COMMAND, *show, *texts], env={"HOME": str(tmp_path)}, text=True)

    assert json.loads(output.splitlines()[-1]) == texts


@pytest.mark.parametrize(
    ("engine", "config"),
    [
        ("trtllm", {"speculative_config": {"speculative_model": "acme/draft"}}),
        ("vllm", {"speculative-config": {"model": "acme/draft"}}),
        ("vllm", {"speculative_config": '{"model": "acme/draft"}'}),
        ("vllm", {"spec-model": "acme/draft"}),
    ],
)
def test_a_pinned_revision_applies_to_the_model_and_not_to_its_draft(engine, config):
    spec = serving(engine, config, revision="refs/pr/3")

    assert [(item.repository, item.revision) for item in checkpoints(spec)] == [
        ("acme/model", "refs/pr/3"),
        ("acme/draft", "main"),
    ]
    assert "/model-cache/pinned/acme/model/refs%2Fpr%2F3" in launch(spec).args
    assert flags(launch(spec).args)["--served-model-name"] == "acme/model"


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [["m.gguf"], ["tokenizer.json"]]),
        ({"tokenizer": "acme/model"}, [["m.gguf", "tokenizer.json"]]),
        (
            {"model_file": "s-00001-of-00002.gguf"},
            [["s-00001-of-00002.gguf", "s-00002-of-00002.gguf"], ["tokenizer.json"]],
        ),
    ],
)
def test_llamacpp_downloads_only_its_gguf_model_and_a_tokenizer(changes, expected):
    hub = ["m.gguf", "m-f16.gguf", "s-00001-of-00002.gguf", "s-00002-of-00002.gguf", "w.safetensors", "tokenizer.json"]

    wanted = checkpoints(serving("llamacpp", **changes))

    assert [[name for name in hub if any(fnmatch(name, glob) for glob in item.include)] for item in wanted] == expected


@pytest.mark.parametrize(
    ("engine", "config", "caching", "host_gi", "fraction"),
    [
        ("trtllm", {}, True, 0, None),
        ("trtllm", {"kv_cache_config": {"enable_block_reuse": False, "host_cache_size": 2**36}}, False, 256, None),
        ("vllm", {}, True, 0, 0.92),
        (
            "vllm",
            {"no-enable-prefix-caching": True, "kv-offloading-size": 9, "gpu_memory_utilization": "0.5"},
            False,
            9,
            0.5,
        ),
        ("llamacpp", {}, True, 8, None),
        ("llamacpp", {"cache-prompt": False, "cache-ram": 0}, False, 0, None),
    ],
)
def test_the_checks_learn_what_the_engine_will_do(engine, config, caching, host_gi, fraction):
    spec = serving(engine, config, gpus_per_worker=4)
    found = group(spec)

    assert found.options.prefix_caching is caching
    assert found.host_cache_bytes == host_gi * 2**30
    assert found.memory_fraction == fraction
