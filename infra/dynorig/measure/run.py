"""Measures a URL, and saves the result."""

import re
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

from dynorig.checks.findings import result_warnings
from dynorig.lifecycle.folders import locked, prepare_out, require_writable
from dynorig.measure.discovery import Discovered, chosen_tokenizer, discover, generic_tokenizer, models_tokenizer
from dynorig.measure.settings import Settings, metrics_pages, read_settings
from dynorig.tools import aiperf
from dynorig.tools.cache import cache_folder
from dynorig_components.deployment.telemetry import settings_of_any_server
from dynorig_perf import costs, store
from dynorig_perf.endpoint import ApiKey, Endpoint
from dynorig_perf.errors import InputError, RunError
from dynorig_perf.events import Printer
from dynorig_perf.job.inputs import BenchmarkInput, StagedWorkload, StagingInput
from dynorig_perf.job.stage import is_url, stage_questions, stage_workload
from dynorig_perf.result import Result
from dynorig_perf.runner.benchmark import BenchmarkRunner, require_reachable_load
from dynorig_perf.runner.result_writer import ResultWriter, new_run_id
from dynorig_perf.runner.server import ServerStart
from dynorig_perf.specs import WorkloadSpec
from dynorig_perf.telemetry.gpus import local_gpus
from dynorig_perf.telemetry.poller import Sampler


@dataclass(frozen=True)
class MeasureRequest:
    url: str
    model: str | None = None
    tokenizer: str | None = None
    gpus: int | None = None
    hourly_usd: float | None = None
    like: str | None = None
    sets: Sequence[str] = ()
    out: Path | None = None
    cwd: Path = field(default_factory=Path.cwd)
    api_key: ApiKey | None = None
    metrics: Sequence[str] = ()
    """The URLs of Prometheus pages beside the server's own."""
    local_gpus: Sequence[str] = ()
    """The indexes or UUIDs of this machine's GPUs that serve."""
    name: str | None = None

    def __post_init__(self) -> None:
        if self.name is not None and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", self.name):
            raise InputError(
                "--name must suit a folder. Give up to 63 letters, digits, dots, dashes or underscores "
                "that start with a letter or digit, such as nightly."
            )


@dataclass(frozen=True)
class Measured:
    result: Result
    folder: Path
    failure: RunError | None
    """Why the result is not valid. Its `__cause__` is a KeyboardInterrupt if the run was stopped."""


@dataclass
class _UnwatchedServer:
    """A `Server` that someone else runs, so that a restart cannot be seen."""

    simulated: bool
    samplers: Sequence[Sampler]
    restart_lag_seconds: float = 0

    def wait_until_serving(self, tick: Callable[[], None]) -> ServerStart:
        return ServerStart(simulated=self.simulated, samplers=self.samplers)

    def verify(self) -> bool:
        return True

    def is_alive(self) -> bool:
        return True


def measure(request: MeasureRequest, log: Printer) -> Measured:
    """Benchmarks the server and saves the result. Raises only for what goes wrong before the first point."""
    with (
        locked(request.out),
        tempfile.TemporaryDirectory(prefix="dynorig-") as scratch,
        local_gpus(request.local_gpus) if request.local_gpus else nullcontext() as gpus,
    ):
        return _measure(request, Path(scratch), gpus, log)


def _measure(request: MeasureRequest, scratch: Path, gpus: Sampler | None, log: Printer) -> Measured:
    settings = read_settings(request.like, request.sets, request.cwd)
    for warning in settings.warnings:
        log(f"warning: {warning}")
    server = discover(request.url, request.model, request.api_key, settings.benchmark.workload)
    context = settings.context_length or server.context_length
    log(f"{server.url} serves {server.model}" + (f", with a context of {context:,} tokens" if context else ""))
    name = request.name or (settings.like.stack if settings.like else _folder_name(server.model))
    require_writable(request.out or request.cwd / "results" / name, "Fix that, or pass another --out DIR.")
    workload = _stage(settings.benchmark.workload, context, scratch, log)
    accuracy = settings.benchmark.accuracy
    questions = stage_questions(accuracy, _staging_folder(accuracy.source, scratch), log) if accuracy else None
    tools = aiperf.aiperf_environment(log)
    source = request.tokenizer or _tokenizer_repository(settings, server)
    own = (chosen_tokenizer if request.tokenizer else models_tokenizer)(source, tools)
    if not own and not server.abilities.usage:
        raise InputError(
            "The server does not count tokens, and its model's tokenizer was not found. "
            "Pass --tokenizer with a Hugging Face repository or a folder."
        )
    endpoint = Endpoint(
        url=server.url,
        api_path=server.api_path,
        query=server.query,
        model=server.model,
        tokenizer=str(own or generic_tokenizer(tools, scratch / "tokenizer", log)),
        # The server names a guessed tokenizer, so only one that the user chose can be trusted.
        trust_tokenizer_code=bool(request.tokenizer) and settings.benchmark.trust_tokenizer_code,
        context_length=context,
        gpus=request.gpus,
        abilities=server.abilities,
        api_key=request.api_key,
    )
    job = BenchmarkInput(
        stack=name,
        benchmark=settings.benchmark,
        endpoint=endpoint,
        workload=workload,
        questions=questions,
        settings=settings_of_any_server(),
    )
    require_reachable_load(job)
    run_id = new_run_id(uuid.uuid4().hex)
    folder = (request.out or request.cwd / "results" / name / run_id).absolute()
    prepare_out(folder, log)
    unsampled: list[str] = []
    pages = metrics_pages(endpoint, request.metrics, unsampled.append)
    benchmark = BenchmarkRunner(
        job,
        _UnwatchedServer(server.simulated, [*pages, gpus] if gpus else pages),
        folder,
        log=log,
        aiperf_python=str(tools / "bin/python"),
        run_id=run_id,
        grace_seconds=20,
        served_model=server.served_model,
    )
    _describe(benchmark.writer, request, settings, endpoint, source if own else None)
    notes = [*benchmark.writer.result.notes, *_unknowns(request, settings, server, has_tokenizer=bool(own))]
    benchmark.writer.update(notes=[*notes, *unsampled])
    return _run(benchmark, folder)


