"""The separate steps of a teardown: end the workers, release the GPUs, save the result, and destroy the stack.

Each needs only the stack's state.
"""

import contextlib
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from dynorig.automation.state import Deployed
from dynorig.automation.updates import LockedError
from dynorig.clusters import Cluster
from dynorig.lifecycle.stacks import HELD, OpenStack
from dynorig_components.kube.api import KubeApi
from dynorig_components.kube.lease import read_lease
from dynorig_components.kube.release import blocker, release_workers
from dynorig_components.kube.results import ResultLocation, collect
from dynorig_components.kube.volume import CopyError
from dynorig_perf.costs import finalize
from dynorig_perf.errors import RunError
from dynorig_perf.job.guard import HELD_SINCE, noted_time
from dynorig_perf.result import Result

INTERRUPTED = "The run was interrupted before it finished."
PATIENCE_SECONDS = 20
"""How long a teardown waits for a Kubernetes API that does not answer."""


@dataclass(frozen=True)
class Ending:
    """What the Job cannot know about the end of its run."""

    released_at: datetime | None = None
    """None while the workers still hold their GPUs."""
    cause: str = ""
    """Why dynorig stopped the run, if it did: INTERRUPTED, or the update's error."""
    held_since: datetime | None = None
    """When this deployment took over GPUs that the one before it still held."""


class UnsavedError(RunError):
    """Destroying the stack would lose the only copy of a result."""


def end_workers(stack: OpenStack, deployed: Deployed, *, spare: Collection[str] = ()) -> datetime:
    """Frees the GPUs of every server but those in `spare`. Nodes that the stack rents keep running."""
    if deployed.connection:
        api = KubeApi(deployed.connection, patience_seconds=PATIENCE_SECONDS)
        release_workers(api, deployed.servers, progress=stack.progress, spare=spare)
    return datetime.now(UTC)


def release_gpus(stack: OpenStack, deployed: Deployed) -> datetime:
    """Stops what is billed or held for the GPUs, without waiting for Pulumi. Returns when that happened."""
    cluster = stack.ref.cluster(deployed)
    return (cluster.release(stack.progress) if cluster else None) or datetime.now(UTC)


def gpu_state(*, released: bool) -> str:
    return "The GPUs are released." if released else "GPUs may still be on."


def volume_kept(stack: OpenStack, *, released: bool) -> str:
    return (
        f"{gpu_state(released=released)} The volume, with the result on it, is kept."
        f" `{stack.command('down')} --out DIR` saves the result and removes the rest."
    )


def save_result(
    deployed: Deployed, collection: ResultLocation, ending: Ending, *, out: Path | None = None
) -> Path | None:
    """Fetches a run, and returns its folder. Raises CopyError if it cannot be written on this machine."""
    if not deployed.connection:
        return None
    if out:
        collection = collection.model_copy(update={"folder": out.absolute(), "run_folders": False})
    api = KubeApi(deployed.connection, patience_seconds=PATIENCE_SECONDS)
    result = collect(api, collection)
    if result is None:
        return None
    if not result.timeline.gpus_released:
        since = ending.held_since or collection.gpus_since
        if not since and (deployed.round or not any(phase.gpu_held for phase in result.timeline.phases)):
            # The Job records no phase until the workers serve, but they hold their GPUs once they have nodes.
            # The results of a round all count from one moment, so that their shares add up.
            since = deployed.server_created_at
            if since and deployed.lease:
                since = noted_time(read_lease(api, deployed.lease), HELD_SINCE, since)
        until = ending.released_at or datetime.now(UTC)
        result = finalize(result, since=since, until=until, released=ending.released_at is not None)
        collection.save(_with_cause(result, ending.cause))
    return collection.folder_of(result)


