"""Writes a recipe's `serving` keys as Kubernetes objects, which are then read like a user's own."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from dynorig_components.deployment.components import AGGREGATED, SYSTEM_PORT
from dynorig_components.deployment.keys import key_problems, origin_of
from dynorig_components.deployment.read import read_deployment
from dynorig_components.deployment.transport import Nodes, with_transport
from dynorig_components.engines import CONFIG_DIR, DYNAMO_COMMAND, Launch, engine_named
from dynorig_components.manifests.pods import (
    GPU,
    HTTP_PORT,
    NAME_LABEL,
    Manifest,
    PodSetup,
    container,
    http_probe,
    pod_spec,
    probe_period,
    without_empty,
)
from dynorig_components.manifests.tenancy import as_quantity
from dynorig_components.specs.deployment import GRAPH, MANIFEST_KEY, PLAIN, ModelDeployment, WorkerGroup
from dynorig_components.specs.manifest import ManifestSpec
from dynorig_components.specs.serving import ServingSpec

_POD_UID = {"POD_UID": "metadata.uid"}
_UNBOUND = PodSetup(claim="shared-model-cache")
"""`bind` replaces this name with the stack's own."""


def resolve_deployment(
    serving: ServingSpec | ManifestSpec | ModelDeployment,
    manifest_objects: Sequence[Manifest] = (),
    *,
    for_benchmark: bool = True,
    nodes: Nodes | None = None,
) -> ModelDeployment:
    """Returns what `serving` deploys. `manifest_objects` are the content of a `ManifestSpec`'s file.

    Without `for_benchmark`, a recipe's pods have the usual probes and time to stop.
    """
    if isinstance(serving, ModelDeployment):
        return serving
    objects, spec = (manifest_objects, serving) if isinstance(serving, ManifestSpec) else render(serving, for_benchmark)
    written, is_recipe = read_deployment(objects, spec), isinstance(serving, ServingSpec)
    deployment = with_transport(written, spec, nodes or Nodes(), is_recipe=is_recipe, for_benchmark=for_benchmark)
    if isinstance(serving, ManifestSpec):
        return deployment
    specs = _worker_specs(serving)
    groups = tuple(_as_written(group, specs[group.name]) for group in deployment.groups)
    problems = key_problems([(specs[group.name], group) for group in groups])
    if all(problem.warning for problem in problems):  # Otherwise the reading would only repeat them.
        problems += [replace(each, key=each.key.replace(MANIFEST_KEY, "serving")) for each in deployment.problems]
    return replace(deployment, groups=groups, problems=tuple(problems))


