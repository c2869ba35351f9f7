"""A stack as one command holds it: its plan, its Pulumi state, and its sandbox if it has one."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import filelock
from pulumi import automation

from dynorig import tools
from dynorig.automation.state import Deployed, read_deployed
from dynorig.automation.updates import LockedError, Updates
from dynorig.automation.workspace import explained, scratch_stack, user_stack
from dynorig.cli.progress import Progress
from dynorig.cli.signals import Interrupts
from dynorig.config.invocation import INVOCATION_VARIABLE, SANDBOX_VARIABLE, Invocation, refuse_sandbox_state
from dynorig.config.plan import Plan
from dynorig.config.stack_file import StackFile, find_root, read_stack
from dynorig.tools.folders import kept_sandboxes, state_home

if TYPE_CHECKING:
    from dynorig.sandbox.api import Sandbox

Purpose = Literal["run", "keep", "change", "look"]
"""`run` and `keep` create what is missing, and `keep` leaves a sandbox up. All but `look` hold the stack's lock."""

HELD = "held"
"""A file in the folder of a sandbox that only `dynorig sandbox down` stops."""


@dataclass
class Session:
    plan: Plan
    file: StackFile
    root: Path
    stack: automation.Stack
    sandbox: "Sandbox | None"
    progress: Progress
    interrupts: Interrupts
    updates: Updates

    @property
    def aws_profile(self) -> str | None:
        return self.file.config.get("aws:profile")

    @property
    def down_command(self) -> str:
        return f"dynorig down {self.plan.stack}{' --sandbox' if self.sandbox else ''}"

    def deployed(self) -> Deployed:
        try:
            return read_deployed(self.stack, self.plan)
        except automation.CommandError as error:
            raise explained(error) from None

    def recovered(self) -> Deployed:
        """The same, once it is certain that no other update is running."""
        deployed = self.deployed()
        if not deployed.is_empty:
            self.updates.recover()
        return deployed

    def tell_program(self, sets: list[str], *, out: Path | None = None, rung: str | None = None) -> None:
        invocation = Invocation(
            root=self.root, sets=sets, sandbox=self.sandbox is not None, out=out, settings_from=rung
        )
        self.set_variable(INVOCATION_VARIABLE, invocation.model_dump_json())

    def set_variable(self, name: str, value: str) -> None:
        self.stack.workspace.env_vars = {**self.stack.workspace.env_vars, name: value}


@contextmanager
def open_session(stack: str, plan: Plan, purpose: Purpose) -> Iterator[Session | None]:
    """None when the stack has no state, or no sandbox, and `purpose` creates none."""
    project = find_root(Path.cwd())
    root, file = project or Path.cwd(), read_stack(stack, project)
    progress = Progress()
    interrupts = Interrupts(progress, plan.stack)
    creates = purpose in ("run", "keep")
    with ExitStack() as held:
        sandbox = None
        if plan.cluster.kind == "sandbox":
            folder = kept_sandboxes(root) / plan.stack
            sandbox, opened = _sandbox_stack(held, folder, plan, file, root, purpose, progress)
        else:
            refuse_sandbox_state(plan.cluster.kind)
            if purpose != "look":
                held.enter_context(_alone(plan.stack, os.environ.get("PULUMI_BACKEND_URL", "")))
            opened = user_stack(file, root=root, create=creates, progress=progress)
        if opened is None:
            yield None
        else:
            yield Session(plan, file, root, opened, sandbox, progress, interrupts, Updates(opened, progress))


def _sandbox_stack(
    held: ExitStack, folder: Path, plan: Plan, file: StackFile, root: Path, purpose: Purpose, progress: Progress
) -> tuple["Sandbox | None", automation.Stack | None]:
    from dynorig.sandbox import api

    sandbox = api.attach(folder)
    if sandbox is None and purpose not in ("run", "keep"):
        return None, None
    if sandbox is None and purpose == "run":
        folder = Path(tempfile.mkdtemp(prefix="dynorig-"))  # Its own, so that any number of runs can go at once.
    elif purpose != "look":
        held.enter_context(_alone(plan.stack, str(folder)))

    def open_stack() -> automation.Stack:
        path = [tools.kubernetes_plugin_bin(progress)]
        variables = {SANDBOX_VARIABLE: str(folder)}
        return scratch_stack(folder / "pulumi", file, root=root, path=path, env=variables, progress=progress)

    if sandbox:
        return sandbox, open_stack()
    api.require_support()
    with progress.step("Starting the sandbox: real Kubernetes and Dynamo, with no GPUs"):
        api.install(progress)
        sandbox = api.start(
            folder,
            hardware=plan.hardware,
            progress=progress,
            detach=purpose == "keep",
            real_models=api.real_models_for(plan.serving),
        )
        if purpose == "run":
            held.enter_context(sandbox)
        return sandbox, open_stack()


@contextmanager
def _alone(stack: str, backend: str) -> Iterator[None]:
    """Pulumi's lock is free between an `up` and its teardown. This one is not, and it dies with its holder."""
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
