"""The benchmark Job: the point runner, with the deployment's pods to watch and the volume to keep points on."""

import os
from pathlib import Path

from dynorig_perf.job.inputs import BenchmarkInput, from_annotations, parse_downward_file
from dynorig_perf.job.pods import Pods
from dynorig_perf.job.runtime import POINTS, RUNS, on_volume, run_job, say
from dynorig_perf.job.watched_server import WatchedServer
from dynorig_perf.runner.benchmark import BenchmarkRunner
from dynorig_perf.runner.kept import KeptPoints


def benchmark(annotations_file: str) -> dict[str, object]:
    annotations = parse_downward_file(Path(annotations_file).read_text(encoding="utf-8"))
    job = BenchmarkInput.model_validate(from_annotations(annotations))
    assert job.endpoint.pods
    folder, index = on_volume(RUNS) / os.environ["JOB_UID"], on_volume(POINTS)
    pods = Pods(job.endpoint.pods.selector)
    server = WatchedServer(
        job.endpoint, pods, index, job.start_timeout_minutes, job.capacity_wait_seconds, job.efa_traffic
    )
    result = BenchmarkRunner(job, server, folder, log=say, kept=KeptPoints(job, folder, index)).run()
    return {"runId": result.run_id, "points": len(result.points)}


if __name__ == "__main__":
    run_job(benchmark)
