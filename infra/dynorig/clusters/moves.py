"""Refuses an update that would put a deployed stack on another cluster or PVC, and so lose what is on this one."""

from contextlib import suppress

from dynorig.clusters.eks import names
from dynorig.clusters.protocol import StateResources, provider_settings
from dynorig.config.errors import ConfigError, shown
from dynorig.config.plan import Plan
from dynorig.config.stack_file import REGION
from dynorig_components.specs.eks import EksSpec
from dynorig_perf.errors import Problem, RunError

_Place = dict[str, str | None]
"""By config key, the values that say which cluster and which PVC a stack has."""


def refuse_move(resources: StateResources, wanted: Plan, *, down: str) -> None:
    """Raises ConfigError with each setting that would replace the cluster or the PVC.

    `resources` are those of the stack's state, whose secrets may stay encrypted. `down` is that command.
    """
    if not (before := _deployed_place(resources)):
        return
    problems = [
        Problem(
            key,
            f"is {shown(value)}, but the stack was deployed with {shown(before[key])}."
            " The change would replace its cluster or PVC, with the results and the model on it.",
            f"Give the deployed value again, with --set or in the stack file, or run `{down}` first.",
        )
        for key, value in _place(wanted).items()
        if before.get(key, value) != value
    ]
    if problems:
        raise ConfigError(problems)


def _place(plan: Plan) -> _Place:
    cluster = plan.cluster
    place: _Place = {"cluster.kind": cluster.kind}
    if isinstance(cluster, EksSpec):  # The pre-flight compares the VPC with the live cluster's.
        return place | {"cluster.name": names.cluster_name(plan), REGION: plan.region}
    place |= {"cluster.namespace": cluster.namespace, "cluster.claim": cluster.claim}
    if not cluster.claim:
        place |= {"cluster.storageClass": cluster.storage_class, "cluster.accessMode": cluster.access_mode}
    if cluster.namespace and not cluster.claim:  # In a shared namespace, the PVC is named after the server.
        place["serving.name"] = plan.serving.name
    if cluster.kind == "existing" and (context := cluster.context or _current_context()):
        place["cluster.context"] = context
    return place


def _deployed_place(resources: StateResources) -> _Place:
    """Empty if the stack has made neither a cluster nor a PVC. The state's plan may be that of a failed update."""
    if name := names.deployed_cluster_name(resources):
        region = names.deployed_region(resources)
        return {"cluster.kind": "eks", "cluster.name": name, **({REGION: region} if region else {})}
    kept = [each for each in resources if not each.get("delete")]
    claim = next((each for each in kept if each["urn"].endswith("PersistentVolumeClaim::storage-claim")), None)
    if claim is None:
        return {}
    metadata, spec, provider = claim["inputs"]["metadata"], claim["inputs"]["spec"], provider_settings(resources, claim)
    place: _Place = {
        "cluster.kind": "sandbox" if provider.get("kubeconfig") else "existing",
        "cluster.namespace": None,
        "cluster.claim": None,
        "cluster.storageClass": spec.get("storageClassName"),
        "cluster.accessMode": spec["accessModes"][0],
    }
    server, _, _ = metadata["name"].rpartition("-shared-model-cache")
    if server:
        place |= {"cluster.namespace": metadata["namespace"], "serving.name": server}
    if context := provider.get("context"):
        place["cluster.context"] = context
    return place


def _current_context() -> str | None:
    from dynorig_components.kube.api import load_context

    with suppress(RunError):  # The update's first check says what is missing.
        return load_context(None, None).context_name
    return None
