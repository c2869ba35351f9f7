"""Names what limited a point. Each rule is a pure function, and gives None unless its evidence is clear."""

import math
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean, median, pstdev
from typing import NamedTuple

from dynorig_perf.open_loop import late_sending
from dynorig_perf.records import RequestRecord
from dynorig_perf.result import Diagnosis, Point
from dynorig_perf.telemetry.observed import FEWEST_SAMPLES, Observed, mean_held
from dynorig_perf.telemetry.samples import WORKER_ROLES, ServerSettings, Signal, Source, Telemetry

_MOSTLY = 0.5
"""The share of the time for which a state must hold to be a cause."""
_BUSY_CPU = 0.9
_KEPT_IN_FLIGHT = 0.8
_SEEN_BY_SERVER = (0.7, 1.5)
_UNEVEN = 2
_CHANCE_DEVIATIONS = 3
_FULL_SLOTS = 0.8
_FULL_CACHE = 0.7
_NO_ROOM = 0.9
_PREEMPTED_SHARE = 0.1
_BUSY_PREFILL = 0.6
_USUAL_STEP_TOKENS = 8192
_SPARE = 0.5
_MORE_CLIENT = "Give the client more CPUs (`benchmark.cpus` on a cluster), or raise `benchmark.processes`."


class _WorkerLoad(NamedTuple):
    """The mean requests that a worker held and that waited in it, and how many it ended."""

    source: Source
    held: float
    waiting: float | None
    ended: float | None


def diagnose(
    point: Point, requests: Sequence[RequestRecord], telemetry: Telemetry, settings: ServerSettings
) -> Diagnosis | None:
    """Names the first cause that holds. A point that is not valid gets one only if its client was busy."""
    if not requests:
        return None
    seen = Observed(point, requests, telemetry, settings)
    if not point.valid or not seen.answers:
        return _busy_client(seen)
    if found := _first(seen, _busy_client, _slow_client, _throttled):
        return found
    share, (least, most) = seen.server_share, _SEEN_BY_SERVER
    if share is not None and not least <= share <= most:
        evidence = (
            f"The server's metrics do not describe this load: they show {share:.0%} as many requests in flight "
            "as the client had."
        )
        return Diagnosis(cause="unknown", evidence=evidence)
    rules = (_imbalance, _preemptions, _batch_limit, _kv_cache, _prefill, _kv_transfer, _spare_capacity)
    found = _first(seen, *rules) or _unknown(seen)
    if idle := ", ".join(source.name for source in seen.bystanders):
        return found.model_copy(update={"evidence": f"{found.evidence} Left out for having no request: {idle}."})
    return found


def _first(seen: Observed, *rules: Callable[[Observed], Diagnosis | None]) -> Diagnosis | None:
    return next(filter(None, (rule(seen) for rule in rules)), None)


def _busy_client(seen: Observed) -> Diagnosis | None:
    for client in seen.telemetry.with_role("client"):
        used, waited = client.mean(Signal.CPU_BUSIEST) or 0, client.mean(Signal.CPU_WAITING) or 0
        if len(client.samples) >= FEWEST_SAMPLES and max(used, waited) >= _BUSY_CPU:
            how = f"used {used:.0%} of a core" if used >= waited else f"waited for a core for {waited:.0%} of the time"
            evidence = f"The client was short of CPU: one of its processes {how}."
            return Diagnosis(cause="client", evidence=evidence, advice=_MORE_CLIENT)
    if late := late_sending(seen.requests):
        return Diagnosis(cause="client", evidence=f"The client fell behind: {late}.", advice=_MORE_CLIENT)
    return None


