"""Runs the probes once the model serves, so that a broken deployment costs seconds and not a run."""

import time

from dynorig_perf.client import POST_SECONDS, ServerClient
from dynorig_perf.errors import RunError
from dynorig_perf.job.inputs import BenchmarkInput
from dynorig_perf.probes.run import describe, run_probes
from dynorig_perf.runner.result_writer import ResultWriter

_ERROR_CHARACTERS = 600
"""For each of the request and the reply, because a Job's termination message holds 4,096 bytes."""


def probe_server(job: BenchmarkInput, writer: ResultWriter) -> None:
    spec, endpoint, began = job.benchmark, job.endpoint, time.time()
    results = run_probes(
        spec.probes,
        ServerClient.of(endpoint, post_seconds=min(POST_SECONDS, spec.request_timeout_seconds)),
        endpoint.model,
        simulated=writer.result.simulated,
        context_length=endpoint.context_length,
        image_url=spec.probe_image_url,
        legacy_max_tokens=not endpoint.abilities.max_completion_tokens,
    )
    writer.update(probes=results)
    writer.add_phase("probes", None, began, time.time())
    failed = [result for result in results if result.status == "failed"]
    why = ", because mock workers produce random text" * writer.result.simulated
    writer.log(f"Probes: {', '.join(f'{result.name} {result.status}' for result in results)}{why}")
    if failed and spec.on_probe_failure == "fail":
        first, *others = failed
        lines = [describe(first, _ERROR_CHARACTERS), *(describe(each).partition("\n")[0] for each in others)]
        raise RunError("\n".join([*lines, "Fix the deployment, or set benchmark.onProbeFailure to warn."]))
    for result in failed:
        writer.log(f"Warning: {describe(result, _ERROR_CHARACTERS)}")
