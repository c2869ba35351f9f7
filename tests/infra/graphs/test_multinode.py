"""Workers that span nodes, and the parallelism inside one."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from dynorig.config.pods import planned_pods
from dynorig.export.objects import export_objects
from dynorig.offline.mocks import manifests
from dynorig.program.stack import deploy
from dynorig_components.deployment.components import components_of
from dynorig_components.deployment.multinode import AWAIT_FOLLOWERS
from dynorig_components.manifests.pods import digest
from dynorig_components.specs.deployment import GRAPH

IMAGES = {
    engine: f"nvcr.io/nvidia/ai-dynamo/{name}-runtime:1.5.0"
    for engine, name in {"vllm": "vllm", "sglang": "sglang", "trtllm": "tensorrtllm"}.items()
}
BENCHMARK = {
    "warmup": {"requests": 0},
    "workload": {"kind": "fixed", "requests": 4, "inputTokens": 64, "outputTokens": 8},
}
SH, PYTHON = ["/bin/sh", "-c"], ["python3"]
VLLM = "python3 -m dynamo.vllm --model lab/tiny"
SGLANG = "python3 -m dynamo.sglang --model-path lab/tiny --tp 16"
TRTLLM = "python3 -m dynamo.trtllm --model-path lab/tiny --tensor-parallel-size 16"
BY_HAND = "--nnodes $(LWS_GROUP_SIZE) --dist-init-addr $(LWS_LEADER_ADDRESS):5000 --node-rank"
RAY = {"nvidia.com/vllm-distributed-executor-backend": "ray"}
GB200 = "hardware={instanceType: p6e-gb200.36xlarge, nodes: 18}"
DOMAIN = {
    "apiVersion": "resource.nvidia.com/v1beta1",
    "kind": "ComputeDomain",
    "metadata": {"name": "domain", "namespace": "theirs"},
    "spec": {"numNodes": 0, "channel": {"resourceClaimTemplate": {"name": "channel"}}},
}


def write(graph, serving):
    hardware = {"instanceType": "p6-b200.48xlarge", "nodes": 4}
    graph.write("team.yaml", yaml.safe_dump({"hardware": hardware, "serving": serving, "benchmark": BENCHMARK}))
    return graph


def recipe(graph, engine, **keys):
    serving = {"name": "team", "model": "lab/tiny", "engine": engine, "image": IMAGES[engine], "contextLength": 4096}
    return write(graph, serving | {"transport": "tcp"} | keys)


def manifest(graph, command, args, *, nodes=2, gpus=8, replicas=1, annotations=None, pod=None, others=()):
    image = IMAGES[next(engine for engine in IMAGES if f"dynamo.{engine}" in str([command, args]))]
    main = {"name": "main", "image": image, "command": command, "args": args}
    main["resources"] = {"limits": {"nvidia.com/gpu": gpus}}
    template = {"metadata": {"annotations": annotations or {}}, "spec": {"containers": [main], **(pod or {})}}
    worker = {"name": "agg", "type": "worker", "replicas": replicas, "podTemplate": template}
    worker |= {"multinode": {"nodeCount": nodes}} if nodes > 1 else {}
    frontend = {
        "name": "Frontend",
        "type": "frontend",
        "podTemplate": {"spec": {"containers": [{"name": "main", "image": image}]}},
    }
    spec = {"components": [frontend, worker]}
    served = {"apiVersion": "nvidia.com/v1beta1", "kind": GRAPH, "metadata": {"name": "team"}, "spec": spec}
    graph.write("deploy.yaml", yaml.safe_dump_all([served, *others]))
    return write(graph, {"manifest": "deploy.yaml"})


def claiming(graph, *others):
    pod = {"resourceClaims": [{"name": "channel", "resourceClaimTemplateName": "channel"}]}
    return manifest(graph, SH, [f"{VLLM} --tensor-parallel-size 8"], gpus=4, pod=pod, others=others)


def template(device_class):
    spec = {"spec": {"devices": {"requests": [{"name": "a", "exactly": {"deviceClassName": device_class}}]}}}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": "channel"},
        "spec": spec,
    }


def applied(graph, *sets):
    """The objects by kind."""
    plan = graph.plan("team.yaml", *sets)
    return {each["kind"]: each for each in manifests(lambda: deploy(plan, results=Path("results")), "team", {})}


def worker_of(objects):
    return components_of(objects[GRAPH])[-1]


@pytest.mark.slow
@pytest.mark.parametrize("engine", IMAGES)
def test_a_recipe_spans_nodes_with_a_command_that_the_operator_completes(graph, engine):
    recipe(graph, engine, workers=2, gpusPerWorker=16, nodesPerWorker=2)

    worker, plan = worker_of(applied(graph)), graph.plan("team.yaml")

    assert graph.said() == ""
    assert (worker.replicas, worker.nodes, worker.resources("limits")["nvidia.com/gpu"]) == (2, 2, "8")
    assert (worker.main["command"], worker.main["args"][:2]) == (PYTHON, ["-m", f"dynamo.{engine}"])
    assert (plan.gpus, plan.deployment.workers, plan.deployment.groups[0].tensor_parallel) == (32, 2, 16)
    last = worker.pod["initContainers"][-1]["name"]
    assert (last == "wait-for-followers") == (engine == "trtllm")


def test_each_pod_requests_what_a_worker_of_its_size_would(graph):
    def workers(**keys):
        pods = planned_pods(recipe(graph, "vllm", **keys).plan("team.yaml"))
        return [pod for pod in pods if pod.role == "worker"]

    assert workers(workers=2, gpusPerWorker=16, nodesPerWorker=2) == workers(workers=4, gpusPerWorker=8)


def test_prefill_workers_have_their_own_node_count(graph):
    recipe(graph, "sglang", gpusPerWorker=16, nodesPerWorker=2, prefill={"gpusPerWorker": 8, "nodesPerWorker": 1})

    groups = graph.plan("team.yaml").deployment.groups

    assert [(each.role, each.nodes, each.gpus) for each in groups] == [("prefill", 1, 8), ("decode", 2, 16)]
    assert "1 decode x 16 GPU on 2 nodes" in graph.review("team.yaml").as_text()
    assert graph.said() == ""


@pytest.mark.parametrize(
    ("engine", "keys", "tensor_parallel"),
    [
        ("vllm", {"engineConfig": {"pipeline-parallel-size": 2, "data-parallel-size": 2}}, 2),
        ("vllm", {"args": ["-pp", "4"]}, 2),
        ("sglang", {"engineConfig": {"pp-size": 2}}, 4),
        ("sglang", {"engineConfig": {"dp-size": 4}}, 2),
        ("trtllm", {"engineConfig": {"pipeline_parallel_size": 2}}, 4),
        ("vllm", {"gpusPerWorker": 16, "nodesPerWorker": 2, "engineConfig": {"pipeline-parallel-size": 2}}, 8),
    ],
)
def test_tensor_parallelism_takes_the_gpus_that_other_kinds_leave(graph, engine, keys, tensor_parallel):
    recipe(graph, engine, **{"gpusPerWorker": 8} | keys)

    assert graph.said() == ""
    assert graph.plan("team.yaml").deployment.groups[0].tensor_parallel == tensor_parallel


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"nodesPerWorker": 1}, "set serving.nodesPerWorker to 2"),
        ({"nodesPerWorker": 3}, "serving.gpusPerWorker: is 16, which cannot be shared evenly"),
        ({"nodesPerWorker": 8}, "a worker spans 8 nodes"),
        ({"workers": 3}, "set hardware.nodes to 6"),
        ({"engineConfig": {"pipeline-parallel-size": 3}}, "which pipeline-parallel-size 3 does not divide"),
        ({"engineConfig": {"data-parallel-size": 2}}, "data-parallel vLLM across nodes"),
        ({"engineConfig": {"nnodes": 4}}, "Set serving.nodesPerWorker instead"),
        ({"args": ["--pipeline-parallel-size=2"]}, "each followed by a separate number"),
        ({"dynamo": False}, "only Dynamo's operator joins pods"),
    ],
)
def test_a_recipe_that_cannot_span_nodes_says_why(graph, keys, said):
    assert said in recipe(graph, "vllm", **{"gpusPerWorker": 16, "nodesPerWorker": 2} | keys).said()


@pytest.mark.parametrize("gpus", [1, 16])
def test_gpus_that_the_nodes_do_not_divide_are_counted_as_written(graph, gpus):
    recipe(graph, "vllm", gpusPerWorker=gpus, nodesPerWorker=3)

    (error,) = graph.said().splitlines()

    assert f"is {gpus}, which cannot be shared evenly" in error
    assert f"1 worker x {gpus} GPU" in graph.said(warning=True)


@pytest.mark.parametrize(
    ("command", "args"),
    [
        (PYTHON, f"{VLLM} --tensor-parallel-size 8 --pipeline-parallel-size 2".split()[1:]),
        (SH, [f"ulimit -l unlimited && exec {VLLM} \\\n  --tensor-parallel-size 16\n"]),
        (SH, [SGLANG]),
        ([*SH, 'exec python3 "$@"', "--"], f"{SGLANG} {BY_HAND} $(LWS_WORKER_INDEX)".split()[1:]),
        (SH, [f"{TRTLLM}\n"]),
        (PYTHON, [*TRTLLM.split()[1:], "--override-engine-args", '{"max_batch_size": 8}']),
    ],
)
def test_a_command_whose_pods_get_their_ranks_is_accepted(graph, command, args):
    manifest(graph, command, args)

    assert graph.said() == ""
    assert graph.checked()["deployment"]["gpus"] == 16


@pytest.mark.parametrize(
    ("command", "args", "said"),
    [
        (SH, [f"{VLLM} --tensor-parallel-size=16"], "would read no parallel size"),
        (SH, [f"{VLLM} -tp 16"], "would read no parallel size"),
        (SH, [f"TP=16; {VLLM} --tensor-parallel-size $TP"], "would read no parallel size"),
        (f"{VLLM} --tensor-parallel-size 16".split(), [], "would read no parallel size"),
        (SH, [f"{VLLM} --tensor-parallel-size 8 --data-parallel-size 2"], "data-parallel vLLM"),
        (SH, [f"{VLLM} --tensor-parallel-size 16 --distributed-executor-backend ray"], "image lacks"),
        (SH, [f"{VLLM} --tensor-parallel-size 16 --master-port 1234"], "--master-port would be wrong"),
        ([*SH, SGLANG], [], "would not find where"),
        ([*SH, 'exec python3 "$@"', "--"], SGLANG.split()[1:], "would not find where"),
        (SH, [f"{SGLANG}\n# The end of sglang\n"], "would not find where"),
        (SH, [f"{SGLANG} --use-sglang-tokenizer true"], "in the middle of --use-sglang-tokenizer"),
        ([*SH, f"{SGLANG} {BY_HAND} $LWS_WORKER_INDEX"], [], "has no `args`"),
        (SH, [f"{SGLANG} {BY_HAND} 0"], "--node-rank would be wrong for its followers"),
        (SH, [SGLANG.replace("--tp 16", "--tp 8 --dp-size 2")], "SGLang rejects across nodes"),
        (SH, [f"exec {TRTLLM}"], "takes one program"),
        (SH, [f"cd /tmp && {TRTLLM}"], "takes one program"),
        (SH, [f"""{TRTLLM} --override-engine-args '{{"max_batch_size": 8}}'"""], "changes its arguments"),
        (SH, [TRTLLM.replace("16", "8")], "16 MPI ranks"),
    ],
)
def test_a_command_that_the_operator_would_silently_get_wrong_is_refused(graph, command, args, said):
    assert said in manifest(graph, command, args).said()


def test_ray_by_annotation_is_refused_for_dynamos_image(graph):
    args = f"{VLLM} --tensor-parallel-size 16".split()[1:]

    assert "image lacks" in manifest(graph, PYTHON, args, annotations=RAY).said()


@pytest.mark.parametrize(("replicas", "longest"), [(10, 38), (11, 37)])
def test_graph_and_component_may_have_the_length_that_a_statefulset_leaves(graph, replicas, longest):
    manifest(graph, SH, [SGLANG], replicas=replicas)

    def is_refused(length):
        return "followers' StatefulSet" in graph.said(f"serving.name={'n' * (length - len('agg'))}")

    assert (is_refused(longest), is_refused(longest + 1)) == (False, True)


@pytest.mark.slow
@pytest.mark.parametrize(("gpus", "kept_apart"), [(8, True), (16, False)])
def test_pods_that_could_share_a_node_are_kept_apart(graph, gpus, kept_apart):
    recipe(graph, "vllm", gpusPerWorker=gpus, nodesPerWorker=2)

    assert ("podAntiAffinity" in worker_of(applied(graph)).pod.get("affinity", {})) == kept_apart


@pytest.mark.slow
def test_only_a_switch_between_one_node_and_several_replaces_the_graph(graph):
    def shape(nodes):
        objects = applied(recipe(graph, "vllm", gpusPerWorker=8, nodesPerWorker=nodes))
        return objects[GRAPH]["metadata"]["annotations"]["dynorig.io/components"]

    assert shape(1) == digest(["nvidia.com/v1beta1", "Frontend", "agg"]), "the shape of every graph that is deployed"
    assert shape(1) != shape(2) == shape(4)


def test_tensorrt_llms_leader_waits_until_its_follower_listens():
    """The follower's name is made from the leader's, and here only the follower's resolves."""
    resolve = "import socket; c = socket.create_connection\n"
    resolve += "socket.create_connection = lambda to, **k: c(({'g-0-1.g.ns': '127.0.0.1'}[to[0]], to[1]), **k)\n"
    with socket.socket() as sshd:
        sshd.bind(("127.0.0.1", 0))
        command = [sys.executable, "-c", resolve + AWAIT_FOLLOWERS, str(sshd.getsockname()[1])]
        env = os.environ | {"LWS_GROUP_SIZE": "2", "LWS_LEADER_ADDRESS": "g-0.g.ns"}
        subprocess.run(command, env=env | {"LWS_WORKER_INDEX": "1"}, check=True, timeout=30)
        with subprocess.Popen(command, env=env | {"LWS_WORKER_INDEX": "0"}, stdout=subprocess.PIPE) as leader:
            leader.stdout.readline()
            with pytest.raises(subprocess.TimeoutExpired):
                leader.wait(0.3)
            sshd.listen()
            assert leader.wait(30) == 0


