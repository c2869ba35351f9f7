"""The Jobs, the guard and the idle pod that gives access to the volume, with the code that they are shipped."""

import ast
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import dynorig_perf
from dynorig_components.manifests.pods import (
    CACHE_VOLUME,
    NAME_LABEL,
    ROLE_LABEL,
    SERVING_LABEL,
    UNPRIVILEGED,
    Input,
    Manifest,
    PodSetup,
    container,
    digest,
    hub_folder,
    pod_spec,
)
from dynorig_components.manifests.tenancy import HELPER, PREPARATION, Requests, pod_template
from dynorig_components.specs.deployment import ModelDeployment
from dynorig_components.specs.download import DownloadSpec
from dynorig_perf.job.guard import GRAPH_PARTS, GROUPS, Orders
from dynorig_perf.job.runtime import JOB_GROUP, VOLUME
from dynorig_perf.specs import BenchmarkSpec

_CODE_FOLDER = "/dynorig"
_INPUT_FOLDER = "/dynorig-input"
_ROOT = Path(dynorig_perf.__file__).parent.parent
_OWN_IMPORT = re.compile(r"^ *((?:from|import) dynorig_perf\b[^(#\n]*(?:\([^)]*\))?)", re.MULTILINE)
_LONGEST_DOWNLOAD_MINUTES = 24 * 60
"""Only the Job knows the checkpoints' size for sure, so it keeps the real timeout itself."""
_PREPARATION_MINUTES = 60
# Dynamo's operator gives its pods `fsGroup: 1000`, and some volume drivers then hand every file to that group.
_IN_JOB_GROUP = {"securityContext": {"supplementalGroups": [JOB_GROUP, 1000]}}
_IDLE = "import signal, sys; signal.signal(signal.SIGTERM, lambda *_: sys.exit()); signal.pause()"
_READ_CACHE = """
for folder in "$@"; do
  ls "$folder"/snapshots/*/ >/dev/null && continue
  message="User $(id -u) of serving.image cannot read $folder. Make the volume readable by all users."
  printf '{"error": "%s"}' "$message" >/dev/termination-log
  exit 1
done
"""

