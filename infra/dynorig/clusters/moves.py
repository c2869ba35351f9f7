"""Refuses an update that would put a deployed stack on another cluster or PVC, and so lose what is on this one."""

from contextlib import suppress

from dynorig.clusters.eks import names
from dynorig.clusters.protocol import Deployed, Resources
from dynorig.config.errors import ConfigError, shown
from dynorig.config.plan import Plan
from dynorig.config.stack_file import REGION
from dynorig_components.specs.eks import EksSpec
from dynorig_perf.errors import Problem, RunError

Place = dict[str, str | None]
"""By config key, the values that say which cluster and which PVC a stack has."""


def refuse_move(deployed: Deployed, wanted: Plan, *, down: str) -> None:
    """Raises ConfigError with each setting that would replace the cluster or the PVC. `down` is that command."""
    types = [each["type"] for each in deployed.resources]
    if not any(type_.startswith("aws:") or type_.endswith(":PersistentVolumeClaim") for type_ in types):
        return
    _refuse_changes(_deployed_place(deployed), _place(wanted), down)


def refuse_other_region(resources: Resources, wanted: Plan, *, down: str) -> None:
    """The one move that bare Pulumi must not make either: GPUs would be left where no command looks for them."""
    if region := names.deployed_region(resources):
        _refuse_changes({REGION: region}, {REGION: wanted.region}, down)


def _refuse_changes(before: Place, after: Place, down: str) -> None:
    remedy = f"Give the deployed value again, with --set or in the stack file, or run `{down}` first."
    problems = [
        Problem(
            key,
            f"is {shown(value)}, but the stack was deployed with {shown(before[key])}."
            " The change would replace its cluster or PVC, with the results and the model on it.",
            remedy,
        )
        for key, value in after.items()
        if before.get(key, value) != value
    ]
    if problems:
        raise ConfigError(problems)


def _place(plan: Plan) -> Place:
    cluster = plan.cluster
    place: Place = {"cluster.kind": cluster.kind}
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


def _deployed_place(deployed: Deployed) -> Place:
    """The resources outrank the plan, which a failed update also leaves, and which an older state lacks."""
    place = _place(deployed.plan) if deployed.plan else {}
    if name := names.deployed_cluster_name(deployed.resources):
        if region := names.deployed_region(deployed.resources):
            place[REGION] = region
        return place | {"cluster.kind": "eks", "cluster.name": name}
    if connection := deployed.connection:
        place["cluster.namespace"] = None if deployed.owns_namespace else connection.namespace
        if connection.context:
            place["cluster.context"] = connection.context
    return place


def _current_context() -> str | None:
    from dynorig_components.kube.api import load_context

    with suppress(RunError):  # The update's first check says what is missing.
        return load_context(None, None).context_name
    return None
