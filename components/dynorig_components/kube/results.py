"""Brings a benchmark's files out of the cluster, and completes its result with what only the program knows."""

import contextlib
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from dynorig_components.kube.api import KubeApi
from dynorig_components.kube.failures import step_api
from dynorig_components.kube.jobs import follow_job
from dynorig_components.kube.pod_logs import follow_in_step, no_result_name
from dynorig_components.kube.volume import CopyError, Volume
from dynorig_components.kube.waits import INTERRUPTED, say
from dynorig_perf import events, store
from dynorig_perf.costs import finalize
from dynorig_perf.errors import InputError, RunError
from dynorig_perf.events import EventKind
from dynorig_perf.job.inputs import Context
from dynorig_perf.job.runtime import RUNS
from dynorig_perf.model import Record
from dynorig_perf.result import Provenance, Result

_INDEX = "result.json"
_NOT_IN_METRICS: Any = {"provenance": {"config"}, "timeline": {"phases"}, "published": True}
_Fetch = Callable[[KubeApi], Result | None]


class ResultLocation(Record):
    """Where a run's files are, and where they go."""

    job: str
    uid: str
    access: str
    folder: Path
    run_folders: bool
    context: Context
    gpus_since: datetime | None = None

    def folder_of(self, result: Result) -> Path:
        return self.folder / result.run_id if self.run_folders else self.folder

    def save(self, result: Result) -> None:
        try:
            store.save(result, self.folder_of(result))
        except OSError as error:
            raise CopyError(f"Copying to {self.folder_of(result)} failed: {error}.") from None


def await_benchmark(args: dict[str, Any]) -> dict[str, Any]:
    """Follows the Job, and saves its files and the serving pods' logs. Returns the stack's `metrics`."""
    location = ResultLocation.model_validate_json(args["collection"])
    logs, latest = follow_in_step(args), None

    def fetch(api: KubeApi) -> Result | None:
        nonlocal latest
        latest = collect(api, location) or latest
        return latest

    try:
        if not args.get("endpoint"):
            raise RunError  # The model did not serve, and the server's wait reports the cause.
        return _follow_benchmark(args, location, fetch)
    finally:
        if logs:
            folder = location.folder_of(latest) if latest else location.folder / no_result_name()
            logs.save(folder, announce=not (latest and latest.valid))
            logs.wait()


def collect(api: KubeApi, location: ResultLocation) -> Result | None:
    """Copies what is new, then writes the result. None if the Job has not begun."""
    volume, remote = Volume(api, location.access), RUNS / location.uid
    index = volume.read(remote / _INDEX)
    if not index:
        return None
    measured = Result.model_validate_json(index)
    folder = location.folder_of(measured)
    with contextlib.suppress(InputError):  # A missing or damaged file is fetched again.
        if (saved := store.load(folder / _INDEX)).run_id != measured.run_id:
            _move_aside(folder)  # Another command has used the folder since this run began.
        elif saved.timeline.gpus_released:
            return saved
    volume.download(remote, folder, exclude={_INDEX, "inputs.json"})
    known = location.context.provenance.model_dump(exclude_defaults=True)
    own = measured.provenance.model_dump(exclude_defaults=True)
    tools = location.context.provenance.tools | measured.provenance.tools
    phases = sorted([*location.context.phases, *measured.timeline.phases], key=lambda phase: phase.started_at)
    completed = measured.model_copy(
        update={
            # The sandbox has no GPUs, so workers that ask for one are mocks, whatever the Job could tell.
            "simulated": measured.simulated or (known.get("nodeType") == "sandbox" and bool(measured.provenance.gpus)),
            "published": location.context.published,
            "provenance": Provenance.model_validate(known | own | {"tools": tools}),
            "timeline": measured.timeline.model_copy(update={"phases": phases}),
        }
    )
    result = finalize(completed, since=location.gpus_since, until=datetime.now(UTC), released=False)
    location.save(result)
    return result


def _follow_benchmark(args: dict[str, Any], location: ResultLocation, fetch: _Fetch) -> dict[str, Any]:
    with step_api(args) as api:

        def on_line(line: str) -> None:
            kind = event.kind if (event := events.parse(line)) else None
            if kind is not EventKind.WAITING:  # The server's own wait has already shown these.
                say(line)
            if kind is EventKind.POINT_FINISHED:
                with contextlib.suppress(RunError):  # The last copy takes whatever this one misses.
                    fetch(api)

        try:
            follow_job(api, location.job, location.uid, on_line)
        except RunError as failure:
            raise RunError(f"{failure}{_keep_records(api, location, fetch)}") from None
        result = fetch(api)
        if result is None or not result.valid:
            raise RunError(f"The Job {location.job} ended without a valid result. Set benchmark.rerun to run it again.")
        say(f"Saved {location.folder_of(result) / _INDEX}")
        return result.model_dump(mode="json", exclude=_NOT_IN_METRICS)


def _move_aside(folder: Path) -> None:
    try:
        store.move_aside(folder)
    except OSError as error:
        raise CopyError(f"The earlier files in {folder} cannot be moved aside: {error.strerror}.") from None


def _keep_records(api: KubeApi, location: ResultLocation, fetch: _Fetch) -> str:
    api.patience_seconds = 0 if INTERRUPTED.is_set() else 5
    try:
        result = fetch(api)
    except RunError:
        return "\nIts records are still on the volume; `dynorig down` saves them."
    return f"\nThe records are in {location.folder_of(result)}." if result else ""
