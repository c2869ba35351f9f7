"""What one component does, as far as its command tells."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import JsonValue

from dynorig_components.deployment.components import SYSTEM_PORT, Component
from dynorig_components.deployment.launch import ConfigMaps, Container, Programs
from dynorig_components.deployment.shell import ScriptError
from dynorig_components.engines import (
    ENGINES,
    Engine,
    WorkerOptions,
    all_engines,
    engine_named,
    is_on,
    is_unknown,
    number,
    read_options,
    settings_in,
)
from dynorig_components.manifests.pods import GPU, HTTP_PORT
from dynorig_components.manifests.tenancy import quantity
from dynorig_components.specs.deployment import WorkerGroup, WorkerRole

_AGGREGATED = (None, "agg", "pd", "null", "prefill_and_decode", "aggregated")
_SCRIPT = ("/bin/sh", "-c")
"""With no command, the operator runs a component's arguments as a script."""
FAKE_ACCEPTANCE = ("SGLANG_SIMULATE_ACC_LEN", "TLLM_SPEC_DECODE_FORCE_NUM_ACCEPTED_TOKENS")
_SYNTHETIC = re.compile(r"rejection[-_]sample[-_]method\W+synthetic")
_HOST_CACHE_GB = ("DYN_KVBM_CPU_CACHE_GB", "LMCACHE_MAX_LOCAL_CPU_SIZE")
"""The sizes of the host caches that are not part of an engine."""


@dataclass(frozen=True)
class Frontend:
    """What the frontend's command says. None is a value that cannot be read."""

    router: str | None = None
    router_options: Mapping[str, str] = field(default_factory=dict)
    port: int | None = None


@dataclass
class Worker:
    """What a worker's command says."""

    component: Component
    options: WorkerOptions
    env: Mapping[str, str]
    unreadable: str | None = None
    """Why the command cannot be read. Then `options` is empty."""

    @property
    def mode(self) -> str | None:
        """The `--disaggregation-mode`, or None for an aggregated worker."""
        if self.unreadable:
            return self.component.type if self.component.type in ("prefill", "decode") else None
        flags = self.options.flags
        older = next((role for role in ("prefill", "decode") if is_on(flags.get(f"is-{role}-worker"))), None)
        mode = self.options.text("mode") or older
        return None if mode in _AGGREGATED else mode

    @property
    def model(self) -> str | None:
        """A repository or a folder; None if it is unknown."""
        return known(self.options.text("model"))

    @property
    def served_name(self) -> str | None:
        names = known(self.options.text("served_name") or self.options.text("model"))
        return next(iter(re.findall(r"[^,\s]+", names or "")), None)

    @property
    def port(self) -> int | None:
        """Where the worker answers probes; None if it is unknown."""
        if self.component.plain:
            return self.options.count("port") or HTTP_PORT
        if self.unreadable and "DYN_SYSTEM_PORT" not in self.env:
            return None
        return _port(_variable(self.env, "DYN_SYSTEM_PORT", SYSTEM_PORT))

    @property
    def context_is_hidden(self) -> bool:
        """Whether something that cannot be read may set the context."""
        stated = self.options.text("context")
        return bool(self.unreadable or (stated and not known(stated)) or (not stated and self.options.unread_file))

    @property
    def gpus_are_known(self) -> bool:
        """A Dynamo worker with no GPU limit takes its GPUs in some other way."""
        return self.component.plain or GPU in self.component.resources("limits")

    def group(self, role: WorkerRole) -> WorkerGroup:
        component = self.component
        limits, requests = component.resources("limits"), component.resources("requests")
        gpus = component.nodes * int(component.amount(GPU))
        other_caches = sum(max(0, number(self.env.get(name)) or 0) for name in _HOST_CACHE_GB)
        return WorkerGroup(
            name=component.name,
            role=role,
            replicas=component.replicas,
            gpus=gpus,
            nodes=component.nodes,
            pod=component.pod | {"containers": [component.main]},
            options=self.options,
            is_readable=not self.unreadable,
            memory_gi=math.ceil(_gi((limits | requests).get("memory"))) or None,
            memory_limit_gi=math.ceil(_gi(limits.get("memory"))) or None,
            shared_memory_gi=_gi(component.shared_memory),
            host_cache_bytes=self.options.host_cache_bytes(gpus) // component.nodes + int(min(other_caches, 1e9) * 1e9),
        )

    def faked_acceptance(self) -> list[str]:
        """The settings that make the engine accept draft tokens without verifying them."""
        found = [name for name in FAKE_ACCEPTANCE if not re.fullmatch(r"|0(\.0*)?|-.*", self.env.get(name, ""))]
        synthetic = _SYNTHETIC.search(str(self.options.settings))
        return [*found, *(["rejection_sample_method: synthetic"] if synthetic else [])]


