"""A resource that does something once, such as a wait, and keeps what it found in the stack's state.

State refers to `_StepProvider` by this module's name, so neither may be renamed.
"""

import asyncio
import contextlib
import importlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import pulumi
from pulumi import dynamic
from pulumi.output import contains_unknowns
from pulumi.runtime.stack import wait_for_rpcs

from dynorig_components.kube.waits import INTERRUPTED, POSITION, say
from dynorig_components.manifests.pods import digest
from dynorig_perf import events
from dynorig_perf.errors import InputError, RunError
from dynorig_perf.events import Event, EventKind

FAILURE = "failure"
_NO_CANCEL = (
    "Warning: with this version of the pulumi package, the first Ctrl-C cannot end dynorig's waits. To stop one,"
    " press Ctrl-C twice and run `dynorig down`. Install the version in constraints.txt to fix this."
)
_FEW_THREADS = (
    "Warning: with this version of the pulumi package, only four of dynorig's waits run at a time, so the graphs of a"
    " larger round take turns. Install the version in constraints.txt to fix this."
)

_FULL_ARGS: dict[str, dict[str, Any]] = {}
"""By digest. The engine always has the same provider process check a resource before it creates it."""
_ONE_WAITER = asyncio.Lock()
"""The SDK hands each outstanding call to one waiter, so a second would return too soon."""

Action = Callable[[dict[str, Any]], dict[str, Any]]


class Step(dynamic.Resource, module="dynorig", name="Step"):
    """Calls `action(args)` during `up`, never in a preview, and again only when `key` changes.

    `action` is a module-level function. In its `args`, integers have become floats and nulls are gone.
    `again` calls it under an unchanged key too, for when its work has been undone outside Pulumi.
    With `brief`, the state and Pulumi's diff have only a digest of `args`. It is for those that repeat what other
    resources show.

    A failed resource keeps the program from exporting its outputs, even the kubeconfig. With `defer_failure`,
    a failed action gives the result `{"failure": message}`, the update fails when its outputs have been written,
    and the next `up` calls the action again. If `args` has a `position`, the step is one graph's of a round, and a
    deferred failure is printed as an event instead of failing the update.
    """

    result_json: pulumi.Output[str]

    def __init__(
        self,
        name: str,
        action: Action,
        args: Mapping[str, pulumi.Input[Any]],
        *,
        key: pulumi.Input[Any],
        again: bool = False,
        brief: bool = False,
        defer_failure: bool = False,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        inputs = {"action": f"{action.__module__}:{action.__name__}", "args": args, "key": key, "result_json": None}
        if again:
            inputs["again"] = True
        if brief:
            inputs["brief"] = True
        if defer_failure:
            inputs["defer_failure"] = True
        # There is nothing to delete, and so `destroy` works even where this code cannot be imported.
        retained = pulumi.ResourceOptions(retain_on_delete=True)
        super().__init__(_StepProvider(), name, inputs, pulumi.ResourceOptions.merge(opts, retained))
        if defer_failure and "position" not in args:
            _: pulumi.Output[None] = self.result.apply(_raise_failure)

    @property
    def result(self) -> pulumi.Output[dict[str, Any]]:
        return self.result_json.apply(json.loads)


async def _raise_failure(result: dict[str, Any]) -> None:
    """Waits until the stack's outputs are written, because the first exception ends the program."""
    if result.get(FAILURE):
        async with _ONE_WAITER:
            with contextlib.suppress(Exception):  # The engine has shown the other resource's failure.
                await wait_for_rpcs(await_all_outstanding_tasks=False)
        raise pulumi.RunError(result[FAILURE])


class _StepProvider(dynamic.ResourceProvider):
    serialize_as_secret_always = False

    def configure(self, req: dynamic.ConfigureRequest) -> None:
        if not _forward_cancel(sys.modules["__main__"]):
            print(_NO_CANCEL, file=sys.stderr, flush=True)
        if not _allow_parallel_steps(threading.current_thread()):
            print(_FEW_THREADS, file=sys.stderr, flush=True)
        threading.Thread(target=_exit_with_engine, daemon=True).start()

    def check(self, _olds: dict[str, Any], news: dict[str, Any]) -> dynamic.CheckResult:
        """The engine shows, stores and passes on the inputs that this returns."""
        inputs = dict(news)
        if inputs.pop("brief", False):
            if contains_unknowns(args := inputs["args"]):
                inputs["args"] = pulumi.UNKNOWN
            else:
                inputs["args"] = digest(args)
                _FULL_ARGS[inputs["args"]] = args
        return dynamic.CheckResult(inputs, [])

    def diff(self, _id: str, _olds: dict[str, Any], _news: dict[str, Any]) -> dynamic.DiffResult:
        failed = FAILURE in json.loads(_olds["result_json"])
        changed = _olds.get("key") != _news.get("key") or "again" in _news or failed
        return dynamic.DiffResult(changes=changed, replaces=["key"] if changed else [])

    def create(self, props: dict[str, Any]) -> dynamic.CreateResult:
        module, function = props["action"].split(":")
        action, args = getattr(importlib.import_module(module), function), props.get("args", {})
        args = _FULL_ARGS[args] if isinstance(args, str) else args
        POSITION.set(int(args.get("position", 0)))
        try:
            result = action(args)
        except (InputError, RunError) as failure:
            message = events.for_pulumi(str(failure))
            if not props.get("defer_failure") or INTERRUPTED.is_set():
                sys.tracebacklimit = 0  # Pulumi prints whatever is raised here with its traceback.
                failure.args = (message,)
                raise failure from None
            result = {FAILURE: message}
            if message and POSITION.get():
                say(Event(EventKind.FAILED, events.plain(message).splitlines()[0], {"message": message}))
        # As JSON text, the result keeps its integers and nulls.
        return dynamic.CreateResult(function, {"key": props["key"], "result_json": json.dumps(result)})


def _forward_cancel(host: Any) -> bool:
    """On Ctrl-C the engine calls Cancel, which the SDK answers without telling the provider, so a wait would go on.

    This patches private parts of `host`, the SDK's provider process. Returns False if they have changed.
    """

    def cancel(self: Any, request: object, context: object) -> object:
        self.interrupted.set()
        return self.empty_reply

    try:
        servicer = host.DynamicResourceProviderServicer
        servicer.interrupted, servicer.empty_reply = INTERRUPTED, host.empty_pb2.Empty()
        servicer.Cancel.__code__ = cancel.__code__  # gRPC already holds the method, so it is changed in place.
    except (AttributeError, ValueError):
        return False
    return True


def _allow_parallel_steps(worker: Any) -> bool:
    """The SDK answers four calls at a time, Cancel among them, and each graph of a round takes one for its wait.

    This patches private parts of the executor that `worker` belongs to. Returns False if they have changed.
    """
    try:
        executor = worker._args[0]()
        executor._max_workers = max(executor._max_workers, 256)
    except (AttributeError, IndexError, TypeError):
        return False
    return True


def _exit_with_engine() -> None:
    """A killed engine does not end its plugins."""
    import psutil

    engine = next((parent for parent in psutil.Process().parents() if parent.name() == "pulumi"), None)
    while engine:
        time.sleep(1)
        if not engine.is_running():
            os._exit(1)
