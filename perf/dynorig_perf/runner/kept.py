"""Finished points, indexed by what they measured, so that a later run does not measure them again."""

import hashlib
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

from dynorig_perf.atomic import write_atomically
from dynorig_perf.errors import InputError
from dynorig_perf.job.inputs import BenchmarkInput
from dynorig_perf.model import Record
from dynorig_perf.result import Point
from dynorig_perf.runner.aiperf_command import point_command
from dynorig_perf.runner.points import PlannedPoint
from dynorig_perf.store import load


class KeptPoint(Record):
    point: Point
    run: str
    """The folder of the last run that included it."""
    deployment_id: str
    simulated: bool


class KeptPoints:
    def __init__(self, job: BenchmarkInput, run_folder: Path, index: Path) -> None:
        """Earlier runs are folders beside `run_folder`."""
        self._job, self._run_folder, self._index = job, run_folder, index

    def keep(self, planned: PlannedPoint, point: Point, *, simulated: bool) -> None:
        """A reused point is saved again, so that it expires once this run has finished."""
        run, deployment_id = self._run_folder.name, self._job.deployment_id
        kept = KeptPoint(point=point, run=run, deployment_id=deployment_id, simulated=simulated)
        write_atomically(self._entry(planned), kept.model_dump_json())

    def find(self, planned: PlannedPoint) -> KeptPoint | None:
        """The point, if this deployment measured it or its run never finished."""
        with suppress(OSError, ValueError, InputError):
            kept = KeptPoint.model_validate_json(self._entry(planned).read_bytes())
            if kept.deployment_id == self._job.deployment_id or not load(self._run_folder.with_name(kept.run)).valid:
                return kept
        return None

    def link_files(self, kept: KeptPoint) -> None:
        """Links its files into this run. If some are gone, the verdict shows it."""
        folder = kept.point.folder or ""
        with suppress(OSError):
            source = self._run_folder.with_name(kept.run) / folder
            shutil.copytree(source, self._run_folder / folder, copy_function=_link)

    def _entry(self, planned: PlannedPoint) -> Path:
        return self._index / f"{point_key(self._job, planned)}.json"


def point_key(job: BenchmarkInput, planned: PlannedPoint) -> str:
    """A hash of everything that decides what a point measures."""
    command = point_command(job, planned.load)
    measured = [
        job.stack,
        job.endpoint.model_dump(),
        job.benchmark.model_dump(include={"image", "rerun", "warmup"}),
        command.arguments,  # They name the staged workload by its hash.
        command.env,
        planned.repeat,
    ]
    return hashlib.sha256(json.dumps(measured, sort_keys=True).encode()).hexdigest()


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
