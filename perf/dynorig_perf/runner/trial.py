"""Finds out, before the points, whether a server starts its answers with tokens that it does not stream."""

from contextlib import suppress

from dynorig_perf.client import NoReplyError, ServerClient
from dynorig_perf.endpoint import Endpoint
from dynorig_perf.streams import HIDDEN_REASONING

_PUZZLE = "How many primes below 500 have digits that add up to a prime? Think it through."
"""Some models reason only about a hard question."""


def count_silent_tokens(client: ServerClient, endpoint: Endpoint) -> int:
    """The tokens before an answer's first text that the usage block does not explain, up to `HIDDEN_REASONING`.

    It raises the limit on the answer's length, from one token, until text arrives.
    """
    if not endpoint.abilities.usage:  # The client then counts only the text that it saw.
        return 0
    request = {
        "model": endpoint.model,
        "messages": [{"role": "user", "content": _PUZZLE}],
        "stream_options": {"include_usage": True},
    }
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
