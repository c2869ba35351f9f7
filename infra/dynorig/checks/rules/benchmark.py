"""Checks the points to measure and the warm-up."""

from collections.abc import Iterator

from dynorig.checks.rules import load
from dynorig.config.plan import Plan
from dynorig_perf.errors import Problem


def problems(plan: Plan, requests: int | None) -> Iterator[Problem]:
    """`requests` is how many a point sends, if that is known."""
    benchmark, context = plan.benchmark, plan.deployment.max_request_tokens
    warmup = benchmark.warmup
    # The default lengths are shortened to fit.
    chosen = warmup.model_fields_set & {"input_tokens", "output_tokens"}
    if chosen and warmup.requests and (length := warmup.input_tokens + warmup.output_tokens) > context:
        yield Problem(
            "benchmark.warmup.inputTokens",
            f"{warmup.input_tokens:,} in + {warmup.output_tokens:,} out = {length:,} tokens, "
            f"but serving.contextLength is {context:,}.",
            "Shorten the warm-up, or raise the context.",
        )
    yield from load.problems(benchmark, requests)
