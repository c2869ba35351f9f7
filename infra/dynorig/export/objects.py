"""The objects that serve a plan's model outside dynorig."""

import copy
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dynorig.checks.findings import Findings, check
from dynorig.checks.rules import credentials
from dynorig.config.errors import config_error, presentable
from dynorig.config.plan import Plan
from dynorig.config.pods import pin_images
from dynorig.export.download import Pin, download_job, use_download, with_commit_paths
from dynorig.program.placement import worker_placement
from dynorig_components.deployment.bind import connect, finish_component, service_spec
from dynorig_components.deployment.components import copied_components, maps_in, references
from dynorig_components.deployment.render import resolve_deployment
from dynorig_components.deployment.workers import FAKE_ACCEPTANCE, read_worker
from dynorig_components.manifests.pods import Manifest, PodSetup, digest, without_empty
from dynorig_components.specs.cluster import ExistingSpec
from dynorig_components.specs.deployment import ModelDeployment
from dynorig_perf.secrets import HIDDEN, redact_tree

_SERVING_KEYS = ("serving", "download", "hardware", "cluster.podPatch")
_FAKING_VARIABLES = (*FAKE_ACCEPTANCE, "SGLANG_SIMULATE_ACC_METHOD", "SGLANG_SIMULATE_ACC_TOKEN_ID")
_CACHE_RESET = "VLLM_SERVER_DEV_MODE"
"""Lets any client reset vLLM's prefix cache, or put the engine to sleep."""
_SYNTHETIC = re.compile(r'\{[^{}]*"rejection_sample_method"\s*:\s*"synthetic"[^{}]*\}')


@dataclass(frozen=True)
class Exported:
    weights: list[Manifest]
    """The PVC and the download Job, where they are needed."""
    server: list[Manifest]
    """The graph or the Deployment first, then its Service, ConfigMaps and the sources of its claims."""
    removed_variables: list[str]
    """The user's own that served only a benchmark."""
    unpinned_images: list[str]


def require_servable(plan: Plan) -> None:
    """Refuses what `check` finds wrong with the server. A workload or an AWS region is not needed here."""
    benchmark = plan.benchmark.model_copy(update={"enabled": False})
    # The default transport depends on the cluster, and the folder keeps the one that was measured.
    serving = plan.serving.model_copy(update={"transport": plan.transport} if plan.deployment.sets_up_transport else {})
    elsewhere = {"benchmark": benchmark, "cluster": _destination(plan), "serving": serving}
    findings = check(plan.model_copy(update=elsewhere))
    handled = presentable(credentials.problems(plan))
    problems = [each for each in findings.problems if each.key.startswith(_SERVING_KEYS) and each not in handled]
    Findings(problems, findings.estimate).refuse()


def export_objects(plan: Plan, pins: Sequence[Pin], digests: Mapping[str, str], pull_secret: str | None) -> Exported:
    """Returns the objects, with the commits of `pins` and, by image, the `digests`."""
    deployment = resolve_deployment(plan.serving, plan.served_objects, for_benchmark=False, nodes=plan.gpu_nodes)
    deployment, removed = _without_benchmark_settings(deployment)
    deployment = _rewritten(deployment, lambda text: with_commit_paths(text, pins))
    name = deployment.name
    cluster = _destination(plan)
    setup = PodSetup(
        claim=cluster.claim or f"{name}-model-cache",
        pull_secret=pull_secret or cluster.pull_secret,
        hub_endpoint=plan.download.endpoint,
        tolerations=cluster.tolerations,
        patch=cluster.pod_patch.model_dump(exclude_defaults=True),
        limit_ratio=cluster.limit_ratio,
    )
    weights = [] if cluster.claim else [_claim(setup.claim, cluster, plan.storage.size_gi)]
    weights += [download_job(name, pins, plan.download.image, setup)] if pins else []
    server = _server(plan, deployment, setup, pins)
    unpinned = pin_images(server[0], digests)
    server += _config_maps(deployment, server[0])
    server += [copy.deepcopy(dict(each)) for each in deployment.extra_objects]
    _refer_to_credentials(server[0], f"{name}-credentials")
    for each in (*weights, *server):
        if HIDDEN in json.dumps(redact_tree(each)):
            message = f"puts a credential into the {each['kind']} {each['metadata']['name']}, outside a variable."
            raise config_error("serving", message, f"`dynorig check {plan.stack}` names the key. Use a variable.")
    return Exported(weights, server, removed, unpinned)


def _destination(plan: Plan) -> ExistingSpec:
    """Wherever the plan was measured, the folder goes to a namespace of the user's, on a cluster of theirs."""
    stated = plan.cluster if isinstance(plan.cluster, ExistingSpec) else ExistingSpec(kind="existing")
    namespace = stated.namespace or "default"
    return stated.model_copy(update={"kind": "existing", "namespace": namespace, "pod_patch": plan.cluster.pod_patch})


def _object(kind: str, name: str, **fields: Any) -> Manifest:
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}


