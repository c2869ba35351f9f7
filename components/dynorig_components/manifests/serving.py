"""Workers and their frontend, as a Dynamo graph or as a plain Deployment and Service."""

from collections.abc import Mapping

from dynorig_components.engines import DYNAMO_COMMAND, engine_for
from dynorig_components.manifests.pods import (
    GPU,
    HTTP_PORT,
    NAME_LABEL,
    ROLE_LABEL,
    SERVING_LABEL,
    SPEC_LABEL,
    Late,
    Manifest,
    PodSetup,
    container,
    pod_spec,
    without_empty,
)
from dynorig_components.specs.placement import WorkerPlacement
from dynorig_components.specs.serving import ServingSpec

_SYSTEM_PORT = 9090
_POD_UID = {"POD_UID": "metadata.uid"}
_GPU_TOLERATION = {"key": GPU, "operator": "Equal", "value": "true", "effect": "NoSchedule"}


def config_map_name(serving: ServingSpec) -> str:
    return f"{serving.name}-config"


def service_name(serving: ServingSpec) -> str:
    return f"{serving.name}-frontend" if serving.dynamo else serving.name


def pod_specs(serving: ServingSpec, placement: WorkerPlacement, setup: PodSetup) -> dict[str, Manifest]:
    """By role."""
    worker = {"worker": _worker(serving, placement, setup)}
    return {"frontend": _frontend(serving, setup), **worker} if serving.dynamo else worker


def graph_labels(serving: ServingSpec) -> dict[str, str]:
    return {NAME_LABEL: serving.name, "app.kubernetes.io/part-of": "dynamo"}


def graph_spec(serving: ServingSpec, pods: Mapping[str, Manifest], hashes: Mapping[str, Late]) -> Manifest:
    def component(name: str, role: str, replicas: int, annotations: Mapping[str, str]) -> Manifest:
        metadata = without_empty(labels=_labels(serving, role) | {SPEC_LABEL: hashes[role]}, annotations=annotations)
        return without_empty(
            name=name,
            type=role,
            replicas=replicas,
            runtimeVersionOverride=serving.runtime_version,
            podTemplate={"metadata": metadata, "spec": pods[role]},
        )

    # A rolling update stalls when the old workers hold every GPU.
    workers = component("agg", "worker", serving.workers, {"nvidia.com/deployment-strategy": "Recreate"})
    return {
        "backendFramework": serving.engine,
        "components": [
            component("Frontend", "frontend", 1, {}),
            workers | {"sharedMemorySize": f"{serving.shared_memory_gi}Gi"},
        ],
    }


def deployment_spec(serving: ServingSpec, pods: Mapping[str, Manifest], hashes: Mapping[str, Late]) -> Manifest:
    labels = _labels(serving, "worker")
    return {
        "replicas": serving.workers,
        "strategy": {"type": "Recreate"},
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels | {SPEC_LABEL: hashes["worker"]}}, "spec": pods["worker"]},
    }


def service_spec(serving: ServingSpec) -> Manifest:
    return {
        "type": "ClusterIP",
        "selector": _labels(serving, "worker"),
        "ports": [{"name": "http", "port": HTTP_PORT, "targetPort": "http"}],
    }


def _labels(serving: ServingSpec, role: str) -> dict[str, str]:
    return {SERVING_LABEL: serving.name, ROLE_LABEL: role}


def _probe(path: str, port: int, *, timeout_seconds: int, failures: int) -> Manifest:
    # Every second that a ready pod goes unnoticed is GPU time.
    return {
        "httpGet": {"path": path, "port": port},
        "periodSeconds": 1,
        "timeoutSeconds": timeout_seconds,
        "failureThreshold": failures,
    }


def _frontend(serving: ServingSpec, setup: PodSetup) -> Manifest:
    main = container(
        setup,
        serving.image,
        DYNAMO_COMMAND,
        args=["-m", "dynamo.frontend", "--router-mode", serving.router, "--http-port", str(HTTP_PORT)],
        # Without it, a worker's refusal arrives inside a stream that began with HTTP 200.
        env={"DYN_HTTP_PRE_COMMIT_ERROR_PEEK_MS": "500"},
        fields=_POD_UID,
    )
    probes = {
        "startupProbe": _probe("/health", HTTP_PORT, timeout_seconds=60, failures=600),
        "readinessProbe": _probe("/health", HTTP_PORT, timeout_seconds=3, failures=30),
    }
    return pod_spec(setup, main | probes)


def _worker(serving: ServingSpec, placement: WorkerPlacement, setup: PodSetup) -> Manifest:
    launch = engine_for(serving).launch(serving)
    mounts: list[Manifest] = []
    volumes: list[Manifest] = []
    if launch.files:
        mounts.append({"name": "engine-config", "mountPath": "/config", "readOnly": True})
        volumes.append({"name": "engine-config", "configMap": {"name": config_map_name(serving)}})
    if serving.dynamo:
        started, ready, port = "/live", "/health", _SYSTEM_PORT
        own: Manifest = {"securityContext": {"runAsUser": 0, "capabilities": {"add": ["IPC_LOCK", "SYS_RESOURCE"]}}}
    else:
        started, ready, port = launch.health_path, launch.health_path, launch.port
        own = {"ports": [{"name": "http", "containerPort": port}]}
        mounts.append({"name": "shared-memory", "mountPath": "/dev/shm"})
        memory = {"medium": "Memory", "sizeLimit": f"{serving.shared_memory_gi}Gi"}
        volumes.append({"name": "shared-memory", "emptyDir": memory})
    gpus = {GPU: str(serving.gpus_per_worker)} if serving.gpus_per_worker else {}
    main = container(
        setup,
        serving.image,
        launch.command,
        args=launch.args,
        env={**launch.env, **serving.env},
        fields=_POD_UID,
        mounts=mounts,
        token=True,
    ) | without_empty(
        workingDir=launch.working_dir,
        resources=without_empty(requests={"memory": f"{placement.memory_gi}Gi", **gpus}, limits=gpus),
        startupProbe=_probe(started, port, timeout_seconds=20, failures=60 * serving.start_timeout_minutes),
        readinessProbe=_probe(ready, port, timeout_seconds=4, failures=30),
        **own,
    )
    spec = pod_spec(setup, main, volumes=volumes, tolerations=[_GPU_TOLERATION] if gpus else [])
    # A Service named `vllm` would otherwise set VLLM_PORT, which vLLM reads as its own.
    return spec | without_empty(
        affinity=_product_affinity(placement.gpu_product),
        runtimeClassName=placement.runtime_class,
        enableServiceLinks=None if serving.dynamo else False,
    )


def _product_affinity(product: str | None) -> Manifest:
    if product is None:
        return {}
    term = {"matchExpressions": [{"key": "nvidia.com/gpu.product", "operator": "In", "values": [product]}]}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}
