"""The download of an exported folder: each checkpoint's commit, the Job, and how pods wait for it and find the files.

A branch's name in the PVC's shared cache can move, by a later export or by a benchmark. So the pods get a view: a cache
of links that is named after their commits, and never changes.
"""

import os
import posixpath
import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

from pydantic import ValidationError

from dynorig.config.plan import Plan
from dynorig.config.sandbox_layer import HUB
from dynorig_components.deployment.components import Component
from dynorig_components.deployment.weights import hub_cache
from dynorig_components.manifests.pods import (
    UNPRIVILEGED,
    Manifest,
    PodSetup,
    container,
    digest,
    hub_folder,
    literal,
    pod_spec,
)
from dynorig_components.manifests.tenancy import PREPARATION, pod_template
from dynorig_components.specs.deployment import ModelDeployment
from dynorig_components.specs.download import Checkpoint, is_commit
from dynorig_perf.errors import RunError
from dynorig_perf.job.hub import CLIENT
from dynorig_perf.job.runtime import VOLUME, pinned_path
from dynorig_perf.report.runs import Run

TOKEN_SECRET = "hf-token-secret"
_READY = ".verified"

SandboxCommit = Callable[[str, ModelDeployment], str]
"""Returns a repository's commit on the mock hub of a deployment's sandbox."""


@dataclass(frozen=True)
class Pin:
    checkpoint: Checkpoint
    commit: str
    source: str
    """Where the commit comes from, in words."""

    @property
    def path(self) -> PurePosixPath:
        """A link to the files, named after the commit."""
        return pinned_path(self.checkpoint.repository, self.commit)

    @property
    def snapshot(self) -> PurePosixPath:
        return VOLUME / "hub" / hub_folder(self.checkpoint.repository) / "snapshots" / self.commit


def pin_checkpoints(plan: Plan, runs: Sequence[Run], sandbox_commit: SandboxCommit) -> list[Pin]:
    """Takes each commit from the settings, else from the first of `runs` that has it, else from the hub."""
    pins = []
    for checkpoint in plan.deployment.served_checkpoints:
        stated = plan.download.commits.get(checkpoint.repository, checkpoint.revision)
        pin = Pin(checkpoint, stated, "the settings") if is_commit(stated) else None
        pins.append(pin or _from_results(plan, checkpoint, runs) or _from_hub(plan, checkpoint, sandbox_commit))
    return pins


def download_job(server: str, pins: Sequence[Pin], image: str, setup: PodSetup) -> Manifest:
    """Returns the Job. It cannot be changed, so its name follows its spec. It deletes itself, for a rollback."""
    started, view = shlex.quote(str(VOLUME / f"{server}.jobs")), VOLUME / _view(pins)
    lines = [
        f'grep -qsxF "$JOB_UID" {started} || echo "$JOB_UID" >> {started}',
        "export PATH=$PATH:/tmp/hf/bin PYTHONPATH=/tmp/hf",
        f"command -v hf || pip install --quiet --target /tmp/hf {CLIENT}",
        *(line for pin in pins for line in _fetch(pin)),
        f"mkdir -p {view}; cd {view}",
        *(line for pin in pins for line in _publish(pin, view)),
        # A command that could not be read may load another repository that the PVC has.
        'for each in ../../hub/models--*; do [ -e "${each##*/}" ] || ln -sf "$each" .; done',
        f"touch {_READY}",
    ]
    if folders := _folders(pins):
        # A download that was rolled back must not switch a folder under the workers when it ends.
        lines.append(f'tail -n 1 {started} | grep -qxF "$JOB_UID" || {{ echo "A later Job has taken over."; exit 0; }}')
        lines += [_link(folder, path) for folder, path in folders.items()]
    main = container(setup, image, ["/bin/sh", "-ec"], args=["".join(f"{line}\n" for line in lines)])
    token = {"name": TOKEN_SECRET, "key": "HF_TOKEN", "optional": True}
    main["env"].append({"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": token}})
    uid = {"fieldPath": "metadata.labels['batch.kubernetes.io/controller-uid']"}
    main["env"].append({"name": "JOB_UID", "valueFrom": {"fieldRef": uid}})
    pod = pod_spec(setup, main | {"securityContext": UNPRIVILEGED}, stops_fast=False)
    pod |= {"restartPolicy": "Never", "automountServiceAccountToken": False}
    spec = {"ttlSecondsAfterFinished": 0, "template": pod_template(setup, pod, PREPARATION)}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": f"{server[:46]}-download-{digest(spec)[-7:]}"},
        "spec": spec,
    }


