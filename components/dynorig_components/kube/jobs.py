"""Waits for a Job, after any uploads that it needs. Shows what it prints, and returns the summary that it leaves."""

import json
import time
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from dynorig_components.kube.api import KubeApi, Object
from dynorig_components.kube.failures import step_api
from dynorig_components.kube.triage import Triage
from dynorig_components.kube.volume import Volume
from dynorig_components.kube.waits import pause
from dynorig_perf.errors import RunError

_REMINDER_SECONDS = 30


def await_job(args: dict[str, Any]) -> dict[str, Any]:
    with step_api(args) as api:
        return follow_job(api, args["job"], args["uid"])


def await_staging(args: dict[str, Any]) -> dict[str, Any]:
    with step_api(args) as api:
        for upload in args.get("uploads", []):
            print(f"Uploading {upload['local']}")
            Volume(api, args["access"]).upload(Path(upload["local"]), PurePosixPath(upload["remote"]))
        return follow_job(api, args["job"], args["uid"])


def follow_job(api: KubeApi, name: str, uid: str, on_line: Callable[[str], None] = print) -> Object:
    """Passes each line of the Job's log to `on_line`. Returns its summary, with `startedAt` and `finishedAt`."""
    triage, shown = Triage(api, name), 0
    remind_at = time.monotonic() + _REMINDER_SECONDS
    while True:
        pods = api.list("pods", labelSelector=f"batch.kubernetes.io/controller-uid={uid}")
        state: Object = next((c["state"] for pod in pods for c in pod["status"].get("containerStatuses", [])), {})
        ended = state.get("terminated")
        if ended or "running" in state:
            # The last piece is a line that is still being written.
            for line in api.log(pods[0]["metadata"]["name"]).split("\n")[shown:-1]:
                on_line(line)
                shown += 1
        summary = _summary(ended) if ended else {}
        if ended and ended["exitCode"] == 0:
            return {**summary, "startedAt": pods[0]["metadata"]["creationTimestamp"], "finishedAt": ended["finishedAt"]}
        if "error" in summary:
            raise RunError(f"The Job {name} failed. {summary['error']}")
        if "running" not in state:
            _fail_if_lost(api, name, uid, has_pod=bool(pods))
            triage.examine(pods)
            if not ended and time.monotonic() >= remind_at:
                status = triage.tolerated or f"is {state.get('waiting', {}).get('reason', 'Pending')}"
                print(f"The Job {name} has not started. Its pod {status.rstrip('.')}.")
                remind_at = time.monotonic() + _REMINDER_SECONDS
        pause(0.3)


def _summary(ended: Object) -> Object:
    try:
        summary = json.loads(ended.get("message", ""))
    except ValueError:
        return {}
    return summary if isinstance(summary, dict) else {}


def _fail_if_lost(api: KubeApi, name: str, uid: str, *, has_pod: bool) -> None:
    job = api.get("jobs", name)
    if job is None or job["metadata"]["uid"] != uid:
        raise RunError(f"The Job {name} was deleted by something else. `pulumi up --refresh` creates it again.")
    for condition in job.get("status", {}).get("conditions", []):
        if condition.get("reason") == "DeadlineExceeded":
            raise RunError(
                f"The Job {name} ran out of time. Raise its timeoutMinutes; the next `up` goes on from there."
            )
        if condition["type"] in {"Failed", "Complete"} and not has_pod:
            raise RunError(f"The pod of the Job {name} was removed. Delete the Job, then run `pulumi up --refresh`.")
