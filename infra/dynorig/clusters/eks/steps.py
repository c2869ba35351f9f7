"""The actions of the EKS stack's steps, but for the wait for nodes. One that fails stops what depends on it."""

import shutil
import time
from datetime import UTC, datetime
from typing import Any

from dynorig.clusters.eks.names import stamp
from dynorig_components.kube.api import Connection, KubeApi
from dynorig_components.kube.waits import pause
from dynorig_components.manifests.pods import GPU
from dynorig_perf.errors import RunError

_API_SECONDS = 300
_API_POLL_SECONDS = 5


def claim_name(args: dict[str, Any]) -> dict[str, Any]:
    """Rejects a name that is taken. It runs only while the stack's state has no cluster of this name."""
    if taken_by := args.get("takenBy"):
        raise RunError(
            f"The cluster {args['name']} exists, created by {taken_by}, and is not in this stack's state. "
            "Set cluster.name to a name of your own, or log in to the Pulumi backend that holds it."
        )
    return {"owner": args["owner"]}


def require_prerequisites(args: dict[str, Any]) -> dict[str, Any]:
    """Checks what a real run needs and an offline preview does not."""
    missing = list(args.get("missing") or [])
    if not shutil.which("aws"):
        missing.append("The `aws` command is not on PATH, and Kubernetes gets its tokens from it. Install the AWS CLI.")
    if missing:
        raise RunError("\n".join(missing))
    return {}


def await_api(args: dict[str, Any]) -> dict[str, Any]:
    """Waits for the API. After one failed request, the Kubernetes provider would not try again in this update."""
    api = KubeApi(Connection.model_validate(args["connection"]), patience_seconds=0)
    give_up = time.monotonic() + _API_SECONDS
    while True:
        try:
            api.read("/api/v1/namespaces/kube-system")  # It also waits for the caller's access entry to take effect.
            return {}
        except RunError as failure:
            if time.monotonic() > give_up:
                raise RunError(
                    f"The cluster's API has not answered in {_API_SECONDS // 60} minutes. {failure}\n"
                    "If cluster.apiAllowList is set, it must include this machine's public address."
                ) from None
        pause(_API_POLL_SECONDS)


def await_pods(api: KubeApi) -> None:
    """Gives the pods that need no GPU time to start on a new system node. Whatever needs one of them reports it."""

    def is_starting(pod: dict[str, Any]) -> bool:
        if pod["status"].get("phase") != "Pending":
            return False
        return not any(GPU in each.get("resources", {}).get("limits", {}) for each in pod["spec"]["containers"])

    give_up = time.monotonic() + _API_SECONDS
    while any(map(is_starting, (api.read("/api/v1/pods") or {}).get("items") or [])) and time.monotonic() < give_up:
        pause(_API_POLL_SECONDS)


def start_clock(args: dict[str, Any]) -> dict[str, Any]:
    """The time from which the deadline counts. It stays in the stack's state until the stack is parked."""
    return {"since": stamp(datetime.now(UTC))}


def refuse(args: dict[str, Any]) -> dict[str, Any]:
    """Fails the update if there is a `reason`. Raised in an `apply`, it would be buried in tracebacks."""
    if reason := args.get("reason"):
        raise RunError(reason)
    return {}
