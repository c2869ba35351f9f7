"""Writes an exported folder, with a comment on what it needs. It replaces only files that an export left unchanged."""

import hashlib
import textwrap
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from dynorig.config.load import StackSettings
from dynorig.config.merge import get
from dynorig.config.plan import Plan
from dynorig.config.sandbox_layer import HUB
from dynorig.config.yaml_text import dump_yaml
from dynorig.export.download import TOKEN_SECRET, Pin, SandboxCommit, pin_checkpoints
from dynorig.export.objects import Exported, export_objects, require_servable
from dynorig_components.deployment.components import copied_components, maps_in, references
from dynorig_components.deployment.multinode import DOMAIN, TEMPLATE, TEMPLATE_KEY, template_name
from dynorig_components.deployment.rdma import EFA
from dynorig_components.manifests.pods import HTTP_PORT, Manifest, without_empty
from dynorig_perf import store
from dynorig_perf.atomic import write_atomically
from dynorig_perf.errors import InputError
from dynorig_perf.events import Printer
from dynorig_perf.report.runs import Run, by_date
from dynorig_perf.text import printable

_FILES = _KUSTOMIZATION, _WEIGHTS, _SERVER = "kustomization.yaml", "weights.yaml", "server.yaml"
_CHECKSUMS = ".exported.sha256"
"""Tells the files of an export from the user's own, and from those that the user has edited."""
_GROVE_FIELDS = {"providerOverride", "minAvailable", "grove"}


def export_stack(
    settings: StackSettings, stack: str, out: Path, sandbox_commit: SandboxCommit, progress: Printer
) -> str:
    """Writes the folder, and returns the comment at its top. `stack` is as the user typed it."""
    plan = settings.plan()
    require_servable(plan)
    _require_own(out)
    results = [settings.root / "results" / plan.stack]
    if Path(stack).is_file() and Path(stack).with_name("tune.json").exists():
        results.append(Path(stack).parent)  # The trials lie beside a best.yaml.
    runs = _valid_runs(results, progress)
    pins = pin_checkpoints(plan, runs, sandbox_commit)
    is_private = "dynorig:pullCredentials" in settings.file.secret_keys
    exported = export_objects(plan, pins, _measured_digests(plan, runs), "image-pull-secret" if is_private else None)
    objects = without_empty(**{_WEIGHTS: exported.weights, _SERVER: exported.server})
    kustomization = without_empty(
        apiVersion="kustomize.config.k8s.io/v1beta1",
        kind="Kustomization",
        namespace=plan.shared_namespace,
        resources=list(objects),
    )
    comment = _header(plan, pins, exported)
    files = {name: _as_yaml(each) for name, each in objects.items()}
    _write(out, files | {_KUSTOMIZATION: comment + _as_yaml([kustomization])})
    return comment


def _valid_runs(folders: Sequence[Path], progress: Printer) -> list[Run]:
    """Newest first."""
    runs = []
    for file in sorted(file for folder in folders for file in folder.rglob(store.FILE_NAME)):
        try:
            runs.append(Run(str(file), store.load(file)))
        except InputError as error:
            progress(f"Skipping a result: {error}")
    return by_date([run for run in runs if run.result.valid])[::-1]


def _measured_digests(plan: Plan, runs: Sequence[Run]) -> dict[str, str]:
    """By image, the digest in the first of `runs` that has one. The sandbox and a registry share no digest."""
    real = [run.result.provenance for run in runs if get(run.result.provenance.config, "cluster.kind") != "sandbox"]
    return {} if plan.cluster.kind == "sandbox" else dict(ChainMap(*(each.images for each in real)))


def _as_yaml(objects: list[Manifest]) -> str:
    return dump_yaml(*objects, default_flow_style=None, width=116)


def _checksum(name: str, content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()}  {name}\n"


