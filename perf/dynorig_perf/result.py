"""The stored result, format 1."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, field_validator

from dynorig_perf.model import Record, Spec
from dynorig_perf.quality import Accuracy, ProbeResult

ColdStart = Literal["freshPrompts", "freshWorkers", "restartedWorkers", "noPrefixCache"]
"""Why the server's cache held none of a point's prompts. Only results of earlier releases name workers."""


@dataclass(frozen=True)
class Metric:
    label: str
    better: Literal["higher", "lower"]


class Metrics(Spec):
    """What a point measured. All are null in a point that is not valid."""

    output_tokens_per_second: Annotated[float | None, Metric("Output tok/s", "higher")] = None
    output_tokens_per_second_per_gpu: Annotated[float | None, Metric("tok/s/GPU", "higher")] = None
    prefill_tokens_per_second: Annotated[float | None, Metric("Prefill tok/s", "higher")] = None
    requests_per_second: Annotated[float | None, Metric("req/s", "higher")] = None
    user_tokens_per_second_p50: Annotated[float | None, Metric("User tok/s P50", "higher")] = None
    user_tokens_per_second_p95: Annotated[float | None, Metric("User tok/s P95", "higher")] = None
    user_tokens_per_second_p99: Annotated[float | None, Metric("User tok/s P99", "higher")] = None
    ttft_ms_p50: Annotated[float | None, Metric("TTFT P50 ms", "lower")] = None
    ttft_ms_p95: Annotated[float | None, Metric("TTFT P95 ms", "lower")] = None
    ttft_ms_p99: Annotated[float | None, Metric("TTFT P99 ms", "lower")] = None
    tpot_ms_p50: Annotated[float | None, Metric("TPOT P50 ms", "lower")] = None
    tpot_ms_p95: Annotated[float | None, Metric("TPOT P95 ms", "lower")] = None
    tpot_ms_p99: Annotated[float | None, Metric("TPOT P99 ms", "lower")] = None
    e2e_ms_p50: Annotated[float | None, Metric("E2E P50 ms", "lower")] = Field(default=None, alias="e2eMsP50")
    e2e_ms_p95: Annotated[float | None, Metric("E2E P95 ms", "lower")] = Field(default=None, alias="e2eMsP95")
    e2e_ms_p99: Annotated[float | None, Metric("E2E P99 ms", "lower")] = Field(default=None, alias="e2eMsP99")
    goodput_requests_per_second: Annotated[float | None, Metric("Goodput req/s", "higher")] = None
    good_percent: Annotated[float | None, Metric("Good %", "higher")] = None
    cache_hit_percent: Annotated[float | None, Metric("Cache hit %", "higher")] = None
    usd_per_million_output_tokens: Annotated[float | None, Metric("USD per M tokens", "lower")] = None


METRICS: dict[str, Metric] = {name: field.metadata[0] for name, field in Metrics.model_fields.items()}
"""By field name. A field that is added to `Metrics` is stored, averaged and shown with no other change."""


class PublishedPoint(Metrics):
    """One published row."""

    concurrency: int
    planned: int | None = None
    complete: int | None = None
    duration_seconds: float | None = None


class Published(Spec):
    """What others measured for a recipe. Its `points` have `concurrency` and any metric of a result's point."""

    source: str = ""
    """Where the results were published."""
    note: str = ""
    """Shown beside every comparison, such as a different load generator."""
    load_seconds: float | None = None
    """How long the workers took to load."""
    points: list[PublishedPoint] = []
    """Rows with `concurrency` and any metric of a result's point."""
    changed: list[str] = []
    """The keys in which the recipe differs from what was measured. `extends` and `tune` fill it in."""

    def per_gpu(self, gpus: int | None) -> "Published":
        """Adds tok/s/GPU to each row that gives only the total of this many GPUs."""
        points = [
            row.model_copy(update={"output_tokens_per_second_per_gpu": row.output_tokens_per_second / gpus})
            if gpus and row.output_tokens_per_second and not row.output_tokens_per_second_per_gpu
            else row
            for row in self.points
        ]
        return self.model_copy(update={"points": points})


class RequestCounts(Record):
    planned: int
    complete: int
    too_long: int
    failed: int
    cut_short: int


class Load(NamedTuple):
    """How hard a point drives the server: a concurrency in a closed loop, or a request rate in an open one."""

    concurrency: int | None = None
    request_rate: float | None = None

    @property
    def order(self) -> tuple[float, int]:
        return self.request_rate or 0, self.concurrency or 0

    def __str__(self) -> str:
        if self.request_rate:
            return f"{self.request_rate:g} req/s"
        return f"concurrency {self.concurrency}" if self.concurrency else "its load"


