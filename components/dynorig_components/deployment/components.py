"""One view of a pod template in a graph or a Deployment. A change to the view changes the manifest."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from dynorig_components.manifests.pods import GPU, HTTP_PORT, Manifest
from dynorig_components.manifests.tenancy import quantity
from dynorig_components.specs.deployment import GRAPH, PLAIN, ModelDeployment

ALPHA = "nvidia.com/v1alpha1"
AGGREGATED = "agg"
"""The name of a recipe's only worker group, and of a plain Deployment's."""
SYSTEM_PORT = 9090
"""Where a Dynamo worker answers probes."""
WORKER_TYPES = ("worker", "prefill", "decode")
_NOT_WORKERS = ("frontend", "epp", "planner")
_PROBES = ("startupProbe", "readinessProbe", "livenessProbe")


@dataclass(frozen=True)
class Mount:
    """A volume where the main container mounts it."""

    name: str
    path: PurePosixPath
    volume: Manifest
    sub_path: str = ""

    @property
    def claim(self) -> str | None:
        return self.volume.get("persistentVolumeClaim", {}).get("claimName")  # type: ignore[no-any-return]


class Component:
    """A service of v1alpha1, a component of v1beta1, or the workers of a plain Deployment."""

    def __init__(self, name: str, fields: Manifest, manifest: Mapping[str, Any]) -> None:
        self.name, self.fields = name, fields
        self.alpha, self.plain = manifest["apiVersion"] == ALPHA, manifest["kind"] == PLAIN
        self._graph: Manifest = manifest["spec"]
        self._graph_annotations: Manifest = manifest["metadata"].get("annotations", {})
        self._graph_env: list[Manifest] = manifest["spec"].get("envs" if self.alpha else "env", [])
        self.type: str = "worker" if self.plain else fields.get("componentType" if self.alpha else "type", "")
        if self.type == "worker" and fields.get("subComponentType") in ("prefill", "decode"):
            self.type = fields["subComponentType"]
        self.replicas: int = fields.get("replicas", 1)
        self.nodes: int = fields["multinode"].get("nodeCount", 2) if "multinode" in fields else 1
        self._template: Manifest = fields if self.alpha else fields["template" if self.plain else "podTemplate"]
        self.pod: Manifest = self._template.setdefault("extraPodSpec" if self.alpha else "spec", {})
        containers = self.pod.get("containers", [])
        mains = [each for each in containers if each.get("name") == "main"] or containers[: self.plain]
        self.main: Manifest = self.pod.setdefault("mainContainer", {}) if self.alpha else next(iter(mains), {})
        self.unknown_type = None if self.type in (*WORKER_TYPES, *_NOT_WORKERS) else self.type
        """The type as it is written, if the operator has none of that name. `type` then follows the command."""
        if self.unknown_type is not None:
            self.type = "frontend" if self._looks_like_frontend() else self.type

    def _looks_like_frontend(self) -> bool:
        is_named = "dynamo.frontend" in " ".join(self.words) or self.name.lower() == "frontend"
        return is_named and GPU not in self.resources("limits")

    @property
    def is_worker(self) -> bool:
        return self.type not in _NOT_WORKERS

    @property
    def metadata(self) -> Manifest:
        return self._template.setdefault("extraPodMetadata" if self.alpha else "metadata", {})  # type: ignore[no-any-return]

    @property
    def annotations(self) -> dict[str, str]:
        """All that the operator reads for this component. The innermost wins."""
        owners = (self._graph, self.fields, self.metadata)
        return self._graph_annotations | {
            key: value for each in owners for key, value in each.get("annotations", {}).items()
        }

    @property
    def pods(self) -> int:
        return self.replicas * self.nodes

    @property
    def containers(self) -> list[Manifest]:
        others = [*self.pod.get("initContainers", []), *self.pod.get("containers", [])]
        return [self.main, *(each for each in others if each is not self.main)]

    @property
    def words(self) -> list[str]:
        """The main container's `command` and `args`."""
        return [*self.main.get("command", []), *self.main.get("args", [])]

    @property
    def is_privileged(self) -> bool:
        return bool(self.main.get("securityContext", {}).get("privileged"))

    def add_capabilities(self, *names: str) -> None:
        capabilities = self.main.setdefault("securityContext", {}).setdefault("capabilities", {})
        capabilities["add"] = list(dict.fromkeys([*capabilities.get("add", []), *names]))

    @property
    def server_port(self) -> tuple[str, int]:
        """The name of the port that the Service and the default probes use, and its default number."""
        return ("system", SYSTEM_PORT) if self.is_worker and not self.plain else ("http", HTTP_PORT)

    @property
    def ports(self) -> list[Manifest]:
        """The main container's ports or, if it lists none, those that the operator gives it."""
        name, number = self.server_port
        defaults = [] if self.plain else [{"name": name, "containerPort": number}]
        if self.is_worker and not self.plain:
            defaults.append({"name": "nixl", "containerPort": 19090})
        return self.main.get("ports") or defaults

    @property
    def probe_actions(self) -> list[Manifest]:
        """The actions of the main container's probes that have a `port`."""
        probes = [owner.get(kind) for owner in (self.fields, self.main) for kind in _PROBES]
        return [each for each in maps_in(probes) if isinstance(each.get("port"), str | int)]

    @property
    def env(self) -> dict[str, Manifest]:
        """The main container's variables by name. The operator sorts them, which decides what `$(NAME)` can see."""
        entries = [*self._graph_env, *self.fields.get("envs", []), *self.main.get("env", [])]
        by_name = {entry["name"]: entry for entry in entries}
        return by_name if self.plain else dict(sorted(by_name.items()))

    def set_env(self, name: str, value: str) -> None:
        others = [entry for entry in self.main.get("env", []) if entry["name"] != name]
        self.main["env"] = [*others, {"name": name, "value": value}]

    def default_env(self, variables: Mapping[str, str]) -> None:
        """Sets those of the variables that the manifest does not."""
        for name, value in variables.items():
            if name not in self.env:
                self.set_env(name, value)

    @property
    def env_secrets(self) -> list[str]:
        """The Secrets whose keys all become variables of the main container."""
        names = [each.get("secretRef", {}).get("name") for each in self.main.get("envFrom", [])]
        return list(filter(None, names or [self.fields.get("envFromSecret")]))

    @property
    def mounts(self) -> list[Mount]:
        """The main container's mounts. The operator gives a mount with no volume the PVC of the same name."""
        volumes = {volume["name"]: volume for volume in self.pod.get("volumes", [])}
        entries = [*self.fields.get("volumeMounts", []), *self.main.get("volumeMounts", [])]
        return [
            Mount(
                entry["name"],
                PurePosixPath(entry.get("mountPath") or entry.get("mountPoint", "")),
                volumes.get(entry["name"], {"persistentVolumeClaim": {"claimName": entry["name"]}}),
                entry.get("subPath", ""),
            )
            for entry in entries
        ]

    def mount_of(self, path: str) -> Mount | None:
        """Returns the innermost mount that contains `path`."""
        containing = (mount for mount in self.mounts if PurePosixPath(path).is_relative_to(mount.path))
        return max(containing, key=lambda mount: len(mount.path.parts), default=None)

    def resources(self, kind: str) -> dict[str, Any]:
        """Returns the main container's `requests` or `limits`."""
        short = dict(self.fields.get("resources", {}).get(kind, {})) if self.alpha else {}
        gpu_name, custom = short.pop("gpuType", GPU), short.pop("custom", {})
        named = {gpu_name if name == "gpu" else name: value for name, value in short.items()}
        return {**named, **custom, **self.main.get("resources", {}).get(kind, {})}

    def amount(self, resource: str) -> float:
        """Returns the main container's limit of a resource, or else its request, or else 0."""
        return quantity((self.resources("requests") | self.resources("limits")).get(resource, 0)) or 0

    def as_template(self) -> Manifest:
        """Returns a whole pod template: this one, with what the operator adds to make it valid."""
        resources = {kind: self.resources(kind) for kind in ("requests", "limits")}
        main: Manifest = self.main | {"name": self.main.get("name") or "main", "resources": resources}
        for probe in _PROBES:
            if not main.get(probe, {}).keys() & {"exec", "grpc", "httpGet", "tcpSocket"}:
                main.pop(probe, None)
        pod = {key: value for key, value in self.pod.items() if key != "mainContainer"}
        pod["containers"] = [main, *(each for each in pod.get("containers", []) if each is not self.main)]
        mounted = dict.fromkeys(mount["name"] for each in self.containers for mount in each.get("volumeMounts", []))
        missing = [name for name in mounted if name not in {each["name"] for each in pod.get("volumes", [])}]
        pod["volumes"] = [*pod.get("volumes", []), *({"name": name, "emptyDir": {}} for name in missing)]
        metadata = {
            kind: self._graph.get(kind, {}) | self.fields.get(kind, {}) | self.metadata.get(kind, {})
            for kind in ("labels", "annotations")
        }
        return {"metadata": metadata, "spec": pod}

    @property
    def shared_memory(self) -> Any:
        """The size of `/dev/shm`, as a Kubernetes quantity. The operator's default is 8Gi."""
        if self.plain:
            mount = self.mount_of("/dev/shm")
            return mount.volume.get("emptyDir", {}).get("sizeLimit", 0) if mount else 0
        short = self.fields.get("sharedMemory", {})
        return 0 if short.get("disabled") else short.get("size") or self.fields.get("sharedMemorySize", "8Gi")

    @property
    def node_requirements(self) -> list[Manifest]:
        """The expressions of the pod's required node affinity."""
        affinity = self.pod.get("affinity", {}).get("nodeAffinity", {})
        terms = affinity.get("requiredDuringSchedulingIgnoredDuringExecution", {}).get("nodeSelectorTerms", [])
        return [expression for term in terms for expression in term.get("matchExpressions", [])]

    def node_labels(self) -> dict[str, list[str]]:
        """The labels that a node must have, each with the values that are accepted; none means any value."""
        labels: dict[str, list[str]] = {}
        for each in self.node_requirements:
            if each["operator"] in ("In", "Exists"):
                labels.setdefault(each["key"], []).extend(each.get("values", []))
        return labels | {key: [value] for key, value in self.pod.get("nodeSelector", {}).items()}

    @property
    def needs_gpu_node(self) -> bool:
        return GPU in self.resources("limits") or any(label.startswith(GPU) for label in self.node_labels())