def _tokenizer_repository(settings: Settings, server: Discovered) -> str:
    """A recipe for the served model knows its tokenizer, which a GGUF repository lacks."""
    like = settings.like.deployment if settings.like else None
    return like.tokenizer if like and like.model in (server.model, server.repository) else server.repository


def _run(benchmark: BenchmarkRunner, folder: Path) -> Measured:
    failure = None
    try:
        benchmark.run()
    except RunError as error:
        failure = error
    result = costs.finalize(benchmark.writer.result)
    store.save(result, folder)
    return Measured(result, folder, failure)


def _folder_name(model: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", model.rstrip("/").rpartition("/")[2].lower()).strip("-.")[:60] or "endpoint"


def _staging_folder(source: str | None, scratch: Path) -> Path:
    """What was fetched is kept for the next run. The copy of a local file ends with this one."""
    if source and not is_url(source):
        return scratch
    folder = cache_folder() / "workloads"
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)  # Prompts may be private.
    return folder


def _stage(workload: WorkloadSpec, context: int | None, scratch: Path, log: Printer) -> StagedWorkload | None:
    if workload.source:
        folder = _staging_folder(workload.source, scratch)
        return stage_workload(StagingInput(workload=workload, context_length=context), folder, log)
    if context and (length := (workload.input_tokens or 0) + (workload.output_tokens or 0)) > context:
        raise InputError(
            f"A request has {length:,} tokens, but the server's context is {context:,}. "
            "Lower benchmark.workload.inputTokens or outputTokens with --set."
        )
    return None


def _describe(
    writer: ResultWriter, request: MeasureRequest, settings: Settings, endpoint: Endpoint, tokenizer_name: str | None
) -> None:
    serving = endpoint.model_dump(mode="json", include={"url", "model", "context_length"})
    provenance = {
        "recipe": settings.like.recipe if settings.like else "",
        "config": {
            "serving": serving | {"tokenizer": tokenizer_name},
            "benchmark": settings.benchmark.model_dump(mode="json", exclude={"enabled", "name", "image", "rerun"}),
        },
        "overrides": settings.overrides,
        "warnings": result_warnings(settings.warnings),
        "tools": {"aiperf": aiperf.VERSION, "dynorig": version("dynorig")},
        "hourly_cost_usd": request.hourly_usd,
    }
    writer.update(provenance=writer.result.provenance.model_copy(update=provenance))
    if settings.like:  # The published rows are of the recipe's GPUs, whatever --gpus says.
        writer.update(published=settings.like.published.per_gpu(settings.like.deployment.gpus))


def _unknowns(request: MeasureRequest, settings: Settings, server: Discovered, *, has_tokenizer: bool) -> Iterator[str]:
    spec, like = settings.benchmark, settings.like
    yield "dynorig did not run this server, so it cannot see restarts or other traffic."
    if request.gpus is None:
        yield "The per-GPU rate is unknown. Pass --gpus to get it."
    if spec.workload.kind != "sharegpt" and not has_tokenizer:
        yield "Prompt lengths are approximate, because the model's tokenizer was not found. Pass --tokenizer."
    if spec.workload.forces_length and not server.abilities.ignore_eos:
        yield "The server does not obey `ignore_eos`, so answers may be shorter than the workload asks."
    if not server.abilities.usage:
        yield "The server does not count tokens, so the client did, and a truncated prompt may go unnoticed."
    if not server.abilities.keep_alive:
        yield "The server closes its connection after each stream, so TTFT includes opening a new one."
    if like and like.published.points and like.deployment.model not in (server.model, server.repository):
        yield f"The published rows are for {like.deployment.model}, and this server calls its model {server.model}."
