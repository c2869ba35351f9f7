"""Hands local files to the staging Job, and waits for that Job."""

from pathlib import Path, PurePosixPath
from typing import Any

from dynorig_components.kube.failures import step_api
from dynorig_components.kube.jobs import follow_job
from dynorig_components.kube.volume import Volume


def await_staging(args: dict[str, Any]) -> dict[str, Any]:
    with step_api(args) as api:
        for upload in args.get("uploads", []):
            print(f"Uploading {upload['local']}")
            Volume(api, args["access"]).upload(Path(upload["local"]), PurePosixPath(upload["remote"]))
        return follow_job(api, args["job"], args["uid"])
