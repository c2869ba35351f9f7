"""The resources that an update changed, and what that means for the things that take time and money."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dynorig.config.recipes import SOURCED_SECTIONS

OPERATIONS = ("delete", "replace", "update", "create")
_WORKLOADS = ("DynamoGraphDeployment", "Deployment")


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
    """Lists an update's changes, without components, default providers and the waits of a listed resource."""
    steps = [event["resourcePreEvent"]["metadata"] for event in events if "resourcePreEvent" in event]
    declared = _following_workload([_change(step) for step in steps if _is_declared(step)])
    found = [change for change in declared if change.operation in OPERATIONS]
    busy = {change.component for change in found if change.kind != "Step"}
    listed = [change for change in found if change.kind != "Step" or change.component not in busy]
    return sorted(listed, key=lambda change: (OPERATIONS.index(change.operation), change.name, change.kind))


def effects(changes: Sequence[Change]) -> list[str]:
    """A clause for each of the cluster, the PVC, the model, the nodes, the pods and the benchmark that is affected."""
    found = (effect(changes) for effect in (_cluster, _claim, _model, _nodes, _workers, _frontend, _benchmark))
    return [clause for clause in found if clause]


def unaffected(changes: Sequence[Change]) -> list[str]:
    calm = {
        "The model is not downloaded again.": _model(changes),
        "Workers do not restart.": _workers(changes),
        "The benchmark does not run.": _benchmark(changes),
    }
    return [sentence for sentence, effect in calm.items() if not effect]


def only_measures_again(changes: Sequence[Change]) -> bool:
    job = find(changes, "Benchmark", "Job")
    return bool(job and job.operation == "replace") and all(change.component == "Benchmark" for change in changes)


def find(changes: Sequence[Change], component: str, kind: str) -> Change | None:
    return next((change for change in changes if (change.component, change.kind) == (component, kind)), None)


def input_of(job: dict[str, Any]) -> dict[str, Any]:
    """What a download or staging Job with these inputs is told to do. It is the one variable that holds JSON."""
    env = job["spec"]["template"]["spec"]["containers"][0].get("env", [])
    return next((json.loads(each["value"]) for each in env if each.get("value", "").startswith("{")), {})


def _following_workload(declared: list[Change]) -> list[Change]:
    """Adds the benchmark if its workload changes. Its input holds the staged file's hash, which a mock lacks."""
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


def _cluster(changes: Sequence[Change]) -> str | None:
    if cluster := find(changes, "EksCluster", "Cluster"):
        return {"replace": "the cluster is replaced", "delete": "the cluster is deleted"}.get(cluster.operation)
    provider = find(changes, "kubernetes", "Provider")
    return "the stack moves to another cluster" if provider and provider.operation == "replace" else None


def _claim(changes: Sequence[Change]) -> str | None:
    claim = find(changes, "SharedStorage", "PersistentVolumeClaim")
    return {"replace": "the PVC is replaced", "delete": "the PVC is deleted"}.get(claim.operation) if claim else None


def _model(changes: Sequence[Change]) -> str | None:
    job, claim = find(changes, "ModelDownload", "Job"), find(changes, "SharedStorage", "PersistentVolumeClaim")
    if job and job.operation == "create":
        return "the model downloads"
    # On EKS the files are in the file system, which outlives any PVC.
    is_bound = claim and claim.old.get("spec", {}).get("volumeName")
    disk = find(changes, "SharedFileSystem", "FileSystem") or (None if is_bound else claim)
    is_emptied = disk and disk.operation != "update"
    if not job or job.operation != "replace":
        return "the model cache is lost" if is_emptied else None
    (old_claims, had), (new_claims, wanted) = _download(job.old), _download(job.new)
    if is_emptied or (old_claims != new_claims and not is_bound) or any(each not in had for each in wanted):
        return "the model downloads again"
    return "the cached model is checked against Hugging Face"


def _nodes(changes: Sequence[Change]) -> str | None:
    pool = find(changes, "GpuPool", "NodeGroup")
    clauses = {"create": "GPU nodes start", "delete": "GPU nodes stop", "replace": "GPU nodes are replaced"}
    return clauses.get(pool.operation) if pool else None


def _workers(changes: Sequence[Change]) -> str | None:
    before, after = _pods(changes, "worker")
    if bool(before) != bool(after):
        return "workers start" if after else "workers stop"
    old_count, new_count = before.pop("replicas", None), after.pop("replicas", None)
    resized = f"go from {old_count} to {new_count}" if old_count != new_count else None
    pool = find(changes, "GpuPool", "NodeGroup")
    restart = before != after or _is_recreated(changes) or (pool and pool.operation == "replace")
    verbs = list(filter(None, ["restart" if restart else None, resized]))
    return f"workers {' and '.join(verbs)}" if verbs else None


def _frontend(changes: Sequence[Change]) -> str | None:
    before, after = _pods(changes, "frontend")
    return "the frontend restarts" if before and after and (before != after or _is_recreated(changes)) else None


def _benchmark(changes: Sequence[Change]) -> str | None:
    job = find(changes, "Benchmark", "Job")
    clauses = {"create": "runs", "replace": "runs again", "delete": "is removed"}
    return f"the benchmark {clauses[job.operation]}" if job and job.operation in clauses else None


def _servers(changes: Sequence[Change]) -> list[Change]:
    """Two, when a DynamoGraphDeployment replaces a Deployment."""
    return [change for change in changes if change.component == "ModelServer" and change.kind in _WORKLOADS]


def _is_recreated(changes: Sequence[Change]) -> bool:
    return any(change.operation != "update" for change in _servers(changes))


def _pods(changes: Sequence[Change], role: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """What describes one role's pods, before and after. Empty where there are none, or nothing changes."""

    def described(inputs: dict[str, Any]) -> dict[str, Any]:
        spec = inputs.get("spec", {})
        if "template" in spec:
            return {"replicas": str(spec.get("replicas")), "pods": spec["template"]} if role == "worker" else {}
        components = spec.get("services") or {each["name"]: each for each in spec.get("components", [])}
        pods = {
            name: dict(each)
            for name, each in components.items()
            if (each.get("type", each.get("componentType")) == "frontend") == (role == "frontend")
        }
        replicas = " + ".join(str(each.pop("replicas", 1)) for each in pods.values())
        return {"replicas": replicas, "pods": pods} if pods else {}

    servers = _servers(changes)
    before = next(filter(None, (described(change.old) for change in servers)), None)
    after = next(filter(None, (described(change.new) for change in servers)), None)
    return before or {}, after or {}


def _download(job: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    """The PVCs that the Job writes to, and the files that it fetches. A checkpoint's `folder` is only a link."""
    pod = job["spec"]["template"]["spec"]
    claims = [volume["persistentVolumeClaim"] for volume in pod.get("volumes", []) if "persistentVolumeClaim" in volume]
    checkpoints = input_of(job).get("checkpoints", [])
    return claims, [(each["repository"], each["revision"], each["include"]) for each in checkpoints]
