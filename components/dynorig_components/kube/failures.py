"""Connects a step to its cluster, so that every failure ends by saying whether GPUs are still on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dynorig_components.kube.api import Connection, KubeApi
from dynorig_components.manifests.pods import ROLE_LABEL
from dynorig_perf.errors import RunError
from dynorig_perf.events import Event, EventKind


@contextmanager
def step_api(args: dict[str, Any]) -> Iterator[KubeApi]:
    """Connects to a step's `connection`, and adds the GPU state to a RunError: the step's `notice`, if it has one."""
    api = None
    try:
        api = KubeApi(Connection.model_validate(args["connection"]))
        yield api
    except RunError as failure:
        state = Event(EventKind.GPU_STATE, f"GPU state: {args.get('notice') or _workers_left(api)}")
        raise RunError(f"{failure}\n{state}") from None


def _workers_left(api: KubeApi | None) -> str:
    unknown = "unknown, as the cluster cannot be read."
    if api is None:
        return unknown
    api.patience_seconds = 0
    try:
        workers = api.list("pods", labelSelector=f"{ROLE_LABEL}=worker")
    except RunError:
        return unknown
    if not workers:
        return "no worker is running, so no GPU is held."
    return f"still on, held by {len(workers)} worker pods. `dynorig down` or `pulumi destroy` releases them."