class MetricsAtLoad(Metrics, Record):
    """What a measured point, a prediction and a published row have in common."""

    concurrency: int | None = None
    request_rate: float | None = None
    """In an open loop, the requests per second that were offered."""
    overloaded: bool = False
    """In an open loop, whether the requests in flight kept growing."""
    slo_met: bool | None = None

    @property
    def load(self) -> Load:
        return Load(self.concurrency, self.request_rate)

    @property
    def qualifies(self) -> bool:
        """Whether the server keeps up with the load, and meets the SLO if there is one."""
        return self.slo_met is not False and not self.overloaded


class LoadedMetrics(Metrics, Record):
    """A point's metrics without its ramp and its drain."""

    steady: bool
    """Whether the throughput had no trend, over a window that is long enough to tell."""
    duration_seconds: float


class Level(Record):
    """A gauge over a point."""

    mean: float
    max: float


class WorkerSummary(Record):
    name: str
    role: str
    requests: Level | None = None
    """Those that it held, waiting or running."""
    waiting: Level | None = None
    running: Level | None = None
    kv_usage_percent: Level | None = None
    preemptions: int | None = None


class ServerSummary(Record):
    """A point's telemetry, from its first request to its last. What no source emitted is null."""

    engine: str | None = None
    """Whose metric names the workers had."""
    in_flight: Level | None = None
    before_first_token: Level | None = None
    """Requests in Dynamo's frontend: all, and those that have had no token yet."""
    waiting: Level | None = None
    running: Level | None = None
    """Requests in all engines' queues, and in their batches."""
    kv_usage_percent: Level | None = None
    """The mean of the workers, and the most that one reached."""
    preemptions: int | None = None
    prefix_hit_percent: float | None = None
    acceptance_length: float | None = None
    """Tokens per speculative step."""
    kv_transfer_ms: float | None = None
    """The mean time of a transfer from a prefill to a decode worker."""
    workers: list[WorkerSummary] = []
    gpu_utilization_percent: Level | None = None
    gpu_memory_mib: Level | None = None
    """The mean of the GPUs, and the most that one reached."""
    gpu_throttled_percent: float | None = None
    """The share of the time in which heat or the hardware slowed the GPU that was slowed most."""
    client_cpu_cores: Level | None = None
    client_busiest_percent: Level | None = None
    """Of one core, what AIPerf's busiest process used."""


Cause = Literal[
    "batchLimit", "kvCache", "prefill", "kvTransfer", "imbalance", "throttled", "client", "spareCapacity", "unknown"
]


class Diagnosis(Record):
    """What limited a point."""

    cause: Cause
    evidence: str
    """The figures that show it, as a sentence."""
    advice: str | None = None
    """The setting to try."""


class Point(MetricsAtLoad):
    """One AIPerf run at one load, with its verdict."""

    achieved_request_rate: float | None = None
    """In an open loop, the requests per second that were sent."""
    repeat: int = 1
    valid: bool
    problems: list[str] = []
    requests: RequestCounts
    hung: int = 0
    """The failed requests that never ended, and so left no record."""
    conversations: int | None = None
    """How many conversations the requests were turns of. Null when each request stands alone."""
    capped: bool = False
    """Whether the point reached its time cap. Its rates then count what was streamed until the cap."""
    loaded: LoadedMetrics | None = None
    """Null if the point is not valid, or is too short to have a loaded part."""
    server: ServerSummary | None = None
    """Null without telemetry."""
    diagnosis: Diagnosis | None = None
    gpu_watts: float | None = None
    """The mean power of all GPUs together. Null unless every GPU was sampled over the whole point."""
    joules_per_output_token: float | None = None
    """The GPUs' energy alone, without the rest of the node."""
    untimed_answers: int = 0
    """Complete answers whose speed the stream does not show. They are left out of TPOT and the user rate."""
    answers_in_one_piece: int = 0
    """Those of them that arrived all at once."""
    null_metrics: dict[str, str] = {}
    """By key, why a metric of a valid point is null."""
    tokens_per_chunk: float | None = None
    """Set when an export has large chunks but not their sizes, so that TPOT assumes a full first chunk."""
    served_model: str | None = None
    """The name under which the server answered."""
    output_tokens: int | None = None
    duration_seconds: float | None = None
    cold_start: ColdStart | None = None
    seed: int | None = None
    started_at: datetime | None = None
    reused: bool = False
    """Whether an earlier Job measured the point."""
    folder: str | None = None
    """AIPerf's files, relative to the result."""