def save_before_destroy(
    stack: OpenStack,
    deployed: Deployed,
    collection: ResultLocation,
    ending: Ending,
    *,
    keep: bool,
    saved_by_update: bool,
) -> Path | None:
    """Like `save_result`, but raises UnsavedError only if keeping the volume would rescue the result."""
    try:
        return save_result(deployed, collection, ending)
    except RunError as failure:
        is_local = isinstance(failure, CopyError)
        if is_local and stack.is_temporary:
            stack.progress(f"{failure} The result goes to a temporary folder instead.", "yellow")
            return save_result(deployed, collection, ending, out=Path(tempfile.mkdtemp(prefix="dynorig-result-")))
        if keep or stack.is_temporary or (saved_by_update and not is_local):
            stack.progress(f"The result could not be fetched; the files on disk stay. {failure}", "yellow")
            return None
        raise UnsavedError(f"The result could not be saved. {failure}") from None


def destroy(stack: OpenStack, deployed: Deployed, *, released: bool) -> None:
    cluster = stack.ref.cluster(deployed)
    if cluster and cluster.disposable:
        # The objects go with the cluster. On a cluster that stays, an outage must not make Pulumi forget them.
        stack.updates.set_variable("PULUMI_K8S_DELETE_UNREACHABLE", "true")
    else:
        _delete_unrecorded(stack, deployed)
    try:
        if not deployed.is_empty:
            _destroy_with_orphans(stack, deployed)
    except RunError as failure:
        retry = f"{gpu_state(released=released)} Run `{stack.command('down')}` again."
        raise RunError("\n".join([str(failure), *_obstacles(cluster, deployed, str(failure)), retry])) from None
    if cluster and (left := cluster.leftovers()):
        raise RunError("\n".join(["The stack is destroyed, but these are left in AWS. Remove them:", *left]))
    if stack.sandbox and not (stack.sandbox.folder / HELD).exists():
        stack.sandbox.stop()
    stack.progress("Everything is removed. No GPU is on.", "bold")


def _destroy_with_orphans(stack: OpenStack, deployed: Deployed) -> None:
    """Destroys the stack and what a killed update left out of its state, which blocks other deletions."""
    _remove_orphans(stack, deployed)
    try:
        stack.updates.destroy()
    except LockedError:
        raise
    except RunError:
        # The network interfaces that the nodes leak show up only once the nodes are gone.
        if not _remove_orphans(stack, stack.deployed()):
            raise
        stack.updates.destroy()
    # In an existing VPC they block nothing, and so are still there.
    _remove_orphans(stack, deployed)


def _delete_unrecorded(stack: OpenStack, deployed: Deployed) -> None:
    if deployed.connection and deployed.unrecorded:
        try:
            api = KubeApi(deployed.connection, patience_seconds=PATIENCE_SECONDS)
            for path in deployed.unrecorded:
                api.delete_at(path)
        except RunError as failure:  # The destroy may succeed all the same.
            stack.progress(f"Objects that a stopped update was creating may be left. {failure}", "yellow")


def _remove_orphans(stack: OpenStack, deployed: Deployed) -> bool:
    cluster = stack.ref.cluster(deployed)
    try:
        return cluster.remove_orphans(stack.progress) if cluster else False
    except RunError as failure:  # The destroy may succeed all the same.
        stack.progress(str(failure), "yellow")
        return False


def _obstacles(cluster: Cluster | None, deployed: Deployed, failure: str) -> list[str]:
    found: list[str] = []
    if cluster:
        with contextlib.suppress(RunError):  # The failure of the destroy is the one to report.
            found += filter(None, [cluster.explain_failure(failure)])
            found += cluster.leftovers()
    if deployed.connection:
        with contextlib.suppress(RunError):
            api = KubeApi(deployed.connection, patience_seconds=0)
            found += filter(None, (blocker(api, name) for name in deployed.servers.recorded))
    return found


def _with_cause(result: Result, cause: str) -> Result:
    """Puts the real cause in a stopped run's result. Its Job blames the removed workers, or gives no reason."""
    if result.valid:
        return result
    changes: dict[str, object] = {}
    if result.provenance.node_type == "sandbox" and not result.points:
        changes["simulated"] = True  # The Job only recognizes mock workers once they serve.
    if cause == INTERRUPTED:
        points = [point if point.valid else point.model_copy(update={"problems": [cause]}) for point in result.points]
        changes |= {"problems": [cause], "points": points}
    elif cause and not any(problem in cause for problem in result.problems):
        changes["problems"] = [cause]
    return result.model_copy(update=changes)