BENCHMARK_RIGHTS = [{"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "list"]}]
"""The benchmark watches for workers that restart."""


@dataclass(frozen=True)
class JobManifest:
    name: str
    spec: Manifest
    code: Mapping[str, str]
    """The data of the ConfigMap `<name>-code`, if the Job runs our code."""


def download_job(name: str, spec: DownloadSpec, job_input: Input, setup: PodSetup) -> JobManifest:
    # That mode buffers many gigabytes, so a memory limit would end the download.
    env = {} if setup.limit_ratio else {"HF_XET_HIGH_PERFORMANCE": "1"}
    minutes = spec.timeout_minutes or _LONGEST_DOWNLOAD_MINUTES
    return _program(name, "download", spec.image, job_input, setup, minutes, env=env, token=True)


def staging_job(name: str, image: str, job_input: Input, setup: PodSetup) -> JobManifest:
    return _program(name, "stage", image, job_input, setup, _PREPARATION_MINUTES)


def benchmark_job(
    name: str,
    spec: BenchmarkSpec,
    serving: ModelDeployment,
    setup: PodSetup,
    capacity_wait_seconds: float = 0,
) -> JobManifest:
    """Returns the benchmark's Job. The caller adds the input to the pod's annotations."""
    points = spec.search.size if spec.search else len(spec.listed_loads)
    minutes = (
        serving.start_timeout_minutes + (min(points, 64) * spec.repeats + bool(spec.accuracy)) * spec.timeout_minutes
    )
    resources = {
        "requests": {"cpu": f"{spec.cpus:g}", "memory": f"{spec.memory_gi}Gi"},
        "limits": {"cpu": f"{4 * spec.cpus:g}", "memory": f"{spec.memory_limit_gi}Gi"},
    }
    beside = {SERVING_LABEL: serving.name, ROLE_LABEL: "frontend" if serving.dynamo else "worker"}
    term = {"labelSelector": {"matchLabels": beside}, "topologyKey": "kubernetes.io/hostname"}
    preference = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": term}]}
    annotations = {"items": [{"path": "annotations", "fieldRef": {"fieldPath": "metadata.annotations"}}]}
    job = _program(
        name,
        "benchmark",
        spec.image,
        f"{_INPUT_FOLDER}/annotations",
        setup,
        minutes + math.ceil(capacity_wait_seconds / 60),
        main_extras={"workingDir": "/app", "resources": resources},
        pod_extras={
            "serviceAccountName": name,
            "automountServiceAccountToken": True,
            "affinity": {"podAffinity": preference},
        },
    )
    pod = job.spec["template"]["spec"]
    pod["volumes"].append({"name": "input", "downwardAPI": annotations})
    pod["containers"][0]["volumeMounts"].append({"name": "input", "mountPath": _INPUT_FOLDER, "readOnly": True})
    return job


def image_check_job(name: str, image: str, repositories: list[str], setup: PodSetup) -> JobManifest:
    folders = [str(VOLUME / "hub" / hub_folder(repository)) for repository in repositories]
    main = container(setup, image, ["/bin/sh", "-c", _READ_CACHE, "image-check"], args=folders)
    pod = pod_spec(setup, main | {"securityContext": UNPRIVILEGED})
    return JobManifest(name, _job_spec(pod_template(setup, pod, HELPER), _PREPARATION_MINUTES), {})


def volume_access_deployment(name: str, image: str, setup: PodSetup) -> Manifest:
    main = container(setup, image, ["python3", "-c", _IDLE]) | {"securityContext": UNPRIVILEGED}
    pod = pod_spec(setup, main) | _IN_JOB_GROUP | {"automountServiceAccountToken": False}
    return _deployment_spec(name, pod_template(setup, pod, HELPER))


def guard_deployment(name: str, image: str, setup: PodSetup) -> JobManifest:
    """Returns the guard as a Deployment, so that it outlives an eviction and serves every update of a search."""
    account = {"serviceAccountName": name, "automountServiceAccountToken": True}
    job = _program(name, "guard", image, name, setup, 0, pod_extras=account, requests=HELPER)
    template = job.spec["template"]
    pod = template["spec"] | {"restartPolicy": "Always"}
    # It starts even while the volume cannot be mounted.
    for owner, key in ((pod, "volumes"), (pod["containers"][0], "volumeMounts")):
        owner[key] = [each for each in owner[key] if each["name"] != CACHE_VOLUME]
    return JobManifest(name, _deployment_spec(name, template | {"spec": pod}), job.code)


def guard_rights(lease: str, orders: Orders) -> list[Manifest]:
    def rule(group: str, plural: str, name: str, *verbs: str) -> Manifest:
        return {"apiGroups": [group], "resources": [plural], "resourceNames": [name], "verbs": list(verbs)}

    rules = [rule("coordination.k8s.io", "leases", lease, "get", "patch")]
    for each in orders.for_each_server():
        group = "apps" if each.plural == "deployments" else "nvidia.com"
        rules.append(rule(group, each.plural, each.server, "get", "delete"))
        rules += [rule("batch", "jobs", each.job, "get")] if each.job else []
    for plural in GRAPH_PARTS if orders.spans_nodes else ():
        # The operator chooses their names, so the rule cannot list them.
        rules.append({"apiGroups": [GROUPS[plural].split("/")[1]], "resources": [plural], "verbs": ["list", "delete"]})
    return rules


def job_code(module: str) -> dict[str, str]:
    """By path, the source of `module` and of all that it imports from its own package."""
    code: dict[str, str] = {}
    waiting = [module]
    while waiting:
        name = waiting.pop()
        candidates = (name.replace(".", "/") + ending for ending in (".py", "/__init__.py"))
        path = next((path for path in candidates if (_ROOT / path).is_file()), None)
        if path and path not in code:
            code[path] = (_ROOT / path).read_text(encoding="utf-8")
            waiting += [name.rpartition(".")[0], *_imports(code[path])]
    return dict(sorted(code.items()))


def _deployment_spec(name: str, template: Manifest) -> Manifest:
    template.setdefault("metadata", {}).setdefault("labels", {})[NAME_LABEL] = name
    return {"replicas": 1, "selector": {"matchLabels": {NAME_LABEL: name}}, "template": template}


def _program(
    name: str,
    program: str,
    image: str,
    job_input: Input,
    setup: PodSetup,
    minutes: int,
    *,
    env: Mapping[str, str] | None = None,
    token: bool = False,
    requests: Requests = PREPARATION,
    main_extras: Manifest | None = None,
    pod_extras: Manifest | None = None,
) -> JobManifest:
    module = f"dynorig_perf.job.{program}"
    code = job_code(module)
    # A ConfigMap's keys hold no slashes.
    items = [{"key": path.replace("/", "."), "path": path} for path in code]
    main = container(
        setup,
        image,
        ["python3", "-m", module],
        env={"DYNORIG_INPUT": job_input, "PYTHONPATH": _CODE_FOLDER, "PYTHONUNBUFFERED": "1", **(env or {})},
        fields={"JOB_UID": "metadata.labels['batch.kubernetes.io/controller-uid']"},
        mounts=[{"name": "code", "mountPath": _CODE_FOLDER, "readOnly": True}],
        token=token,
    )
    main |= {"securityContext": UNPRIVILEGED, **(main_extras or {})}
    pod = pod_spec(setup, main, volumes=[{"name": "code", "configMap": {"name": f"{name}-code", "items": items}}])
    metadata = {"annotations": {"dynorig.io/code": digest(code)}}
    spec = _job_spec(pod_template(setup, pod | _IN_JOB_GROUP | (pod_extras or {}), requests, metadata), minutes)
    return JobManifest(name, spec, {item["key"]: code[item["path"]] for item in items})


def _job_spec(template: Manifest, minutes: int) -> Manifest:
    # The programs retry what is worth retrying; a second pod would only repeat the error.
    pod = {"restartPolicy": "Never", "automountServiceAccountToken": False, **template["spec"]}
    return {"backoffLimit": 0, "activeDeadlineSeconds": 60 * minutes, "template": template | {"spec": pod}}


@cache
def _imports(source: str) -> list[str]:
    """The modules of its own package that the source may import. Parsing all of it would slow every update."""
    names: list[str] = []
    for node in ast.parse("\n".join(_OWN_IMPORT.findall(source))).body:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            names += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return names
