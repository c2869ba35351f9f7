"""Every failed wait ends by saying whether GPUs are still on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dynorig_components.kube.api import Connection, KubeApi
from dynorig_components.manifests.pods import ROLE_LABEL
from dynorig_perf.errors import RunError

GPU_STATE = "GPU state: "
"""Starts that last line."""


@contextmanager
def cluster_of(args: dict[str, Any]) -> Iterator[KubeApi]:
    """The API named by a step's `connection`. `notice` is what the owner of the GPU nodes has to say."""
    api = None
    try:
        api = KubeApi(Connection.model_validate(args["connection"]))
        yield api
    except RunError as failure:
        raise RunError(f"{failure}\n{GPU_STATE}{args.get('notice') or _workers_left(api)}") from None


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
        return "no worker is running, so none is held."
    return f"still on, held by {len(workers)} worker pods. `dynorig down` or `pulumi destroy` releases them."