def servers_in(objects: Sequence[Manifest]) -> list[Manifest]:
    """Returns the graphs or, if there is none, the Deployments."""
    by_kind = {kind: [each for each in objects if each["kind"] == kind] for kind in (GRAPH, PLAIN)}
    return by_kind[GRAPH] or by_kind[PLAIN]


def components_of(manifest: Mapping[str, Any]) -> list[Component]:
    """Returns views into `manifest`. Even making them adds empty maps to it."""
    spec = manifest["spec"]
    if manifest["kind"] == PLAIN:
        return [Component(AGGREGATED, spec, manifest)]
    if manifest["apiVersion"] == ALPHA:
        return [Component(name, fields, manifest) for name, fields in spec["services"].items()]
    return [Component(fields["name"], fields, manifest) for fields in spec["components"]]


def copied_components(manifest: Mapping[str, Any]) -> list[Component]:
    """Returns views into a copy of `manifest`, which stays as it is."""
    return components_of(copy.deepcopy(dict(manifest)))


def worker_components(deployment: ModelDeployment) -> list[Component]:
    """Returns a copy of each worker group's component, in the order of the groups."""
    components = {each.name: each for each in copied_components(deployment.manifest)}
    return [components[group.name] for group in deployment.groups]


def is_token_secret(name: str) -> bool:
    """Whether the name says that a Secret holds a Hugging Face token. The stack's own then takes its place."""
    return bool(re.search(r"(^|-)(hf|hugging-?face)(-|$)", name))


def maps_in(tree: Any) -> Iterator[Manifest]:
    """Yields every map in `tree`, at any depth."""
    if isinstance(tree, dict):
        yield tree
    if isinstance(tree, dict | list):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from maps_in(child)


def references(tree: Any, kind: str) -> Iterator[tuple[Manifest, str]]:
    """Yields each map in `tree` that names a `ConfigMap` or a `Secret`, with the key that holds the name."""
    fields = {
        "ConfigMap": {"configMap": "name", "configMapRef": "name", "configMapKeyRef": "name"},
        "Secret": {"secret": "secretName", "secretRef": "name", "secretKeyRef": "name"},
    }[kind]
    for each in maps_in(tree):
        for field, key in fields.items():
            if isinstance(each.get(field), dict) and isinstance(each[field].get(key), str):
                yield each[field], key
        if kind == "Secret" and isinstance(each.get("envFromSecret"), str):
            yield each, "envFromSecret"
