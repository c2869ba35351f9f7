"""Checks every name derived from the settings against the rules of Kubernetes, Dynamo and Pulumi."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from dynorig.config.errors import one_of, shown
from dynorig.config.plan import Plan
from dynorig_components.specs.cluster import ExistingSpec, PodPatch
from dynorig_perf.errors import Problem

_LABEL = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?"
_LABEL_FORM = "lower-case letters, digits and dashes, with no dash at either end"
_LABEL_VALUE = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_LABEL_KEY = rf"((?=[^/]{{1,253}}/){_LABEL}(\.{_LABEL})*/)?{_LABEL_VALUE}"
_IMAGE = r"([A-Za-z0-9.-]+(:[0-9]+)?/)?[a-z0-9][a-z0-9._/-]*(:\w[\w.-]{0,127})?(@sha256:[0-9a-f]{64})?"
_JOBS = ("model-download", "workload-staging", "image-check")
_OBJECTS = ("volume-access", "shared-model-cache", "hf-token-secret", "image-pull-secret")
_TOLERATION = {
    "key": None,
    "value": None,
    "operator": ("Equal", "Exists"),
    "effect": ("NoSchedule", "PreferNoSchedule", "NoExecute"),
}


@dataclass(frozen=True)
class _Use:
    """A name that is derived from a setting, and its limit of length."""

    what: str
    derived: str
    limit: int = 63


def problems(plan: Plan) -> Iterator[Problem]:
    yield from _stack(plan)
    yield from _serving(plan)
    yield from _benchmark(plan)
    yield from _pod_settings(plan)
    yield from _patch(plan.cluster.pod_patch)
    if isinstance(plan.cluster, ExistingSpec):
        yield from _references(plan.cluster)
        yield from _tolerations(plan.cluster)


def longest_round_name(plan: Plan) -> int:
    """The most characters that a graph's name may have in a round, where its Jobs are named after it."""
    name = plan.serving.name
    uses = [*_server_uses(plan), *(_Use("the Job", f"{name}-{job}") for job in _JOBS)]
    return len(name) + min(use.limit - len(use.derived) for use in uses)


def _stack(plan: Plan) -> Iterator[Problem]:
    if not re.fullmatch(r"[A-Za-z0-9_.-]{1,100}", plan.stack):
        message = f"{shown(plan.stack)} is not a name that Pulumi accepts."
        yield Problem("STACK", message, "Use up to 100 letters, digits and dashes.")
    elif not re.fullmatch(_LABEL, plan.namespace) or len(plan.namespace) > 63:
        yield Problem(
            "cluster.namespace" if plan.shared_namespace else "STACK",
            f"the namespace would be {shown(plan.namespace)}, but it takes at most 63 {_LABEL_FORM}.",
            "Correct it." if plan.shared_namespace else "Rename the stack.",
        )


def _serving(plan: Plan) -> Iterator[Problem]:
    name = plan.serving.name
    if not re.fullmatch(f"(?=[a-z]){_LABEL}", name):
        message = f"{shown(name)} cannot name a Service."
        yield Problem("serving.name", message, f"Start with a letter, and use {_LABEL_FORM}.")
    uses = _server_uses(plan)
    if plan.shared_namespace:
        # The ConfigMap `<job>-code` may have 253 characters, so the Job's own limit is the tighter one.
        uses += [_Use("the Job", plan.object_name(job)) for job in _JOBS]
        uses += [_Use("the label", plan.object_name("volume-access"))]
        uses += [_Use("the object", plan.object_name(other), 253) for other in _OBJECTS]
    elif name in ("volume-access", "guard"):
        yield Problem("serving.name", "is the name of a Deployment of dynorig's own.", "Choose another.")
    yield from _too_long("serving.name", name, uses)


def _server_uses(plan: Plan) -> list[_Use]:
    name, deployment = plan.serving.name, plan.deployment
    uses = [_Use("the Service", deployment.service)]
    if deployment.dynamo:
        uses += [
            *(_Use("the workers' Service", f"{name}-{each.name.lower()}-0123abcd") for each in deployment.groups),
            # Kubernetes labels its pods with this name and 11 more characters.
            *(
                _Use("the followers' StatefulSet", f"{name}-{each.name.lower()}-0123abcd-0-{each.replicas - 1}", 52)
                for each in deployment.groups
                if each.nodes > 1
            ),
            _Use("Dynamo's label of namespace and graph", f"{plan.namespace}-{name}"),
        ]
    return uses