@pytest.mark.slow
def test_a_compute_domain_is_renamed_applied_and_exported_with_its_graph(graph):
    claiming(graph, DOMAIN, template("compute-domain-default-channel.nvidia.com"))
    sets = ("cluster={kind: existing}", "serving.name=copy")

    objects, exported = applied(graph, *sets), export_objects(graph.plan("team.yaml", *sets), [], {}, None).server

    assert graph.said(GB200) == ""
    assert "is left out" in graph.said(*sets, warning=True)
    for each in (objects, {each["kind"]: each for each in exported}):
        domain = each["ComputeDomain"]
        assert "ResourceClaimTemplate" not in each
        assert (domain["metadata"]["name"], domain["metadata"].get("namespace") == "theirs") == ("copy-domain", False)
        assert domain["spec"]["channel"]["resourceClaimTemplate"] == {"name": "copy-channel"}
        assert worker_of(each).pod["resourceClaims"] == [
            {"name": "channel", "resourceClaimTemplateName": "copy-channel"}
        ]


def test_a_claimed_compute_domain_is_supplied_unless_the_namespace_may_have_it(graph):
    claiming(graph)

    def channels(*sets):
        return [each["spec"]["channel"] for each in graph.plan("team.yaml", *sets).deployment.extra_objects]

    assert graph.said(GB200) == ""
    assert channels(GB200) == [{"resourceClaimTemplate": {"name": "channel"}}]
    assert channels("cluster={kind: existing, namespace: ours}") == []


