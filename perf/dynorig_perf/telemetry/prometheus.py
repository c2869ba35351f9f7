"""Turns a server's `/metrics` page into values under common names, by a table of each engine's own."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from statistics import fmean
from typing import NamedTuple

from dynorig_perf.endpoint import Role
from dynorig_perf.telemetry.samples import Signal, Source
from dynorig_perf.text import printable


class Reading(NamedTuple):
    """How a server's samples of one name add to a signal."""

    signal: Signal
    metric: str
    scale: float = 1
    labels: Mapping[str, str] = {}
    """A sample that has another value for one of these labels is left out."""


_AVERAGED = frozenset({Signal.KV_USAGE, Signal.ACCEPTANCE_LENGTH, Signal.BATCH_LIMIT, Signal.KV_BLOCKS})
"""Over a server's label sets, such as its data-parallel ranks. Other signals are summed."""

_FIRST_RANK = {"tp_rank": "0", "pp_rank": "0"}
_GENERATE = {"dynamo_endpoint": "generate"}

ENGINES: dict[str, list[Reading]] = {
    "vllm": [
        Reading(Signal.WAITING, "vllm:num_requests_waiting"),
        Reading(Signal.RUNNING, "vllm:num_requests_running"),
        Reading(Signal.KV_USAGE, "vllm:kv_cache_usage_perc"),
        Reading(Signal.PREEMPTIONS, "vllm:num_preemptions_total"),
        Reading(Signal.PREFIX_HITS, "vllm:prefix_cache_hits_total"),
        Reading(Signal.PREFIX_QUERIES, "vllm:prefix_cache_queries_total"),
        Reading(Signal.DRAFTS, "vllm:spec_decode_num_drafts_total"),
        Reading(Signal.ACCEPTED_TOKENS, "vllm:spec_decode_num_accepted_tokens_total"),
        Reading(Signal.KV_TRANSFERS, "vllm:nixl_xfer_time_seconds_count"),
        Reading(Signal.KV_TRANSFER_SECONDS, "vllm:nixl_xfer_time_seconds_sum"),
    ],
    "sglang": [
        Reading(Signal.WAITING, "sglang:num_queue_reqs", labels=_FIRST_RANK),
        Reading(Signal.RUNNING, "sglang:num_running_reqs", labels=_FIRST_RANK),
        Reading(Signal.KV_USAGE, "sglang:token_usage", labels=_FIRST_RANK),
        Reading(Signal.PREEMPTIONS, "sglang:num_retracted_requests_total", labels=_FIRST_RANK),
        Reading(Signal.PREFIX_HITS, "sglang:cached_tokens_total"),
        Reading(Signal.PREFIX_QUERIES, "sglang:prompt_tokens_total"),
        Reading(Signal.ACCEPTANCE_LENGTH, "sglang:spec_accept_length", labels=_FIRST_RANK),
        Reading(Signal.KV_TRANSFERS, "sglang:kv_transfer_latency_ms_count", labels=_FIRST_RANK),
        Reading(Signal.KV_TRANSFER_SECONDS, "sglang:kv_transfer_latency_ms_sum", 0.001, _FIRST_RANK),
    ],
    "trtllm": [
        Reading(Signal.WAITING, "trtllm_num_requests_waiting"),
        Reading(Signal.RUNNING, "trtllm_num_requests_running"),
        Reading(Signal.KV_USAGE, "trtllm_kv_cache_utilization"),
        Reading(Signal.PAUSED, "trtllm_num_paused_requests"),
        Reading(Signal.PREFIX_HITS, "trtllm_kv_cache_reused_blocks_total"),
        Reading(Signal.PREFIX_QUERIES, "trtllm_kv_cache_reused_blocks_total"),
        Reading(Signal.PREFIX_QUERIES, "trtllm_kv_cache_missed_blocks_total"),
        Reading(Signal.ACCEPTANCE_LENGTH, "trtllm_spec_decode_acceptance_length"),
        Reading(Signal.KV_TRANSFERS, "trtllm_kv_transfer_latency_seconds_count"),
        Reading(Signal.KV_TRANSFER_SECONDS, "trtllm_kv_transfer_latency_seconds_sum"),
    ],
    "llamacpp": [
        Reading(Signal.WAITING, "llamacpp:requests_deferred"),
        Reading(Signal.RUNNING, "llamacpp:requests_processing"),
    ],
}
_DYNAMO_WORKER = [
    Reading(Signal.IN_FLIGHT, "dynamo_component_inflight_requests", labels=_GENERATE),
    Reading(Signal.REQUESTS, "dynamo_component_request_duration_seconds_count", labels=_GENERATE),
    Reading(Signal.REQUEST_SECONDS, "dynamo_component_request_duration_seconds_sum", labels=_GENERATE),
]
_DYNAMO_FRONTEND = [
    Reading(Signal.IN_FLIGHT, "dynamo_frontend_active_requests"),
    Reading(Signal.BEFORE_FIRST_TOKEN, "dynamo_frontend_stage_requests"),
    Reading(Signal.OUTPUT_TOKENS, "dynamo_frontend_output_tokens_total"),
    Reading(Signal.BATCH_LIMIT, "dynamo_frontend_model_max_num_seqs"),
    Reading(Signal.KV_BLOCKS, "dynamo_frontend_model_total_kv_blocks"),
]
_DYNAMO_ROUTER = [
    Reading(Signal.DECODE_BLOCKS, "dynamo_frontend_worker_active_decode_blocks"),
    Reading(Signal.PREFILL_TOKENS, "dynamo_frontend_worker_active_prefill_tokens"),
]
"""The frontend has these for each `worker_id`."""