def _slow_client(seen: Observed) -> Diagnosis | None:
    """In a closed loop, a request should follow the last at once. A conversation's delays are gaps by design."""
    point, starts = seen.point, sorted(each.start_ns / 1e9 for each in seen.requests)
    if not point.concurrency or point.request_rate or point.conversations or point.hung:
        return None
    sending = [at for at in seen.moments if at < starts[-1]]
    if len(starts) < 2 * point.concurrency or not sending:
        return None
    in_flight = fmean(map(seen.in_flight.at, sending))
    if in_flight >= _KEPT_IN_FLIGHT * point.concurrency:
        return None
    evidence = f"The client was slow to send: it kept {in_flight:.1f} of {point.concurrency:,} requests in flight."
    return Diagnosis(cause="client", evidence=evidence, advice=_MORE_CLIENT)


def _throttled(seen: Observed) -> Diagnosis | None:
    gpus = [each for each in seen.telemetry.with_role("gpu") if len(each.samples) >= FEWEST_SAMPLES]
    slowed = [share for each in gpus if (share := each.mean(Signal.THROTTLED) or 0) >= _MOSTLY]
    if not slowed:
        return None
    return Diagnosis(
        cause="throttled",
        evidence=f"Heat or the hardware slowed {len(slowed)} of {len(gpus)} GPUs for {fmean(slowed):.0%} of the time.",
        advice="Check the node's cooling and power supply, or measure on another node.",
    )


def _imbalance(seen: Observed) -> Diagnosis | None:
    for role in WORKER_ROLES:
        if sum(group.role == role for group in seen.settings.groups) > 1:
            continue  # Different groups may differ by design.
        workers = [
            _WorkerLoad(each.source, held, each.mean(Signal.WAITING), each.increase(Signal.REQUESTS))
            for each in seen.telemetry.with_role(role)
            if (held := mean_held(each)) is not None
        ]
        for worker in workers if len(workers) > 1 else ():
            peers = [each for each in workers if each is not worker]
            if how := _is_slower(seen, worker, peers) or _is_crowded(seen, worker, peers):
                return Diagnosis(
                    cause="imbalance",
                    evidence=f"One worker lagged: {worker.source.name} {how}.",
                    advice=f"Check its log, GPUs and node. If they are sound, try another {seen.settings.router}.",
                )
    return None


def _is_slower(seen: Observed, worker: _WorkerLoad, peers: list[_WorkerLoad]) -> str | None:
    """By Little's law, the requests that a worker ends follow from those that it holds and the time that each takes."""
    held, ended = worker.held, worker.ended
    paces = [(each.ended or 0) / each.held for each in peers if each.held]
    if ended is None or not paces:
        return None
    expected = held * median(paces)
    lengths = [each.ended - each.sent for each in seen.answers]
    sizes = [each.output_tokens for each in seen.requests]
    spread = max(1, *(pstdev(each) / fmean(each) for each in (lengths, sizes) if fmean(each) > 0))
    if ended * _UNEVEN > expected or expected - ended <= _CHANCE_DEVIATIONS * spread * math.sqrt(expected):
        return None
    return f"held {held:.1f} requests and ended {ended:,.0f}, where the others' speed would have ended {expected:,.0f}"


def _is_crowded(seen: Observed, worker: _WorkerLoad, peers: list[_WorkerLoad]) -> str | None:
    held, waiting, others = worker.held, worker.waiting, median(each.held for each in peers)
    if waiting is None and seen.batch_limit and worker.source.role != "prefill":
        waiting = held - seen.batch_limit
    if (waiting or 0) < 1 or held < _UNEVEN * others + _CHANCE_DEVIATIONS * math.sqrt(others + 1):
        return None
    return f"held {held:.1f} requests, of which {waiting:.1f} waited, while the others held {others:.1f}"


def _preemptions(seen: Observed) -> Diagnosis | None:
    count = sum(each.increase(Signal.PREEMPTIONS) or 0 for each in seen.decoders)
    served = sum(seen.start < each.ended and each.sent < seen.end for each in seen.answers)
    if count < max(FEWEST_SAMPLES, _PREEMPTED_SHARE * served):
        return None
    return _cache_is_full(seen, f"running requests were preempted {count:,.0f} times while {served:,} were served")


