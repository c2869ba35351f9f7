"""How a deployment is measured."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from dynorig_perf.model import Spec


class WorkloadSpec(Spec):
    """The requests to send."""

    kind: Literal["trace", "sharegpt", "fixed"]
    """A Mooncake trace, first turns of ShareGPT conversations, or generated prompts of one length."""
    source: str | None = None
    """Path or URL of the file, for `trace` and `sharegpt`."""
    sha256: str | None = Field(default=None, pattern=r"^[0-9a-fA-F]{64}$")
    """The file's hash. Staging refuses any other content."""
    requests: PositiveInt | None = None
    """Requests per point. A file is cut to its first rows; unset, it is used whole. Required for `fixed`."""
    input_tokens: PositiveInt | None = None
    """Prompt length, for `fixed`."""
    output_tokens: PositiveInt | None = None
    """Answer length: forced for `fixed`, a ceiling for `sharegpt`."""
    time_cap_seconds: PositiveInt | None = None
    """Ends a point after this long. A capped point is still valid."""


class WarmupSpec(Spec):
    """Requests sent one at a time before the measurement, and not counted."""

    requests: int = Field(default=5, ge=0)
    """How many; 0 turns the warm-up off."""
    input_tokens: PositiveInt = 8000
    """Prompt length."""
    output_tokens: PositiveInt = 400
    """Answer length."""


class SloSpec(Spec):
    """Floors for rates and ceilings for latencies. A point meets the SLO when it keeps all that are set."""

    user_tokens_per_second_p50: PositiveFloat | None = None
    """At least this."""
    ttft_ms_p50: PositiveFloat | None = None
    """At most this."""
    ttft_ms_p95: PositiveFloat | None = None
    """At most this."""
    ttft_ms_p99: PositiveFloat | None = None
    """At most this."""
    tpot_ms_p50: PositiveFloat | None = None
    """At most this."""
    tpot_ms_p95: PositiveFloat | None = None
    """At most this."""
    tpot_ms_p99: PositiveFloat | None = None
    """At most this."""
    e2e_ms_p50: PositiveFloat | None = Field(default=None, alias="e2eMsP50")
    """At most this."""
    e2e_ms_p95: PositiveFloat | None = Field(default=None, alias="e2eMsP95")
    """At most this."""
    e2e_ms_p99: PositiveFloat | None = Field(default=None, alias="e2eMsP99")
    """At most this."""


class SearchSpec(Spec):
    """A range in which to find the concurrency with the most tok/s/GPU that meets `slo`."""

    min: PositiveInt
    """The lowest concurrency to try."""
    max: PositiveInt
    """The highest."""
    step: PositiveInt = 1
    """The candidates are `min`, `min + step` and so on."""


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


class BenchmarkSpec(Spec):
    """The points to measure, and the Job that measures them."""

    enabled: bool = True
    """`false` serves the model and measures nothing."""
    name: str = "bench"
    """Name of the Job."""
    concurrency: Annotated[list[PositiveInt], BeforeValidator(_as_list), Field(min_length=1, max_length=64)] = [1]
    """Requests in flight: one number, or a list for a sweep."""
    repeats: int = Field(default=1, ge=1, le=20)
    """How often each concurrency is measured."""
    slo: SloSpec | None = None
    """Marks each point as met or missed, and guides `search`."""
    search: SearchSpec | None = None
    """Takes the place of `concurrency`. Needs `slo`."""
    workload: WorkloadSpec
    warmup: WarmupSpec = WarmupSpec()
    max_failed_percent: float = Field(default=1, ge=0, lt=100)
    """A point is not valid when more of its requests than this failed or were cut short."""
    rerun: str = ""
    """Any text. Change it to measure finished points again."""
    image: str = "nvcr.io/nvidia/ai-dynamo/aiperf:0.11.0"
    """An image with AIPerf 0.11.0."""
    processes: PositiveInt | None = None
    """AIPerf's `--workers-max`. Unset, it is the concurrency."""
    request_timeout_seconds: PositiveInt = 600
    """A request that takes longer has failed."""
    timeout_minutes: PositiveInt = 180
    """The longest that one point may take."""
    cpus: PositiveFloat = 4
    """The Job's CPU request. Its limit is 4 times this."""
    memory_gi: PositiveInt = 8
    """The Job's memory request. Its limit is 8 times this."""