def _require_own(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give -o a folder.")
    record = out / _CHECKSUMS
    written = record.read_text(errors="replace") if record.is_file() else ""
    # Kustomize refuses a folder that has its file under two spellings.
    for path in (out / name for name in (*_FILES, "kustomization.yml", "Kustomization")):
        if path.is_symlink() or (
            path.exists() and not (path.is_file() and _checksum(path.name, path.read_bytes()) in written)
        ):
            raise InputError(
                f"{path} was edited, or is not from `dynorig export`, so nothing was written. Move it away, or give -o "
                "another folder. Changes of your own last if they are in a Kustomize overlay."
            )


def _write(out: Path, files: Mapping[str, str]) -> None:
    for name in _FILES:
        if name in files:
            write_atomically(out / name, files[name])
        else:
            (out / name).unlink(missing_ok=True)
    write_atomically(out / _CHECKSUMS, "".join(_checksum(name, text.encode()) for name, text in files.items()))


def _header(plan: Plan, pins: Sequence[Pin], exported: Exported) -> str:
    deployment = plan.deployment
    sections = {
        "You supply:": [*_cluster_needs(plan, exported), *_named_needs(plan, exported)],
        "Pinned commits:": [f"{pin.checkpoint.repository}@{pin.commit}, from {pin.source}." for pin in pins],
        "Pinned by tag only, as no result has a digest:": exported.unpinned_images,
        "Unlike in the benchmark:": list(_differences(plan, exported)),
    }
    lines = _wrapped(f"Serves {deployment.model} at http://{deployment.service}:{HTTP_PORT}/v1, with no API key added.")
    for title, items in sections.items():
        lines += [title] * bool(items) + [line for item in items for line in _wrapped(f"- {item}")]
    return "".join(f"# {line}\n" for line in lines)


def _wrapped(text: str) -> list[str]:
    """No line break in a user's text can end the comment."""
    words = printable(" ".join(text.split()))
    return textwrap.wrap(words, 118, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)


def _cluster_needs(plan: Plan, exported: Exported) -> Iterator[str]:
    deployment, manifest = plan.deployment, exported.server[0]
    if plan.download.endpoint == HUB:
        yield "The sandbox: the weights come from its mock hub."
    if deployment.dynamo:
        fields = {field for each in maps_in(manifest["spec"]) for field in each}
        uses_grove = "priorityClassName" in manifest["spec"] or bool(fields & _GROVE_FIELDS)
        yield f"The Dynamo operator: Helm chart dynamo-platform, 1.5.0 or later{', with Grove' * uses_grove}."
        if deployment.spans_nodes and not uses_grove:
            yield "Grove, or LeaderWorkerSet with Volcano's PodGroup CRD, installed before the operator starts."
    if any(each["kind"] == DOMAIN for each in exported.server):
        yield "NVIDIA's DRA driver, for the ComputeDomain."
    yield from _fabric_needs(plan)
    if nodes := " ".join(dict.fromkeys(_node_needs(plan, manifest))):
        yield nodes
    for each in exported.weights:
        if each["kind"] == "PersistentVolumeClaim":
            spec = each["spec"]
            named = spec.get("storageClassName", "the default, unless you set storageClassName in weights.yaml")
            yield f"A storage class for {spec['resources']['requests']['storage']}, {spec['accessModes'][0]}: {named}."
        else:
            hub = plan.download.endpoint or "huggingface.co"
            yield f"For the download Job, a route to {hub}, and to PyPI if its image has no `hf`."
    if folders := [*deployment.model_folders, *deployment.foreign_folders]:
        yield f"The weights in {', '.join(folders)}. Nothing downloads them or waits for them."


def _fabric_needs(plan: Plan) -> Iterator[str]:
    if plan.needs_efa:
        yield f"Nodes with EFA in one zone, and its device plugin for {EFA}. Without them, no worker is scheduled."
    if "nvidia.com/gpu.clique" in str(plan.deployment.manifest):
        yield "The node label nvidia.com/gpu.clique, from GPU Feature Discovery."
    if plan.transport == "rdma":
        yield "The RDMA devices that the workers ask for."
    if plan.transport in ("tcp", "unknown") and plan.deployment.has_pod_traffic:
        yield "A fabric, if TCP is too slow between the workers' pods: they ask for none."


def _node_needs(plan: Plan, manifest: Manifest) -> Iterator[str]:
    if plan.gpus:
        yield f"Nodes with GPUs, {plan.gpus} in all."
    for worker in (each for each in copied_components(manifest) if each.is_worker):
        if labels := [f"{key}={'|'.join(values) or '*'}" for key, values in worker.node_labels().items()]:
            yield f"Workers select nodes with {', '.join(labels)}."
        if taints := [each.get("key", "any taint") for each in worker.pod.get("tolerations", [])]:
            yield f"Workers tolerate {', '.join(taints)}."


def _named_needs(plan: Plan, exported: Exported) -> Iterator[str]:
    """The objects that the pods name, and that the folder does not hold."""
    objects = [*exported.weights, *exported.server]
    specs = [each.get("spec") for each in objects]
    needed: dict[tuple[str, str], list[str]] = {}
    for kind in ("Secret", "ConfigMap"):
        for reference, key in references(specs, kind):
            if not reference.get("optional"):
                needed.setdefault((kind, reference[key]), []).extend([reference["key"]] if "key" in reference else [])
    for each in maps_in(specs):
        needed |= {key: [] for key in _named_in(each)}
    if any(each["kind"] == "Job" for each in objects):
        if (token := ("Secret", TOKEN_SECRET)) in needed:
            needed[token].append("HF_TOKEN")
        else:
            yield f"For a gated or private model, the Secret {TOKEN_SECRET} with the key HF_TOKEN."
    held = {(each["kind"], each["metadata"]["name"]) for each in objects}
    held |= {(TEMPLATE, template_name(each)) for each in objects if each["kind"] == DOMAIN}
    for (kind, name), keys in needed.items():
        if (kind, name) not in held:
            with_keys = f", with {' and '.join(f'the key {key}' for key in dict.fromkeys(keys))}" * bool(keys)
            rights = ", with the rights that the operator gives its own" * plan.deployment.dynamo
            yield f"The {kind} {name}{rights if kind == 'ServiceAccount' else with_keys}."


def _named_in(fields: Manifest) -> Iterator[tuple[str, str]]:
    kinds = {
        "claimName": "PersistentVolumeClaim",
        "pvcName": "PersistentVolumeClaim",
        "serviceAccountName": "ServiceAccount",
        TEMPLATE_KEY: TEMPLATE,
        "runtimeClassName": "RuntimeClass",
        "priorityClassName": "PriorityClass",
    }
    yield from ((kind, fields[key]) for key, kind in kinds.items() if key in fields)
    yield from (("image pull Secret", each["name"]) for each in fields.get("imagePullSecrets", []))
    yield from (("PersistentVolumeClaim", each["name"]) for each in fields.get("pvcs", []) if not each.get("create"))


def _differences(plan: Plan, exported: Exported) -> Iterator[str]:
    deployment = plan.deployment
    if faked := deployment.faked_acceptance:
        yield f"Draft acceptance is no longer faked by {' and '.join(faked)}. THE MEASURED SPEED DOES NOT HOLD."
    if others := [name for name in exported.removed_variables if name not in faked]:
        yield f"These variables are left out: {', '.join(others)}."
    if deployment.dynamo:
        yield "Canary requests are as the operator sets them. They can fail on a worker that is busy with long prompts."
    yield "Pods have no 1 s probes, GPU readings or local copy of the weights, and get the usual time to stop."
    if plan.gpus:
        yield "Workers are replaced by a rolling update by default. It can stall with no free GPU."
    for group in deployment.groups:
        if not group.is_readable:
            yield f"The command of {group.name} could not be read, so a draft model in it is not downloaded."
