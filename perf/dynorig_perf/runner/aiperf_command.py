"""AIPerf's flags and environment for a warm-up and for a point."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from dynorig_perf.consistency import PromptPlan
from dynorig_perf.endpoint import V1, ApiKey, Query
from dynorig_perf.job.inputs import BenchmarkInput
from dynorig_perf.runner.aiperf_hooks import BLOCK_TOKENS_VARIABLE
from dynorig_perf.specs import MOST_CONNECTIONS, memory_bytes, worker_processes
from dynorig_perf.workloads import LONG_TEMPLATE_TOKENS
from dynorig_perf.workloads.trace import BLOCK_TOKENS

_UNKNOWN_CONTEXT_TOKENS = 4096
_GRACE_MARGIN_SECONDS = 10

Flags = dict[str, object]
"""A flag whose value is True takes no argument."""


@dataclass(frozen=True)
class AiperfCommand:
    """Everything except the seed and the folder, which differ in each run."""

    arguments: list[str]
    env: dict[str, str]
    memory_bytes: int
    """An estimate of its peak."""
    api_key: ApiKey | None = None
    query: Query | None = None
    needs_prefix: bool = False
    """Whether its input file holds literal prompts, which the server's cache may have seen."""


def planned_requests(job: BenchmarkInput) -> int:
    return job.workload.rows if job.workload else job.benchmark.workload.requests or 0


def forces_length(job: BenchmarkInput) -> bool:
    return job.benchmark.workload.forces_length and job.endpoint.abilities.ignore_eos


def prompt_plan(job: BenchmarkInput) -> PromptPlan:
    workload, staged = job.benchmark.workload, job.workload
    if staged is None:
        return PromptPlan(job.endpoint.context_length, tokens=workload.input_tokens)
    lengths = {}
    if workload.kind == "trace" and staged.conversations == staged.rows:
        with Path(staged.path).open(encoding="utf-8") as file:
            for place, row in enumerate(map(json.loads, file)):
                if row.get("session_id") is not None:  # AIPerf numbers only the rows that have no name.
                    return PromptPlan(job.endpoint.context_length)
                lengths[place] = row.get("input_length")
    return PromptPlan(job.endpoint.context_length, tokens_by_row=lengths)