def read_worker(component: Component, config_maps: ConfigMaps, backend: str) -> Worker:
    """Reads a worker's command. If it cannot be read, the engine is `backend`, the graph's `backendFramework`."""
    container, engines, dynamo = Container(component, config_maps), all_engines(), not component.plain
    in_image = next((each for each in engines if each.is_in(component.main.get("image", ""))), None)
    programs: Programs
    if dynamo:
        programs = {("-m", each.dynamo_module): each.name for each in engines if each.dynamo_module}
        entrypoint: tuple[str, ...] = _SCRIPT
    else:
        programs = {command: each.name for each in engines for command in each.commands}
        entrypoint = in_image.commands[0] if in_image and in_image.commands else ()
    try:
        found = container.invocations(programs, entrypoint)
    except ScriptError as error:
        reason = str(error)
    else:
        if len(found) == 1:
            engine, arguments, env = engine_named(found[0].program), found[0].arguments, found[0].env
            options = read_options(engine, arguments, dynamo=dynamo, env=env, read_file=container.read)
            return Worker(component, options, env)
        starts = ", ".join(f"`{' '.join(words)}`" for words in programs)
        reason = f"its script has {len(found)} commands that start a worker" if found else f"it has none of {starts}"
    engine = engine_named(backend) if backend in ENGINES else in_image or Engine(name=backend)
    return Worker(component, WorkerOptions(engine, dynamo), container.env, reason)


def read_frontend(component: Component, config_maps: ConfigMaps) -> Frontend:
    container = Container(component, config_maps)
    flags, env = {}, container.env
    if component.words:
        try:
            (found,) = container.invocations({("-m", "dynamo.frontend"): "frontend"}, _SCRIPT)
        except ValueError:  # The script cannot be read, or it does not start exactly one frontend.
            return Frontend()
        flags, env = settings_in(found.arguments), dict(found.env)
    options = router_options(flags, env)
    mode = options.pop("mode", "round-robin")
    port = flags.get("--http-port") or _variable(env, "DYN_HTTP_PORT", HTTP_PORT)
    return Frontend(known(mode), options, _port(port))


def router_options(flags: Mapping[str, JsonValue], env: Mapping[str, str]) -> dict[str, str]:
    """Returns the router's settings by the name that follows `--router-`. A flag wins over its variable."""
    options = {}
    for name, value in env.items():
        if name.startswith("DYN_ROUTER_"):
            options[name.removeprefix("DYN_ROUTER_").removeprefix("USE_").lower().replace("_", "-")] = value
    for flag, given in flags.items():
        if match := re.fullmatch(r"--(no-)?(?:router-(.+)|(kv-events|kv-overlap-score-weight|load-aware))", flag):
            options[match[2] or match[3]] = "false" if match[1] else "true" if given is True else str(given)
    return options


def known(value: str | None) -> str | None:
    """Returns None for a value with a part that is known only at run time, or that Kubernetes could not expand."""
    return None if is_unknown(value) else value


def _variable(env: Mapping[str, str], name: str, default: int) -> str | int:
    """Looks a variable up. `*` stands for those that a Secret or a script's `source` may have set."""
    return env.get(name, env.get("*", default))


def _port(value: object) -> int | None:
    return int(str(value)) if re.fullmatch(r"[1-9][0-9]{0,4}", str(value)) else None


def _gi(size: Any) -> float:
    return (quantity(size) or 0) / 2**30
