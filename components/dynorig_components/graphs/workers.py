"""What one worker component serves, as far as its command tells."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from dynorig_components.faked_acceptance import faked_acceptance
from dynorig_components.graphs.components import Component
from dynorig_components.graphs.launch import ConfigMaps, Container
from dynorig_components.graphs.options import WorkerOptions, read_options
from dynorig_components.graphs.shell import UNKNOWN, ScriptError
from dynorig_components.manifests.pods import GPU
from dynorig_components.specs.deployment import KvCacheSettings, WorkerGroup, WorkerRole

_AGGREGATED = (None, "agg", "pd", "null", "prefill_and_decode", "aggregated")
_UNITS = {"": 1, "m": 1e-3, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}


@dataclass
class Worker:
    component: Component
    options: WorkerOptions
    env: dict[str, str] = field(default_factory=dict)
    unreadable: str | None = None
    """Why the command cannot be read. Then `options` is empty."""

    @property
    def mode(self) -> str | None:
        """The `--disaggregation-mode`, or None for an aggregated worker."""
        if self.unreadable:
            return self.component.type if self.component.type in ("prefill", "decode") else None
        older = next((role for role in ("prefill", "decode") if self.options.is_on(f"is-{role}-worker")), None)
        mode = self.options.get("mode") or older
        return None if mode in _AGGREGATED else mode

    @property
    def model(self) -> str | None:
        """A repository or a folder; None if it is unknown."""
        return known(self.options.get("model"))

    @property
    def served_name(self) -> str | None:
        names = known(self.options.get("served_name") or self.options.get("model"))
        return next(iter(re.findall(r"[^,\s]+", names or "")), None)

    @property
    def context(self) -> int | None:
        # vLLM reads 32k as 32,000 and 32K as 32,768. With `auto` or -1 it chooses the length itself.
        match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kKmM]?)", self.options.get("context") or "", re.ASCII)
        units = {"": 1, "k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}
        return (int(float(match[1]) * units[match[2]]) or None) if match else None

    @property
    def context_is_hidden(self) -> bool:
        """Whether something that cannot be read may set the context."""
        stated = self.options.get("context")
        return bool(self.unreadable or (stated and not known(stated)) or (not stated and self.options.unread_file))

    @property
    def prefix_caching(self) -> bool:
        options = self.options
        switched_off = options.is_off("enable-prefix-caching") or options.is_off("kv-cache-config.enable-block-reuse")
        return not (switched_off or options.is_on("disable-radix-cache"))

    def group(self, role: WorkerRole) -> WorkerGroup:
        component = self.component
        resources = component.resources("limits") | component.resources("requests")
        dtype = (
            known(self.options.get("kv_dtype") or "auto") if not (self.unreadable or self.options.unread_file) else None
        )
        return WorkerGroup(
            name=component.name,
            role=role,
            replicas=component.replicas,
            gpus=component.nodes * int(quantity((resources | component.resources("limits")).get(GPU, 0)) or 0),
            pod=component.pod | {"containers": [component.main]},
            memory_gi=math.ceil((quantity(resources.get("memory", 0)) or 0) / 2**30) or None,
            memory_fraction=self._fraction("memory_fraction"),
            offloads_weights=self.options.get("offload") not in (None, "0"),
            kv_cache=KvCacheSettings(
                dtype=dtype,
                free_memory_fraction=self._fraction("free_memory_fraction") or 1,
                needs_full_context=self.options.engine == "vllm" and self.context is not None,
            ),
            key="serving.manifest",
        )

    def _fraction(self, fact: str) -> float | None:
        text = self.options.get(fact) or ""
        return float(text) or None if re.fullmatch(r"0?\.[0-9]+|1(\.0*)?", text) else None

    def faked_acceptance(self) -> list[str]:
        return faked_acceptance(self.env, str(self.options.values))


def read_worker(component: Component, config_maps: ConfigMaps, backend: str) -> Worker:
    """`backend` is the graph's `backendFramework`, which is used if the command cannot be read."""
    container = Container(component, config_maps)
    try:
        launches = container.launches()
    except ScriptError as error:
        return Worker(component, WorkerOptions(backend), container.env, str(error))
    if len(launches) == 1:
        return Worker(component, read_options(launches[0], container.read), dict(launches[0].env))
    reason = f"its script has {len(launches)} commands that start a worker"
    if not launches:
        reason = "it has no `-m dynamo.vllm`, `dynamo.trtllm` or `dynamo.sglang`"
    return Worker(component, WorkerOptions(backend), container.env, reason)


def known(value: str | None) -> str | None:
    """Returns None for a value with a part that is known only at run time, or that Kubernetes could not expand."""
    return None if value is None or UNKNOWN in value or "$(" in value or "${" in value else value


def quantity(value: Any) -> float | None:
    """Parses a Kubernetes quantity such as `64Gi`."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?(?:e\+?\d{1,2})?)([A-Za-z]*)", str(value), re.ASCII)
    return float(match[1]) * _UNITS[match[2]] if match and match[2] in _UNITS else None
