"""Runs probes all at once, and describes their outcomes."""

import time
from collections.abc import Iterable

from dynorig_perf.client import ServerClient, concurrently
from dynorig_perf.probes.client import Client, ProbeError, shown_request
from dynorig_perf.probes.features import PROBES
from dynorig_perf.quality import ProbeResult
from dynorig_perf.text import printable

_MAX_TOKENS = 2048
_MOCK_TOKENS = 16
"""A mock worker never stops before its limit."""
_STORED_CHARACTERS = 2000


def run_probes(
    names: Iterable[str],
    server: ServerClient,
    model: str,
    *,
    simulated: bool,
    context_length: int | None = None,
    image_url: str | None = None,
    legacy_max_tokens: bool = False,
) -> list[ProbeResult]:
    max_tokens = _MOCK_TOKENS if simulated else min(_MAX_TOKENS, (context_length or 2 * _MAX_TOKENS) // 2)
    client = Client(server, model, max_tokens, image_url, legacy_max_tokens)

    def run(name: str) -> ProbeResult:
        began, result = time.monotonic(), ProbeResult(name=name, status="passed")
        try:
            PROBES[name](client)
        except ProbeError as error:
            reply = error.exchange.reply
            result = ProbeResult(
                name=name,
                status="failed",
                detail=str(error),
                request=shorten(shown_request(error.exchange), _STORED_CHARACTERS),
                reply=shorten(f"HTTP {reply.status} {reply.text}", _STORED_CHARACTERS) if reply else None,
            )
        if simulated:
            result = ProbeResult(name=name, status="not judged", detail="Mock workers produce random text.")
        return result.model_copy(update={"seconds": round(time.monotonic() - began, 3)})

    return concurrently(run, dict.fromkeys(names))


def describe(result: ProbeResult, characters: int = _STORED_CHARACTERS) -> str:
    """The outcome, and for a failure the request and the reply, each on one line that is safe for a terminal."""
    lines = [f"Probe {result.name}: {result.status}. {result.detail}"]
    if result.request:
        lines.append(f"  Request: {shorten(result.request, characters)}")
        lines.append(f"  Reply: {shorten(result.reply or 'none', characters)}")
    return "\n".join(printable(line).rstrip() for line in lines)


def shorten(text: str, characters: int) -> str:
    """Keeps both ends, because a stream's usage and a completion's finish_reason come last."""
    half = characters // 2
    return text if len(text) <= characters else f"{text[: half - 5]} ... {text[-half:]}"
