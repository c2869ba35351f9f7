"""`down` and `park`. Both release the GPUs first. They only delete what the state lists, and never run the program."""

import contextlib
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from pulumi.automation import ConfigValue

from dynorig.automation.state import Deployed
from dynorig.automation.updates import LockedError
from dynorig.clusters import NotOwnerError, kind_of
from dynorig.lifecycle import teardown
from dynorig.lifecycle.folders import locked, prepare_out
from dynorig.lifecycle.interrupts import Interrupts
from dynorig.lifecycle.stacks import OpenStack, StackRef, find_stack, open_existing
from dynorig.lifecycle.teardown import INTERRUPTED, PATIENCE_SECONDS, Ending, save_result
from dynorig.progress import Progress
from dynorig_components.kube.api import KubeApi
from dynorig_components.kube.results import ResultLocation
from dynorig_components.kube.volume import CopyError
from dynorig_perf import events
from dynorig_perf.errors import InputError, RunError


def down(
    name: str,
    progress: Progress,
    interrupts: Interrupts,
    *,
    sets: Sequence[str] = (),
    sandbox: bool = False,
    out: Path | None = None,
) -> None:
    """Releases the GPUs, saves the latest result (to `out`; a round's to `out/1`, ...) and destroys the rest."""
    with interrupts.protected(), _taken_over(find_stack(name, sets=sets, sandbox=sandbox), progress) as found:
        if found:
            stack, deployed = found
            with progress.step(f"Tearing down {stack.ref.name}"):
                released = _release_and_save(stack, deployed, out)
                teardown.destroy(stack, deployed, released=released)


def down_without_state(name: str, progress: Progress, *, sets: Sequence[str] = (), sandbox: bool = False) -> None:
    """Deletes by tag the cluster that the config names, for a stack whose state is lost. No result is saved."""
    ref = find_stack(name, sets=sets, sandbox=sandbox)
    ref.require_plan()
    cluster = ref.cluster(None)
    assert cluster
    cluster.release(progress)
    cluster.remove_without_state(progress)
    if left := cluster.leftovers():
        raise RunError("\n".join(["These are left in AWS. Run this again, or remove them yourself:", *left]))
    progress("Everything with the stack's tags is removed. No GPU is on.", "bold")


def park(
    name: str, progress: Progress, interrupts: Interrupts, *, sets: Sequence[str] = (), sandbox: bool = False
) -> None:
    """Releases the GPUs, saves the latest result, and keeps the cluster and the downloaded model."""
    with interrupts.protected(), _taken_over(find_stack(name, sets=sets, sandbox=sandbox), progress) as found:
        if not found:
            return
        stack, deployed = found
        with progress.step(f"Parking {stack.ref.name}"):
            released = _release_and_save(stack, deployed, None)
            if deployed.is_empty:
                progress(f"Nothing of {stack.ref.name} is deployed.")
                return
            if stack.ref.plan:
                stack.pulumi.set_config("dynorig:parked", ConfigValue("true"))
            else:
                progress(f"Fix the config and run `{stack.command('park')}` again to record this in it.", "yellow")
            try:
                stack.updates.delete(stack.deployed().gpu_urns)  # Taking over has dropped unfinished creations.
                stack.updates.change_outputs(_parked_outputs)
            except RunError as failure:
                raise RunError(f"{events.plain(str(failure))}\n{teardown.gpu_state(released=released)}") from None
            if sets:
                progress("--set only helped to find the stack. What stays is as it was deployed.", "yellow")
            progress(f"Parked: no GPU is on, and the rest stays until `{stack.command('down')}`.", "bold")


def _parked_outputs(outputs: dict[str, Any]) -> dict[str, Any]:
    """The outputs that the program gives a parked stack."""
    kept = {name: outputs[name] for name in outputs.keys() & {"model", "kubeconfig"}}
    return kept | ({"hourlyCostUsd": 0} if "kubeconfig" in outputs else {})