_TABLES = (*ENGINES.values(), _DYNAMO_WORKER, _DYNAMO_FRONTEND, _DYNAMO_ROUTER)
_WANTED = re.compile("(?:{})[{{ ]".format("|".join(re.escape(each.metric) for table in _TABLES for each in table)))
_LARGEST = 1e18


class _Line(NamedTuple):
    metric: str
    labels: Mapping[str, str]
    value: float


def read_page(
    page: Iterable[str], name: str, role: Role | None = None, model: str | None = None
) -> dict[Source, dict[str, float]]:
    """The values of each source on a page. Empty if it has no known metric.

    Without `role`, the metrics show it. `model` leaves out the other models of a frontend.
    """
    lines = _parse(page)
    own = [line for line in lines if not model or line.labels.get("model", model).lower() == model.lower()]
    if frontend := _values(own, _DYNAMO_FRONTEND):
        found = {Source(name, "frontend"): frontend}
        for worker in {line.labels["worker_id"] for line in own if "worker_id" in line.labels}:
            if load := _values([line for line in own if line.labels.get("worker_id") == worker], _DYNAMO_ROUTER):
                found[Source(printable(worker)[:40], "router")] = load
        return found
    engine = next((engine for engine, table in ENGINES.items() if _values(lines, table)), None)
    values = _values(lines, [*ENGINES.get(engine or "", []), *_DYNAMO_WORKER])
    is_prefill = any(line.labels.get("dynamo_component") == "prefill" for line in lines)
    return {Source(name, role or ("prefill" if is_prefill else "aggregated"), engine): values} if values else {}


def _parse(page: Iterable[str]) -> list[_Line]:
    # Imported here, so that a `benchmark.image` without it loses only the telemetry.
    from prometheus_client.parser import text_string_to_metric_families

    lines = []
    for text in filter(_WANTED.match, page):  # Most of a page is histograms, and the parser is slow.
        with suppress(ValueError, IndexError):
            samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
            lines += [_Line(each.name, each.labels, each.value) for each in samples if abs(each.value) < _LARGEST]
    return lines


def _values(lines: list[_Line], table: list[Reading]) -> dict[str, float]:
    parts: dict[str, list[float]] = defaultdict(list)
    for signal, metric, scale, labels in table:
        for line in lines:
            if line.metric == metric and all(line.labels.get(key, value) == value for key, value in labels.items()):
                parts[signal].append(line.value * scale)
    return {signal: (fmean if signal in _AVERAGED else math.fsum)(values) for signal, values in parts.items()}
