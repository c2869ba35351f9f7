"""Checks the points to measure and the warm-up."""

from collections.abc import Iterator

from dynorig.config.plan import Plan
from dynorig_perf.errors import Problem


def problems(plan: Plan, requests: int | None) -> Iterator[Problem]:
    """`requests` is how many a point sends, if that is known."""
    benchmark, context = plan.benchmark, plan.serving.context_length
    warmup, search = benchmark.warmup, benchmark.search
    if warmup.requests and (length := warmup.input_tokens + warmup.output_tokens) > context:
        yield Problem(
            "benchmark.warmup.inputTokens",
            f"{warmup.input_tokens:,} in + {warmup.output_tokens:,} out = {length:,} tokens, "
            f"but serving.contextLength is {context:,}.",
            "Shorten the warm-up, or raise the context.",
        )
    if search and not (benchmark.slo and benchmark.slo.model_dump(exclude_none=True)):
        remedy = "Set benchmark.slo, such as {userTokensPerSecondP50: 50}, or list benchmark.concurrency instead."
        yield Problem("benchmark.search", "has no SLO to guide it.", remedy)
    if search and search.min > search.max:
        yield Problem("benchmark.search.min", f"is {search.min}, above the max of {search.max}.", "Swap the two.")
    if not search and len(set(benchmark.concurrency)) < len(benchmark.concurrency):
        message = f"{benchmark.concurrency} lists a number twice."
        yield Problem("benchmark.concurrency", message, "List each once, and set benchmark.repeats.")
    top = search.max if search else max(benchmark.concurrency)
    if requests and top > requests:
        yield Problem(
            "benchmark.search.max" if search else "benchmark.concurrency",
            f"is {top:,}, but a point has only {requests:,} requests, so that many are never in flight.",
            "Lower it, or use a larger workload.",
            warning=True,
        )