def warmup_command(job: BenchmarkInput) -> AiperfCommand:
    warmup, context = job.benchmark.warmup, job.endpoint.context_length or _UNKNOWN_CONTEXT_TOKENS
    output_tokens = min(warmup.output_tokens, context // 2)
    input_tokens = max(1, min(warmup.input_tokens, context - output_tokens - LONG_TEMPLATE_TOKENS))
    flags = _generated(input_tokens, output_tokens, warmup.requests)
    return _command(job, {"concurrency": 1}, warmup.requests, input_tokens * warmup.requests, flags)


def point_command(job: BenchmarkInput, load: float) -> AiperfCommand:
    """`load` is a concurrency or a request rate, as the spec's `pace` says."""
    workload, staged, requests = job.benchmark.workload, job.workload, planned_requests(job)
    if staged is None:
        prefix = workload.shared_prefix_tokens or 0
        flags = _generated((workload.input_tokens or 0) - prefix, workload.output_tokens or 0, requests)
        flags |= {"prefix-prompt-pool-size": 1, "prefix-prompt-length": prefix} if prefix else {}
        prompt_tokens = (workload.input_tokens or 0) * requests
    else:
        flags = {"input-file": staged.path, "custom-dataset-type": "mooncake_trace"}
        if 0 < staged.conversations < requests and not workload.schedule:
            # With only a request count, AIPerf starts the first conversations again while the last ones finish.
            flags["conversation-num"] = staged.conversations
        prompt_tokens = staged.input_tokens
    if forces_length(job):
        flags["extra-inputs"] = "ignore_eos:true"  # Not min_tokens, which MTP rejects.
    if workload.time_cap_seconds:
        flags["benchmark-duration"] = workload.time_cap_seconds
        # AIPerf records nothing of a request that it cancels, so each gets the time to end or to time out.
        flags["benchmark-grace-period"] = job.benchmark.request_timeout_seconds + _GRACE_MARGIN_SECONDS
    paces: dict[str, Flags] = {
        "concurrency": {"concurrency": int(load)},
        "requestRate": {"request-rate": load, "arrival-pattern": "poisson"},
        "timestamps": {"fixed-schedule": True, "fixed-schedule-auto-offset": True},
    }
    command = _command(job, paces[job.benchmark.pace], requests, prompt_tokens, flags)
    if (block_tokens := workload.block_tokens or (staged and staged.block_tokens)) not in (None, BLOCK_TOKENS):
        command.env[BLOCK_TOKENS_VARIABLE] = str(block_tokens)
    # Also where the engine's own cache is off, as it often is beside one such as KVBM or LMCache.
    return replace(command, needs_prefix=workload.kind == "sharegpt")


def _generated(input_tokens: int, output_tokens: int, requests: int) -> Flags:
    # With fewer entries than requests, prompts would be sent twice and answered from the cache.
    return {
        "isl": input_tokens,
        "isl-stddev": 0,
        "osl": output_tokens,
        "osl-stddev": 0,
        "num-dataset-entries": requests,
    }


def _command(job: BenchmarkInput, pace: Flags, requests: int, prompt_tokens: int, own: Flags) -> AiperfCommand:
    endpoint, concurrency = job.endpoint, pace.get("concurrency")
    in_flight = concurrency if isinstance(concurrency, int) else requests  # An open loop may have them all in flight.
    processes = worker_processes(job.benchmark, in_flight, is_closed_loop=bool(concurrency))
    flags = {
        "model": endpoint.model,
        "tokenizer": endpoint.tokenizer,
        "tokenizer-revision": endpoint.tokenizer_revision,
        "url": endpoint.url,
        "endpoint-type": "chat",
        "custom-endpoint": endpoint.api_path != V1 and f"{endpoint.api_path}/chat/completions",
        "ui": "none",
        **pace,
        "workers-max": processes,
        "request-count": requests,
        "dataset-sampling-strategy": "sequential",
        "request-timeout-seconds": job.benchmark.request_timeout_seconds,
        **own,
        "tokenizer-trust-remote-code": endpoint.trust_tokenizer_code,
        "streaming": True,
        "use-server-token-count": endpoint.abilities.usage,
        "use-legacy-max-tokens": not endpoint.abilities.max_completion_tokens,
        "connection-reuse-strategy": not endpoint.abilities.keep_alive and "never",
        "no-gpu-telemetry": True,
        "no-server-metrics": True,
    }
    arguments = ["profile"]
    for flag, value in flags.items():
        if str(value).startswith("-"):  # As a word of its own, it would be read as a flag.
            arguments.append(f"--{flag}={value}")
        elif value is not False:
            arguments += [f"--{flag}"] if value is True else [f"--{flag}", str(value)]
    env = {
        "HF_HUB_OFFLINE": "1",
        "PYTHONUNBUFFERED": "1",
        "AIPERF_HTTP_CONNECTION_LIMIT": str(min(max(200, in_flight + 8), MOST_CONNECTIONS)),
        "AIPERF_HTTP_SO_RCVTIMEO": "120",
        "AIPERF_SERVICE_PROFILE_CONFIGURE_TIMEOUT": "3600",
        "AIPERF_DATASET_CONFIGURATION_TIMEOUT": "3600",
        "AIPERF_SERVICE_REGISTRATION_TIMEOUT": "600",
        "AIPERF_SERVER_METRICS_COLLECTION_FLUSH_PERIOD": "0",
        "AIPERF_RECORD_EXPORT_BATCH_SIZE": "1",  # So that a run that crashes or is killed leaves its records.
    }
    return AiperfCommand(arguments, env, memory_bytes(processes, prompt_tokens), endpoint.api_key, endpoint.query)