def render(serving: ServingSpec, for_benchmark: bool = True) -> tuple[list[Manifest], ManifestSpec]:
    """Returns the recipe's objects, and the keys that say what objects cannot."""
    config_maps, components = [], []
    for name, spec in _worker_specs(serving).items():
        launch = engine_named(spec.engine).launch(spec)
        config_map = f"{spec.name}-config" if name == AGGREGATED else f"{spec.name}-{name}-config"
        if launch.files:
            metadata = {"name": config_map}
            config_maps.append({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": launch.files})
        kind = "worker" if name == AGGREGATED else name
        component = _component(spec, name, kind, spec.workers, _worker_pod(spec, launch, config_map, for_benchmark))
        nodes = {"multinode": {"nodeCount": spec.nodes_per_worker}} if spec.nodes_per_worker > 1 else {}
        components.append(component | nodes | {"sharedMemorySize": f"{spec.shared_memory_gi}Gi"})
    beside = ManifestSpec.model_construct(
        manifest=f"{serving.name}.yaml",
        model=serving.model,
        model_path=serving.model_path,
        folders=serving.folders,
        tokenizer=serving.tokenizer,
        start_timeout_minutes=serving.start_timeout_minutes,
        transport=serving.transport,
    )
    return [
        *config_maps,
        _graph(serving, components, for_benchmark) if _uses_dynamo(serving) else _deployment(serving, components[0]),
    ], beside


def _as_written(group: WorkerGroup, serving: ServingSpec) -> WorkerGroup:
    """Makes messages name the user's keys and GPU count. GPUs that the nodes do not divide were rounded up."""
    return replace(group, origin=origin_of(serving), gpus=min(group.gpus, serving.gpus_per_worker))


def _uses_dynamo(serving: ServingSpec) -> bool:
    """Whether to write a graph: as `serving.dynamo` asks, unless the engine cannot, which `keys` reports."""
    engine = engine_named(serving.engine)
    return bool(engine.dynamo_module) if serving.dynamo else not engine.commands


def _worker_specs(serving: ServingSpec) -> dict[str, ServingSpec]:
    """By component name, the keys of each worker group."""
    prefill = serving.for_prefill()
    return {"prefill": prefill, "decode": serving} if prefill and _uses_dynamo(serving) else {AGGREGATED: serving}


def _graph(serving: ServingSpec, workers: list[Manifest], for_benchmark: bool) -> Manifest:
    frontend = _component(
        serving, "Frontend", "frontend", serving.frontend.replicas, _frontend_pod(serving, for_benchmark)
    )
    return {
        "apiVersion": "nvidia.com/v1beta1",
        "kind": GRAPH,
        "metadata": {"name": serving.name, "labels": {NAME_LABEL: serving.name, "app.kubernetes.io/part-of": "dynamo"}},
        "spec": {"backendFramework": serving.engine, "components": [frontend, *workers]},
    }


def _deployment(serving: ServingSpec, workers: Manifest) -> Manifest:
    spec = {"replicas": workers["replicas"], "template": workers["podTemplate"]}
    return {"apiVersion": "apps/v1", "kind": PLAIN, "metadata": {"name": serving.name}, "spec": spec}


def _component(serving: ServingSpec, name: str, kind: str, replicas: int, pod: Manifest) -> Manifest:
    version = serving.runtime_version
    return without_empty(
        name=name, type=kind, replicas=replicas, runtimeVersionOverride=version, podTemplate={"spec": pod}
    )


def _frontend_pod(serving: ServingSpec, for_benchmark: bool) -> Manifest:
    args = ["-m", "dynamo.frontend", "--router-mode", serving.router, "--http-port", str(HTTP_PORT)]
    probe = partial(http_probe, period_seconds=probe_period(for_benchmark))
    probes = {
        "startupProbe": probe("/health", HTTP_PORT, timeout_seconds=60, patience_seconds=600),
        "readinessProbe": probe("/health", HTTP_PORT, timeout_seconds=3, patience_seconds=30),
    }
    args, env = [*args, *serving.frontend.args], dict(sorted(serving.frontend.env.items()))
    main = container(_UNBOUND, serving.image, DYNAMO_COMMAND, args=args, env=env, fields=_POD_UID)
    return pod_spec(_UNBOUND, main | probes, stops_fast=for_benchmark)


def _worker_pod(serving: ServingSpec, launch: Launch, config_map: str, for_benchmark: bool) -> Manifest:
    engine = engine_named(serving.engine)
    mounts: list[Manifest] = []
    volumes: list[Manifest] = []
    if launch.files:
        mounts.append({"name": "engine-config", "mountPath": CONFIG_DIR, "readOnly": True})
        volumes.append({"name": "engine-config", "configMap": {"name": config_map}})
    own: Manifest = {}
    command: tuple[str, ...]
    gpus = {GPU: str(math.ceil(serving.gpus_per_worker / serving.nodes_per_worker))}
    if _uses_dynamo(serving):
        # The operator adds each pod's rank only to a command that it knows for Python.
        command = ("python3",) if serving.nodes_per_worker > 1 else DYNAMO_COMMAND
        args = ["-m", str(engine.dynamo_module), *launch.args]
        started, port = "/live", SYSTEM_PORT
        own["workingDir"] = "/workspace/"
        own["securityContext"] = {"runAsUser": 0}
    else:
        words = engine.commands[0]
        command, args = ("python3", *words) if words[0] == "-m" else words, launch.args
        started, port = "/health", int(str(launch.derived.get("port", HTTP_PORT)))
        mounts.append({"name": "shared-memory", "mountPath": "/dev/shm"})
        size = f"{serving.shared_memory_gi}Gi"
        volumes.append({"name": "shared-memory", "emptyDir": {"medium": "Memory", "sizeLimit": size}})
        gpus = gpus if serving.gpus_per_worker else {}
    if serving.capabilities:
        own.setdefault("securityContext", {})["capabilities"] = {"add": list(serving.capabilities)}
    memory = {"memory": f"{serving.memory_gi}Gi"} if serving.memory_gi else {}
    cpus = {"cpu": as_quantity("cpu", serving.cpus)} if serving.cpus else {}
    defaults = launch.benchmark_env if for_benchmark else {}
    env = {name: value for name, value in defaults.items() if name not in serving.secret_env} | serving.env
    main = container(_UNBOUND, serving.image, command, args=args, env=env, fields=_POD_UID, mounts=mounts)
    main["env"] += [
        {"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": name}}}
        for name, secret in sorted(serving.secret_env.items())
    ]
    probe = partial(http_probe, period_seconds=probe_period(for_benchmark))
    main |= without_empty(
        resources=without_empty(requests=gpus | memory | cpus, limits=gpus),
        startupProbe=probe(started, port, timeout_seconds=20, patience_seconds=60 * serving.start_timeout_minutes),
        readinessProbe=probe("/health", port, timeout_seconds=4, patience_seconds=30),
        **own,
    )
    return pod_spec(_UNBOUND, main, volumes=volumes, stops_fast=for_benchmark)
