"""The resources that an update changed, from the engine's events."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dynorig.config.recipes import SOURCED_SECTIONS

OPERATIONS = ("delete", "replace", "update", "create")


@dataclass(frozen=True)
class Change:
    operation: str
    """One of OPERATIONS."""
    component: str
    """The outermost component that holds it, such as `Benchmark`, or else its own kind."""
    kind: str
    name: str
    old: dict[str, Any]
    new: dict[str, Any]
    """Its inputs. The engine has masked the secrets."""


def changes_of(events: Iterable[dict[str, Any]]) -> list[Change]:
    """Leaves out components, default providers and the waits that follow a resource which is itself listed."""
    steps = [event["resourcePreEvent"]["metadata"] for event in events if "resourcePreEvent" in event]
    declared = _following_workload([_change(step) for step in steps if _is_declared(step)])
    found = [change for change in declared if change.operation in OPERATIONS]
    busy = {change.component for change in found if change.kind != "Step"}
    listed = [change for change in found if change.kind != "Step" or change.component not in busy]
    return sorted(listed, key=lambda change: (OPERATIONS.index(change.operation), change.name, change.kind))


def find(changes: Sequence[Change], component: str, kind: str) -> Change | None:
    return next((change for change in changes if (change.component, change.kind) == (component, kind)), None)


def input_of(job: dict[str, Any]) -> dict[str, Any]:
    """What a download or staging Job with these inputs is told to do. It is the one variable that holds JSON."""
    env = job["spec"]["template"]["spec"]["containers"][0].get("env", [])
    return next((json.loads(each["value"]) for each in env if each.get("value", "").startswith("{")), {})


def _following_workload(declared: list[Change]) -> list[Change]:
    """The benchmark's input holds the staged file's hash, but a mock stages every file alike."""
    restaged = find([each for each in declared if each.operation == "replace"], "WorkloadStaging", "Job")
    benchmark = find(declared, "Benchmark", "Job")
    if not restaged or not benchmark or benchmark.operation != "same":
        return declared
    old, new = (_staged_files(input_of(inputs)) for inputs in (restaged.old, restaged.new))
    return declared if old == new else [*declared, replace(benchmark, operation="replace", old=old, new=new)]


def _staged_files(staging: dict[str, Any]) -> dict[str, Any]:
    sections = {name: staging.get(name) or {} for name in SOURCED_SECTIONS}
    return {name: section.get("sha256") or section.get("source") for name, section in sections.items()}


def _is_declared(step: dict[str, Any]) -> bool:
    is_default = step["type"].startswith("pulumi:providers:") and step["urn"].split("::", 3)[3].startswith("default")
    return bool((step.get("new") or step["old"]).get("custom")) and not is_default


def _change(step: dict[str, Any]) -> Change:
    _, _, types, name = step["urn"].split("::", 3)
    outermost, own = (type_.rpartition(":")[2] for type_ in (types.partition("$")[0], step["type"]))
    kind = "Provider" if step["type"].startswith("pulumi:providers:") else own
    old, new = ((step.get(which) or {}).get("inputs") or {} for which in ("old", "new"))
    if kind == "Step":  # Only its key decides whether it runs. The rest holds the checkout's paths.
        old, new = ({"key": inputs["key"]} if "key" in inputs else {} for inputs in (old, new))
    return Change(step["op"], outermost, kind, name, old, new)
