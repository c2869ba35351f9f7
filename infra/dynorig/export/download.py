"""The download of an exported folder: each checkpoint's commit, the Job, and the init container that waits for it."""

import os
import posixpath
import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from dynorig.config.plan import Plan
from dynorig.config.sandbox_layer import HUB
from dynorig_components.deployment.components import Component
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
from dynorig_components.specs.download import Checkpoint
from dynorig_perf import store
from dynorig_perf.errors import InputError, RunError
from dynorig_perf.job.hub import CLIENT
from dynorig_perf.job.runtime import VOLUME, pinned_path
from dynorig_perf.report.runs import Run, by_date

_COMMIT = re.compile(r"[0-9a-f]{40}")
TOKEN_SECRET = "hf-token-secret"
_WAIT = 'echo "Waiting for the download of $1"; until grep -qsxF -- "$1" "$2"; do sleep 2; done'

SandboxCommit = Callable[[str, ModelDeployment], str]
"""Returns a repository's commit on the mock hub of a deployment's sandbox."""


@dataclass(frozen=True)
class Pin:
    checkpoint: Checkpoint
    commit: str
    source: str
    """Where the commit comes from, in words."""


def pin_checkpoints(
    plan: Plan, result_folders: Sequence[Path], sandbox_commit: SandboxCommit, progress: Callable[[str], None]
) -> list[Pin]:
    """A measured commit comes before the one that a branch points to now."""
    pins, runs = [], _valid_runs(result_folders, progress)
    for checkpoint in plan.deployment.served_checkpoints:
        stated = plan.download.commits.get(checkpoint.repository, checkpoint.revision)
        pin = Pin(checkpoint, stated, "the settings") if _COMMIT.fullmatch(stated) else None
        pins.append(pin or _from_results(plan, checkpoint, runs) or _from_hub(plan, checkpoint, sandbox_commit))
    return pins


def download_job(server: str, pins: Sequence[Pin], image: str, setup: PodSetup) -> Manifest:
    """A Job cannot be changed, so it is named after its spec. It deletes itself, so that a rollback runs it again."""
    started = shlex.quote(str(VOLUME / f"{server}.jobs"))
    lines = [
        f'grep -qsxF "$JOB_UID" {started} || echo "$JOB_UID" >> {started}',
        "export PATH=$PATH:/tmp/hf/bin PYTHONPATH=/tmp/hf",
        f"command -v hf || pip install --quiet --target /tmp/hf {CLIENT}",
        *(line for pin in pins for line in _fetch(pin)),
        # A download that was rolled back must not switch the weights under the workers when it ends.
        f'tail -n 1 {started} | grep -qxF "$JOB_UID" || {{ echo "A later Job has taken over."; exit 0; }}',
        *(line for pin in pins for line in _publish(pin)),
        f"echo {shlex.quote(_listed(pins))} > {shlex.quote(_marker(server))}",
    ]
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


def wait_for_download(component: Component, server: str, pins: Sequence[Pin], claim: str) -> None:
    """Holds a worker back until the Job has verified these very commits. A new commit thus restarts the workers."""
    volume = next(mount.volume.get("name", claim) for mount in component.mounts if mount.claim == claim)
    waiter = {
        "name": "wait-for-download",
        "image": component.main["image"],
        "command": ["/bin/sh", "-c", _WAIT, "wait", literal(_listed(pins)), _marker(server)],
        "securityContext": UNPRIVILEGED,
        "volumeMounts": [{"name": volume, "mountPath": str(VOLUME), "readOnly": True}],
    }
    component.pod["initContainers"] = [waiter, *component.pod.get("initContainers", [])]


def _valid_runs(folders: Sequence[Path], progress: Callable[[str], None]) -> list[Run]:
    """Newest first."""
    runs = []
    for file in sorted(file for folder in folders for file in folder.rglob(store.FILE_NAME)):
        try:
            runs.append(Run(str(file), store.load(file)))
        except InputError as error:
            progress(f"Skipping a result: {error}")
    return by_date([run for run in runs if run.result.valid])[::-1]


def _from_results(plan: Plan, checkpoint: Checkpoint, runs: Sequence[Run]) -> Pin | None:
    """Takes only a run that asked the same hub for the same revision. The sandbox's commits exist nowhere else."""
    for run in runs:
        provenance = run.result.provenance
        if not _COMMIT.fullmatch(commit := provenance.models.get(checkpoint.repository, "")):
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
        if _COMMIT.fullmatch(commit):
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


def _marker(server: str) -> str:
    return str(VOLUME / f"{server}.downloaded")


def _listed(pins: Sequence[Pin]) -> str:
    """It names a GGUF file too, because one commit holds several."""
    return " ".join(
        " ".join([f"{pin.checkpoint.repository}@{pin.commit}", *pin.checkpoint.include[:1]]) for pin in pins
    )


def _fetch(pin: Pin) -> list[str]:
    """`hf download` exits 0 on wrong bytes, and on half a checkpoint if the hub is down, so more must be checked."""
    which = shlex.join([pin.checkpoint.repository, f"--revision={pin.commit}"])
    if not pin.checkpoint.include:
        return [f"hf download {which}", f"hf cache verify {which} --fail-on-missing-files"]
    download = f"hf download {which} {shlex.join(f'--include={each}' for each in pin.checkpoint.include)}"
    return [download, f"{download} --dry-run | grep 'Will download 0 files'", f"hf cache verify {which}"]


def _publish(pin: Pin) -> list[str]:
    """Lets offline workers find the commit by each name under which they may ask for it."""
    checkpoint = pin.checkpoint
    home = VOLUME / "hub" / hub_folder(checkpoint.repository)
    lines = []
    if checkpoint.revision != pin.commit:
        ref = home / "refs" / checkpoint.revision
        lines.append(f"mkdir -p {shlex.quote(str(ref.parent))}; printf {pin.commit} > {shlex.quote(str(ref))}")
    folders = [VOLUME / checkpoint.folder] if checkpoint.folder else []
    for link in (pinned_path(checkpoint.repository, checkpoint.revision), *folders):
        target = posixpath.relpath(home / "snapshots" / pin.commit, link.parent)
        lines.append(f"mkdir -p {shlex.quote(str(link.parent))}; {shlex.join(['ln', '-sfT', '--', target, str(link)])}")
    return lines
