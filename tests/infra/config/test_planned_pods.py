"""What a shared cluster asks of every pod."""

import pytest
import yaml

from dynorig.config.load import load_plan
from dynorig.config.pods import planned_pods
from dynorig.program.placement import worker_placement
from dynorig.program.preparation import trial_pods
from dynorig_components.manifests.pods import PodSetup
from dynorig_components.manifests.tenancy import HELPER, pod_amounts, pod_template

EXISTING = "cluster={kind: existing, namespace: lab}"


def templates(plan, **setup):
    pods = trial_pods(plan, PodSetup(claim="c", **setup), worker_placement(plan), guard=plan.cluster.kind != "eks")
    return {pod.name: pod.template for pod in pods}


def containers(template):
    return [*template["spec"].get("initContainers", []), *template["spec"]["containers"]]


def test_every_pod_of_a_plan_is_listed_with_its_requests():
    pods = {pod.name: (pod.role, pod.replicas, pod.cpus, pod.memory_gi) for pod in planned_pods(load_plan("l4"))}

    assert pods == {
        "model-download": ("preparation", 1, 0.25, 1),
        "image-check": ("preparation", 1, 0.05, 0.125),
        "workload-staging": ("preparation", 1, 0.25, 1),
        "volume-access": ("access", 1, 0.05, 0.125),
        "Frontend": ("frontend", 1, 1, 1),
        "agg": ("worker", 1, 3, 16),
        "benchmark": ("benchmark", 1, 1, 4),
    }


@pytest.mark.parametrize("stack", ["b200", "l4", "cpu", "dgx-spark"])
def test_every_container_requests_what_the_offline_check_counts(stack):
    plan = load_plan(stack)
    pods = templates(plan)
    amounts = {name: pod_amounts(template["spec"]) for name, template in pods.items()}

    for template in pods.values():
        assert all({"cpu", "memory"} <= each["resources"]["requests"].keys() for each in containers(template))
    assert {name: (each["requests.cpu"], each["requests.memory"] / 2**30) for name, each in amounts.items()} == {
        pod.name: (pod.cpus, pod.memory_gi) for pod in planned_pods(plan)
    }


def test_an_init_container_counts_alone_and_a_sidecar_is_added():
    def needs(cpus, **fields):
        return {"resources": {"limits": {"cpu": cpus}}, **fields}

    sidecar = needs(1, restartPolicy="Always")

    assert pod_amounts({"initContainers": [sidecar, needs(2)], "containers": [needs(3), needs(1)]})["requests.cpu"] == 5
    assert pod_amounts({"initContainers": [sidecar, needs(8)], "containers": [needs(3)]})["requests.cpu"] == 9


def test_a_limit_ratio_limits_every_container_and_keeps_stated_limits():
    pods = templates(load_plan("b200", sets=["serving.cpus=6"]), limit_ratio=1.5)
    limits = {name: [each["resources"]["limits"] for each in containers(pod)] for name, pod in pods.items()}
    least = {"cpu": "2", "memory": "4Gi"}

    assert limits.pop("agg") == [least, {"cpu": "9", "memory": "336Gi", "nvidia.com/gpu": "1"}]
    assert limits.pop("benchmark") == [{"cpu": "16", "memory": "64Gi"}]
    assert list(limits.values()) == [[least]] * 5


def test_a_stated_limit_gets_no_request_that_could_exceed_it():
    pod = {"containers": [{"resources": {"limits": {"cpu": "10m"}}}]}

    (main,) = pod_template(PodSetup(claim="c"), pod, HELPER)["spec"]["containers"]

    assert main["resources"] == {"limits": {"cpu": "10m"}, "requests": {"memory": "128Mi"}}


@pytest.mark.parametrize(
    ("stack", "sets", "added"),
    [
        ("l4", [], None),
        ("h200", [], {"add": ["IPC_LOCK", "SYS_RESOURCE"]}),
        ("h200", ["serving.capabilities=[]"], None),
    ],
)
def test_a_worker_has_only_the_capabilities_of_its_recipe(stack, sets, added):
    (main,) = templates(load_plan(stack, sets=sets))["agg"]["spec"]["containers"]

    assert main["securityContext"].get("capabilities") == added