def _batch_limit(seen: Observed) -> Diagnosis | None:
    if seen.batches:
        limit = seen.batch_limit or _ceiling(seen)
        share = _share(bool(limit and each.waiting and each.running >= limit) for each in seen.batches)
        how = f"{_workers(seen)} ran {limit} of {limit} with more waiting"
    elif seen.slots and seen.first_tokens_show and not seen.is_split:
        slots, streaming = seen.slots, seen.streaming
        share = _share(seen.in_flight.at(at) > slots and streaming.at(at) >= _FULL_SLOTS * slots for at in seen.moments)
        if max(map(streaming.at, seen.moments)) < 0.95 * slots:  # Something else holds them just below the limit.
            return None
        how = f"{seen.mean(streaming):,.0f} of {slots:,} slots streamed on average, and more requests waited"
    else:
        return None
    if share < _MOSTLY:
        return None
    cache = "" if seen.kv_usage is None else f", with the KV cache {_cache_use(seen)}"
    is_tight = (seen.kv_usage or 0) >= _FULL_CACHE
    return Diagnosis(
        cause="batchLimit",
        evidence=f"Requests waited for a batch slot: {how} for {share:.0%} of the time{cache}.",
        advice=f"Try raising {seen.names().batch}{f', together with {seen.names().kv_cache}' if is_tight else ''}.",
    )


def _ceiling(seen: Observed) -> int | None:
    """A batch limit that nothing states shows as a ceiling, once the cache and prefill are ruled out."""
    if seen.engine != "llamacpp":  # It defers a request only for lack of a slot.
        has_room = seen.kv_usage is not None and seen.kv_usage <= _SPARE and seen.prefill_load < _BUSY_PREFILL
        if not has_room or seen.settings.groups:
            return None
    return round(max(each.running for each in seen.batches))


def _kv_cache(seen: Observed) -> Diagnosis | None:
    used, is_prefill_busy = seen.kv_usage, seen.prefill_load >= _BUSY_PREFILL
    if used is None or (is_prefill_busy and not (seen.batches and used >= _NO_ROOM)):
        return None
    if seen.batches:
        share = _share(bool(each.waiting) and _has_no_room(each.kv_usage or 0, each.running) for each in seen.batches)
    else:
        streaming = seen.mean(seen.streaming)
        # An estimate far above 1 is of a model whose blocks the router miscounts, as with sliding windows.
        is_full = used <= 1.1 and _has_no_room(used, streaming / seen.workers())
        if not is_full or not seen.first_tokens_show or streaming >= _FULL_SLOTS * seen.slots:
            return None
        passing = max(seen.workers(), 0.1 * seen.mean(seen.in_flight))
        share = _share(seen.in_flight.at(at) - seen.streaming.at(at) > passing for at in seen.moments)
    if share < _MOSTLY:
        return None
    return _cache_is_full(seen, f"it was {_cache_use(seen)}, and requests waited for {share:.0%} of the time")


def _has_no_room(used: float, running: float) -> bool:
    """Whether one more request of the running ones' size would fill a worker's cache."""
    return used >= _FULL_CACHE and used + used / max(1, running) >= _NO_ROOM


def _cache_is_full(seen: Observed, how: str) -> Diagnosis:
    advice = f"Try raising {seen.names().kv_cache}. If the GPUs have no more memory, raise {seen.names().workers}."
    return Diagnosis(cause="kvCache", evidence=f"The KV cache was too small: {how}.", advice=advice)


