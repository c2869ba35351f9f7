"""The few settings that must differ on the sandbox. The user's own settings take precedence."""

from typing import Any

from dynorig.config.sandbox_workloads import ROWS

HUB = "http://hub.sandbox.svc.cluster.local"
RDMA_RESOURCES = ("rdma/ib", "rdma/shared_ib", "vpc.amazonaws.com/efa")
"""The node advertises these, so that a manifest for InfiniBand or EFA can be rehearsed."""
_MIRRORED = {"trace": f"{HUB}/workloads/trace.jsonl", "sharegpt": f"{HUB}/workloads/sharegpt.json"}
_FIXED_REQUESTS = 48
_OUTPUT_TOKENS = 32


def overlay(settings: dict[str, Any], *, keep_workload: bool = False) -> dict[str, Any]:
    """Returns the sandbox's config layer. `settings` are merged but not yet validated."""
    benchmark = settings.get("benchmark", {})
    layer: dict[str, Any] = {"processes": _at_most(benchmark.get("processes"), 2)}
    # With no GPUs the engine is real, and its workload is already sized for a small machine.
    real_engine = settings.get("serving", {}).get("gpusPerWorker") in (0, "0")
    if "probeImageUrl" in benchmark:
        layer["probeImageUrl"] = None  # Pods have no egress.
    if "accuracy" in benchmark:
        layer["accuracy"] = _accuracy(benchmark["accuracy"], real_engine)
    if not keep_workload and (workload := _workload(benchmark, real_engine)):
        layer["workload"] = workload
    sections: dict[str, Any] = {"download": {"endpoint": HUB}, "benchmark": layer}
    for section in ("serving", "download", "benchmark"):
        # No mock has the digest of a real image.
        if "@" in (image := settings.get(section, {}).get("image", "")):
            sections.setdefault(section, {})["image"] = image.partition("@")[0]
    return sections


def _workload(benchmark: dict[str, Any], real_engine: bool) -> dict[str, Any]:
    workload = benchmark.get("workload", {})
    kind = workload.get("kind")
    scaled: dict[str, Any] = {}
    if kind in _MIRRORED and "://" in workload.get("source", ""):
        scaled = {"source": _MIRRORED[kind]}
        if kind == "trace" and workload.get("schedule"):
            scaled["source"] += "?shape=timed"
        if "blockTokens" in workload:
            scaled["blockTokens"] = None
        if "requests" in workload:
            scaled["requests"] = _at_most(workload["requests"], ROWS)
    elif kind == "fixed" and not real_engine:
        scaled = {"requests": _at_most(workload.get("requests"), max(_FIXED_REQUESTS, _top_concurrency(benchmark)))}
    if scaled and kind != "trace":
        scaled["outputTokens"] = _at_most(workload.get("outputTokens"), _OUTPUT_TOKENS)
    return scaled


def _accuracy(accuracy: dict[str, Any], real_engine: bool) -> dict[str, Any]:
    scaled: dict[str, Any] = {}
    if "://" in accuracy.get("source", "://"):
        scaled = {"source": f"{HUB}/workloads/questions.jsonl", "sha256": None}
        scaled["requests"] = _at_most(accuracy.get("requests"), _FIXED_REQUESTS)
    if not real_engine:  # A mock worker never stops before its limit.
        scaled["outputTokens"] = _at_most(accuracy.get("outputTokens"), _OUTPUT_TOKENS)
    return scaled


def _top_concurrency(benchmark: dict[str, Any]) -> int:
    wanted = benchmark.get("search", {}).get("max") or benchmark.get("concurrency")
    return max(
        (_at_most(value, 1 << 16) for value in (wanted if isinstance(wanted, list) else [wanted or 1])), default=1
    )


def _at_most(value: object, limit: int) -> int:
    text = str(value)
    return min(int(text), limit) if text.isdecimal() and len(text) < 16 else limit
