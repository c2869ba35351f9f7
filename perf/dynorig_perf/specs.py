"""How a deployment is measured, and the processes and memory that AIPerf takes for it."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, PositiveFloat, PositiveInt

from dynorig_perf.model import Spec

ProbeName = Literal["chat", "responses", "tools", "reasoning", "image", "json"]
_OPEN_LOOP_PROCESSES = 8
_MOST_PROCESSES = 192
"""The published Gemma runs had one process for each user, and at most this many."""
MOST_CONNECTIONS = 65_000
_BASE_BYTES = 500_000_000
_BYTES_PER_PROCESS = 55_000_000
"""A worker, and its quarter of a record processor.

By PSS on Linux, with 11 users in each of 16 workers, a worker took 44 MB and a record processor 20 MB.
"""
_BYTES_PER_PROMPT_TOKEN = 32


class WorkloadSpec(Spec):
    """The requests to send."""

    kind: Literal["trace", "sharegpt", "fixed"]
    """A Mooncake trace, a file of ShareGPT or OpenAI-style chats, or generated prompts of one length."""
    source: str | None = None
    """Path or URL of the file, for `trace` and `sharegpt`."""
    sha256: str | None = Field(default=None, pattern=r"^[0-9a-fA-F]{64}$")
    """The file's checksum, which staging verifies."""
    requests: PositiveInt | None = None
    """Requests per point, from the start of the file. Defaults to all rows; required for `fixed`."""
    input_tokens: PositiveInt | None = None
    """Prompt length, for `fixed`."""
    output_tokens: PositiveInt | None = None
    """Output length: exact for `fixed`, a maximum for `sharegpt`."""
    force_length: bool = True
    """`false` stops sending `ignore_eos` for `fixed` and `trace`, so that answers may end before their length."""
    time_cap_seconds: PositiveInt | None = None
    """Stops sending after this long, and lets the answers end. Rates count what was streamed until then."""
    schedule: Literal["timestamps"] | None = None
    """`timestamps` replays a trace at its own pace, in place of `concurrency` or `requestRate`."""
    speedup: float | None = Field(default=None, ge=0.001, le=1_000_000)
    """With `schedule`, divides the trace's timestamps and delays by this."""
    time_unit: Literal["s", "ms", "us"] | None = None
    """The unit of a trace's `timestamp` and `delay`. Defaults to `ms`; required if they look like seconds."""
    block_tokens: PositiveInt | None = None
    """The tokens that one of a trace's `hash_ids` stands for. Defaults to 512, or less if its rows show it."""
    shared_prefix_tokens: int | None = Field(default=None, ge=0)
    """For `fixed`, how many of the `inputTokens` are the same at the start of every prompt."""
    turns: Literal["first", "all"] | None = None
    """For `sharegpt`: `first`, the default, sends a chat up to its first user turn; `all` replays whole chats."""

    @property
    def forces_length(self) -> bool:
        """Whether answers are to have exactly the length that is asked for."""
        return self.force_length and self.kind != "sharegpt"


class WarmupSpec(Spec):
    """Requests sent one at a time before the measurement, and not counted."""

    requests: int = Field(default=5, ge=0)
    """The number of requests; 0 turns the warm-up off."""
    input_tokens: PositiveInt = 8000
    """Prompt length."""
    output_tokens: PositiveInt = 400
    """Output length."""


class GoodputSpec(Spec):
    """Limits for each request. A request is good if it completes within all that are set."""

    ttft_ms: PositiveFloat | None = None
    """Maximum time to first token."""
    tpot_ms: PositiveFloat | None = None
    """Maximum time per output token."""
    e2e_ms: PositiveFloat | None = Field(default=None, alias="e2eMs")
    """Maximum request latency."""


class SloSpec(Spec):
    """Minimum rates and maximum latencies. A point meets the SLO when it satisfies all that are set."""

    user_tokens_per_second_p50: PositiveFloat | None = None
    """Minimum median tok/s per user."""
    ttft_ms_p50: PositiveFloat | None = None
    """Maximum median time to first token."""
    ttft_ms_p95: PositiveFloat | None = None
    """Maximum P95 time to first token."""
    ttft_ms_p99: PositiveFloat | None = None
    """Maximum P99 time to first token."""
    tpot_ms_p50: PositiveFloat | None = None
    """Maximum median time per output token."""
    tpot_ms_p95: PositiveFloat | None = None
    """Maximum P95 time per output token."""
    tpot_ms_p99: PositiveFloat | None = None
    """Maximum P99 time per output token."""
    e2e_ms_p50: PositiveFloat | None = Field(default=None, alias="e2eMsP50")
    """Maximum median request latency."""
    e2e_ms_p95: PositiveFloat | None = Field(default=None, alias="e2eMsP95")
    """Maximum P95 request latency."""
    e2e_ms_p99: PositiveFloat | None = Field(default=None, alias="e2eMsP99")
    """Maximum P99 request latency."""
    good_percent: float | None = Field(default=None, gt=0, le=100)
    """Minimum share of requests that meet `goodput`. Failed requests count against it."""


class AccuracySpec(Spec):
    """Questions with known answers, asked after the points. Off unless this section is set."""

    task: Literal["gsm8k"] | None = None
    """A public question set. Defaults to `gsm8k` if there is no `source`."""
    source: str | None = None
    """Path or URL of JSON rows with `question` and `answer`."""
    sha256: str | None = Field(default=None, pattern=r"^[0-9a-fA-F]{64}$")
    """The file's checksum, which staging verifies."""
    requests: PositiveInt | None = None
    """Questions to ask, from the file's start. Defaults to all."""
    min: float | None = Field(default=None, ge=0, le=1)
    """The lowest score of a valid run, from 0 to 1."""
    concurrency: PositiveInt = 32
    """Questions in flight."""
    output_tokens: PositiveInt | None = None
    """The maximum length of a reply. Defaults to 2,048, or half the context if that is less."""


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


