"""What the point runner needs from whoever runs the server, and what it tries on the server before the points."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from dynorig_perf.client import POST_SECONDS, Json, NoReplyError, ServerClient
from dynorig_perf.endpoint import Endpoint
from dynorig_perf.errors import RunError
from dynorig_perf.job.inputs import BenchmarkInput
from dynorig_perf.probes.features import describe, run_probes
from dynorig_perf.runner.result_writer import ResultWriter
from dynorig_perf.streams import HIDDEN_REASONING
from dynorig_perf.telemetry.poller import Sampler
from dynorig_perf.workloads.sharegpt import first_chat

_ERROR_CHARACTERS = 600
"""For each of the request and the reply, because a Job's termination message holds 4,096 bytes."""
_PUZZLE = "How many primes below 500 have digits that add up to a prime? Think it through."
"""Some models reason only about a hard question."""


@dataclass(frozen=True)
class ServerStart:
    """The server at the moment when it was found to be serving."""

    since: float | None = None
    """When this run began to wait for it or pay for it. None for a server that this run did not start."""
    simulated: bool = False
    images: dict[str, str] = field(default_factory=dict)
    samplers: Sequence[Sampler] = ()
    """Of its metrics and its GPUs."""
    require_fabric: Callable[[], None] | None = None
    """Called before the first point. Raises RunError unless the workers' traffic takes the fabric that it should."""


class Server(Protocol):
    restart_lag_seconds: float
    """How long a restart can take to become visible to `verify`."""

    def wait_until_serving(self, tick: Callable[[], None]) -> ServerStart:
        """Calls `tick` while it waits. Raises RunError if the server does not start in time."""

    def verify(self) -> bool:
        """True if the server has not restarted, and False if that cannot be checked now. Raises RunError if it has."""

    def is_alive(self) -> bool:
        """True if every process of the server answers now, so that `verify` need not wait for a late report."""


def probe_server(job: BenchmarkInput, writer: ResultWriter) -> None:
    spec, endpoint, began = job.benchmark, job.endpoint, time.time()
    results = run_probes(
        spec.probes,
        ServerClient.of(endpoint, post_seconds=min(POST_SECONDS, spec.request_timeout_seconds)),
        endpoint.model,
        simulated=writer.result.simulated,
        context_length=endpoint.context_length,
        image_url=spec.probe_image_url,
        abilities=endpoint.abilities,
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


def count_silent_tokens(client: ServerClient, endpoint: Endpoint, chats: Path | None = None) -> int:
    """The most tokens before an answer's first text that the usage block does not explain, up to `HIDDEN_REASONING`.

    It tries a hard question, and the first of the staged `chats`, whose system prompt may turn reasoning on.
    """
    if not endpoint.abilities.usage:  # The client then counts only the text that it saw.
        return 0
    trials = [[{"role": "user", "content": _PUZZLE}], *([first_chat(chats)] if chats else [])]
    return max(_silent_tokens(client, endpoint, messages) for messages in trials)


def _silent_tokens(client: ServerClient, endpoint: Endpoint, messages: list[Json]) -> int:
    """Raises the limit on the answer's length, from one token, until text arrives."""
    request = {"model": endpoint.model, "messages": messages, "stream_options": {"include_usage": True}}
    silent = 0
    with suppress(NoReplyError):  # The points will show what is wrong.
        for limit in range(1, HIDDEN_REASONING + 1):
            answer = client.stream_chat(request | {endpoint.abilities.limit_field: limit}, max_chunks=limit + 1)
            if answer.chunks:
                break
            if answer.reasoning_tokens and limit == HIDDEN_REASONING:  # Each answer will say how many it hid.
                return 0
            if answer.tokens:
                silent = limit
    return silent
