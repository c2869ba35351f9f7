"""AIPerf's flags and environment for a warm-up and for a point."""

from dataclasses import dataclass

from dynorig_perf.job.inputs import BenchmarkInput
from dynorig_perf.workloads.sharegpt import DEFAULT_OUTPUT_TOKENS

_TEMPLATE_TOKENS = 64
_BASE_BYTES = 500_000_000
_BYTES_PER_PROCESS = 55_000_000
_BYTES_PER_PROMPT_TOKEN = 32


@dataclass(frozen=True)
class AiperfCommand:
    """Everything except the seed and the folder, which differ in each run."""

    arguments: list[str]
    env: dict[str, str]
    memory_bytes: int
    """An estimate of its peak."""


def planned_requests(job: BenchmarkInput) -> int:
    return job.workload.rows if job.workload else job.benchmark.workload.requests or 0


def warmup_command(job: BenchmarkInput) -> AiperfCommand:
    warmup, context = job.benchmark.warmup, job.endpoint.context_length or 4096
    output_tokens = min(warmup.output_tokens, context // 2)
    input_tokens = max(1, min(warmup.input_tokens, context - output_tokens - _TEMPLATE_TOKENS))
    flags = _generated(input_tokens, output_tokens, warmup.requests)
    return _command(job, 1, warmup.requests, input_tokens * warmup.requests, flags)


def point_command(job: BenchmarkInput, concurrency: int) -> AiperfCommand:
    workload, requests = job.benchmark.workload, planned_requests(job)
    if job.workload is None:
        flags = _generated(workload.input_tokens or 0, workload.output_tokens or 0, requests)
        prompt_tokens = (workload.input_tokens or 0) * requests
    else:
        dataset = "mooncake_trace" if workload.kind == "trace" else "single_turn"
        flags = {"input-file": job.workload.path, "custom-dataset-type": dataset}
        prompt_tokens = job.workload.input_tokens
    if workload.kind == "sharegpt":
        flags["osl"] = workload.output_tokens or DEFAULT_OUTPUT_TOKENS
    else:
        flags["extra-inputs"] = "ignore_eos:true"  # Not min_tokens, which MTP rejects.
    if workload.time_cap_seconds:
        flags["benchmark-duration"] = workload.time_cap_seconds
    return _command(job, concurrency, requests, prompt_tokens, flags)


def _generated(input_tokens: int, output_tokens: int, requests: int) -> dict[str, object]:
    # With fewer entries than requests, prompts would be sent twice and answered from the cache.
    return {
        "isl": input_tokens,
        "isl-stddev": 0,
        "osl": output_tokens,
        "osl-stddev": 0,
        "num-dataset-entries": requests,
    }


def _command(
    job: BenchmarkInput, concurrency: int, requests: int, prompt_tokens: int, own: dict[str, object]
) -> AiperfCommand:
    endpoint = job.endpoint
    processes = min(job.benchmark.processes or concurrency, concurrency)
    flags = {
        "model": endpoint.model,
        "tokenizer": endpoint.tokenizer,
        "tokenizer-revision": endpoint.tokenizer_revision,
        "url": endpoint.url,
        "endpoint-type": "chat",
        "ui": "none",
        "concurrency": concurrency,
        "workers-max": processes,
        "request-count": requests,
        "dataset-sampling-strategy": "sequential",
        "request-timeout-seconds": job.benchmark.request_timeout_seconds,
        **own,
    }
    arguments = ["profile", *(part for flag, value in flags.items() for part in (f"--{flag}", str(value)))]
    arguments += ["--tokenizer-trust-remote-code", "--streaming", "--use-server-token-count"]
    arguments += ["--no-gpu-telemetry", "--no-server-metrics"]
    env = {
        "HF_HUB_OFFLINE": "1",
        "PYTHONUNBUFFERED": "1",
        "AIPERF_HTTP_CONNECTION_LIMIT": str(max(200, concurrency + 8)),
        "AIPERF_HTTP_SO_RCVTIMEO": "120",
        "AIPERF_SERVICE_PROFILE_CONFIGURE_TIMEOUT": "3600",
        "AIPERF_DATASET_CONFIGURATION_TIMEOUT": "3600",
        "AIPERF_SERVICE_REGISTRATION_TIMEOUT": "600",
        "AIPERF_SERVER_METRICS_COLLECTION_FLUSH_PERIOD": "0",
        "AIPERF_RECORD_EXPORT_BATCH_SIZE": "1",  # So that a run that crashes or is killed leaves its records.
    }
    memory_bytes = _BASE_BYTES + processes * _BYTES_PER_PROCESS + prompt_tokens * _BYTES_PER_PROMPT_TOKEN
    return AiperfCommand(arguments, env, memory_bytes)