_Load = Annotated[float, Field(ge=0.001), PlainSerializer(lambda value: int(value) if value % 1 == 0 else value)]


class SearchSpec(Spec):
    """A range in which to find the concurrency with the most tok/s/GPU, or the highest rate, that meets `slo`."""

    over: Literal["concurrency", "requestRate"] | None = None
    """Defaults to `requestRate` if `benchmark.requestRate` is set, else to `concurrency`."""
    min: _Load
    """The lowest value to try."""
    max: _Load
    """The highest value to try."""
    step: _Load = 1
    """The candidates are `min`, `min + step` and so on."""

    @property
    def size(self) -> int:
        """The number of candidates."""
        return int((self.max - self.min) / self.step + 1e-9) + 1


class BenchmarkSpec(Spec):
    """What to measure."""

    enabled: bool = True
    """`false` serves the model without a benchmark."""
    name: str = "bench"
    """Name of the Job."""
    concurrency: Annotated[list[PositiveInt], BeforeValidator(_as_list), Field(min_length=1, max_length=64)] = [1]
    """Requests in flight. A list is a sweep."""
    request_rate: Annotated[list[_Load], BeforeValidator(_as_list), Field(min_length=1, max_length=64)] | None = None
    """Requests per second, with Poisson arrivals, in place of `concurrency`."""
    goodput: GoodputSpec | None = None
    """Adds goodput to each point: the requests per second that stay within these latencies."""
    repeats: int = Field(default=1, ge=1, le=20)
    """How many times each point is measured."""
    slo: SloSpec | None = None
    """Each point's limits: maximum latencies, and minimums of user tok/s and of the share that meets `goodput`."""
    search: SearchSpec | None = None
    """Replaces the list of `concurrency` or `requestRate`, and requires `slo`."""
    workload: WorkloadSpec
    warmup: WarmupSpec = WarmupSpec()
    probes: Annotated[list[ProbeName], BeforeValidator(_as_list)] = []
    """Features to test before the points: `chat`, `responses`, `tools`, `reasoning`, `image`, `json`."""
    on_probe_failure: Literal["fail", "warn"] = "fail"
    """Whether a failed probe ends the run or is only reported."""
    probe_image_url: str | None = Field(default=None, pattern=r"^https?://[^@\s]+$")
    """An image for the `image` probe to link to. By default one is sent inline."""
    accuracy: AccuracySpec | None = None
    max_failed_percent: float = Field(default=1, ge=0, lt=100)
    """A point is invalid if a larger share of its requests failed or were cut short."""
    rerun: str = ""
    """Any text. Change it to measure finished points again."""
    image: str = "nvcr.io/nvidia/ai-dynamo/aiperf:0.11.0"
    """An image with AIPerf 0.11.0."""
    trust_tokenizer_code: bool = False
    """Runs the tokenizer's Python code. It also runs if the engine trusts that code."""
    processes: PositiveInt | None = None
    """AIPerf's `--workers-max`. Defaults to the concurrency, up to 192, or to 8 in an open loop."""
    request_timeout_seconds: PositiveInt = 600
    """A request that takes longer has failed."""
    timeout_minutes: PositiveInt = 180
    """The timeout of one point."""
    cpus: PositiveFloat = 4
    """The Job's CPU request. Its limit is 4 times this."""
    memory_gi: PositiveInt = 8
    """The Job's memory request. Its limit is 8 times this."""

    @property
    def memory_limit_gi(self) -> int:
        return 8 * self.memory_gi

    @property
    def pace(self) -> Literal["concurrency", "requestRate", "timestamps"]:
        """What decides when a request is sent."""
        chosen = self.workload.schedule or (self.search.over if self.search else None)
        return chosen or ("requestRate" if self.request_rate else "concurrency")

    @property
    def listed_loads(self) -> list[float]:
        """The concurrencies or rates of a sweep. A trace replayed on its timestamps has one load, its speedup."""
        if self.pace == "timestamps":
            return [self.workload.speedup or 1]
        return list(dict.fromkeys(self.request_rate or self.concurrency))

    @property
    def heaviest_load(self) -> float:
        """The highest concurrency or rate that may be measured."""
        return self.search.max if self.search else max(self.listed_loads)


Transport = Literal["efa", "tcp", "nvlink", "rdma", "unknown"]
"""`rdma` is a manifest's own InfiniBand or RoCE. `unknown` is whatever an existing cluster gives pods unasked."""
Traffic = Literal["kv", "nccl"]
TRAFFIC_NAMES: dict[Traffic, str] = {"kv": "the KV cache", "nccl": "NCCL's traffic"}


def most_processes(spec: BenchmarkSpec) -> int:
    """The worker processes of the benchmark's heaviest point."""
    if spec.pace == "concurrency":
        return worker_processes(spec, int(spec.heaviest_load), is_closed_loop=True)
    return worker_processes(spec, spec.workload.requests or MOST_CONNECTIONS, is_closed_loop=False)


def memory_bytes(processes: int, prompt_tokens: int = 0) -> int:
    """Estimates the peak of one AIPerf run. `prompt_tokens` counts all its requests."""
    return _BASE_BYTES + processes * _BYTES_PER_PROCESS + prompt_tokens * _BYTES_PER_PROMPT_TOKEN


def worker_processes(spec: BenchmarkSpec, in_flight: int, *, is_closed_loop: bool) -> int:
    return min(spec.processes or (_MOST_PROCESSES if is_closed_loop else _OPEN_LOOP_PROCESSES), in_flight)
