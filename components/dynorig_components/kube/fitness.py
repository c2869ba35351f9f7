"""Checks a cluster before anything is created in it."""

from typing import Any

from dynorig_components.deployment.rdma import EFA
from dynorig_components.kube.api import KubeApi
from dynorig_components.kube.failures import step_api
from dynorig_components.manifests.pods import GPU, STACK_LABEL
from dynorig_components.manifests.tenancy import quantity
from dynorig_components.specs.cluster import ExistingSpec
from dynorig_perf.errors import RunError

_DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"
_LEADER_WORKER_SET = "leaderworkerset.x-k8s.io"
_MULTINODE_APIS = {
    _LEADER_WORKER_SET: "LeaderWorkerSet",
    "scheduling.volcano.sh": "Volcano's API (the CRD podgroups.scheduling.volcano.sh is enough)",
}


def check_cluster(args: dict[str, Any]) -> dict[str, Any]:
    spec = ExistingSpec.model_validate(args["cluster"])
    with step_api(args) as api:
        api.patience_seconds = 10
        problems = [*_namespace_problems(api, spec), *_storage_problems(api, spec)]
        if graph := args.get("graph"):
            problems += _platform_problems(api, graph, args["stack"])
        if args.get("spansNodes"):
            problems += _multinode_problems(api)
        if args.get("computeDomain") and not _serves(api, "resource.nvidia.com"):
            problems.append("The cluster has no ComputeDomains. Install NVIDIA's DRA driver, or use another transport.")
        if args.get("efas") and not spec.wait_for_capacity:
            problems += _efa_problems(api, int(args["efas"]))
        if problems:
            raise RunError("\n".join(problems))
    return {}


def _platform_problems(api: KubeApi, graph: str, stack: str) -> list[str]:
    graphs = api.read(api.path("dynamographdeployments"))
    if graphs is None:
        return [
            "The Dynamo platform is missing: the cluster does not serve DynamoGraphDeployment in nvidia.com/v1beta1."
            " Install the Helm chart dynamo-platform, 1.5.0 or later, or choose another cluster.context."
        ]
    # A graph of this stack is being updated or renamed, and does not conflict.
    others = [
        each["metadata"]["name"]
        for each in graphs["items"]
        if each["metadata"].get("labels", {}).get(STACK_LABEL) != stack
    ]
    return [
        f"serving.name: the namespace already has the graph {other}, and a Dynamo frontend takes the workers of every"
        f" graph whose name starts with its own. Choose a name other than {graph}, or another namespace."
        for other in others
        if other.startswith(graph) or graph.startswith(other)
    ]


def _multinode_problems(api: KubeApi) -> list[str]:
    if missing := [name for group, name in _MULTINODE_APIS.items() if not _serves(api, group)]:
        return [
            f"Multi-node workers need {' and '.join(missing)}, which the cluster lacks. Install what is missing, and"
            " then restart the Dynamo operator, which looks for both only when it starts."
        ]
    owners = {"leaderworkersets": _LEADER_WORKER_SET, "statefulsets": "apps"}
    denied = [
        f"{verb} {plural}"
        for plural, group in owners.items()
        for verb in ("list", "delete")
        if not _may(api, verb, group, plural)
    ]
    if not denied:
        return []
    return [
        f"This account may not {', '.join(denied)} in {api.namespace}, so it could not always release multi-node"
        " workers. Ask for the rights in docs/tenant-role.yaml."
    ]


def _efa_problems(api: KubeApi, needed: int) -> list[str]:
    """Checks the EFAs of the GPU nodes that can be seen. A tenant sees none, and an autoscaler may have none yet."""
    nodes = [node.get("status", {}).get("allocatable", {}) for node in api.list_if_allowed("/api/v1/nodes") or []]
    offered = [quantity(each.get(EFA, "0")) or 0 for each in nodes if quantity(each.get(GPU, "0"))]
    if not offered or max(offered) >= needed:
        return []
    return [
        f"serving.transport: a worker's pod needs {needed} of {EFA}, but no GPU node has more than {max(offered):g}"
        " allocatable. Give the nodes their EFAs and the EFA device plugin, or set serving.transport to tcp."
        " If such nodes are yet to join, set cluster.waitForCapacity."
    ]


def _serves(api: KubeApi, group: str) -> bool:
    return api.read(f"/apis/{group}") is not None


def _may(api: KubeApi, verb: str, group: str, plural: str) -> bool:
    attributes = {"namespace": api.namespace, "verb": verb, "group": group, "resource": plural}
    path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
    response = api.request("POST", path, body={"spec": {"resourceAttributes": attributes}})
    return not response.is_success or bool(response.json()["status"]["allowed"])


def _namespace_problems(api: KubeApi, spec: ExistingSpec) -> list[str]:
    if spec.namespace and api.request("GET", f"/api/v1/namespaces/{spec.namespace}").status_code == 404:
        return [
            f"cluster.namespace: {spec.namespace} does not exist. Create it, or leave the key out to get a new one."
        ]
    if spec.pull_secret and api.get("secrets", spec.pull_secret) is None:
        return [
            f"cluster.pullSecret: {api.namespace} has no Secret {spec.pull_secret}. Create it, or correct the name."
        ]
    return []


def _storage_problems(api: KubeApi, spec: ExistingSpec) -> list[str]:
    if spec.claim:
        claim = api.get("persistentvolumeclaims", spec.claim)
        if claim is None:
            return [f"cluster.claim: {api.namespace} has no PVC {spec.claim}. Correct the name, or leave the key out."]
        return _sharing_problems(api, f"cluster.claim: {spec.claim}", claim["spec"]["accessModes"])
    problems = _sharing_problems(api, "cluster.accessMode: the new PVC", [spec.access_mode])
    classes = api.list_if_allowed("/apis/storage.k8s.io/v1/storageclasses")
    if classes is None:
        return problems
    names = [each["metadata"]["name"] for each in classes]
    has_default = any(each["metadata"].get("annotations", {}).get(_DEFAULT_CLASS) == "true" for each in classes)
    if spec.storage_class not in names and (spec.storage_class or not has_default):
        wanted = f"storage class {spec.storage_class}" if spec.storage_class else "default storage class"
        problems.append(
            f"cluster.storageClass: the cluster has no {wanted}. Choose one of: {', '.join(names) or 'none'}."
        )
    return problems


def _sharing_problems(api: KubeApi, subject: str, modes: list[str]) -> list[str]:
    if "ReadWriteMany" in modes:
        return []
    nodes = api.list_if_allowed("/api/v1/nodes")
    if "ReadWriteOnce" in modes and nodes is not None and len(nodes) == 1:
        return []
    return [
        f"{subject} is {', '.join(modes)}, but several pods write to it, on any of the cluster's"
        f" {len(nodes) if nodes else 'many'} nodes. Use a ReadWriteMany PVC; ReadWriteOnce serves one node only."
    ]