class Spread(Record):
    mean: float
    stdev: float
    min: float
    max: float
    low: float | None = None
    high: float | None = None
    """The bounds of the mean's 95% interval."""


class RepeatSummary(Record):
    """The valid repeats of one load."""

    concurrency: int
    """0 in an open loop, because format 1 requires a number."""
    request_rate: float | None = None
    repeats: int
    figures: dict[str, Spread]
    """The spread of each metric. Format 1 fixes this key's name."""


class SearchOutcome(Record):
    best_concurrency: int | None = None
    """Null when no concurrency in the range meets the SLO, or when the search was for a rate."""
    tried: list[int] = []
    best_request_rate: float | None = None
    tried_rates: list[float] = []

    @property
    def best(self) -> Load | None:
        found = Load(self.best_concurrency, self.best_request_rate)
        return found if any(found) else None


class Phase(Record):
    name: str
    started_at: datetime
    seconds: float
    gpu_held: bool

    @property
    def ended_at(self) -> datetime:
        return self.started_at + timedelta(seconds=self.seconds)


class Timeline(Record):
    gpu_held_seconds: float = 0
    worker_start_seconds: float = 0
    warmup_seconds: float = 0
    replay_seconds: float = 0
    gpus_released: bool = False
    """False when the GPUs were still on as this was written, so that their time and cost go on."""
    phases: list[Phase] = []


class Provenance(Record):
    recipe: str = ""
    config: dict[str, Any] = {}
    """Every setting, resolved."""
    overrides: dict[str, Any] = {}
    """By dotted key, the settings that differ from the recipe's."""
    sandbox_overrides: dict[str, Any] = {}
    """By dotted key, the settings that the sandbox changed. They are not in `overrides`."""
    manifest_changes: list[str] = []
    """What dynorig changed in the user's DynamoGraphDeployment file."""
    warnings: list[str] = []
    """Settings that make the metrics unlike production's, such as a faked acceptance length."""
    images: dict[str, str] = {}
    """From each image's name to the digest that ran."""
    models: dict[str, str] = {}
    """From each repository to its commit."""
    workload_sha256: str | None = None
    tools: dict[str, str] = {}
    node_type: str | None = None
    zones: list[str] = []
    """The Availability Zones of the GPU nodes, on EKS."""
    system_node_type: str | None = Field(default=None, exclude_if=lambda kind: kind is None)
    """The instance type that ran the frontend and AIPerf, on EKS."""
    system_zone: str | None = Field(default=None, exclude_if=lambda zone: zone is None)
    """Its zone. If that is not among `zones`, every request crossed from one Availability Zone to another."""
    ami: str | None = None
    ami_release: str | None = None
    """The value of `cluster.amiRelease` that gives the same image."""
    transport: str | None = None
    """What was set up between the workers' pods: `efa`, `nvlink`, `rdma`, `tcp` or `unknown`. Only `efa` is proven."""
    gpu_driver: str | None = None
    gpus: int | None = None
    git_commit: str | None = None
    hourly_cost_usd: float | None = None
    """The hourly price of the GPU nodes."""
    pool_share: float | None = Field(default=None, exclude_if=lambda share: share is None)
    """Its part of the GPUs in use, if it ran beside other deployments. GPU time and costs count only that part."""
    price_basis: str | None = None
    """Where that price comes from: its region or zone, the way of buying and its date."""
    cost_usd: float | None = None


class Result(Record):
    format: Literal[1] = 1
    stack: str
    run_id: str
    simulated: bool
    valid: bool
    """The run finished, and every point is valid."""
    problems: list[str] = []
    """The reasons why the run is not valid."""
    notes: list[str] = []
    """What the run could not know or do. None of it makes the run invalid."""
    points: list[Point] = []
    repeats: list[RepeatSummary] = []
    search: SearchOutcome | None = None
    probes: list[ProbeResult] = []
    accuracy: Accuracy | None = None
    timeline: Timeline = Timeline()
    published: Published = Published()
    provenance: Provenance = Provenance()

    @field_validator("published", mode="before")
    @classmethod
    def _ignore_new_keys(cls, published: Any) -> Any:
        """`Published` rejects unknown keys in a recipe. In a result they come from a later release, so ignore them."""
        published = _known_keys(published, Published)
        if isinstance(published, dict) and isinstance(published.get("points"), list):
            published["points"] = [_known_keys(row, PublishedPoint) for row in published["points"]]
        return published


def _known_keys(value: Any, model: type[Spec]) -> Any:
    known = {key for name, field in model.model_fields.items() for key in (name, field.alias)}
    return {key: item for key, item in value.items() if key in known} if isinstance(value, dict) else value