@contextlib.contextmanager
def _taken_over(ref: StackRef, progress: Progress) -> Iterator[tuple[OpenStack, Deployed] | None]:
    """Locks the stack, or yields None if it has no state here. Rented GPUs are released even then."""
    rented = ref.cluster(None) if ref.plan and kind_of(ref.plan).rents_nodes else None
    with contextlib.ExitStack() as held:
        try:
            stack = held.enter_context(open_existing(ref, progress, lock=True))
            found = stack and (stack, stack.take_over())
        except (LockedError, NotOwnerError):
            raise
        except (InputError, RunError) as failure:
            if not rented:
                raise
            progress(str(failure), "yellow")
            rented.release(progress)
            raise type(failure)("The GPUs are released. The rest needs the stack's state; see above.") from None
        if found:
            yield found
            return
    progress(f"{'No sandbox is running' if ref.on_sandbox else 'This Pulumi login has no state'} for {ref.name}.")
    if rented:
        rented.release(progress)
        if left := rented.leftovers():
            advice = (
                "The GPUs are released. For the rest, log in to the backend that made it, and run this again."
                f" If that state is lost, `dynorig down {ref.shell_name} --without-state` deletes these."
            )
            raise RunError("\n".join(["AWS has these resources of a stack of that name:", *left, advice]))
    yield None


def _release_and_save(stack: OpenStack, deployed: Deployed, out: Path | None) -> bool:
    """Releases the GPUs, saves the results, and returns whether the release worked.

    Raises only if going on would destroy the one copy of a result.
    """
    progress, began, released_at = stack.progress, datetime.now(UTC), None
    try:
        released_at = teardown.release_gpus(stack, deployed)
    except RunError as failure:  # Destroying the stack releases the GPUs too.
        progress(f"The GPUs could not be released ahead of the rest. {failure}", "yellow")
    for warning in deployed.warnings:
        progress(warning, "yellow")
    try:
        stack.wake(deployed)
    except RunError as failure:
        if released_at and deployed.collections:
            raise RunError(
                f"{failure}\nThe GPUs are released. The volume is kept, because its result cannot be fetched. Try"
                f" again, or give the result up with `{stack.command('down')} --without-state`."
            ) from None
        progress(str(failure), "yellow")
    try:
        for position, collection in deployed.collections.items():
            ending = Ending(released_at, INTERRUPTED if _was_measuring(deployed, collection, began) else "")
            own = out / str(position) if out and position else out
            if folder := _save(deployed, collection, ending, own, progress):
                progress(f"The result is in {folder / 'result.json'}")
    except (CopyError, InputError) as failure:
        if released_at:
            raise RunError(f"{failure}\n{teardown.volume_kept(stack, released=True)}") from None
        progress(f"The result could not be saved, and turning the GPUs off comes first. {failure}", "yellow")
    except RunError as failure:
        progress(f"The result could not be fetched again; the files on disk stay. {failure}", "yellow")
    return released_at is not None


def _save(
    deployed: Deployed, collection: ResultLocation, ending: Ending, out: Path | None, progress: Progress
) -> Path | None:
    earlier_out = None if collection.run_folders or not collection.folder.is_dir() else collection.folder
    with locked(out or earlier_out):
        # In the run's own folder, the files that were already fetched stay, in case this fetch fails.
        if out and not (earlier_out and out.samefile(earlier_out)):
            prepare_out(out, progress)
        return save_result(deployed, collection, ending, out=out)


def _was_measuring(deployed: Deployed, collection: ResultLocation, when: datetime) -> bool:
    """Whether the benchmark Job was still running. It is asked afterwards, so that the release does not wait."""
    if not deployed.connection:
        return False
    api = KubeApi(deployed.connection, patience_seconds=PATIENCE_SECONDS)
    pods = api.list("pods", labelSelector=f"batch.kubernetes.io/controller-uid={collection.uid}")
    ends = [each["state"].get("terminated") for pod in pods for each in pod["status"].get("containerStatuses", [])]
    # Kubernetes gives whole seconds.
    return any(not end or datetime.fromisoformat(end["finishedAt"]) + timedelta(seconds=1) > when for end in ends)