def _benchmark(plan: Plan) -> Iterator[Problem]:
    name = plan.benchmark.name
    if not re.fullmatch(_LABEL, name):
        yield Problem("benchmark.name", f"{shown(name)} cannot name a Job.", f"Use {_LABEL_FORM}.")
    if name in (*_JOBS, "guard") or plan.object_name(name) in ("default", f"{plan.serving.name}-k8s-service-discovery"):
        yield Problem("benchmark.name", f"{name} is taken by another Job or service account.", "Choose another.")
    yield from _too_long("benchmark.name", name, [_Use("the Job", plan.object_name(name))])


def _too_long(key: str, name: str, uses: list[_Use]) -> Iterator[Problem]:
    tightest = max(uses, key=lambda use: len(use.derived) - use.limit)
    if (excess := len(tightest.derived) - tightest.limit) > 0:
        room = len(name) - excess
        yield Problem(
            key,
            f"has {len(name)} characters, so {tightest.what}, {shown(tightest.derived)}, has "
            f"{len(tightest.derived)}; the limit is {tightest.limit}.",
            f"Use {room} or fewer." if room > 0 else "Shorten the other part of that name.",
        )


def _pod_settings(plan: Plan) -> Iterator[Problem]:
    images = [("download.image", plan.download.image), ("benchmark.image", plan.benchmark.image)]
    # An image with a placeholder has its own error.
    served = (image for image in plan.deployment.images if not (plan.manifest_objects and re.search("[<$]", image)))
    images += [(plan.deployment.groups[-1].setting("image"), image) for image in served]
    for key, image in images:
        if len(image) > 512 or not re.fullmatch(_IMAGE, image, re.ASCII):
            remedy = "Write registry/name:tag, with the name in lower case and no https://."
            yield Problem(key, f"{shown(image)} is not an image reference.", remedy)
    product = plan.hardware.gpu_product
    if product is not None and not re.fullmatch(_LABEL_VALUE, product):
        remedy = "Copy it from `kubectl get nodes -L nvidia.com/gpu.product`, such as NVIDIA-B200."
        yield Problem("hardware.gpuProduct", f"{shown(product)} is not the value of a label.", remedy)


def _references(cluster: ExistingSpec) -> Iterator[Problem]:
    names = {
        "storageClass": cluster.storage_class,
        "claim": cluster.claim,
        "pullSecret": cluster.pull_secret,
        "runtimeClass": cluster.runtime_class,
    }
    for key, name in names.items():
        if name:
            yield from _object_name(f"cluster.{key}", name)


def _object_name(key: str, name: str) -> Iterator[Problem]:
    if len(name) > 253 or not all(re.fullmatch(_LABEL, part) for part in name.split(".")):
        remedy = "Use at most 253 lower-case letters, digits, dashes and dots."
        yield Problem(key, f"{shown(name)} cannot name a Kubernetes object.", remedy)


def _patch(patch: PodPatch) -> Iterator[Problem]:
    key, form = "cluster.podPatch", "at most 63 letters, digits, dashes, dots and underscores"
    for field in ("serviceAccountName", "priorityClassName", "runtimeClassName"):
        # An empty class is none, whereas an empty account would take the place of the guard's.
        if isinstance(name := patch.spec.get(field), str) and (name or field == "serviceAccountName"):
            yield from _object_name(f"{key}.spec.{field}", name)
    labels, annotations = patch.metadata.labels, patch.metadata.annotations
    for kind, names in (("labels", labels), ("annotations", map(str.lower, annotations))):
        for name in names:
            if not re.fullmatch(_LABEL_KEY, name):
                message = f"has the key {shown(name)}, which Kubernetes rejects."
                yield Problem(f"{key}.metadata.{kind}", message, f"Use {form}, after an optional DOMAIN/.")
    for value in labels.values():
        if value and not re.fullmatch(_LABEL_VALUE, value):
            message = f"{shown(value)} is not the value of a label."
            yield Problem(f"{key}.metadata.labels", message, f"Use {form}, or an annotation.")


def _tolerations(cluster: ExistingSpec) -> Iterator[Problem]:
    key = "cluster.tolerations"
    for toleration in cluster.tolerations:
        for name, value in toleration.items():
            if name not in _TOLERATION:
                yield Problem(key, f"has the unknown key {shown(name)}.", one_of(name, _TOLERATION))
            elif (choices := _TOLERATION[name]) and value not in choices:
                yield Problem(key, f"has the unknown {name} {shown(value)}.", one_of(value, choices))
        exists = toleration.get("operator") == "Exists"
        if toleration.get("value") if exists else not toleration.get("key"):
            message = "has an entry that Kubernetes rejects."
            yield Problem(key, message, "Give a key and a value, or `operator: Exists` and no value.")
