"""The mock providers inside this process, for running a program with no Pulumi CLI."""

import asyncio
import contextvars
import json
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import pulumi
from pulumi.runtime import rpc, settings
from pulumi.runtime.stack import run_pulumi_func

from dynorig.offline import answers
from dynorig.offline.answers import Properties

REDACTED = "[secret]"


@dataclass(frozen=True)
class Declared:
    """A resource as the program declared it, with its secrets redacted."""

    type: str
    name: str
    inputs: Properties


class Mocks(pulumi.runtime.Mocks):
    def __init__(self, region: str | None = None) -> None:
        self.declared: list[Declared] = []
        self.region = region

    def call(self, args: pulumi.runtime.MockCallArgs) -> tuple[Properties, list[tuple[str, str]] | None]:
        try:
            return self.invoke(args.token, args.args), []
        except LookupError as error:
            return {}, [("", str(error))]

    def invoke(self, token: str, args: Properties) -> Properties:
        return answers.invoke(token, args, self.region)

    def new_resource(self, args: pulumi.runtime.MockResourceArgs) -> tuple[str | None, Properties]:
        if not args.custom:
            return None, {}
        inputs = answers.checked(args.typ, args.name, args.inputs, {}, args.name)
        self.declared.append(Declared(args.typ, args.name, _without_secrets(inputs, lambda _: REDACTED)))
        id_ = answers.resource_id(args.typ, args.name)
        plain = _without_secrets(inputs, lambda value: value)
        if args.typ == answers.STEP:
            return id_, answers.step_outputs(plain, datetime.now(UTC))
        return id_, answers.outputs(args.typ, args.name, plain, id_)


def declare(
    program: Callable[[], object], stack: str, config: Mapping[str, Any], mocks: Mocks | None = None
) -> list[Declared]:
    """Runs a program to its end, and lists its resources in an order in which they can be created."""
    used = mocks or Mocks(config.get("aws:region"))

    async def run() -> None:
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(1))  # With one thread, the order is the same every time.
        loop.set_exception_handler(lambda *_: None)  # An error is raised once, not logged for every output it spoils.
        settings.ROOT.set(None)
        pulumi.runtime.set_mocks(used, project="dynorig", stack=stack, preview=False)
        texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in config.items()}
        pulumi.runtime.set_all_config(texts)

        def start() -> None:
            program()

        try:
            await run_pulumi_func(start)
        finally:
            settings.SETTINGS.outputs.clear()  # The next program would wait for what a failed one leaves here.

    contextvars.copy_context().run(asyncio.run, run())
    return used.declared


def manifests(program: Callable[[], object], stack: str, config: Mapping[str, Any]) -> list[Properties]:
    """The program's Kubernetes objects in creation order, with every value of a Secret redacted."""
    found = [each.inputs for each in declare(program, stack, config) if answers.is_kubernetes_object(each.type)]
    leading = ("apiVersion", "kind", "metadata")
    return [{**{key: each[key] for key in leading if key in each}, **each} for each in found]


def _without_secrets(value: Any, reveal: Callable[[Any], Any], secret: bool = False) -> Any:
    """Keeps the shape, so that a Secret still shows its keys. Pulumi's floats become the integers that they were."""
    if rpc.is_rpc_secret(value):
        return _without_secrets(rpc.unwrap_rpc_secret(value), reveal, True)
    if isinstance(value, dict):
        return {key: _without_secrets(value[key], reveal, secret) for key in sorted(value)}
    if isinstance(value, list):
        return [_without_secrets(item, reveal, secret) for item in value]
    plain = int(value) if isinstance(value, float) and value.is_integer() else value
    return reveal(plain) if secret else plain
