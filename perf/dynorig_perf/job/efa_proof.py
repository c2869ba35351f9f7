"""Proves that EFA carries the workers' traffic. NIXL and NCCL fall back to TCP without an error."""

import json
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from dynorig_perf.client import HttpTransport, Json, NoReplyError, ServerClient, concurrently
from dynorig_perf.endpoint import PodGroup
from dynorig_perf.errors import RunError
from dynorig_perf.job.pods import Pods, named_ports, pod_url
from dynorig_perf.job.readiness import group_of, is_follower
from dynorig_perf.job.runtime import TransientError, say
from dynorig_perf.specs import TRAFFIC_NAMES, Traffic

_PROOF: dict[Traffic, str] = {
    "kv": r"Backend LIBFABRIC was instantiated|(?:NIXL|with) backend: LIBFABRIC|\bsrd/rdmap",
    "nccl": r"Selected [Pp]rovider is efa",
}
_FALLBACK: dict[Traffic, str] = {
    "kv": r"Backend UCX was instantiated|(?:NIXL|with) backend: UCX|\(tcp/\w+",
    "nccl": r"No eligible providers|Selected [Pp]rovider is (?:tcp|sockets)|NET/Socket",
}
"""These count only where there is no proof: a process may start more than the one backend that it uses."""
_EFA_MEMORY = ":efa:mr:"
"""libfabric registered memory with EFA. NCCL does that too, so it does not outweigh a fallback."""
_NCCL_OVER_TCP = r"Using network Socket|via NET/Socket"
_ANY_SIGN = re.compile("|".join([_EFA_MEMORY, _NCCL_OVER_TCP, *_PROOF.values(), *_FALLBACK.values()]))
_COUNTER = re.compile(
    r"^(?:\w+:)?nixl_(bytes_transferred|num_failed_transfers)(?:_sum|_count|_total)?(?:\{.*\})?"
    r" (\d+(?:\.\d+)?(?:e[+-]?\d+)?)",
    re.MULTILINE,
)
_WATCH_SECONDS = 15
_PATIENCE_SECONDS = 20


@dataclass
class _Log:
    """What one container's log has shown so far."""

    signs: set[str] = field(default_factory=set)
    read_at: float | None = None
    error: str = ""

    def find(self, pattern: str) -> str | None:
        return next((sign for sign in sorted(self.signs) if re.search(pattern, sign)), None)


class EfaProof:
    def __init__(self, pods: Pods, groups: Sequence[PodGroup], traffic: Mapping[str, Sequence[Traffic]]) -> None:
        """`traffic` has, by group name, what must go over EFA."""
        self._pods, self._groups, self._traffic = pods, groups, traffic
        self._logs: dict[tuple[str, int], _Log] = defaultdict(_Log)
        self._watched_at = 0.0

    def watch(self, pods: Sequence[Json]) -> None:
        """Reads the logs while the workers load, because the kubelet serves only a log's newest file."""
        if time.time() > self._watched_at + _WATCH_SECONDS:
            self._read_logs([pod for pod in pods if pod["status"].get("phase") == "Running"])
            self._watched_at = time.time()

    def require(self, pods: Sequence[Json]) -> None:
        """Raises RunError unless every worker has its proof. Requests must have passed through the workers."""
        if not (workers := [pod for pod in pods if self._traffic_of(pod)]):
            return
        deadline = time.time() + _PATIENCE_SECONDS
        while not self._read_logs(workers) and time.time() < deadline:
            time.sleep(1)
        counters = concurrently(_nixl_counters, workers)
        # Only one end counts a transfer, and a counter does not say which way the bytes went.
        has_moved = any(each["bytes_transferred"] for each in counters)
        reasons = [reason for pod in workers for reason in self._doubts(pod, has_moved)]
        for pod, each in zip(workers, counters, strict=True):
            if failed := each["num_failed_transfers"]:
                reasons.append(f"NIXL counts {failed:g} failed transfers in {pod['metadata']['name']}.")
        if reasons:
            more = f" {len(reasons) - 1} more checks failed." * (len(reasons) > 1)
            raise RunError(
                f"There is no proof that EFA carries the workers' traffic, so nothing was measured. {reasons[0]}{more} "
                "See the workers' logs and docs/multinode.md, or set `serving.transport: tcp`."
            )
        say("EFA carries the workers' traffic.")

    def _doubts(self, pod: Json, has_moved: bool) -> Iterator[str]:
        log, name = self._log_of(pod), pod["metadata"]["name"]
        is_counted = has_moved and "LIBFABRIC" in json.dumps(pod["spec"]["containers"])
        for traffic in self._traffic_of(pod):
            proof, what = log.find(_PROOF[traffic]), TRAFFIC_NAMES[traffic]
            against = log.find(_NCCL_OVER_TCP) if traffic == "nccl" else None
            if against := against or (None if proof else log.find(_FALLBACK[traffic])):
                yield f"For {what}, the log of {name} has `{against.lstrip('(')}`."
            elif proof or is_follower(pod):  # With TensorRT-LLM, a follower's ranks write to their leader's log.
                continue
            elif not (traffic == "kv" and (is_counted or log.find(_EFA_MEMORY))):
                fault = f"cannot be read. {log.error}" if log.error else f"does not say what carries {what}."
                yield f"The log of {name} {fault}"

    def _traffic_of(self, pod: Json) -> Sequence[Traffic]:
        group = group_of(pod, self._groups)
        return self._traffic.get(group.name, ()) if group else ()

    def _log_of(self, pod: Json) -> _Log:
        restarts = sum(each.get("restartCount", 0) for each in pod["status"].get("containerStatuses") or [])
        return self._logs[pod["metadata"]["uid"], restarts]

    def _read_logs(self, pods: Sequence[Json]) -> bool:
        """Whether all could be read."""
        workers = [(pod["metadata"]["name"], self._log_of(pod)) for pod in pods if self._traffic_of(pod)]
        return all(concurrently(lambda worker: self._read_log(*worker), workers))

    def _read_log(self, name: str, log: _Log) -> bool:
        began = time.time()
        try:
            for line in self._pods.log(name, log.read_at and began - log.read_at + _WATCH_SECONDS):
                log.signs.update(_ANY_SIGN.findall(line))
        except TransientError as error:
            log.error = str(error)
            return False
        log.read_at, log.error = began, ""
        return True


def _nixl_counters(pod: Json) -> dict[str, float]:
    """vLLM serves them with its own metrics. NIXL has a port of its own, if its telemetry is on."""
    counters: dict[str, float] = defaultdict(float)
    ports = [named_ports(container).get(name) for container in pod["spec"]["containers"] for name in ("system", "nixl")]
    for port in filter(None, ports):
        with suppress(NoReplyError):
            page = ServerClient(HttpTransport(pod_url(pod, port)), get_seconds=2).get("/metrics").text
            for name, value in _COUNTER.findall(page):
                counters[name] += float(value)
    return counters
