"""A recipe's pod templates and DynamoGraphDeployment, before `binding` ties them to a stack."""

from collections.abc import Sequence

from dynorig_components.engines import CONFIG_DIR, DYNAMO_COMMAND, engine_for
from dynorig_components.manifests.pods import (
    GPU,
    HTTP_PORT,
    NAME_LABEL,
    Manifest,
    PodSetup,
    container,
    pod_spec,
    without_empty,
)
from dynorig_components.specs.deployment import CLAIM, TOKEN_SECRET, WorkerGroup
from dynorig_components.specs.serving import ServingSpec

FRONTEND = "Frontend"

_SYSTEM_PORT = 9090
_POD_UID = {"POD_UID": "metadata.uid"}
OFFLINE = {"HF_HUB_OFFLINE": "1"}
"""Without it, an engine would fetch a newer commit than the verified one, on GPU time."""
NO_CANARY = {"DYN_HEALTH_CHECK_ENABLED": "false"}
"""From 1.5, the operator turns on canary requests, which fail while a worker is busy with long prompts."""
EARLY_ERRORS = {"DYN_HTTP_PRE_COMMIT_ERROR_PEEK_MS": "500"}
"""Without it, a worker's error arrives inside a stream that began with HTTP 200. Older frontends ignore it."""
RECREATE = {"nvidia.com/deployment-strategy": "Recreate"}
"""A rolling update stalls when the old workers hold every GPU."""
LIVENESS = {
    "httpGet": {"path": "/live", "port": "system"},
    "periodSeconds": 5,
    "timeoutSeconds": 4,
    "failureThreshold": 12,
}
"""The operator's default can restart a loaded worker after one slow answer."""
_UNBOUND = PodSetup(claim=CLAIM, token_secret=TOKEN_SECRET)


def graph(serving: ServingSpec, groups: Sequence[WorkerGroup]) -> Manifest:
    def component(name: str, kind: str, replicas: int, pod: Manifest) -> Manifest:
        return without_empty(
            name=name,
            type=kind,
            replicas=replicas,
            runtimeVersionOverride=serving.runtime_version,
            podTemplate={"spec": pod},
        )

    workers = [
        component(group.name, "worker" if group.role == "aggregated" else group.role, group.replicas, dict(group.pod))
        | {"sharedMemorySize": f"{group.shared_memory_gi}Gi"}
        for group in groups
    ]
    return {
        "apiVersion": "nvidia.com/v1beta1",
        "kind": "DynamoGraphDeployment",
        "metadata": {"labels": {NAME_LABEL: serving.name, "app.kubernetes.io/part-of": "dynamo"}},
        "spec": {
            "backendFramework": serving.engine,
            "components": [component(FRONTEND, "frontend", 1, _frontend_pod(serving)), *workers],
        },
    }


def _probe(path: str, port: int, *, timeout_seconds: int, failures: int) -> Manifest:
    # Every second that a ready pod goes unnoticed is GPU time.
    return {
        "httpGet": {"path": path, "port": port},
        "periodSeconds": 1,
        "timeoutSeconds": timeout_seconds,
        "failureThreshold": failures,
    }


def _frontend_pod(serving: ServingSpec) -> Manifest:
    main = container(
        _UNBOUND,
        serving.image,
        DYNAMO_COMMAND,
        args=["-m", "dynamo.frontend", "--router-mode", serving.router, "--http-port", str(HTTP_PORT)],
        env=EARLY_ERRORS,
        fields=_POD_UID,
    )
    probes = {
        "startupProbe": _probe("/health", HTTP_PORT, timeout_seconds=60, failures=600),
        "readinessProbe": _probe("/health", HTTP_PORT, timeout_seconds=3, failures=30),
    }
    return pod_spec(_UNBOUND, main | probes)


def worker_pod(serving: ServingSpec, config_map: str) -> Manifest:
    launch = engine_for(serving).launch(serving)
    mounts: list[Manifest] = []
    volumes: list[Manifest] = []
    if launch.files:
        mounts.append({"name": "engine-config", "mountPath": CONFIG_DIR, "readOnly": True})
        volumes.append({"name": "engine-config", "configMap": {"name": config_map}})
    if serving.dynamo:
        started, ready, port = "/live", "/health", _SYSTEM_PORT
        own: Manifest = {"securityContext": {"runAsUser": 0, "capabilities": {"add": ["IPC_LOCK", "SYS_RESOURCE"]}}}
        own["livenessProbe"] = LIVENESS
    else:
        started, ready, port = launch.health_path, launch.health_path, launch.port
        own = {"ports": [{"name": "http", "containerPort": port}]}
        mounts.append({"name": "shared-memory", "mountPath": "/dev/shm"})
        memory = {"medium": "Memory", "sizeLimit": f"{serving.shared_memory_gi}Gi"}
        volumes.append({"name": "shared-memory", "emptyDir": memory})
    gpus = {GPU: str(serving.gpus_per_worker)} if serving.gpus_per_worker else {}
    main = container(
        _UNBOUND,
        serving.image,
        launch.command,
        args=launch.args,
        env={**OFFLINE, **(NO_CANARY if serving.dynamo else {}), **launch.env, **serving.env},
        fields=_POD_UID,
        mounts=mounts,
        token=True,
    ) | without_empty(
        workingDir=launch.working_dir,
        resources=without_empty(requests=dict(gpus), limits=gpus),
        startupProbe=_probe(started, port, timeout_seconds=20, failures=60 * serving.start_timeout_minutes),
        readinessProbe=_probe(ready, port, timeout_seconds=4, failures=30),
        **own,
    )
    spec = pod_spec(_UNBOUND, main, volumes=volumes)
    # A Service named `vllm` would otherwise set VLLM_PORT, which vLLM reads as its own.
    return spec if serving.dynamo else spec | {"enableServiceLinks": False}
