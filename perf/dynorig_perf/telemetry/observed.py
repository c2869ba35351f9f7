"""The figures that a diagnosis rests on, from a point's records and telemetry while its load was on."""

from bisect import bisect
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from statistics import fmean
from typing import NamedTuple

from dynorig_perf.records import RequestOutcome, RequestRecord
from dynorig_perf.result import Point
from dynorig_perf.telemetry.samples import (
    GroupSettings,
    Series,
    ServerSettings,
    SettingNames,
    Signal,
    Source,
    Telemetry,
)

FEWEST_SAMPLES = 3
_MOMENTS = 200
_RAMP_SHARE = 0.1
_UNTIMED_SHARE = 0.2


class Spans:
    """Adds up the weights of the spans of time that hold a moment."""

    def __init__(self, spans: Iterable[tuple[float, float, float]]) -> None:
        """Each is a start, an end and a weight."""
        steps = sorted(step for start, end, weight in spans for step in ((start, weight), (max(start, end), -weight)))
        self._times = [at for at, _ in steps]
        self._totals = [0, *accumulate(change for _, change in steps)]

    def at(self, moment: float) -> float:
        return self._totals[bisect(self._times, moment)]


class TimedRequest(NamedTuple):
    """A complete request, in Unix seconds."""

    sent: float
    first_token: float
    ended: float
    prompt_tokens: float
    new_tokens: float
    """The part of its prompt that was not cached."""
    tokens: float
    """What it holds in the KV cache when it is half answered."""

    @classmethod
    def of(cls, request: RequestRecord) -> "TimedRequest":
        sent, ended = request.start_ns / 1e9, request.end_ns / 1e9
        first_token = ended if request.ttft_ms is None else min(ended, sent + request.ttft_ms / 1000)
        prompt, cached = request.input_tokens, request.cached_tokens or 0
        return cls(sent, first_token, ended, prompt, prompt - cached, prompt + request.output_tokens / 2)


class Batch(NamedTuple):
    """One sample of one engine."""

    running: float
    waiting: float
    kv_usage: float | None


