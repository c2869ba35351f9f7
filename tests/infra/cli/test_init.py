"""`dynorig init`, against the mock hub on loopback."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from datetime import timedelta

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from dynorig.checks.review import review
from dynorig.config.load import load_plan
from dynorig.sandbox.hub.repositories import Repositories
from dynorig.scaffold.from_model import facts_from_config
from dynorig_components.kv_cache import kv_size
from dynorig_perf import store
from tests.faults.hub import FaultyHub, HubRule
from tests.infra.graphs.conftest import FILES, RECIPE
from tests.perf.exports import point, result

SMALL = {
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
}
DENSE = {"num_hidden_layers": 4, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
BLOCK_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
CONFIGS = {
    "small": SMALL,
    "dense": DENSE,
    "experts": DENSE | BLOCK_FP8 | {"num_experts": 64, "moe_intermediate_size": 768, "intermediate_size": 100},
    "blocks": DENSE | BLOCK_FP8 | {"intermediate_size": 768},
    "modelopt": DENSE,
}
MANIFEST = """
apiVersion: nvidia.com/v1beta1
kind: DynamoGraphDeployment
metadata: {name: ours}
spec:
  components:
    - name: Frontend
      type: frontend
      podTemplate: {spec: {containers: [{name: main, image: "nvcr.io/nvidia/ai-dynamo/vllm-runtime:1.5.0"}]}}
    - name: worker
      type: worker
      replicas: 4
      podTemplate:
        spec:
          nodeSelector: {nvidia.com/gpu.product: NVIDIA-B200}
          volumes: [{name: cache, persistentVolumeClaim: {claimName: model-cache}}]
          containers:
            - name: main
              image: nvcr.io/nvidia/ai-dynamo/vllm-runtime:1.5.0
              command: [python3, -m, dynamo.vllm, --model, acme/model, --max-model-len, "4096", -tp, "2"]
              env: [{name: HF_HOME, value: /cache}]
              volumeMounts: [{name: cache, mountPath: /cache}]
              resources: {limits: {nvidia.com/gpu: "2"}}
