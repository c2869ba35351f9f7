"""What one benchmark Job leaves on the volume for the next: finished points, and which workers have been used."""

import hashlib
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

from dynorig_perf.atomic import write_atomically
from dynorig_perf.errors import InputError
from dynorig_perf.job.aiperf_command import point_command
from dynorig_perf.job.inputs import BenchmarkInput
from dynorig_perf.job.layout import POINTS
from dynorig_perf.job.readiness import Json
from dynorig_perf.job.runtime import on_volume
from dynorig_perf.model import Record
from dynorig_perf.result import Point
from dynorig_perf.store import load


class KeptPoint(Record):
    point: Point
    run: str
    """The folder of the last run that held it."""
    deployment_id: str
    simulated: bool


class KeptPoints:
    def __init__(self, order: BenchmarkInput, run_folder: Path) -> None:
        self._order = order
        self._run_folder = run_folder

    def keep(self, point: Point, *, simulated: bool) -> None:
        """A reused point is kept anew, so that it expires once this run has finished."""
        kept = KeptPoint(
            point=point, run=self._run_folder.name, deployment_id=self._order.deployment_id, simulated=simulated
        )
        write_atomically(self._index(point.concurrency or 0, point.repeat), kept.model_dump_json())

    def find(self, concurrency: int, repeat: int) -> KeptPoint | None:
        """The point, if this deployment measured it or its run never finished."""
        with suppress(OSError, ValueError, InputError):
            kept = KeptPoint.model_validate_json(self._index(concurrency, repeat).read_bytes())
            if kept.deployment_id == self._order.deployment_id or not load(self._run_folder.with_name(kept.run)).valid:
                return kept
        return None

    def bring(self, kept: KeptPoint) -> None:
        """Links its files into this run. If some are gone, the verdict shows it."""
        folder = kept.point.folder or ""
        with suppress(OSError):
            source = self._run_folder.with_name(kept.run) / folder
            shutil.copytree(source, self._run_folder / folder, copy_function=_link)

    def _index(self, concurrency: int, repeat: int) -> Path:
        order = self._order
        command = point_command(order, concurrency)
        measured = [
            order.stack,
            order.endpoint.model_dump(),
            order.benchmark.model_dump(include={"image", "rerun", "warmup"}),
            command.arguments,  # They name the clean workload by its hash.
            command.env,
            repeat,
        ]
        return on_volume(POINTS) / f"{hashlib.sha256(json.dumps(measured, sort_keys=True).encode()).hexdigest()}.json"


def mark_workers(workers: list[Json], use: str) -> None:
    for pod in workers:
        _mark(pod, use).touch()


def any_marked(workers: list[Json], use: str) -> bool:
    return any(_mark(pod, use).exists() for pod in workers)


def _mark(pod: Json, use: str) -> Path:
    return on_volume(POINTS) / f"worker-{pod['metadata']['uid']}.{use}"


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
