"""How `dynorig check` shows the KV cache."""

from collections.abc import Iterator

from dynorig.checks.rules.model import KvFit


def as_json(fits: list[KvFit]) -> dict[str, object]:
    """The sizes at the top are those of the last group, which is the one that decodes."""
    workers = [
        {
            "role": fit.group.role,
            "bytesPerToken": fit.size.bytes_per_token,
            "bytesPerSequence": fit.size.bytes_per_sequence,
            "poolBytes": fit.pool_bytes,
            "typicalTokens": fit.typical_tokens,
            "typicalRequests": fit.requests(fit.typical_tokens),
            "longestTokens": fit.longest_tokens,
            "longestRequests": fit.requests(fit.longest_tokens),
        }
        for fit in sorted(fits, key=lambda fit: fit.group.role != "prefill")
    ]
    sizes = {key: workers[-1][key] if workers else None for key in ("bytesPerToken", "bytesPerSequence")}
    return sizes | {"workers": workers}


def as_lines(fits: list[KvFit]) -> Iterator[str]:
    if not fits:
        yield "unknown, because the model's layers or the cache's type are not known offline"
    shown = None
    for fit in fits:
        if fit.size != shown:
            shown, each = fit.size, fit.size.bytes_per_sequence
            yield f"{shown.bytes_per_token:,} bytes per token" + (
                f" + {each / 2**20:,.4g} MiB per request" if each else ""
            )
        if fit.pool_bytes is None or not fit.longest_tokens:
            continue
        longest, typical = fit.longest_tokens, fit.typical_tokens
        if typical and typical != longest:
            counts = (
                f"{fit.requests(typical):,} requests of {typical:,} tokens (typical), "
                f"or {fit.requests(longest):,} of {longest:,} (longest)"
            )
        else:
            counts = f"{fit.requests(longest):,} requests of {longest:,} tokens"
        worker = "worker" if fit.group.role == "aggregated" else f"{fit.group.role} worker"
        worker = f"data-parallel rank of a {worker}" if fit.group.model_copies > 1 else worker
        yield f"A {worker}'s {fit.pool_bytes / 2**30:,.1f} GiB hold at most {counts}"
