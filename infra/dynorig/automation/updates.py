"""Runs Pulumi's operations, shows their events, and turns their failures into plain messages."""

import copy
import json
import re
import socket
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
from pulumi import automation

from dynorig.automation.workspace import explained
from dynorig.config.invocation import ALONE, INVOCATION_VARIABLE, Graph, Graphs, ProgramInvocation, split_resource_name
from dynorig.progress import Progress
from dynorig_perf import events
from dynorig_perf.errors import RunError

_CHANGES = ("create", "create-replacement", "update", "delete")
_STAGES = {
    "network-vpc": ("Creating the network", "Removing the network"),
    "eks-control-plane": ("Setting up the EKS cluster", "Removing the EKS cluster"),
    "platform-dynamo": ("Installing Dynamo's operator", None),
    "storage-claim": ("Setting up the model cache", "Removing the model cache"),
    "download-job": ("Downloading the model", None),
    "image-check-job": ("Checking the images", None),
    "staging-job": ("Preparing the workload", None),
    "gpus-nat-gateway": ("Creating the NAT gateway", "Removing the NAT gateway"),
    "gpus-nodes": ("Setting up the GPU pool", "Removing the GPU pool"),
    "server-graph": ("Starting the workers", "Removing the deployment"),
    "server-deployment": ("Starting the workers", "Removing the deployment"),
}
"""By resource, what is printed as its change and its deletion begin. The others show only in the live line."""
_NOISE = re.compile(
    r"from \$PATH at|is expected to have version|^update (failed|canceled)|[Pp]rogram exited with non-zero|^\s*$"
    r'|reading response body" err="context canceled"'
)
_WRAPPING = re.compile(r"^(error: )?(rpc error: code = \w+ desc = )?(dynorig_perf\.errors\.\w+: )?")
_PREPARATION = ("download-", "image-check-", "staging-")
"""The first graph of a round has these resources under the names that they have without one."""
_SERVER_WAIT = "server-wait"
_LOCK_HOLDER = re.compile(r"created by \S*@(\S+) \(pid (\d+)\)")


class LockedError(RunError):
    """Another update of the stack is under way, so nothing in it may be changed."""


class UpdateError(RunError):
    """Resources of an update failed."""

    def __init__(self, message: str, by_position: Mapping[int, str] | None = None) -> None:
        super().__init__(message)
        self.by_position = dict(by_position or {})
        """The errors of each graph's own resources. Those of shared ones are at ALONE."""