def _prefill(seen: Observed) -> Diagnosis | None:
    """More prompt tokens waited than a step takes, although the batch and the cache had room for them."""
    workers, groups = seen.workers(prefill=True), seen.groups(prefill=True)
    if not workers or not seen.first_tokens_show or seen.prefill_load < _BUSY_PREFILL:
        return None
    # A closed loop's first burst shows how fast prompts can be read, even where the cache's use is not known.
    has_cache = bool(seen.point.concurrency) if seen.kv_usage is None else seen.kv_usage < _FULL_CACHE
    has_slots = seen.mean(seen.streaming) < _FULL_SLOTS * seen.slots if seen.slots else bool(seen.batches)
    if not has_cache or not has_slots:
        return None
    if seen.engine == "llamacpp" and any(each.waiting for each in seen.batches):
        return None
    step = (groups[0].max_tokens if groups else None) or _USUAL_STEP_TOKENS
    share = _share(seen.unread_tokens.at(at) >= step * workers for at in seen.moments)
    if share < _MOSTLY:
        return None
    names = seen.names(prefill=True)
    return Diagnosis(
        cause="prefill",
        evidence=f"Requests waited for their prompts to be read: {seen.mean(seen.unread_tokens):,.0f} tokens were "
        f"unread on average, and {_workers(seen, prefill=True)} read {seen.prefill_rate:,.0f} a second, "
        f"{seen.prefill_load:.0%} of the best rate seen.",
        advice=f"Try raising {names.workers}, or else {names.step_tokens}.",
    )


def _kv_transfer(seen: Observed) -> Diagnosis | None:
    workers = seen.telemetry.workers
    count = sum(each.increase(Signal.KV_TRANSFERS) or 0 for each in workers)
    if count < FEWEST_SAMPLES or not seen.is_split:
        return None
    seconds = sum(each.increase(Signal.KV_TRANSFER_SECONDS) or 0 for each in workers) / count
    ttft = fmean(each.first_token - each.sent for each in seen.answers)
    if seconds <= _MOSTLY * ttft:
        return None
    return Diagnosis(
        cause="kvTransfer",
        evidence=f"Moving a prompt's KV cache to a decode worker took {seconds * 1000:,.0f} ms, "
        f"against a mean TTFT of {ttft * 1000:,.0f} ms.",
        advice="Check in the workers' logs that the transfer uses NVLink or RDMA, and has not fallen back to TCP.",
    )


def _spare_capacity(seen: Observed) -> Diagnosis | None:
    in_flight, cache = seen.mean(seen.in_flight), seen.kv_usage
    if not seen.point.qualifies or not (seen.slots or (seen.batches and cache is not None)):
        return None
    if in_flight > _SPARE * (seen.slots or math.inf) or (cache or 0) > _SPARE:
        return None
    before_first_token = in_flight - seen.mean(seen.streaming)
    if before_first_token > max(_SPARE * seen.workers(prefill=True), 0.1 * in_flight):
        return None
    if _share(bool(each.waiting) for each in seen.batches) > 0.2:
        return None
    slots = f" for {seen.slots:,} batch slots" if seen.slots else ""
    return Diagnosis(
        cause="spareCapacity",
        evidence=f"The server had room: {in_flight:.1f} requests were in flight{slots}, with no lasting queue"
        + ("." if cache is None else f" and the KV cache {_cache_use(seen)}."),
        advice=f"Try raising {seen.settings.load}.",
    )


def _unknown(seen: Observed) -> Diagnosis:
    figures = [f"{seen.mean(seen.in_flight):.1f} requests in flight"]
    figures += [f"{seen.mean(seen.streaming):.1f} streaming"] if seen.first_tokens_show else []
    figures += [f"{seen.slots:,} batch slots"] if seen.slots else []
    figures += [f"the KV cache {_cache_use(seen)}"] if seen.kv_usage is not None and seen.kv_usage <= 1 else []
    is_blind = not seen.telemetry.workers and not seen.telemetry.with_role("frontend")
    opening = "The server gave no metrics during the load" if is_blind else "No single limit stands out"
    return Diagnosis(cause="unknown", evidence=f"{opening}. On average: {', '.join(figures)}.")


def _share(states: Iterable[bool]) -> float:
    found = list(states)
    return fmean(found) if found else 0


def _workers(seen: Observed, *, prefill: bool = False) -> str:
    count = seen.workers(prefill=prefill)
    return "the worker" if count == 1 else f"the {count} workers"


def _cache_use(seen: Observed) -> str:
    is_measured = any(each.kv_usage is not None for each in seen.batches)
    return f"{'' if is_measured else 'about '}{min(1, seen.kv_usage or 0):.0%} full"
