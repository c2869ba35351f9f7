"""A recipe is only a short way to write objects, so both forms get the same reading and the same rules."""

import dataclasses
import json

import pytest
import yaml

from dynorig.config.load import load_plan
from dynorig.config.recipes import bundled_names
from dynorig.tune.replay_inputs import UnpredictableError, draft_tokens, replay_arguments, trace_of
from dynorig_components.deployment.bind import bind
from dynorig_components.deployment.render import render
from dynorig_components.manifests.pods import PodSetup
from dynorig_components.specs.deployment import Origin
from dynorig_components.specs.placement import WorkerPlacement

MODEL = "- --model=lab/tiny"
LIMITS = 'limits: {nvidia.com/gpu: "1"}'
KNOWN = (MODEL, "- --model=Qwen/Qwen3-0.6B")
VARIANTS = [
    *((name,) for name in bundled_names()),
    ("b200", "serving.workers=5", "serving.prefill.workers=3", "serving.kvEvents=true"),
    ("l4", "serving.revision=refs/pr/3"),
]
PLAIN = """\
apiVersion: apps/v1
kind: Deployment
metadata: {name: mine}
spec:
  selector: {matchLabels: {app: mine}}
  template:
    metadata: {labels: {app: mine}}
    spec:
      containers:
        - name: server
          image: vllm/vllm-openai:v0.28.0
          args: [Qwen/Qwen3-0.6B, --max-model-len, "4096", --port, "9000"]
          ports: [{name: api, containerPort: 9000}]
          livenessProbe: {httpGet: {path: /health, port: api}}
          resources: {limits: {nvidia.com/gpu: 1}}
"""


def with_flags(*flags):
    return MODEL, "\n                ".join([MODEL, *(f"- {json.dumps(flag)}" for flag in flags)])


def as_manifest(graph, stack, *sets):
    """Returns a recipe's plan, and the same with its rendered objects as the user's file."""
    recipe = graph.plan(stack, *sets)
    objects, beside = render(recipe.serving)
    graph.write("rendered.yaml", yaml.safe_dump_all(objects))
    keys = {
        "manifest": "rendered.yaml",
        "tokenizer": beside.tokenizer,
        "startTimeoutMinutes": beside.start_timeout_minutes,
        "transport": recipe.transport,
    }
    return recipe, graph.plan(stack, f"serving={json.dumps({key: value for key, value in keys.items() if value})}")


def facts(plan):
    groups = tuple(dataclasses.replace(group, origin=Origin()) for group in plan.deployment.groups)
    return dataclasses.replace(plan.deployment, groups=groups)


@pytest.mark.parametrize("variant", VARIANTS, ids=" ".join)
def test_a_recipe_and_its_rendered_objects_give_the_same_deployment(graph, variant):
    recipe, manifest = as_manifest(graph, *variant)

    assert manifest.manifest_objects
    assert facts(manifest) == facts(recipe)
    deployment, serving = manifest.deployment, recipe.serving
    assert (deployment.model, deployment.engine, deployment.dynamo) == (serving.model, serving.engine, serving.dynamo)
    assert (deployment.context_length, deployment.groups[-1].gpus) == (serving.context_length, serving.gpus_per_worker)
    assert (deployment.checkpoints[0].repository, deployment.checkpoints[0].revision) == (
        serving.model,
        serving.revision,
    )


@pytest.mark.parametrize("variant", [("b200",), ("h200", "serving.router=round-robin"), VARIANTS[-2]], ids=" ".join)
def test_a_manifest_is_predicted_like_the_recipe_that_it_came_from(graph, variant):
    plans = as_manifest(graph, *variant)
    trace = trace_of(load_plan("l4").benchmark.workload)

    recipe, manifest = (replay_arguments(plan, trace, draft_tokens(plan)) for plan in plans)

    assert manifest == recipe
    assert manifest.get("router_mode") == (None if "h200" in variant else "kv_router")


def test_a_manifests_data_parallel_worker_is_not_predicted_as_one_replica(graph):
    plan = graph.use("beta", with_flags("-dp=2"), KNOWN, ('gpu: "1"', 'gpu: "2"')).plan("team.yaml")

    with pytest.raises(UnpredictableError, match="only tensor parallelism"):
        replay_arguments(plan, trace_of(plan.benchmark.workload), 0)


def test_a_short_flag_downloads_its_draft_model_and_marks_faked_acceptance(graph):
    config = '{"model": "lab/other-draft", "rejection_sample_method": "synthetic"}'
    deployment = (
        graph.use("beta", ("--speculative-config=$(SPECULATION)", f"-sc\n                - '{config}'"))
        .plan("team.yaml")
        .deployment
    )

    assert [each.repository for each in deployment.checkpoints] == ["lab/tiny", "lab/other-draft"]
    assert deployment.faked_acceptance == ("rejection_sample_method: synthetic",)


def connector(**extra):
    return {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": extra}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--tensor-parallel-size=8"], "tensor-parallel-size is 8, so the worker needs 8 GPUs, but it has 1"),
        (["-tp", "2", "-pp", "2"], "needs 4 GPUs (tensor-parallel-size 2 x pipeline-parallel-size 2)"),
        (
            ["--kv-offloading-size", "500"],
            "host cache of 500 GiB + 8 GiB of shared memory = 508 GiB, but its limit is 16",
        ),
        (["--kv-transfer-config", json.dumps(connector(cpu_bytes_to_use=2**36))], "host cache of 64 GiB"),
        (
            ["--kv-transfer-config", json.dumps(connector(connectors=[{}, connector(cpu_bytes_to_use=2**36)]))],
            "host cache of 64 GiB",
        ),
        (["--max-num-sqs", "8"], "max-num-sqs is not a known option of this engine. Did you mean max-num-seqs?"),
        (["-tp", "0"], "1 or more"),
        (["--decode-context-parallel-size", "4"], "is 4, which does not divide the 1"),
        (["--gpu-memory-utilization", "85"], "at most 1"),
        (["--enforce-eager", "true"], "takes no value"),
        (["--max-num-seqs 8"], "two items"),
        (["--max-num-seqs=64", "--max-num-batched-tokens=32"], "below max-num-seqs (64)"),
    ],
)
def test_a_manifest_gets_the_flag_rules_and_the_memory_rules(graph, flags, words):
    small = (LIMITS, 'limits: {nvidia.com/gpu: "1", memory: 16Gi}')

    assert graph.use("beta", small).said() == ""
    (said,) = graph.use("beta", with_flags(*flags), small).said().split("\n")
    assert said.startswith("serving.manifest: ")
    assert words in said


