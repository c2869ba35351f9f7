"""Checks that `cluster.podPatch` is one that Kubernetes takes, and that it leaves dynorig's own fields alone."""

import re
from collections.abc import Iterator
from typing import Any

from dynorig.config.errors import one_of, shown
from dynorig.config.plan import Plan
from dynorig_components.manifests.pods import PRODUCT_LABEL
from dynorig_components.specs.cluster import PatchMetadata
from dynorig_perf.errors import Problem

_KEY = "cluster.podPatch"
_OWN_METADATA = re.compile(
    r"(dynorig\.io|batch\.kubernetes\.io)/.*|nvidia\.com/(dynamo-.*|selector|deployment-strategy)"
    r"|app\.kubernetes\.io/name|job-name|controller-uid|pod-template-hash"
)
_IN_A_MANIFEST = "Remove it. To change the server's containers or volumes, use serving.manifest."
_OWN_FIELDS = {
    **dict.fromkeys(("containers", "initContainers", "ephemeralContainers", "volumes"), _IN_A_MANIFEST),
    "resources": "Remove it. For limits, set cluster.limitRatio.",
    "serviceAccount": "Write serviceAccountName.",
    "activeDeadlineSeconds": "Remove it, and set deadline.",
    **dict.fromkeys(("restartPolicy", "terminationGracePeriodSeconds", "automountServiceAccountToken"), "Remove it."),
}


def problems(plan: Plan) -> Iterator[Problem]:
    patch = plan.cluster.pod_patch
    yield from _metadata(patch.metadata)
    if patch.spec:
        yield from _spec(plan)


def _metadata(metadata: PatchMetadata) -> Iterator[Problem]:
    for kind, entries in (("labels", metadata.labels), ("annotations", metadata.annotations)):
        for name in filter(_OWN_METADATA.fullmatch, entries):
            message = f"sets {shown(name)}, by which dynorig or a controller finds and updates its pods."
            yield Problem(f"{_KEY}.metadata.{kind}", message, "Remove it, or use another key.")


def _spec(plan: Plan) -> Iterator[Problem]:
    from lightkube.models.core_v1 import PodSpec  # It is slow to import, and few plans need it.

    spec, known = plan.cluster.pod_patch.spec, list(PodSpec.__annotations__)
    for name in spec:
        if name in _OWN_FIELDS:
            yield Problem(f"{_KEY}.spec.{name}", "is a field that dynorig sets for each pod.", _OWN_FIELDS[name])
        elif name not in known:
            choices = [each for each in known if each not in _OWN_FIELDS]
            yield Problem(f"{_KEY}.spec", f"has {shown(name)}, which is no field of a pod.", one_of(name, choices))
    yield from _types(
        {name: spec[name] for name in spec if name in known and name not in (*_OWN_FIELDS, "nodeSelector")}
    )
    security = spec.get("securityContext")
    if isinstance(security, dict) and security.get("runAsNonRoot") is True and not security.get("runAsUser"):
        message = "keeps the Jobs from starting, because they run as root."
        yield Problem(f"{_KEY}.spec.securityContext.runAsNonRoot", message, "Remove it.")
    selector = spec.get("nodeSelector", {})
    if not isinstance(selector, dict) or not all(isinstance(value, str) for value in selector.values()):
        yield Problem(f"{_KEY}.spec.nodeSelector", "is not a map of labels to text.", "Put each value in quotes.")
    elif PRODUCT_LABEL in selector:
        message = f"sets {PRODUCT_LABEL}, so the result could name another GPU than the one that ran."
        yield Problem(f"{_KEY}.spec.nodeSelector", message, "Set hardware.gpuProduct instead.")
    if spec.get("serviceAccountName", "default") != "default" and not plan.shared_namespace:
        message = "names an account that the stack's new namespace would not contain."
        yield Problem(f"{_KEY}.spec.serviceAccountName", message, "Set cluster.namespace to the one that does.")


def _types(spec: dict[str, Any]) -> Iterator[Problem]:
    """Compares each value's type with Kubernetes' schema, at any depth."""
    import msgspec
    from lightkube.models.core_v1 import PodSpec

    for name, value in spec.items():
        try:
            msgspec.convert({"containers": [], name: value}, PodSpec)
        except msgspec.ValidationError as error:
            message = f"does not fit a pod's schema. {str(error).replace('$.', '')}."
            yield Problem(f"{_KEY}.spec.{name}", message, f"See `kubectl explain pod.spec.{name} --recursive`.")
