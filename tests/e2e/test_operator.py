"""The faults of the real Dynamo operator, which the sandbox's mock reproduces, and the nodes' copy of a model."""

import json
import time
import uuid

import pytest

from dynorig_components.kube.admission import dry_run_serving
from dynorig_components.kube.api import Connection, KubeApi
from dynorig_components.kube.operator import GraphWatch
from dynorig_components.kube.release import Servers, blocker, release_workers, workers_of
from dynorig_perf.endpoint import PodGroup
from dynorig_perf.errors import RunError
from tests.e2e.harness import HUB, SMALL, eventually
from tests.e2e.test_faults import UP, Team, fault
from tests.perf.test_workloads import lines

IMAGE = "nvcr.io/nvidia/ai-dynamo/tensorrtllm-runtime:1.5.0-gemma-4-31b-dev.1"


@pytest.fixture(scope="module")
def team(cluster, tmp_path_factory):
    return Team(tmp_path_factory.mktemp("team"), cluster, "team")


@pytest.fixture
def api(team, cluster):
    return KubeApi(Connection(namespace="team", kubeconfig=str(cluster.kubeconfig)))


def idle_graph(**main):
    """Two workers that only sleep."""
    name = f"idle-{uuid.uuid4().hex[:6]}"
    labels = {"dynorig.io/serving": name, "dynorig.io/role": "worker", "dynorig.io/spec": "h1"}
    container = {"name": "main", "image": IMAGE, "args": ["trap exit TERM; sleep 600 & wait"], **main}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [container]}}
    return {
        "apiVersion": "nvidia.com/v1beta1",
        "kind": "DynamoGraphDeployment",
        "metadata": {"name": name},
        "spec": {"components": [{"name": "agg", "type": "worker", "replicas": 2, "podTemplate": template}]},
    }


def create(api, graph):
    api.request("POST", api.path("dynamographdeployments"), body=graph).raise_for_status()
    return graph["metadata"]["name"]


def running(api, name):
    assert eventually(lambda: [pod["status"]["phase"] for pod in workers_of(api, name)] == ["Running"] * 2, 60)
    return {pod["metadata"]["name"] for pod in workers_of(api, name)}


def dry_run(cluster, graph, **more):
    connection = {"namespace": "team", "kubeconfig": str(cluster.kubeconfig)}
    return dry_run_serving({"connection": connection, "manifest": json.dumps(graph), "stack": "team", **more})


@pytest.mark.parametrize(
    ("main", "said"),
    [
        ({"image": "example.com/engine:25.08.1"}, "runtimeVersionOverride"),
        ({"env": [{"name": "A"}, {"name": "A"}]}, "duplicate entries"),
        ({"imagePolicy": "Never"}, "imagePolicy"),
    ],
)
def test_the_dry_run_reports_what_the_webhook_rejects(team, cluster, main, said):
    with pytest.raises(RunError, match=f"would reject.*{said}"):
        dry_run(cluster, idle_graph(**main))


def test_the_dry_run_creates_nothing_and_never_takes_over_an_object(team, api, cluster):
    graph = idle_graph()
    name = graph["metadata"]["name"]
    assert dry_run(cluster, graph) == {}
    assert api.get("dynamographdeployments", name) is None

    team.sh(f"kubectl -n team create configmap {name}-config")

    with pytest.raises(RunError, match=f"already has the ConfigMap {name}-config"):
        dry_run(cluster, graph, configMaps=[f"{name}-config"])


def test_a_deployment_that_the_api_rejects_fails_the_wait_with_its_cause(api):
    name = create(api, idle_graph(resources={"requests": {"cpu": "2"}, "limits": {"cpu": "1"}}))
    groups = [PodGroup(name="worker", role="aggregated", replicas=2, spec_hash="h1")]
    watch = GraphWatch(api, name, groups, clock=lambda: 3 * time.monotonic())

    with pytest.raises(RunError, match="must be less than or equal to cpu limit"):
        eventually(lambda: not watch.pending(has_pods=False, pods_ready=False), 60)

    assert api.get("dynamographdeployments", name)["status"]["state"] == "pending"
    api.delete("dynamographdeployments", name)


def test_the_release_starts_no_new_worker_though_the_operator_recreates_deployments(api):
    graph = idle_graph()
    graph["metadata"]["finalizers"] = ["nvidia.com/finalizer", "example.com/slow"]  # The graph outlives the release.
    name = create(api, graph)
    before = running(api, name)

    release_workers(api, Servers({name: True}), progress=print)

    time.sleep(1)
    assert all("deletionTimestamp" in pod["metadata"] for pod in workers_of(api, name))
    scheduled = {event["involvedObject"]["name"] for event in api.list("events") if event["reason"] == "Scheduled"}
    assert {pod for pod in scheduled if pod.startswith(name)} == before


def test_without_the_operator_workers_are_released_and_the_printed_commands_remove_the_graph(team, api, cluster):
    name = create(api, idle_graph())
    running(api, name)
    team.sh("kubectl get validatingwebhookconfigurations -o json >webhooks.json")
    cluster.pause_operator()
    try:
        release_workers(api, Servers({name: True}), progress=print)
        remove_webhooks, patch = blocker(api, name).splitlines()[1:]

        assert "failed calling webhook" in team.sh(patch, code=1).stderr
        team.sh(f"{remove_webhooks} && sleep 1 && {patch}")
    finally:
        cluster.resume_operator()
        team.sh("kubectl create -f webhooks.json || true")

    assert api.get("dynamographdeployments", name) is None
    assert eventually(lambda: not workers_of(api, name), 30)


