"""The objects that Dynamo's operator makes of a graph when Grove is off."""

import hashlib
import json

from dynorig.sandbox.cluster import Object

GRAPH_LABEL = "nvidia.com/dynamo-graph-deployment-name"
COMPONENT_LABEL = "nvidia.com/dynamo-component"
_DISCOVERY_LABELS = {"nvidia.com/dynamo-discovery-backend": "kubernetes", "nvidia.com/dynamo-discovery-enabled": "true"}
_RBAC = "rbac.authorization.k8s.io"


def is_worker(component: Object) -> bool:
    return bool(component["type"] == "worker")


def worker_hash(graph: Object) -> str:
    spec = graph["spec"]
    workers = [component | {"replicas": None} for component in spec["components"] if is_worker(component)]
    shared = [spec.get(key) for key in ("env", "labels", "annotations")]
    return hashlib.sha256(json.dumps([workers, shared], sort_keys=True).encode()).hexdigest()[:8]


def dynamo_namespace(graph: Object) -> str:
    return f"{graph['metadata']['namespace']}-{graph['metadata']['name']}"


def runtime_namespace(graph: Object, component: Object) -> str:
    return dynamo_namespace(graph) + _suffix(graph, component)


def child_name(graph: Object, component: Object) -> str:
    return f"{graph['metadata']['name']}-{component['name'].lower()}{_suffix(graph, component)}"


def pod_annotations(graph: Object, component: Object) -> Object:
    own = component["podTemplate"].get("metadata", {}).get("annotations", {})
    restart = {"nvidia.com/restartAt": graph["spec"]["restart"].get("id", "")} if "restart" in graph["spec"] else {}
    return {**graph["spec"].get("annotations", {}), **own, **restart}


def recreates(graph: Object, component: Object) -> bool:
    return pod_annotations(graph, component).get("nvidia.com/deployment-strategy") == "Recreate"


def discovery_access(graph: Object) -> list[Object]:
    """Lets the pods find each other."""
    name, read = _account(graph), ["get", "list", "watch"]
    rules = [
        {"apiGroups": [""], "resources": ["endpoints", "pods"], "verbs": read},
        {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": read},
        {
            "apiGroups": ["nvidia.com"],
            "resources": ["dynamoworkermetadatas"],
            "verbs": [*read, "create", "update", "patch", "delete"],
        },
    ]
    binding = {
        "roleRef": {"apiGroup": _RBAC, "kind": "Role", "name": f"{name}-role"},
        "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": graph["metadata"]["namespace"]}],
    }
    return [
        _owned(graph, "v1", "ServiceAccount", name, {}),
        _owned(graph, f"{_RBAC}/v1", "Role", f"{name}-role", {}) | {"rules": rules},
        _owned(graph, f"{_RBAC}/v1", "RoleBinding", f"{name}-binding", {}) | binding,
    ]


def service(graph: Object, component: Object) -> Object:
    selector = _identity(graph, component)
    name, port = ("system", 9090) if is_worker(component) else ("http", 8000)
    spec = {"selector": selector, "ports": [{"name": name, "port": port, "targetPort": name}]}
    return _owned(graph, "v1", "Service", child_name(graph, component), selector | _DISCOVERY_LABELS) | {"spec": spec}


def deployment(graph: Object, component: Object, replicas: int) -> Object:
    name = child_name(graph, component)
    selector = {"nvidia.com/selector": name}
    labels = {
        **graph["spec"].get("labels", {}),
        **component["podTemplate"].get("metadata", {}).get("labels", {}),
        **_identity(graph, component),
        **_DISCOVERY_LABELS,
        **selector,
        GRAPH_LABEL: graph["metadata"]["name"],
        "nvidia.com/metrics-enabled": "true",
    }
    if is_worker(component):
        labels["nvidia.com/dynamo-worker-hash"] = worker_hash(graph)
    spec = {
        "replicas": replicas,
        "selector": {"matchLabels": selector},
        "strategy": {"type": "Recreate" if recreates(graph, component) else "RollingUpdate"},
        "template": {
            "metadata": {"labels": labels, "annotations": pod_annotations(graph, component)},
            "spec": _pod(graph, component),
        },
    }
    return _owned(graph, "apps/v1", "Deployment", name, labels) | {"spec": spec}