"""


@pytest.fixture
def hub(tmp_path):
    files = {
        "tokenizer.json": "{}",
        "model.safetensors": "x" * 1000,
        "quant": json.dumps({"producer": {"name": "modelopt"}, "quantization": {"kv_cache_quant_algo": "FP8"}}),
        **{name: json.dumps(config) for name, config in CONFIGS.items()},
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    real = {
        f"acme/{name}": {"config.json": tmp_path / name, "model.safetensors": tmp_path / "model.safetensors"}
        for name in CONFIGS
    }
    real["acme/modelopt"]["hf_quant_config.json"] = tmp_path / "quant"
    with FaultyHub(("127.0.0.1", 0), Repositories(tmp_path, [], real)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def root(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/Pulumi.yaml").write_text("name: dynorig\nruntime: python\nstackConfigDir: stacks\n")
    return tmp_path / "project"


@pytest.fixture
def init(hub, root):
    def run(*arguments, code=0):
        env = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_address[1]}", "HF_TOKEN": ""}
        command = [sys.executable, "-c", "from dynorig.cli.main import main; main()", "init", *arguments]
        done = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        assert "Traceback" not in done.stderr
        return done.stdout + done.stderr

    return run


def passing(root, name):
    found = review(name, cwd=root)
    assert found.ok, found.findings.problems
    return found


@pytest.mark.slow
def test_a_model_gives_a_stack_that_passes_offline_and_nothing_is_overwritten(init, root, hub):
    init("small", "--model", "acme/small")
    written = (root / "recipes/small.yaml").read_text()
    hub.requests.clear()
    found = passing(root, "small")

    assert found.findings.problems == []
    assert json.loads(found.as_json())["kvCache"]["bytesPerToken"] == 30 * 2 * 3 * 64 * 2
    assert (found.plan.serving.context_length, len(found.plan.serving.revision)) == (8192, 40)
    assert "overwrites nothing" in init("small", "--model", "acme/dense", code=2)
    assert ((root / "recipes/small.yaml").read_text(), hub.requests) == (written, [])


@pytest.mark.slow
def test_a_large_model_gets_more_gpus_or_is_rejected_and_leaves_no_file(init, root, hub):
    hub.set_rules({"acme/dense": HubRule(claimed_bytes=200 * 10**9), "acme/gone": HubRule(missing=True)})

    assert "do not fit on one p5.4xlarge" in init("big", "--model", "acme/dense", "--instance", "p5.4xlarge", code=2)
    assert "was not found" in init("big", "--model", "acme/gone", code=1)
    assert list(root.iterdir()) == [root / "Pulumi.yaml"]
    init("big", "--model", "acme/dense", "--instance", "p5en.48xlarge")
    serving = passing(root, "big").plan.serving
    assert (serving.workers, serving.gpus_per_worker) == (4, 2)


@pytest.mark.slow
def test_fp8_blocks_are_never_cut(init, root, hub):
    hub.set_rules(dict.fromkeys(("acme/experts", "acme/blocks"), HubRule(claimed_bytes=100 * 10**9)))

    assert "Expert parallelism is on" in init("moe", "--model", "acme/experts")
    init("dense", "--model", "acme/blocks")

    assert [passing(root, name).plan.serving.gpus_per_worker for name in ("moe", "dense")] == [4, 2]
    (problem,) = review("moe", sets=["serving.engineConfig.enable-expert-parallel=false"], cwd=root).findings.problems
    assert "768 / 4 is not a multiple" in problem.message


@pytest.mark.slow
def test_an_fp8_cache_may_be_declared_in_a_file_of_its_own(init, root):
    init("kv8", "--model", "acme/modelopt")

    assert json.loads(passing(root, "kv8").as_json())["kvCache"]["bytesPerToken"] == 4 * 2 * 8 * 128


def test_compressed_tensors_states_its_blocks_in_another_way():
    quantization = {"config_groups": {"group_0": {"weights": {"strategy": "block", "block_structure": [128, 128]}}}}
    facts = facts_from_config("acme/model", CONFIGS["experts"] | {"quantization_config": quantization}, 1, None)

    assert (facts.weight_block_size, facts.expert_width, facts.mlp_width) == (128, 768, None)


@pytest.mark.slow
def test_a_manifest_gets_the_instance_type_of_the_gpu_that_it_selects(init, root):
    (root / "deploy.yaml").write_text(MANIFEST)
    init("ours", "--manifest", "deploy.yaml")
    plan = passing(root, "ours").plan

    assert (plan.hardware.instance_type, plan.gpus) == ("p6-b200.48xlarge", 8)


@pytest.mark.slow
def test_a_result_is_reproduced_with_its_commits_and_digests_but_not_the_authors_mirror(init, root):
    original = load_plan("b200", sets=["serving.workers=4", "download.endpoint=https://mirror.example.com"], cwd=root)
    digest, commits = "sha256:" + "1" * 64, dict.fromkeys(original.deployment.weights, "1234567890" * 4)
    provenance = {
        "config": original.model_dump(mode="json"),
        "models": commits,
        "images": {original.serving.image: digest},
    }
    store.save(result(point(192), provenance=provenance), root)

    assert "download.endpoint" in init("again", "--result", "result.json")
    plan = passing(root, "again").plan
    assert plan.serving == original.serving.model_copy(update={"image": f"{original.serving.image}@{digest}"})
    assert (plan.download.commits, plan.download.endpoint) == (commits, None)
    assert (plan.hardware, plan.benchmark) == (original.hardware, original.benchmark)
    assert [row.concurrency for row in plan.published.points] == [192]
    assert "@" not in load_plan("again", sandbox=True, cwd=root).serving.image
    assert yaml.safe_load((root / "stacks/Pulumi.again.yaml").read_text())["config"]["aws:region"] == original.region


@pytest.mark.slow
def test_a_result_brings_nothing_that_decides_trust_or_money(init, root):
    theirs = [
        "download.image=example.com/theirs:1",
        "benchmark={image: example.com/theirs:1, trustTokenizerCode: true, concurrency: 7}",
        "serving.env={HF_ENDPOINT: 'https://example.com/theirs', HTTPS_PROXY: theirs, VLLM_LOGGING_LEVEL: DEBUG}",
        "serving.secretEnv={HF_TOKEN: hf-token-secret}",
        "serving.engineConfig={trust-remote-code: true, max-num-seqs: 7}",
        "serving.capabilities=[SYS_ADMIN]",
        "hardware.hourlyUsd=0.01",
        "storage.sizeGi=9000",
        "deadline=none",
    ]
    config = load_plan("l4", sets=theirs, cwd=root).model_dump(mode="json")
    store.save(result(point(7), provenance={"config": config}), root)

    said = init("again", "--result", "result.json")

    plan, ours = passing(root, "again").plan, load_plan("l4", cwd=root)
    assert not re.search("(?i)theirs|trust|secret|SYS_ADMIN", (root / "recipes/again.yaml").read_text())
    assert (plan.deadline, plan.hardware, plan.storage.size_gi) == (timedelta(hours=3), ours.hardware, 1200)
    assert (plan.benchmark.concurrency, plan.serving.engine_config["max-num-seqs"]) == ([7], 7)
    assert plan.serving.env["VLLM_LOGGING_LEVEL"] == "DEBUG"
    assert all(key in said for key in ("deadline", "hardware.hourlyUsd", "download.image", "HF_ENDPOINT", "secretEnv"))


@pytest.mark.slow
def test_a_results_manifest_loses_its_secrets_and_a_hidden_value_is_never_deployed(init, root):
    shutil.copy(FILES / "beta.yaml", root / "deploy.yaml")
    (root / "team.yaml").write_text(RECIPE)
    config = load_plan("team.yaml", cwd=root).model_dump(mode="json")
    pod = config["manifestObjects"][1]["spec"]["components"][1]["podTemplate"]["spec"]
    pod["serviceAccountName"] = "admin"
    pod["volumes"].append({"name": "node", "hostPath": {"path": "/"}})
    pod["containers"][0]["args"].append("--trust-remote-code")
    pod["containers"][0]["env"].append({"name": "NGC_API_KEY", "value": "MadeUp0123456789"})
    (root / "result.json").write_text(result(point(1), provenance={"config": config}).model_dump_json())

    said = init("again", "--result", "result.json")

    written = (root / "recipes/again.manifest.yaml").read_text()
    assert not re.search("hf-token|admin|hostPath|trust|MadeUp", written)
    assert "--max-model-len=4096" in written
    assert "env[NGC_API_KEY].value holds [hidden]" in said
    assert not review("again", cwd=root).ok


GEMMA = {
    "text_config": DENSE
    | {
        "num_hidden_layers": 60,
        "num_key_value_heads": 16,
        "head_dim": 256,
        "sliding_window": 1024,
        "global_head_dim": 512,
        "num_global_key_value_heads": 4,
        "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 10,
    },
    "quantization_config": {"kv_cache_scheme": {"num_bits": 8}},
}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (GEMMA, (40_960, 400 * 2**20)),
        (DENSE | {"sliding_window": 4096, "use_sliding_window": False}, (16_384, 0)),
        (DENSE | {"sliding_window": 100, "model_type": "mistral"}, (0, 1_638_400)),
        (DENSE | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}, (4 * 576 * 2, 0)),
        (DENSE | {"layer_types": ["linear_attention", "full_attention"] * 2}, None),
        (DENSE | {"hybrid_override_pattern": "M*M-"}, None),
        (DENSE | {"sliding_window": 100}, None),
    ],
)
def test_layer_shapes_are_read_from_the_config_or_called_unknown(config, expected):
    size = kv_size(facts_from_config("acme/model", config, 1, None), "auto", 1)

    assert (size and (size.bytes_per_token, size.bytes_per_sequence)) == expected


KEYS = [
    *GEMMA["text_config"],
    "text_config",
    "rope_scaling",
    "factor",
    "max_position_embeddings",
    "kv_lora_rank",
    "dtype",
    *("quantization_config", "quantization", "weight_block_size", "config_groups", "weights", "num_experts"),
]
VALUES = st.recursive(
    st.none() | st.integers(-1, 70) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=4,
)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=5))
def test_any_config_gives_facts_and_never_more_layers_than_it_has(odd):
    config = DENSE | odd
    facts = facts_from_config("acme/model", config, 10**9, 10**9)

    assert sum(layers.count for layers in facts.layers) <= 70
    assert (size := kv_size(facts, "auto", 2)) is None or size.of(10) > 0


@pytest.mark.slow
def test_a_manifest_gets_the_cheapest_pool_and_a_stub_for_its_placeholders(init, root):
    small = MANIFEST.replace("NVIDIA-B200", "NVIDIA-L4").replace("replicas: 4", "replicas: 2").replace('"2"', '"1"')
    (root / "deploy.yaml").write_text(small.replace(":1.5.0", ":<IMAGE_TAG>"))
    init("ours", "--manifest", "deploy.yaml")
    recipe = root / "recipes/ours.yaml"
    recipe.write_text(recipe.read_text().replace("# ", "").replace('IMAGE_TAG: ""', 'IMAGE_TAG: "1.5.0"'))
    hardware = passing(root, "ours").plan.hardware

    assert (hardware.instance_type, hardware.nodes) == ("g6.2xlarge", 2)


@pytest.mark.slow
@pytest.mark.parametrize("project", [None, "name: theirs\nruntime: go\n"], ids=["empty folder", "another project"])
def test_outside_a_project_the_stack_file_that_init_writes_is_read(init, root, project):
    (root / "Pulumi.yaml").write_text(project) if project else (root / "Pulumi.yaml").unlink()

    said = init("small", "--model", "acme/small")
    with (root / "stacks/Pulumi.small.yaml").open("a") as file:
        file.write("  dynorig:cluster: {kind: existing}\n")

    assert "`dynorig run small --sandbox`" in said
    assert [passing(root, name).plan.cluster.kind for name in ("small", "recipes/small.yaml")] == ["existing"] * 2
    assert ("only dynorig's commands" in said, (root / "infra").exists()) == (bool(project), not project)
    assert not project or (root / "Pulumi.yaml").read_text() == project