@pytest.mark.parametrize(
    ("other", "said"),
    [
        (DOMAIN, "NVLink does not join"),
        (template("gpu.nvidia.com"), "takes GPUs through"),
        (template("rdma.example.com"), "offer no such devices"),
    ],
)
def test_a_claim_that_cannot_be_met_or_counted_is_refused(graph, other, said):
    assert said in claiming(graph, other).said()


@pytest.mark.parametrize(
    ("decode", "prefill", "nodes"),
    [
        ((1, 16, 2), (1, 8, 2), 4),  # The halves of the prefill worker may not share the third node.
        ((1, 16, 2), (2, 8, 2), 4),
        ((2, 4, 1), (1, 8, 4), 4),
        ((1, 8, 2), (1, 8, 2), 2),
    ],
)
def test_the_pool_must_give_each_pod_of_a_worker_its_own_node(graph, decode, prefill, nodes):
    keys = ("workers", "gpusPerWorker", "nodesPerWorker")
    recipe(graph, "vllm", **dict(zip(keys, decode, strict=True)), prefill=dict(zip(keys, prefill, strict=True)))

    assert graph.said(f"hardware.nodes={nodes}") == ""
    assert f"set hardware.nodes to {nodes}." in graph.said(f"hardware.nodes={nodes - 1}")


def test_an_odd_tensor_parallel_size_is_told_apart_from_the_workers_gpus(graph):
    recipe(graph, "vllm", gpusPerWorker=12, nodesPerWorker=2, engineConfig={"pipeline-parallel-size": 2})

    assert "is 12 (tensor-parallel-size 6 x pipeline-parallel-size 2)" in graph.said(warning=True)
    assert "Make the tensor parallel size one of 1, 2, 4, 8." in graph.said("serving.model=Qwen/Qwen3-0.6B")


def test_a_worker_that_spans_nodes_with_nvlink_needs_a_compute_domain_or_to_do_without(graph):
    manifest(graph, SH, [SGLANG], nodes=4, gpus=4)

    assert "claims no compute domain" in graph.said(GB200)
    assert graph.said(GB200, "serving.transport=nvlink") == ""
    assert "claims no compute domain" not in graph.said()
    for variable in ("NCCL_MNNVL_ENABLE=0", "NCCL_P2P_DISABLE=1"):
        assert manifest(graph, SH, [f"{variable} {SGLANG}"], nodes=4, gpus=4).said(GB200) == ""