def _pod(graph: Object, component: Object) -> Object:
    given = component["podTemplate"].get("spec", {})
    containers = {container["name"]: container for container in given.get("containers", [])}
    own = containers.pop("main", {})
    if "image" not in own:
        raise ValueError(f"component {component['name']} needs a container named main, with an image")
    defaults = _worker_defaults(graph) if is_worker(component) else _frontend_defaults(graph)
    env = [*_common_env(graph, component), *defaults["env"], *graph["spec"].get("env", []), *own.get("env", [])]
    main = defaults | own | {"env": list({variable["name"]: variable for variable in env}.values())}
    pod: Object = {
        "terminationGracePeriodSeconds": 60,
        "securityContext": {"fsGroup": 1000},
        "serviceAccountName": _account(graph),
        **given,
        "containers": [main, *containers.values()],
    }
    if (size := str(component.get("sharedMemorySize", "8Gi"))) != "0":
        others = [mount for mount in main.get("volumeMounts", []) if mount["mountPath"] != "/dev/shm"]
        main["volumeMounts"] = [*others, {"name": "shared-memory", "mountPath": "/dev/shm"}]
        memory = {"name": "shared-memory", "emptyDir": {"medium": "Memory", "sizeLimit": size}}
        pod["volumes"] = [*pod.get("volumes", []), memory]
    return pod


def _common_env(graph: Object, component: Object) -> list[Object]:
    return [
        *_env(
            DYN_NAMESPACE=dynamo_namespace(graph),
            DYN_COMPONENT=component["type"],
            DYN_PARENT_DGD_K8S_NAME=graph["metadata"]["name"],
            DYN_PARENT_DGD_K8S_NAMESPACE=graph["metadata"]["namespace"],
            DYN_DISCOVERY_BACKEND="kubernetes",
        ),
        *(
            {"name": f"POD_{field.upper()}", "valueFrom": {"fieldRef": {"fieldPath": f"metadata.{field}"}}}
            for field in ("name", "namespace", "uid")
        ),
    ]


def _frontend_defaults(graph: Object) -> Object:
    return {
        "command": ["python3"],
        "args": ["-m", "dynamo.frontend"],
        "ports": [{"name": "http", "containerPort": 8000}],
        "env": _env(DYNAMO_PORT="8000", DYN_HTTP_PORT="8000", DYN_NAMESPACE_PREFIX=dynamo_namespace(graph)),
        "livenessProbe": _probe("/live", "http", delay=15, period=10, timeout=1, failures=3),
        "readinessProbe": _probe("/health", "http", delay=10, period=10, timeout=3, failures=3),
    }


def _worker_defaults(graph: Object) -> Object:
    return {
        "command": ["/bin/sh", "-c"],
        "ports": [{"name": "system", "containerPort": 9090}, {"name": "nixl", "containerPort": 19090}],
        "env": _env(
            DYN_NAMESPACE_WORKER_SUFFIX=worker_hash(graph),
            DYN_SYSTEM_ENABLED="true",
            DYN_SYSTEM_PORT="9090",
            DYN_SYSTEM_USE_ENDPOINT_HEALTH_STATUS='["generate"]',
            DYN_HEALTH_CHECK_ENABLED="false",
            DYN_FORWARDPASS_METRIC_PORT="20380",
            NIXL_TELEMETRY_ENABLE="n",
            NIXL_TELEMETRY_EXPORTER="prometheus",
            NIXL_TELEMETRY_PROMETHEUS_PORT="19090",
        ),
        "startupProbe": _probe("/live", "system", period=10, timeout=5, failures=720),
        "livenessProbe": _probe("/live", "system", period=5, timeout=4, failures=3),
        "readinessProbe": _probe("/health", "system", period=10, timeout=4, failures=3),
    }


def _probe(path: str, port: str, *, period: int, timeout: int, failures: int, delay: int = 0) -> Object:
    return {
        "httpGet": {"path": path, "port": port},
        "initialDelaySeconds": delay,
        "periodSeconds": period,
        "timeoutSeconds": timeout,
        "failureThreshold": failures,
    }


def _env(**values: str) -> list[Object]:
    return [{"name": name, "value": value} for name, value in values.items()]


def _suffix(graph: Object, component: Object) -> str:
    return f"-{worker_hash(graph)}" if is_worker(component) else ""


def _account(graph: Object) -> str:
    return f"{graph['metadata']['name']}-k8s-service-discovery"


def _identity(graph: Object, component: Object) -> dict[str, str]:
    return {
        COMPONENT_LABEL: component["name"],
        "nvidia.com/dynamo-component-type": component["type"],
        "nvidia.com/dynamo-namespace": dynamo_namespace(graph),
    }


def _owned(graph: Object, api_version: str, kind: str, name: str, labels: dict[str, str]) -> Object:
    owner = {key: graph[key] for key in ("apiVersion", "kind")} | {
        key: graph["metadata"][key] for key in ("name", "uid")
    }
    metadata = {
        "name": name,
        "namespace": graph["metadata"]["namespace"],
        "labels": labels | {GRAPH_LABEL: graph["metadata"]["name"]},
        "ownerReferences": [owner | {"controller": True, "blockOwnerDeletion": True}],
    }
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata}
