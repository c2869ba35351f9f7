"""Graphs as people write them: each either runs, or is rejected offline with its true fault."""

import copy
from collections import Counter

import pytest

from dynorig.config.manifest_file import placeholders
from dynorig.program.provenance import manifest_changes
from dynorig.sandbox.operator import admission, objects, versions
from tests.infra.graphs.test_binding import EXISTING, SELECTOR, applied

REPLICAS = "      replicas: 2\n"
COMMAND = "command: [python3, -m, dynamo.vllm]"
HOME = "- {name: HF_HOME, value: /cache}"
FRONTEND_END = "    - name: VllmDecodeWorker"
WRITER = "      subComponentType: decode\n"


def in_worker(*lines):
    return COMMAND, "\n              ".join([COMMAND, *lines])


def in_frontend(*lines):
    return FRONTEND_END, "".join(f"              {line}\n" for line in lines) + FRONTEND_END


def pods(graph, *sets):
    """By component, the pods that the mock operator makes of the applied graph, which its webhook must accept."""
    found = copy.deepcopy(applied(graph, *sets)[1])
    assert list(admission.errors(found, None)) == []
    found["metadata"]["uid"], made = "g", {}
    for component in versions.components(found["spec"]):
        dcd = objects.component_deployment(found, component, "0123abcd")
        dcd["metadata"]["uid"] = "d"
        made[component["name"]] = objects.deployment(dcd)["spec"]["template"]["spec"]
    return made


def probed_ports(pod):
    main = pod["containers"][0]
    named = {each.get("name"): each["containerPort"] for each in main["ports"]}
    ports = [probe["httpGet"]["port"] for key, probe in main.items() if key.endswith("Probe")]
    return {named[port] if isinstance(port, str) else port for port in ports}


@pytest.mark.slow
@pytest.mark.parametrize("path", ["/shared-model-cache", "/local-model-cache", "/model-cache"])
def test_the_local_copy_collides_with_no_mount_of_the_file(graph, path):
    graph.use("beta", ("/cache", path), ("name: cache", f"name: {path[1:]}"))

    pod = pods(graph)["VllmDecodeWorker"]

    assert pod["initContainers"][0]["name"] == "local-copy"
    assert max(Counter(each["mountPath"] for each in pod["containers"][0]["volumeMounts"]).values()) == 1
    assert max(Counter(each["name"] for each in pod["volumes"]).values()) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("name", "path"), [("dynorig-cache", "/scratch"), ("scratch", "/dynorig-cache")])
def test_the_added_cache_collides_with_no_volume_of_the_file(graph, name, path):
    mount = f"              volumeMounts: [{{name: {name}, mountPath: {path}}}]\n"
    graph.use("beta", (FRONTEND_END, f"{mount}          volumes: [{{name: {name}, emptyDir: {{}}}}]\n{FRONTEND_END}"))

    pod = pods(graph)["Frontend"]

    main, volumes = pod["containers"][0], {each["name"]: each for each in pod["volumes"]}
    mounted = {each["mountPath"]: volumes[each["name"]] for each in main["volumeMounts"]}
    home = next(each["value"] for each in main["env"] if each["name"] == "HF_HOME")
    assert "emptyDir" in mounted[path]
    assert "persistentVolumeClaim" in mounted[home]


@pytest.mark.slow
def test_a_mount_where_the_local_copy_would_go_is_kept(graph):
    mount = "- {name: cache, mountPath: /cache}"
    graph.use("beta", (mount, f"{mount}\n                - {{name: cache, mountPath: /cache/hub, subPath: hub}}"))

    mounts = pods(graph)["VllmDecodeWorker"]["containers"][0]["volumeMounts"]

    assert [each["name"] for each in mounts if each["mountPath"] == "/cache/hub"] == ["cache"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "frontend", "worker"),
    [
        (in_worker("ports: [{name: metrics, containerPort: 9090}]"), 8000, 9090),
        (in_worker("ports: [{containerPort: 5557}]"), 8000, 9090),
        (in_worker("ports: [{name: m, containerPort: 9090}]", "startupProbe: {httpGet: {port: m}}"), 8000, 9090),
        ((HOME, f"{HOME}\n                - {{name: DYN_SYSTEM_PORT, value: '8081'}}"), 8000, 8081),
        (in_frontend("ports: [{name: api, containerPort: 8000}]"), 8000, 9090),
        (in_frontend("args: [-m, dynamo.frontend, --http-port, '9000']", "command: [python3]"), 9000, 9090),
        (in_frontend("command: [/start]", "ports: [{name: http, containerPort: 7000}]"), 7000, 9090),
    ],
)
def test_the_operators_probes_reach_the_port_that_is_served(graph, edit, frontend, worker):
    made = pods(graph.use("beta", edit))

    assert (probed_ports(made["Frontend"]), probed_ports(made["VllmDecodeWorker"])) == ({frontend}, {worker})


