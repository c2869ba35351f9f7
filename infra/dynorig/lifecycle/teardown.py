"""GPUs off first, then the results out, then the rest."""

import contextlib
import threading
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from dynorig.automation.state import Deployed
from dynorig.automation.updates import LockedError
from dynorig.cli.progress import Progress
from dynorig.config.plan import Plan
from dynorig.config.stack_file import find_root, read_stack
from dynorig.lifecycle.session import HELD, Session, open_session
from dynorig_components.kube.api import KubeApi
from dynorig_components.kube.release import blocker, release_workers
from dynorig_components.kube.results import collect, with_gpu_time
from dynorig_perf import store
from dynorig_perf.errors import InputError, RunError

_PATIENCE_SECONDS = 20


class Teardown:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._on_eks = session.plan.cluster.kind == "eks"
        self._one_release = threading.Lock()
        self.released_at: datetime | None = None

    @property
    def gpu_state(self) -> str:
        return "The GPUs are released." if self.released_at else "GPUs may still be on."

    def release(self, deployed: Deployed) -> None:
        """May be called from any thread, and again after a failure."""
        session = self._session
        with self._one_release:
            if self.released_at:
                return
            if self._on_eks:
                from dynorig.aws import operations

                operations.release_gpus(session.plan, session.progress, profile=session.aws_profile)
            elif deployed.connection:
                api = KubeApi(deployed.connection, patience_seconds=_PATIENCE_SECONDS)
                release_workers(api, deployed.server, dynamo=deployed.dynamo, progress=session.progress)
            self.released_at = datetime.now(UTC)

    def save_results(self, deployed: Deployed) -> Path | None:
        """The folder of the stack's latest run, with the GPU time as it now stands."""
        if not deployed.connection or not deployed.collection:
            return None
        result = collect(KubeApi(deployed.connection, patience_seconds=_PATIENCE_SECONDS), deployed.collection)
        if result is None:
            return None
        folder = deployed.collection.folder_of(result)
        if self.released_at and not result.timeline.gpus_released:
            store.save(with_gpu_time(result, deployed.collection, until=self.released_at, released=True), folder)
        return folder

    def release_and_save(self, deployed: Deployed) -> Path | None:
        """Neither failure stops what follows: destroying the stack releases the GPUs too."""
        progress = self._session.progress
        try:
            self.release(deployed)
        except RunError as failure:
            progress(f"The GPUs could not be released ahead of the rest. {failure}", "yellow")
        try:
            return self.save_results(deployed)
        except RunError as failure:
            progress(f"The results could not be fetched again; those on disk stay. {failure}", "yellow")
            return None

    def destroy(self, deployed: Deployed) -> None:
        session = self._session
        if self._on_eks:
            # Its objects go with the cluster. On a cluster that stays, an outage must not make Pulumi forget them.
            session.set_variable("PULUMI_K8S_DELETE_UNREACHABLE", "true")
        try:
            if not deployed.is_empty:
                session.updates.destroy()
        except RunError as failure:
            lines = [str(failure), *self._obstacles(deployed), f"{self.gpu_state} Run `{session.down_command}` again."]
            raise RunError("\n".join(lines)) from None
        if left := self._leftovers():
            raise RunError("\n".join(["The stack is destroyed, but these are left in AWS. Remove them:", *left]))
        if session.sandbox and not (session.sandbox.folder / HELD).exists():
            session.sandbox.stop()
        session.progress("Everything is removed. No GPU is on.", "bold")

    def _obstacles(self, deployed: Deployed) -> list[str]:
        found: list[str] = []
        with contextlib.suppress(RunError):
            found += self._leftovers()
            if deployed.connection and (
                held := blocker(KubeApi(deployed.connection, patience_seconds=0), deployed.server)
            ):
                found.append(held)
        return found

    def _leftovers(self) -> list[str]:
        if not self._on_eks:
            return []
        from dynorig.aws import operations

        return operations.leftovers(self._session.plan, profile=self._session.aws_profile)


@contextlib.contextmanager
def released(stack: str, plan: Plan, title: str) -> Iterator[tuple[Session, Teardown, Deployed] | None]:
    """The stack with its GPUs off and its results saved, or None if it has no state.

    On EKS the GPUs go off even where the state is missing or cannot be read, as on another machine.
    """
    progress = Progress()
    profile = read_stack(stack, find_root(Path.cwd())).config.get("aws:profile")
    on_eks = plan.cluster.kind == "eks"
    if on_eks:
        from dynorig.aws import operations

    with contextlib.ExitStack() as held:
        try:
            session = held.enter_context(open_session(stack, plan, "change"))
            if session:
                held.enter_context(session.interrupts.shielded())
            deployed = session and session.recovered()
        except LockedError:
            raise
        except (InputError, RunError) as failure:
            if on_eks:
                progress(str(failure), "yellow")
                operations.release_gpus(plan, progress, profile)
                raise type(failure)("The GPUs are released. The rest needs the stack's state; see above.") from None
            raise
        if session and deployed:
            teardown = Teardown(session)
            with session.progress.step(title):
                if folder := teardown.release_and_save(deployed):
                    session.progress(f"The result is in {folder / 'result.json'}")
                yield session, teardown, deployed
            return

    on_sandbox = plan.cluster.kind == "sandbox"
    progress(f"{'No sandbox is running' if on_sandbox else 'This Pulumi login holds no state'} for {plan.stack}.")
    if on_eks:
        operations.release_gpus(plan, progress, profile)
        if left := operations.leftovers(plan, profile):
            advice = "The GPUs are released. For the rest, log in to the backend that made it, and run this again."
            raise RunError("\n".join(["AWS has these resources of a stack of that name:", *left, advice]))
    yield None