def _claim(name: str, cluster: ExistingSpec, size_gi: int) -> Manifest:
    spec = without_empty(
        accessModes=[cluster.access_mode],
        storageClassName=cluster.storage_class,
        resources={"requests": {"storage": f"{size_gi}Gi"}},
    )
    return _object("PersistentVolumeClaim", name, spec=spec)


def _config_maps(deployment: ModelDeployment, manifest: Manifest) -> list[Manifest]:
    """Names each ConfigMap after its data, in `manifest` too, so that a change replaces the pods that read it."""
    data = {name: dict(each) for name, each in deployment.config_maps.items()}
    names = {name: f"{name[:245].rstrip('.')}-{digest(each)[-7:]}" for name, each in data.items()}
    for reference, key in list(references(manifest["spec"], "ConfigMap")):
        reference[key] = names.get(reference[key], reference[key])
    return [_object("ConfigMap", names[name], immutable=True, data=each) for name, each in data.items()]


def _server(plan: Plan, deployment: ModelDeployment, setup: PodSetup, pins: Sequence[Pin]) -> list[Manifest]:
    """The graph, or the Deployment and its Service."""
    placement = worker_placement(plan.model_copy(update={"cluster": _destination(plan)}))
    manifest = copy.deepcopy(dict(deployment.manifest))
    components = connect(manifest, deployment, setup, placement, for_benchmark=False)
    for component in components:
        if pins:
            use_download(component, pins, setup.claim)
        finish_component(component, setup, placement)
    manifest["metadata"] = without_empty(**manifest["metadata"] | {"namespace": None})
    if deployment.dynamo:
        return [manifest]
    labels = {"app.kubernetes.io/instance": deployment.name}
    components[0].metadata.setdefault("labels", {}).update(labels)
    manifest["spec"]["selector"] = {"matchLabels": labels}
    return [manifest, _object("Service", deployment.service, spec=service_spec(deployment) | {"selector": labels})]


def _without_benchmark_settings(deployment: ModelDeployment) -> tuple[ModelDeployment, list[str]]:
    """Takes out what the user wrote for a benchmark, and names the variables. Refuses faking that would remain."""
    deployment = _rewritten(deployment, lambda text: _SYNTHETIC.sub(_verifying, text))
    manifest, config_maps = dict(deployment.manifest), deployment.config_maps
    removed = []
    for variables in [each[key] for each in maps_in(manifest) for key in ("env", "envs") if key in each]:
        if isinstance(variables, list):
            removed += [each["name"] for each in variables if each["name"] in (*_FAKING_VARIABLES, _CACHE_RESET)]
            variables[:] = [each for each in variables if each["name"] not in removed]
    for component in copied_components(manifest):
        if not component.is_worker:
            continue
        worker = read_worker(component, config_maps, manifest["spec"].get("backendFramework", ""))
        faked = worker.faked_acceptance()
        if worker.unreadable:
            faked += [name for name in FAKE_ACCEPTANCE if name in json.dumps(component.fields)]
        if any(worker.options.settings.get(name) == "dummy" for name in ("load-format", "load_format")):
            faked.append("the load format dummy")
        if faked:
            message = f"gives {component.name} {' and '.join(faked)}, so its answers would not be the model's."
            raise config_error(deployment.groups[0].origin.key, message, "Remove that, and export again.")
    return deployment, list(dict.fromkeys(removed))


def _verifying(found: re.Match[str]) -> str:
    """Makes vLLM's speculation settings, a JSON map in a text, verify their drafts."""
    try:
        settings = json.loads(found[0])
    except ValueError:
        return found[0]
    faking = ("rejection_sample_method", "synthetic_acceptance")
    kept = {key: value for key, value in settings.items() if not key.startswith(faking)}
    return json.dumps(kept, separators=(",", ":"), ensure_ascii=False)


def _rewritten(deployment: ModelDeployment, change: Callable[[str], str]) -> ModelDeployment:
    """Returns a copy in which each text of the manifest and the ConfigMaps has passed through `change`."""

    def copied(tree: Any) -> Any:
        if isinstance(tree, Mapping):
            return {key: copied(value) for key, value in tree.items()}
        if isinstance(tree, list):
            return [copied(item) for item in tree]
        return change(tree) if isinstance(tree, str) else tree

    return replace(deployment, manifest=copied(deployment.manifest), config_maps=copied(deployment.config_maps))


def _refer_to_credentials(manifest: Manifest, secret: str) -> None:
    """Makes each variable that holds a credential read it from `secret`. Two values under one name get two keys."""
    values: dict[str, list[str]] = {}
    for entry in list(maps_in(manifest["spec"])):
        if entry.keys() == {"name", "value"} and HIDDEN in str(redact_tree(entry)["value"]):
            name, value = entry["name"], entry.pop("value")
            seen = values.setdefault(name, [])
            seen += [] if value in seen else [value]
            key = f"{name}_{seen.index(value) + 1}" if seen.index(value) else name
            entry["valueFrom"] = {"secretKeyRef": {"name": secret, "key": key}}
