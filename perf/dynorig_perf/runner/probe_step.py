"""Runs the probes once the model serves, so that a broken deployment costs seconds and not a run."""

import json
import time
from functools import partial
from http.client import HTTPException
from typing import TYPE_CHECKING
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from dynorig_perf.endpoint import Endpoint
from dynorig_perf.errors import RunError
from dynorig_perf.probes.client import TIMEOUT_SECONDS, Json, Reply
from dynorig_perf.probes.run import describe, run_probes

if TYPE_CHECKING:
    from dynorig_perf.runner.steps import RunContext

_REPLY_BYTES = 4 << 20
_ERROR_CHARACTERS = 600
"""For each of the request and the reply, because a Job's termination message holds 4,096 bytes."""


def probe_server(context: "RunContext") -> None:
    spec, endpoint, began = context.job.benchmark, context.job.endpoint, time.time()
    results = run_probes(
        spec.probes,
        partial(post, endpoint, min(TIMEOUT_SECONDS, spec.request_timeout_seconds)),
        endpoint.model,
        simulated=context.writer.result.simulated,
        context_length=endpoint.context_length,
        image_url=spec.probe_image_url,
        legacy_max_tokens=not endpoint.abilities.max_completion_tokens,
    )
    context.writer.update(probes=results)
    context.writer.add_phase("probes", None, began, time.time())
    failed = [result for result in results if result.status == "failed"]
    why = ", because mock workers produce random text" * context.writer.result.simulated
    context.log(f"Probes: {', '.join(f'{result.name} {result.status}' for result in results)}{why}")
    if failed and spec.on_probe_failure == "fail":
        first, *others = failed
        lines = [describe(first, _ERROR_CHARACTERS), *(describe(each).partition("\n")[0] for each in others)]
        raise RunError("\n".join([*lines, "Fix the deployment, or set benchmark.onProbeFailure to warn."]))
    for result in failed:
        context.log(f"Warning: {describe(result, _ERROR_CHARACTERS)}")


def post(endpoint: Endpoint, timeout_seconds: float, path: str, body: Json) -> Reply:
    """Uses no proxy, like AIPerf, and follows no redirect with the API key."""
    key = endpoint.api_key.get_secret_value() if endpoint.api_key else None
    request = Request(endpoint.url + path, json.dumps(body).encode(), {"Content-Type": "application/json"})
    if key:
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    try:
        try:
            response = build_opener(ProxyHandler({})).open(request, timeout=timeout_seconds)
        except HTTPError as error:
            response = error
        with response:
            text = response.read(_REPLY_BYTES).decode(errors="replace")
    except (OSError, HTTPException) as error:
        raise ConnectionError(str(error) or type(error).__name__) from None
    return Reply(response.status, response.headers.get_content_type(), text.replace(key, "[key]") if key else text)
