"""Opens a stack for one command: its Pulumi state, its lock, and its sandbox if it has one."""

import hashlib
import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import filelock
from pulumi import automation

from dynorig.automation.state import Deployed, read_deployed
from dynorig.automation.updates import LockedError, Updates
from dynorig.automation.workspace import scratch_stack, stack_from_state, user_stack
from dynorig.clusters import Cluster, cluster_of, kind_of
from dynorig.clusters.moves import refuse_move
from dynorig.config.invocation import SANDBOX_VARIABLE, refuse_sandbox_state
from dynorig.config.load import StackSettings, load_settings
from dynorig.config.plan import Plan
from dynorig.config.stack_file import REGION, StackFile, find_root, recipe_stack_name
from dynorig.lifecycle.catalog import stack_names
from dynorig.progress import Progress
from dynorig.tools.cache import kept_sandboxes, state_home
from dynorig.tools.pulumi_plugin import kubernetes_plugin_bin
from dynorig_perf import events
from dynorig_perf.errors import InputError, RunError

if TYPE_CHECKING:
    from dynorig.sandbox.handle import Sandbox

Failure = InputError | RunError

HELD = "held"
"""A file in the folder of a sandbox that only `dynorig sandbox down` stops."""


@dataclass(frozen=True)
class StackRef:
    """The stack that a command names, with as much of its config as can be read."""

    file: StackFile
    root: Path
    plan: Plan | None
    sets: Sequence[str] = ()
    sandbox_flag: bool = False
    config_error: InputError | None = None
    """Why there is no plan."""

    @staticmethod
    def of(settings: StackSettings) -> "StackRef":
        return StackRef(settings.file, settings.root, settings.plan(), settings.sets, settings.sandbox)

    @property
    def name(self) -> str:
        return self.file.name

    @property
    def shell_name(self) -> str:
        """The name, quoted for a printed command."""
        return shlex.quote(self.name)

    @property
    def on_sandbox(self) -> bool:
        return kind_of(self.plan).simulated if self.plan else self.sandbox_flag

    def require_plan(self) -> Plan:
        if self.plan is None:
            raise self.config_error or InputError(f"The stack {self.name} has no config.")
        return self.plan

    def cluster(self, deployed: Deployed | None) -> Cluster | None:
        return cluster_of(self.name, deployed, self.plan, sets=self.sets, profile=self.file.config.get("aws:profile"))


@dataclass
class OpenStack:
    ref: StackRef
    pulumi: automation.Stack
    updates: Updates
    progress: Progress
    sandbox: "Sandbox | None" = None
    is_temporary: bool = False
    """Its sandbox, and therefore its volume, ends with the command."""

    def command(self, verb: str) -> str:
        return f"dynorig {verb} {self.ref.shell_name}{' --sandbox' if self.sandbox else ''}"

    def deployed(self) -> Deployed:
        """Reads the state again."""
        return read_deployed(self.updates.export(), self.ref.plan)

    def take_over(self, *, deploying: bool = False) -> Deployed:
        """Like `deployed`, but first makes sure that the cluster is this user's and no other update is running.

        With `deploying`, the plan must also keep the cluster and the PVC that are deployed.
        """
        deployed = self.deployed()
        if deploying:
            refuse_move(deployed.resources, self.ref.require_plan(), down=self.command("down"))
        if cluster := self.ref.cluster(deployed):
            cluster.check_owner(deploying=deploying)
        if not deployed.is_empty:
            self.updates.recover()
        if deploying:
            self.wake(deployed)
        return deployed

    def wake(self, deployed: Deployed) -> None:
        """Restarts an idle system node: the result is fetched through a pod, and a graph needs its operator."""
        has_server = any(each["type"] == "dynorig:index:ModelServer" for each in deployed.resources)
        if has_server and deployed.connection and (cluster := self.ref.cluster(deployed)):
            cluster.wake(deployed.connection, self.progress)

    def explain(self, error: Failure, deployed: Deployed, *, gpus_stay: bool) -> Failure:
        """Adds what the cluster knows to an update's error, and drops its line on the GPUs unless they stay on."""
        lines = [
            events.plain(line)
            for line in str(error).splitlines()
            if gpus_stay or not (event := events.parse(line)) or event.kind is not events.EventKind.GPU_STATE
        ]
        with suppress(RunError):
            if cluster := self.ref.cluster(deployed):
                lines += filter(None, [cluster.explain_failure(str(error))])
        return (InputError if isinstance(error, InputError) else RunError)("\n".join(lines))

    def port_forward(self) -> str | None:
        """Returns the command that reaches the model on localhost."""
        output = self.pulumi.outputs().get("portForward")
        # A user of the sandbox may have no kubectl of their own.
        folder = shlex.quote(f"{self.sandbox.kubectl_bin}/") if self.sandbox else ""
        return f"{folder}{output.value}" if output else None