class Observed:
    """What the client and the server saw of one point. `requests` must not be empty."""

    def __init__(self, point: Point, requests: Sequence[RequestRecord], telemetry: Telemetry, settings: ServerSettings):
        self.point, self.requests, self.settings = point, requests, settings
        self.start, self.end = _loaded_time(requests)
        loaded = telemetry.within(self.start, self.end)
        self.bystanders = [] if settings.groups else _idle_workers(loaded)
        """The idle servers among those that the user named. They may have nothing to do with the measured URL."""
        self.telemetry = Telemetry([each for each in loaded.series if each.source not in self.bystanders])
        self.engine, self.decoders = self.telemetry.engine, self.telemetry.decoders
        self.moments = [self.start + (self.end - self.start) * (step + 0.5) / _MOMENTS for step in range(_MOMENTS)]
        self.answers = [TimedRequest.of(each) for each in requests if each.outcome is RequestOutcome.COMPLETE]
        self.in_flight = Spans((each.start_ns / 1e9, each.end_ns / 1e9, 1) for each in requests)
        self.streaming = Spans((each.first_token, each.ended, 1) for each in self.answers)
        self.unread_tokens = Spans((each.sent, each.first_token, each.new_tokens) for each in self.answers)
        roles = {group.role for group in settings.groups} | {each.source.role for each in self.telemetry.workers}
        self.is_split = bool(roles & {"prefill", "decode"})
        """Whether prefill and decode have their own workers."""

    def mean(self, spans: Spans) -> float:
        return fmean(map(spans.at, self.moments))

    @property
    def first_tokens_show(self) -> bool:
        """Whether a request's first token shows when it joined a batch. Hidden reasoning delays it, for one."""
        return self.point.untimed_answers <= _UNTIMED_SHARE * len(self.answers)

    def groups(self, *, prefill: bool = False) -> list[GroupSettings]:
        """Those that generate tokens or, with `prefill`, those that read prompts."""
        return [each for each in self.settings.groups if (each.role == "prefill") == (prefill and self.is_split)]

    def names(self, *, prefill: bool = False) -> SettingNames:
        groups = self.groups(prefill=prefill)
        return groups[0].names if groups else self.settings.flags.get(self.engine or "", SettingNames())

    def workers(self, *, prefill: bool = False) -> int:
        """0 if their number is not known."""
        if groups := self.groups(prefill=prefill):
            return sum(group.replicas for group in groups)
        if self.is_split:
            return len(self.telemetry.with_role("prefill") if prefill else self.decoders)
        return max(len(self.decoders), len(self.telemetry.with_role("router")))

    @cached_property
    def batches(self) -> list[Batch]:
        """Empty without engine metrics."""
        found = [
            Batch(values[Signal.RUNNING], values[Signal.WAITING], values.get(Signal.KV_USAGE))
            for worker in self.decoders
            for _, values in worker.samples
            if Signal.RUNNING in values and Signal.WAITING in values
        ]
        return found if len(found) >= FEWEST_SAMPLES else []

    @cached_property
    def batch_limit(self) -> int | None:
        """One worker's. None if it is not known, or if more requests than that were seen to run."""
        groups = self.groups()
        if len(groups) > 1 or not all(group.has_one_batch for group in groups):
            return None
        told = None if self.is_split else self._frontend_limit(Signal.BATCH_LIMIT)
        limit = told or (groups[0].max_requests if groups else None)
        if not limit or limit < 1:
            return None
        if self.batches:
            return round(limit) if max(batch.running for batch in self.batches) <= limit else None
        # The client sees an answer end a little after the engine has given its slot away.
        return round(limit) if self.mean(self.streaming) <= 1.1 * limit * self.workers() else None

    @property
    def slots(self) -> int:
        """The batch limits of all workers together, or 0."""
        return (self.batch_limit or 0) * self.workers()

    @cached_property
    def kv_usage(self) -> float | None:
        """The mean share of the KV cache in use. Without engine metrics, it is an estimate from the router's count."""
        if used := [batch.kv_usage for batch in self.batches if batch.kv_usage is not None]:
            return fmean(used)
        blocks, groups = self._frontend_limit(Signal.KV_BLOCKS), self.groups()
        if not blocks or self.is_split or len(groups) > 1 or not all(group.has_one_batch for group in groups):
            return None
        # The router counts only prompts, and also those that wait, which hold no block.
        wanted = Spans((each.sent, each.ended, each.prompt_tokens) for each in self.answers)
        held = Spans((each.first_token, each.ended, each.tokens) for each in self.answers)
        demand = [each.mean(Signal.DECODE_BLOCKS) or 0 for each in self.telemetry.with_role("router")]
        if not any(demand) or self.mean(wanted) <= 0:
            return None
        return sum(demand) * self.mean(held) / self.mean(wanted) / (blocks * self.workers())

    @cached_property
    def prefill_rate(self) -> float:
        """New prompt tokens a second."""
        read = sum(each.new_tokens for each in self.answers if self.start < each.first_token <= self.end)
        return read / (self.end - self.start)

    @cached_property
    def prefill_load(self) -> float:
        """`prefill_rate` as a share of the best seen: for one prompt on each worker, or from the point's start."""
        read = sorted((each for each in self.answers if each.first_token > each.sent), key=lambda one: one.first_token)
        began = min((each.sent for each in read), default=0)
        totals = accumulate(each.new_tokens for each in read)
        rates = [total / (each.first_token - began) for total, each in zip(totals, read, strict=True)]
        workers = self.workers(prefill=True)
        rates += [workers * each.new_tokens / (each.first_token - each.sent) for each in read]
        return self.prefill_rate / max(self.prefill_rate, *rates) if self.prefill_rate > 0 and rates else 0

    @cached_property
    def server_share(self) -> float | None:
        """The requests that the sampled servers held, as a share of those that the client had in flight."""
        sources = self.telemetry.with_role("frontend") or self.decoders
        held = [level for each in sources if (level := mean_held(each)) is not None]
        return sum(held) / in_flight if held and (in_flight := self.mean(self.in_flight)) else None

    def _frontend_limit(self, signal: Signal) -> float | None:
        return next((limit for each in self.telemetry.with_role("frontend") if (limit := each.mean(signal))), None)


def mean_held(server: Series) -> float | None:
    """The mean number of requests that waited or ran. None with too few samples."""
    held = server.held_requests()
    return fmean(count for _, count in held) if len(held) >= FEWEST_SAMPLES else None


def _idle_workers(telemetry: Telemetry) -> list[Source]:
    """The workers that neither held nor ended a request, provided that some other server did."""
    if not any(map(mean_held, [*telemetry.with_role("frontend"), *telemetry.decoders])):
        return []
    return [each.source for each in telemetry.decoders if mean_held(each) == 0 and not each.increase(Signal.REQUESTS)]


def _loaded_time(requests: Sequence[RequestRecord]) -> tuple[float, float]:
    """From just after the start, until half of the requests that were in flight at the last new one have ended."""
    first = min(each.start_ns for each in requests)
    last = max((each.start_ns for each in requests if each.opens_session), default=first)
    ends = sorted(each.end_ns for each in requests if each.start_ns <= last <= each.end_ns)
    end = max(ends[(len(ends) - 1) // 2] if ends else last, first + 1e6)
    return (first + _RAMP_SHARE * (end - first)) / 1e9, end / 1e9