def use_download(component: Component, pins: Sequence[Pin], claim: str) -> None:
    """Makes a connected component wait until the Job has verified these very commits, and load no others."""
    component.set_env("HF_HUB_CACHE", str(PurePosixPath(hub_cache(component)).parent / _view(pins)))
    tests = [f"[ -e {VOLUME / _view(pins) / _READY} ]"]
    tests += [f"[ {shlex.join([str(folder), '-ef', str(path)])} ]" for folder, path in _folders(pins).items()]
    script = f"echo Waiting for the download; until {' && '.join(tests)}; do sleep 2; done"
    volume = next(mount.name for mount in component.mounts if mount.claim == claim)
    waiter = {
        "name": "wait-for-download",
        "image": component.main["image"],
        "command": ["/bin/sh", "-c", literal(script)],
        "securityContext": UNPRIVILEGED,
        "volumeMounts": [{"name": volume, "mountPath": str(VOLUME), "readOnly": True}],
    }
    component.pod["initContainers"] = [waiter, *component.pod.get("initContainers", [])]


def with_commit_paths(text: str, pins: Sequence[Pin]) -> str:
    """Replaces each path that is named after a checkpoint's branch or tag with that of its commit."""
    for pin in pins:
        named = pinned_path(pin.checkpoint.repository, pin.checkpoint.revision).relative_to(VOLUME)
        text = re.sub(rf"/{re.escape(str(named))}(?![\w.%-])", f"/{pin.path.relative_to(VOLUME)}", text)
    return text


def _from_results(plan: Plan, checkpoint: Checkpoint, runs: Sequence[Run]) -> Pin | None:
    """Takes only a run that asked the same hub for the same revision. The sandbox's commits exist nowhere else."""
    for run in runs:
        provenance = run.result.provenance
        if not is_commit(commit := provenance.models.get(checkpoint.repository, "")):
            continue
        with suppress(ValidationError):  # A result of `measure` has no plan.
            ran = Plan.model_validate(provenance.config)
            # A result has one commit for a repository, that of its first checkpoint.
            revisions = {each.repository: each.revision for each in reversed(ran.deployment.checkpoints)}
            asked = (ran.download.endpoint, ran.download.refresh, revisions.get(checkpoint.repository))
            if asked == (plan.download.endpoint, plan.download.refresh, checkpoint.revision):
                return Pin(checkpoint, commit, f"run {run.result.run_id}")
    return None


def _from_hub(plan: Plan, checkpoint: Checkpoint, sandbox_commit: SandboxCommit) -> Pin:
    from huggingface_hub import HfApi

    repository, revision = checkpoint.repository, checkpoint.revision
    if plan.download.endpoint == HUB:  # Only the sandbox's pods can reach it.
        return Pin(checkpoint, sandbox_commit(repository, plan.deployment), "the sandbox's mock hub")
    api = HfApi(endpoint=plan.download.endpoint, token=os.environ.get("HF_TOKEN", "").strip() or False)
    try:
        commit = str(api.model_info(repository, revision=revision, timeout=20).sha)
        if is_commit(commit):
            return Pin(checkpoint, commit, f"{revision} at {api.endpoint}; no result has measured it")
        cause = "its answer has none"
    except Exception as error:  # Its HTTP library, and so the errors' types, differ between releases.
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = f"HTTP {status}" if status else type(error).__name__
    raise RunError(
        f"No commit is known for {repository}: no valid result of {plan.stack} has one, and {api.endpoint} gave none "
        f"for {revision} ({cause}). Run the stack once, export HF_TOKEN if the repository is private, or name it with "
        f"--set 'download.commits={{{repository}: COMMIT}}'."
    )


def _fetch(pin: Pin) -> list[str]:
    """`hf download` exits 0 on wrong bytes, and on half a checkpoint if the hub is down, so more must be checked."""
    which = shlex.join([pin.checkpoint.repository, f"--revision={pin.commit}"])
    if not pin.checkpoint.include:
        return [f"hf download {which}", f"hf cache verify {which} --fail-on-missing-files"]
    download = f"hf download {which} {shlex.join(f'--include={each}' for each in pin.checkpoint.include)}"
    return [download, f"{download} --dry-run | grep 'Will download 0 files'", f"hf cache verify {which}"]


def _view(pins: Sequence[Pin]) -> str:
    """The view's folder, from the volume's root."""
    return f"views/{digest([[pin.checkpoint.model_dump(), pin.commit] for pin in pins])}"


def _folders(pins: Sequence[Pin]) -> dict[PurePosixPath, PurePosixPath]:
    """From each folder that a manifest names to the files that fill it."""
    return {VOLUME / pin.checkpoint.folder: pin.snapshot for pin in pins if pin.checkpoint.folder}


def _publish(pin: Pin, view: PurePosixPath) -> list[str]:
    """Lets offline workers find the commit by its path, and in the view by the revision that they ask for."""
    home = view / hub_folder(pin.checkpoint.repository)
    ref = home / "refs" / pin.checkpoint.revision
    return [
        _link(pin.path, pin.snapshot),
        _link(home / "snapshots", pin.snapshot.parent),
        f"mkdir -p {shlex.quote(str(ref.parent))}; printf {pin.commit} > {shlex.quote(str(ref))}",
    ]


def _link(link: PurePosixPath, target: PurePosixPath) -> str:
    """The link is relative, because pods mount the volume at different paths."""
    words = ["ln", "-sfT", "--", posixpath.relpath(target, link.parent), str(link)]
    return f"mkdir -p {shlex.quote(str(link.parent))}; {shlex.join(words)}"