@pytest.mark.parametrize("stack", ["b200", "cpu"])
def test_the_patch_reaches_every_pod_and_removes_nothing(stack):
    plan, spot = load_plan(stack), {"key": "spot", "operator": "Exists"}
    spec = {"nodeSelector": {"pool": "lab"}, "tolerations": [spot], "securityContext": {"fsGroup": 7}}
    before = templates(plan)
    expected = yaml.safe_load(yaml.safe_dump(before))

    after = templates(plan, patch={"metadata": {"labels": {"queue": "lab"}}, "spec": spec})

    for name, pod in after.items():
        old = expected[name]
        assert pod["metadata"]["labels"] == old.get("metadata", {}).get("labels", {}) | {"queue": "lab"}
        assert pod["spec"]["tolerations"] == [*old["spec"].get("tolerations", []), spot]
        for key in ("nodeSelector", "securityContext"):
            assert pod["spec"][key] == old["spec"].get(key, {}) | spec[key]
    assert templates(plan) == expected


def test_a_patched_node_affinity_narrows_the_pods_own():
    def affinity(*keys):
        terms = [{"matchExpressions": [{"key": key, "operator": "Exists"} for key in keys]}]
        return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}

    setup = PodSetup(claim="c", patch={"spec": {"affinity": affinity("pool")}})

    template = pod_template(setup, {"containers": [{}], "affinity": affinity("gpu")}, HELPER)

    assert template["spec"]["affinity"] == affinity("gpu", "pool")


@pytest.mark.parametrize(
    ("patch", "key", "words"),
    [
        ("{metadata: {labels: {dynorig.io/role: x}}}", "metadata.labels", "dynorig.io/role"),
        ("{metadata: {labels: {app.kubernetes.io/name: x}}}", "metadata.labels", "app.kubernetes.io/name"),
        ("{metadata: {annotations: {nvidia.com/deployment-strategy: x}}}", "metadata.annotations", "Remove it"),
        ("{metadata: {label: {a: b}}}", "metadata.label", "labels"),
        ("{spec: {containers: [{name: main}]}}", "spec.containers", "serving.manifest"),
        ("{spec: {priorityClass: low}}", "spec", "priorityClassName"),
        ("{spec: {nodeSelector: {spot: true}}}", "spec.nodeSelector", "quotes"),
        ("{spec: {nodeSelector: {nvidia.com/gpu.product: x}}}", "spec.nodeSelector", "hardware.gpuProduct"),
        ("{spec: {serviceAccountName: lab}}", "spec.serviceAccountName", "cluster.namespace"),
        ("{metadata: {labels: {team: a b}}}", "metadata.labels", "not the value of a label"),
        ("{metadata: {annotations: {a/b/c: x}}}", "metadata.annotations", "a/b/c"),
        ("{spec: {priorityClassName: Low}}", "spec.priorityClassName", "lower-case"),
        ("{spec: {tolerations: {key: a}}}", "spec.tolerations", "array"),
        ("{spec: {affinity: {nodeAffinity: 3}}}", "spec.affinity", "affinity.nodeAffinity"),
        ("{spec: {imagePullSecrets: [mine]}}", "spec.imagePullSecrets", "imagePullSecrets[0]"),
        ("{spec: {securityContext: {runAsNonRoot: true}}}", "spec.securityContext.runAsNonRoot", "root"),
    ],
)
def test_a_patch_that_would_break_the_pods_is_refused_by_key(project, patch, key, words):
    (problem,) = project.review("l4", f"cluster.podPatch={patch}").findings.problems

    assert (problem.key, problem.warning) == (f"cluster.podPatch.{key}", False)
    assert words in str(problem)


@pytest.mark.parametrize("account", ["''", "[lab]"])
def test_a_patched_account_must_be_a_name(project, account):
    review = project.review("l4", EXISTING, f"cluster.podPatch={{spec: {{serviceAccountName: {account}}}}}")

    assert [each.key for each in review.findings.problems] == ["cluster.podPatch.spec.serviceAccountName"]


def test_a_patch_with_nested_fields_passes(project):
    term = "{topologyKey: zone, labelSelector: {matchLabels: {a: b}}}"
    spec = (
        f"{{affinity: {{podAffinity: {{requiredDuringSchedulingIgnoredDuringExecution: [{term}]}}}}, "
        "tolerations: [{operator: Exists, effect: NoExecute, tolerationSeconds: 60}], securityContext: {fsGroup: 7}}"
    )
    metadata = "{labels: {empty: ''}, annotations: {Example.com/Note: any text}}"

    assert project.review("l4", EXISTING, f"cluster.podPatch={{metadata: {metadata}, spec: {spec}}}").ok


def test_a_usual_patch_passes(project):
    patch = "{metadata: {labels: {kueue.x-k8s.io/queue-name: lab}}, spec: {serviceAccountName: lab, priority: 5}}"

    assert project.review("l4", EXISTING, f"cluster.podPatch={patch}").ok