def test_a_manifests_kv_cache_must_hold_one_full_context(graph):
    graph.use("beta", with_flags("--gpu-memory-utilization=0.2"), KNOWN, ("len=4096", "len=40960"))

    assert "40,960 tokens need 4.4 GiB of KV cache" in graph.said("hardware.instanceType=g6.12xlarge")


@pytest.mark.parametrize(("flag", "fits"), [("-tp=4", True), ("-pp=4", True), ("-dp=4", False), ("--seed=1", False)])
def test_the_weights_must_fit_the_gpus_that_share_one_copy(graph, flag, fits):
    graph.use("beta", with_flags(flag), (MODEL, "- --model=google/gemma-4-31B-it"), ('gpu: "1"', 'gpu: "4"'))

    said = graph.said("hardware.instanceType=g6.12xlarge", "hardware.nodes=2")

    assert ("but one GPU offers" not in said, said == "") == (fits, fits)


def test_idle_gpus_add_no_room_and_each_copy_has_its_own_host_cache(graph):
    def read(gpus, *flags):
        graph.use("beta", with_flags("--kv-offloading-size=10", *flags), KNOWN, ('gpu: "1"', f'gpu: "{gpus}"'))
        return graph.checked()["kvCache"], graph.plan("team.yaml").deployment.groups[0].host_cache_bytes / 2**30

    one, _ = read(1)

    assert (read(4), read(4, "-dp=4")) == ((one, 10), (one, 40))


def test_a_host_cache_that_is_a_multiple_of_the_gpus_counts(graph):
    sglang = "serving={engine: sglang, image: 'example.com/sglang:1.5.0'}"
    cache = "serving.engineConfig={enable-hierarchical-cache: true, mem-fraction-static: 0.9, hicache-ratio: %s}"

    assert "serving.memoryGi" not in graph.errors("l4", sglang, cache % 0.5)
    assert "host cache of" in graph.errors("l4", sglang, cache % 4)["serving.memoryGi"]


@pytest.mark.parametrize(
    ("more", "words"),
    [("--host, 127.0.0.1", "host is loopback"), ("--api-key, $(KEY)", "sends no key"), ("stray", "neither a flag")],
)
def test_a_plain_server_that_would_not_answer_is_refused(graph, more, words):
    graph.use("beta").write("deploy.yaml", PLAIN.replace("0.6B, ", f"0.6B, {more}, "))

    assert words in graph.said()


@pytest.mark.parametrize(("port", "more", "passes"), [(9090, "", True), (8081, "", False), (8081, "8081", True)])
def test_a_probe_on_a_port_that_nothing_listens_on_is_refused(graph, port, more, passes):
    probe = f"startupProbe: {{httpGet: {{path: /live, port: {port}}}}}\n              resources:"
    home = "- {name: HF_HOME, value: /cache}"
    other = (home, f"{home}\n                - {{name: OTHER_PORT, value: '{more}'}}")

    said = graph.use("beta", ("resources:", probe), other).said()

    assert (said == "", "port 8081, but it listens on 9090" in said) == (passes, not passes)


def test_another_version_of_an_engine_may_know_other_flags(graph):
    graph.use("beta", with_flags("--max-num-sqs", "8", "--kv-cache-dtype=fp6"), (":1.5.0", ":1.9.0"))

    assert graph.said() == ""
    assert all(word in graph.said(warning=True) for word in ("max-num-sqs", "fp6"))


@pytest.mark.parametrize(
    ("stack", "setting", "words"),
    [
        (
            "rtx5090",
            f"serving.engineConfig.kv-transfer-config={json.dumps(connector(cpu_bytes_to_use=2**36))}",
            "host cache of 64 GiB",
        ),
        ("l4", "serving.engineConfig.turbo=true", "not a known option"),
        ("l4", "serving.args=[--turbo]", "not a known option"),
    ],
)
def test_a_recipe_that_cannot_start_is_refused(graph, stack, setting, words):
    assert [words in str(each) for each in graph.review(stack, setting).findings.problems if not each.warning] == [True]


def test_a_plain_deployment_is_read_and_gets_a_port_and_a_probe(graph):
    graph.use("beta").write("deploy.yaml", PLAIN)

    checked = graph.checked()
    bound = bind(graph.plan("team.yaml").deployment, PodSetup(claim="c"), WorkerPlacement(memory_gi=3))

    assert (checked["ok"], checked["deployment"]["checkpoints"]) == (True, ["Qwen/Qwen3-0.6B"])
    (worker,) = bound.components.values()
    assert worker.main["ports"] == [{"name": "http", "containerPort": 9000}]
    assert [worker.main[f"{kind}Probe"]["httpGet"]["port"] for kind in ("readiness", "liveness")] == [9000, 9000]
    assert worker.resources("requests") == {"cpu": "1", "memory": "3Gi"}
    assert bound.manifest["spec"]["selector"]["matchLabels"].items() <= worker.metadata["labels"].items()