def find_stack(stack: str, *, sets: Sequence[str] = (), sandbox: bool = False) -> StackRef:
    """Reads a stack's config. A broken one does not raise, because a deployed stack must stay within reach."""
    try:
        return StackRef.of(load_settings(stack, sets=sets, sandbox=sandbox))
    except InputError as error:
        root = find_root(Path.cwd()) or Path.cwd()
        return StackRef(StackFile(_name_without_config(stack, root), None, {}), root, None, sets, sandbox, error)


def sandbox_stack(name: str) -> StackRef:
    """Returns the stack of this name on the sandbox. Without a stack file, it has the recipe `b200`."""
    root = find_root(Path.cwd()) or Path.cwd()
    if name in stack_names(root):
        return find_stack(name, sandbox=True)
    return StackRef.of(StackSettings(StackFile(name, None, {"dynorig:recipe": "b200"}), root, (), True, ()))


@contextmanager
def open_for_deploying(ref: StackRef, progress: Progress, *, keep: bool) -> Iterator[OpenStack]:
    """Creates the stack and its sandbox if they are missing. With `keep`, a new sandbox outlives the command."""
    plan = ref.require_plan()
    with ExitStack() as held:
        if not ref.on_sandbox:
            refuse_sandbox_state(plan.cluster.kind)
            held.enter_context(_lock(ref.name, os.environ.get("PULUMI_BACKEND_URL", "")))
            stack = user_stack(ref.file, root=ref.root, create=True, progress=progress)
            assert stack
            # Pulumi reads the providers' settings for every operation, so an edit could move or block the next one.
            scratch = held.enter_context(tempfile.TemporaryDirectory(prefix="dynorig-"))
            project = Path(stack.workspace.work_dir)
            own = ref.file.path if ref.file.path and project == ref.root else project / f"Pulumi.{ref.name}.yaml"
            updates = Updates(stack, progress, Path(shutil.copy(own, scratch)))
            if plan.region and plan.region != ref.file.config.get(REGION):  # The provider knows nothing of `--set`.
                updates.set_config(REGION, plan.region)
            yield OpenStack(ref, stack, updates, progress)
            return

        from dynorig.sandbox import launch
        from dynorig.sandbox.handle import attach
        from dynorig.sandbox.real_models import real_models_for
        from dynorig.sandbox.support import require_support

        folder = kept_sandboxes(ref.root) / ref.name
        sandbox = attach(folder)
        is_temporary = sandbox is None and not keep
        if is_temporary:
            folder = Path(tempfile.mkdtemp(prefix="dynorig-"))  # Its own, so that any number of runs can go at once.
        else:
            held.enter_context(_lock(ref.name, str(folder)))
        if sandbox is None:
            require_support()
            with progress.step("Starting the sandbox: a real Kubernetes cluster with no GPUs"):
                launch.install(progress)
                real_models = real_models_for(plan.deployment)
                sandbox = launch.start(
                    folder,
                    hardware=plan.hardware,
                    progress=progress,
                    detach=keep,
                    real_models=real_models,
                    deployment=plan.deployment,
                )
                if is_temporary:
                    held.enter_context(sandbox)
        yield _on_sandbox(ref, sandbox, progress, is_temporary=is_temporary)