class Updates:
    """The operations on one stack."""

    def __init__(self, stack: automation.Stack, progress: Progress, stack_file: Path | None = None) -> None:
        """Pulumi reads `stack_file` in place of the stack's own."""
        self._stack, self._progress = _without_summaries(stack), progress
        self._stack_file = stack_file
        config_file = stack_file and str(stack_file)
        self._options: dict[str, Any] = {"color": "never", "show_secrets": False, "config_file": config_file}
        self._errors: list[tuple[int, str]] = []
        self._first_position = ALONE
        self._stages: set[str] = set()
        self._under_way: dict[str, str] = {}
        self._on_event: Callable[[events.Event], None] = lambda _: None
        self._events_received = 0

    def export(self) -> Mapping[str, Any]:
        """The stack's state. It can be read while an update runs."""
        try:
            return self._stack.export_stack().deployment or {}
        except automation.CommandError as error:
            raise explained(error) from None

    def set_variable(self, name: str, value: str) -> None:
        self._stack.workspace.env_vars = {**self._stack.workspace.env_vars, name: value}

    def set_config(self, key: str, value: str) -> None:
        """Changes the copy of the stack's file that Pulumi reads, and not the file."""
        assert self._stack_file
        workspace, where = self._stack.workspace, ["--stack", self._stack.name, "--config-file", str(self._stack_file)]
        arguments = ["config", "set", key, value, *where]
        self._run(lambda: workspace.pulumi_command.run(arguments, workspace.work_dir, workspace.env_vars))

    def up(
        self,
        graphs: Sequence[Graph],
        invocation: ProgramInvocation,
        *,
        refresh: bool,
        on_event: Callable[[events.Event], None],
    ) -> None:
        """Deploys the graphs. `on_event` receives the events that the program's steps print, on another thread."""
        self._on_event, self._events_received = on_event, 0
        self.set_variable(events.LISTENER_VARIABLE, "1")
        self._first_position = graphs[0].position
        # Pulumi's default follows this machine's CPUs, and each graph's wait takes one of the places.
        parallel = 16 + 2 * len(graphs) if self._first_position else None
        with tempfile.TemporaryDirectory(prefix="dynorig-") as folder:
            file = Path(folder, "plan.json")
            file.write_text(Graphs(graphs=list(graphs)).model_dump_json(exclude_unset=True), encoding="utf-8")
            files = {"plan_file": file, "stack_file": self._stack_file}
            self.set_variable(INVOCATION_VARIABLE, invocation.model_copy(update=files).model_dump_json())
            self._run(lambda: self._stack.up(refresh=refresh, parallel=parallel, on_event=self._show, **self._options))
        if not self._events_received:
            self._progress("Pulumi reported no events, so its progress could not be followed.", "yellow")

    def destroy(self) -> None:
        self._run(lambda: self._stack.destroy(on_event=self._show, **self._options))

    def delete(self, urns: Sequence[str]) -> None:
        """Deletes these resources, their children and their dependents. The program does not run."""
        if not urns:  # With no target, Pulumi would delete everything.
            return
        # Pulumi takes the cluster to be deleted even if it is no target, and would only forget the objects in it.
        with self._editing_state() as resources:
            for each in resources:
                if each.get("parent") in urns:
                    each.pop("deletedWith", None)
        targets: dict[str, Any] = {"target": list(urns), "target_dependents": True}
        self._run(lambda: self._stack.destroy(on_event=self._show, **targets, **self._options))

    def change_outputs(self, change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        """Rewrites the stack's outputs without running the program."""
        with self._editing_state() as resources:
            for each in resources:
                if each["type"] == "pulumi:pulumi:Stack":
                    each["outputs"] = change(each.get("outputs") or {})

    def recover(self) -> None:
        """Raises LockedError if an update is running, and clears the operations that a killed one left pending."""
        name = self._stack.name
        root = f"urn:pulumi:{name}::dynorig::pulumi:pulumi:Stack::dynorig-{name}"
        self._run(lambda: self._stack.refresh(target=[root], clear_pending_creates=True, **self._options))

    @contextmanager
    def _editing_state(self) -> Iterator[list[dict[str, Any]]]:
        """Yields the state's resources, and stores them if they were changed. Secrets stay encrypted throughout."""
        workspace = self._stack.workspace

        def stack_command(*words: str) -> None:
            arguments = ["stack", *words, "--stack", self._stack.name]
            self._run(lambda: workspace.pulumi_command.run(arguments, workspace.work_dir, workspace.env_vars))

        with tempfile.TemporaryDirectory(prefix="dynorig-") as folder:
            file = Path(folder, "state.json")
            stack_command("export", "--file", str(file))
            state = json.loads(file.read_bytes())
            yield state["deployment"].get("resources") or []
            if state != json.loads(file.read_bytes()):
                file.write_text(json.dumps(state), encoding="utf-8")
                stack_command("import", "--file", str(file))

    def _run(self, operation: Callable[[], object]) -> None:
        self._errors, self._under_way, self._stages = [], {}, set()
        try:
            try:
                operation()
            except automation.ConcurrentUpdateError as locked:
                self._clear_dead_lock(locked)
                operation()
        except automation.ConcurrentUpdateError as locked:
            raise LockedError(str(explained(locked))) from None
        except automation.CommandError as error:
            raise self._failure() if self._errors else explained(error) from None

    def _failure(self) -> UpdateError:
        def lines(*positions: int) -> str:
            return "\n".join(dict.fromkeys(text for position, text in self._errors if position in positions))

        positions = {position for position, _ in self._errors}
        return UpdateError(lines(*positions), {position: lines(position) for position in positions})

    def _clear_dead_lock(self, locked: automation.ConcurrentUpdateError) -> None:
        # `pulumi cancel` removes live locks too, so the holder must be known to be dead.
        holders = _LOCK_HOLDER.findall(str(locked))
        if not holders or any(host != socket.gethostname() or _is_pulumi(int(pid)) for host, pid in holders):
            who = (
                ", ".join(f"process {pid} on {host}" for host, pid in holders)
                or f"another process ({explained(locked)})"
            )
            raise LockedError(
                f"The stack {self._stack.name} is being updated by {who}, so nothing was changed and its GPUs may"
                f" be on. Wait for that to end; if it is dead, run `pulumi cancel -s {self._stack.name}`."
            )
        self._progress("Clearing the lock of an update that is no longer running")
        self._stack.cancel()

    def _show(self, event: automation.EngineEvent) -> None:
        self._events_received += 1
        if event.diagnostic_event:
            self._diagnostic(event.diagnostic_event)
        step = event.resource_pre_event or event.res_outputs_event or event.res_op_failed_event
        if step is None or step.metadata.op.value not in _CHANGES:
            return
        position, name = split_resource_name(step.metadata.urn)
        if step.metadata.type.startswith(("dynorig:", "pulumi:")):
            return
        if event.resource_pre_event:
            self._under_way[step.metadata.urn] = name.removesuffix("-wait")
            changing, deleting = _STAGES.get(name, (None, None))
            stage = deleting if step.metadata.op.value == "delete" else changing
            if stage and stage not in self._stages:
                self._stages.add(stage)
                self._progress(stage)
            if name == _SERVER_WAIT:
                self._on_event(events.Event(events.EventKind.WAITING, "The workers are starting.", position=position))
        else:
            self._under_way.pop(step.metadata.urn, None)
        self._progress.waiting_for(", ".join(dict.fromkeys(self._under_way.values())))

    def _diagnostic(self, diagnostic: automation.DiagnosticEvent) -> None:
        text = _WRAPPING.sub("", diagnostic.message.strip())
        first_line = text.partition("\n")[0]
        if diagnostic.severity == "debug" or (_NOISE.search(first_line) and not events.parse(first_line)):
            return
        if diagnostic.severity == "error":
            position, resource = split_resource_name(diagnostic.urn or "")
            if resource.startswith(_PREPARATION):
                position = position or self._first_position
            is_own = not resource or ":Step::" in (diagnostic.urn or "") or ":Stack::" in (diagnostic.urn or "")
            self._errors.append((position, text if is_own else f"{resource}: {text}"))
        elif not diagnostic.ephemeral:
            for event in filter(None, map(events.parse, text.splitlines())):
                self._on_event(event)
            self._progress(events.plain(text), "yellow" if diagnostic.severity == "warning" else "")


def _without_summaries(stack: automation.Stack) -> automation.Stack:
    """Returns a copy that skips the SDK's three commands after an operation, whose output nothing here reads."""
    quick = copy.copy(stack)
    vars(quick).update(outputs=dict, info=lambda *_, **__: ())
    return quick


def _is_pulumi(pid: int) -> bool:
    try:
        process = psutil.Process(pid)
        return process.name() == "pulumi" and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