def test_undoing_a_crashing_spec_serves_again_within_two_minutes_and_new_components_replace_the_graph(team):
    # The one worker takes every GPU. The operator drops the empty value, and so takes over that field.
    good = {"gpusPerWorker": 8, "env": {"EMPTY": ""}}
    team.configure(serving=good, enabled=False)
    team.sh(UP)
    team.configure(serving=good | fault("crash"), enabled=False)
    crashed = team.failed_up()
    assert "crashed with exit code 1. Its last log lines: |" in crashed
    assert "GPU state: still on" in crashed
    assert team.outputs()["endpoint"] == ""
    team.configure(serving=good, enabled=False)

    output = team.sh(UP).output

    assert "which an unfinished rollout left behind" in output
    waited = int(output.partition("answered a chat completion after ")[2].split()[0])
    print(f"Served again after {waited} s")
    assert waited < 120
    (graph,) = team.json("kubectl -n team get dgd -l dynorig.io/stack=team -o json")["items"]
    assert graph["metadata"]["annotations"]["nvidia.com/enable-grove"] == "false"

    team.configure(serving={"prefill": {"workers": 1}}, enabled=False)
    steps = team.json("pulumi preview -s team --json")["steps"]
    assert "replace" in [step["op"] for step in steps if step["urn"].endswith("::server-graph")]


def test_eight_workers_read_the_model_from_the_pvc_once_and_a_restart_reads_it_no_more(team, api):
    team.configure(serving={"workers": 8}, cluster={"localDisk": "/var/lib/nvme"}, enabled=False)
    team.sh(UP)
    name = "gemma4-31b-agg-b200-agentic"

    def copies():
        logs = {each["metadata"]["name"] for each in workers_of(api, name)}
        return {pod: api.log(pod, container="local-copy") for pod in logs}

    first = copies()
    assert sorted(log.count("Copying ") for log in first.values()) == [0] * 7 + [2]  # The model and its draft model.

    team.sh(f"kubectl -n team delete pod {min(first)}")

    (new,) = eventually(lambda: [pod for pod, log in copies().items() if pod not in first and log.count("\n") == 2])
    assert copies()[new].count("is already on the node") == 2
    weights = "/model-cache/pinned/nvidia/Gemma-4-31B-IT-NVFP4/main/model-00001-of-00002.safetensors"
    disks = team.sh(f"kubectl -n team exec {max(first)} -c main -- stat -Lc %d {weights} /model-cache/hub /model-cache")
    weights_disk, node_disk, pvc_disk = disks.stdout.split()
    assert weights_disk == node_disk != pvc_disk

    team.sh(f"kubectl -n team exec {max(first)} -c main -- sh -c 'mkdir $TRITON_CACHE_DIR'")
    team.sh(f"kubectl -n team exec {max(first.keys() - {max(first)})} -c main -- sh -c 'rmdir $TRITON_CACHE_DIR'")


def test_a_change_to_the_frontend_keeps_the_workers_and_is_measured_through_all_its_replicas(team):
    if not team.workers():  # The test above leaves workers.
        team.configure(enabled=False)
        team.sh(UP)
    serving = team.json("pulumi config get -s team dynorig:serving --json")["objectValue"]
    cluster = team.json("pulumi config get -s team dynorig:cluster --json")["objectValue"]
    workers = team.workers()
    frontend = {"replicas": 2, "args": ["--router-replica-sync"], "env": {"DYN_ROUTER_TEMPERATURE": "0.5"}}
    team.configure(serving=serving | {"frontend": frontend}, cluster=cluster)

    team.sh(UP)

    assert (team.workers(), len(team.names("pods -l dynorig.io/role=frontend"))) == (workers, 2)
    assert team.outputs()["metrics"]["valid"]


def test_two_graphs_in_one_namespace_are_each_measured_and_kv_routing_finds_a_conversations_history(team):
    rows = [
        {"session_id": session, "input_length": 100 if turn else 2000, "output_length": 8, "delay": 50 * turn}
        for turn in range(4)
        for session in range(15)
    ]
    (team.folder / "chats.jsonl").write_text(lines(rows))
    load = {"concurrency": None, "requestRate": 10, "goodput": {"ttftMs": 60_000}}
    load["workload"] = {"kind": "trace", "source": "chats.jsonl", "timeUnit": "ms"}
    routed = {"workers": 4, "router": "kv", "kvEvents": True}
    team.configure(serving=routed, enabled=False)
    team.sh(UP)
    team.configure(serving=routed, **load)
    team.write_stack(
        "other",
        recipe="b200",
        cluster={"kind": "existing", "namespace": "team", "claim": "cache"},
        download={"endpoint": HUB},
        serving={"name": "neighbour", "workers": 3, "router": "round-robin", "kvEvents": False},
        benchmark=SMALL | load,
    )

    team.sh(f"pulumi stack init other && {UP.replace('team', 'other')} && {UP}")

    results = [team.results(stack)[-1] for stack in ("team", "other")]
    assert [(each["valid"], each["provenance"]["gpus"]) for each in results] == [(True, 4), (True, 3)]
    (kv,), (round_robin,) = (each["points"] for each in results)
    for point in (kv, round_robin):
        assert (point["requests"]["complete"], point["conversations"], point["goodPercent"]) == (60, 15, 100)
    assert kv["cacheHitPercent"] > round_robin["cacheHitPercent"] + 10