@contextmanager
def open_existing(ref: StackRef, progress: Progress, *, lock: bool) -> Iterator[OpenStack | None]:
    """Opens a stack, or yields None if it has no state. With no usable config either, raises the config's error."""
    with ExitStack() as held:
        stack, unreadable = None, ""
        if ref.plan:
            refuse_sandbox_state(ref.plan.cluster.kind)
            stack = (_in_kept_sandbox if ref.on_sandbox else _in_backend)(held, ref, progress, lock)
            if stack or not ref.on_sandbox:
                yield stack
                return
        # Real GPUs come first. Even a stack whose file names the sandbox may have got some, through `--set`.
        try:
            stack = None if ref.sandbox_flag else _in_backend(held, ref, progress, lock)
        except LockedError:
            raise
        except (InputError, RunError) as failure:
            unreadable = f"\nThe stack's state cannot be read either, so any GPUs that it has are still on. {failure}"
        if error := ref.config_error:
            stack = stack or _in_kept_sandbox(held, ref, progress, lock)
            if stack is None:
                raise InputError(f"{error}{unreadable}")
            progress(f"The config of {ref.name} cannot be used, so this works from its state. {error}", "yellow")
        yield stack


def _name_without_config(stack: str, root: Path) -> str:
    file = Path(stack).name
    if file.startswith("Pulumi."):
        return file.removeprefix("Pulumi.").removesuffix(".yaml")
    if file.lower().endswith((".yaml", ".yml", ".gz")):
        return recipe_stack_name(Path(stack))
    names = stack_names(root)
    return stack if stack in names else next((name for name in names if name.lower() == stack.lower()), stack)


def _in_backend(held: ExitStack, ref: StackRef, progress: Progress, lock: bool) -> OpenStack | None:
    if lock:
        held.enter_context(_lock(ref.name, os.environ.get("PULUMI_BACKEND_URL", "")))
    if ref.plan:
        stack = user_stack(ref.file, root=ref.root, create=False, progress=progress)
    else:
        folder = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="dynorig-")))
        stack = stack_from_state(ref.name, folder, root=ref.root, progress=progress)
    return OpenStack(ref, stack, Updates(stack, progress), progress) if stack else None


def _in_kept_sandbox(held: ExitStack, ref: StackRef, progress: Progress, lock: bool) -> OpenStack | None:
    from dynorig.sandbox.handle import attach

    folder = kept_sandboxes(ref.root) / ref.name
    if (sandbox := attach(folder)) is None:
        return None
    if lock:
        held.enter_context(_lock(ref.name, str(folder)))
    return _on_sandbox(ref, sandbox, progress)


def _on_sandbox(ref: StackRef, sandbox: "Sandbox", progress: Progress, *, is_temporary: bool = False) -> OpenStack:
    stack = scratch_stack(
        sandbox.folder / "pulumi",
        ref.file,
        root=ref.root,
        path=[kubernetes_plugin_bin(progress)],
        env={SANDBOX_VARIABLE: str(sandbox.folder)},
        progress=progress,
    )
    return OpenStack(ref, stack, Updates(stack, progress), progress, sandbox, is_temporary)


@contextmanager
def _lock(stack: str, backend: str) -> Iterator[None]:
    """Locks a stack until its holder ends. Pulumi's own lock is free between an `up` and its teardown."""
    name = hashlib.sha256(f"{backend}\n{stack}".encode()).hexdigest()[:16]
    lock = filelock.FileLock(state_home() / "locks" / f"{name}.lock")
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise LockedError(
            f"Another dynorig command on this machine is changing the stack {stack}, so nothing was changed and its"
            " GPUs may be on. Wait for it, or stop it with Ctrl-C."
        ) from None
    try:
        yield
    finally:
        lock.release()