@pytest.mark.slow
def test_what_needs_grove_is_removed_and_listed_and_the_priority_moves_to_the_pods(graph):
    graph.use(
        "beta",
        ("  components:", "  priorityClassName: inference\n  restart: {id: '1'}\n  components:"),
        ("  name: team\n", "  name: team\n  annotations: {nvidia.com/workload-provider: grove}\n"),
        (REPLICAS, f"{REPLICAS}      minAvailable: 1\n      experimental: {{grove: {{forceScalingGroup: true}}}}\n"),
    )
    plan, found, _ = applied(graph, EXISTING)

    removed = "\n".join(line for line in manifest_changes(plan, found) if ": removed" in line)

    assert all(name in removed for name in ("priorityClassName", "restart", "provider", "minAvailable", "grove"))
    assert {pod["priorityClassName"] for pod in pods(graph, EXISTING).values()} == {"inference"}


@pytest.mark.parametrize(
    ("sample", "edit", "words"),
    [
        ("beta", in_worker("readinessProbe: {httpGet: {port: health}}"), "a probe on the port 'health'"),
        ("beta", in_frontend("resources: {requests: {cpu: '2'}, limits: {cpu: 500m}}"), "above its limit of 500m"),
        ("alpha", ("mountPath: /etc/engine", "mountPath: /opt/models"), "two mounts at /opt/models"),
        ("beta", (REPLICAS, f"{REPLICAS}      experimental: {{gpuMemoryService: {{}}}}\n"), "has gpuMemoryService"),
        ("beta", (REPLICAS, f"{REPLICAS}      experimental: {{failover: {{}}}}\n"), "has failover"),
        ("beta", (REPLICAS, f"{REPLICAS}      experimental: {{checkpoint: {{enabled: true}}}}\n"), "has checkpoint"),
        ("alpha", (WRITER, f"{WRITER}      gpuMemoryService: {{enabled: true}}\n"), "has gpuMemoryService"),
        ("alpha", ("--served-model-name", "--revision v2 --served-model-name"), "revision is ignored"),
        ("alpha", ('gpu: "1"', "gpu: 1"), "in quotes"),
        (
            "beta",
            ("  components:", "  experimental: {kvTransferPolicy: {clusterTopologyName: a}}\n  components:"),
            "needs Grove",
        ),
    ],
)
def test_what_the_operator_or_the_worker_would_not_do_is_rejected(graph, sample, edit, words):
    assert words in graph.use(sample, edit).said(EXISTING)


def test_a_feature_that_is_switched_off_passes(graph):
    assert graph.use("alpha", (WRITER, f"{WRITER}      checkpoint: {{enabled: false}}\n")).said() == ""


@pytest.mark.parametrize(
    ("edit", "name", "right"),
    [
        (("componentType: frontend", "componentType: main"), "Frontend", "frontend"),
        (("componentType: worker\n" + WRITER, "componentType: main\n"), "Writer", "worker"),
    ],
)
def test_a_type_that_the_operator_lacks_is_the_only_problem(graph, edit, name, right):
    assert graph.use("alpha", edit).said() == (
        f"serving.manifest: {name} has the type 'main', which the operator does not have. Use the type {right}."
    )
    assert name not in graph.said(warning=True)


def test_a_default_in_a_script_holds_beside_the_token_secret(graph):
    graph.use("alpha", ('"${MODEL}"', '"${OTHER:-lab/tiny}"'), ("hf-token", "hf-token-secret"))

    assert (graph.said(), graph.checked()["deployment"]["checkpoints"][0]) == ("", "lab/tiny")


def test_a_default_in_a_script_is_not_trusted_beside_a_secret_that_may_set_the_variable(graph):
    graph.use("alpha", ('"${MODEL}"', '"${OTHER:-lab/tiny}"'), ("hf-token", "settings"))

    assert "cannot tell which model Reader loads" in graph.said(EXISTING)


def test_a_placeholder_with_a_default_needs_no_value_and_still_takes_one(graph):
    graph.use("beta", ("lab/tiny\n", "${MODEL:-lab/tiny}\n"), (REPLICAS, "      replicas: ${WORKERS:-3}\n"))

    found = graph.checked()["deployment"]

    assert (found["model"], found["gpus"], placeholders(graph.root / "deploy.yaml")) == ("lab/tiny", 3, [])
    assert graph.checked("serving.manifestValues.MODEL=lab/big")["deployment"]["model"] == "lab/big"


@pytest.mark.slow
def test_a_pull_secrets_placeholder_needs_no_value_and_still_takes_one(graph):
    graph.use("beta", (SELECTOR, "imagePullSecrets: [{name: your-image-pull-secret}]"))

    assert placeholders(graph.root / "deploy.yaml") == []
    assert not pods(graph)["VllmDecodeWorker"].get("imagePullSecrets")
    filled = pods(graph, EXISTING, "serving.manifestValues.your-image-pull-secret=ours")
    assert filled["VllmDecodeWorker"]["imagePullSecrets"] == [{"name": "ours"}]
