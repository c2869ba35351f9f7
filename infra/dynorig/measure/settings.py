"""What `measure` runs and samples: a short sweep or a recipe's, with `--set`, and the `/metrics` pages and GPUs."""

import functools
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from pydantic import PositiveInt, SecretStr, ValidationError

from dynorig.checks.rules.benchmark import examine, load_problems, workload_problems
from dynorig.config.errors import ConfigError
from dynorig.config.load import load_plan
from dynorig.config.merge import Tree, at, get, leaves, merge
from dynorig.config.plan import Plan
from dynorig.config.recipes import anchor_paths, is_url
from dynorig.config.stack_file import set_layers
from dynorig.config.validation import problems_of
from dynorig_perf.client import NoReplyError, concurrently, in_background
from dynorig_perf.endpoint import ApiKey, Endpoint
from dynorig_perf.errors import InputError, Problem, explain
from dynorig_perf.events import Printer
from dynorig_perf.model import Spec
from dynorig_perf.secrets import remember
from dynorig_perf.specs import BenchmarkSpec, WorkloadSpec
from dynorig_perf.telemetry.poller import TIMEOUT_SECONDS, MetricsUrl
from dynorig_perf.telemetry.samples import SourceRole

_SHORT_SWEEP: Tree = {
    "concurrency": [1, 4, 16],
    "warmup": {"requests": 2, "inputTokens": 256, "outputTokens": 16},
    "workload": {"kind": "fixed", "inputTokens": 256, "outputTokens": 64},
}
_REQUESTS, _OPEN_LOOP_REQUESTS = 48, 200
_CAP_SECONDS = 20
_MOST_PROCESSES = 8
_JOB_ONLY = ("enabled", "name", "image", "rerun", "cpus")
_PATH = "/metrics"


class _Serving(Spec):
    context_length: PositiveInt | None = None


class _Keys(Spec):
    benchmark: BenchmarkSpec
    serving: _Serving = _Serving()


class _PageCheck(NamedTuple):
    """What a page showed before the first point."""

    roles: set[SourceRole]
    problem: str | None


@dataclass(frozen=True)
class Settings:
    benchmark: BenchmarkSpec
    context_length: int | None
    """Replaces what the server says."""
    like: Plan | None
    overrides: dict[str, Any]
    warnings: list[Problem]


def read_settings(like: str | None, sets: Sequence[str], cwd: Path) -> Settings:
    """Applies `sets` to the recipe's benchmark, or else to a short sweep. Raises ConfigError with every problem."""
    plan = load_plan(like, cwd=cwd) if like else None
    problems: list[Problem] = []
    layers = set_layers(sets, problems)
    for layer in layers:
        anchor_paths(layer, cwd)
    overrides = {".".join(path): at(layer, path) for layer in layers for path in leaves(layer)}
    if unused := [key for key in overrides if not _applies(key)]:
        remedy = "It takes serving.contextLength and the benchmark's settings."
        problems += [Problem(key, "has no effect on `measure`, which deploys nothing.", remedy) for key in unused]
        raise ConfigError(problems)
    base = plan.benchmark.model_dump(mode="json", exclude_defaults=True) if plan else _SHORT_SWEEP
    processes = min(_MOST_PROCESSES, max(1, (os.cpu_count() or 1) - 1))
    tree = functools.reduce(merge, layers, {"benchmark": {"processes": processes} | base})
    try:
        keys = _Keys.model_validate(tree)
    except ValidationError as invalid:
        raise ConfigError([*problems, *problems_of(invalid, tree)]) from None
    spec = keys.benchmark
    if not plan and spec.workload.kind == "fixed":
        spec = _sized(spec, own_workload=any(get(layer, "benchmark.workload") for layer in layers))
    problems += [*workload_problems(spec.workload), *load_problems(spec, spec.workload.requests)]
    problems += _source_problems(spec.workload)
    problems += examine(spec, keys.serving.context_length)[1]
    if errors := [problem for problem in problems if not problem.warning]:
        raise ConfigError(errors)
    return Settings(spec, keys.serving.context_length, plan, overrides, problems)


def read_api_key(variable: str | None, header: str | None) -> ApiKey | None:
    """The key that `--api-key-env` names. No message quotes an option's value, which may be the key by mistake."""
    if variable is None:
        if header is not None:
            raise InputError("--api-key-header has no key to send. Name its variable with --api-key-env NAME.")
        return None
    if not (key := os.environ.get(variable, "").strip()):
        raise InputError(
            "--api-key-env names a variable that is empty or not set. "
            "Export the key, and give the variable's name without `$`, such as OPENAI_API_KEY."
        )
    if not re.fullmatch(r"[!-~]+", key):
        raise InputError(f"{variable} holds a space or a character that is not ASCII. Set it to the key alone.")
    if header is not None and not re.fullmatch(r"[\w-]+", header, re.ASCII):
        raise InputError("--api-key-header is not a header's name. Give only the name, such as api-key.")
    remember(key)
    return ApiKey(value=SecretStr(key), header=header or "Authorization")


def metrics_url(text: str) -> str:
    """A `--metrics` option, with `/metrics` if it has no path. No message quotes it, as it may hold a password."""
    try:
        url = urlsplit(text.strip())
        is_plain = url.scheme in ("http", "https") and url.hostname and url.port != 0 and "@" not in url.netloc
    except ValueError:
        is_plain = False
    if not is_plain or url.query or not re.fullmatch(r"[!-~]+", text.strip()):
        raise InputError(
            "--metrics takes an http:// or https:// URL with no password or query, such as http://worker:9090/metrics."
        )
    return f"{url.scheme}://{url.netloc.lower()}{url.path if url.path.strip('/') else _PATH}"


def gpu_ids(text: str | None) -> list[str]:
    """The indexes or UUIDs in a `--local-gpus` option."""
    if text is None:
        return []
    ids = list(dict.fromkeys(part.strip() for part in text.split(",")))
    if not all(re.fullmatch(r"\d+|GPU-[\w-]+", each, re.ASCII) for each in ids):
        raise InputError(f"--local-gpus is {text!r}. List indexes or UUIDs as `nvidia-smi -L` shows them, such as 0,1.")
    if not shutil.which("nvidia-smi"):
        raise InputError(
            "--local-gpus needs nvidia-smi, which is not on PATH. Run on the server's machine, or omit it."
        )
    return ids


def metrics_pages(endpoint: Endpoint, given: Sequence[str], note: Printer) -> list[MetricsUrl]:
    """The pages to poll.

    The server's own is left out if it has no known metric, as on a hosted API, or if the given ones show servers of
    its kind. It is then one of those, under another name or behind a load balancer, and would count twice.
    """
    pages = {url: _page(url, endpoint) for url in [endpoint.url + _PATH, *given]}
    checks = dict(zip(pages, concurrently(_check_page, pages.values()), strict=True))
    for url, (_, problem) in checks.items():
        if problem and url in given:
            note(f"--metrics {url} gave no telemetry before the first point. {problem}")
        elif problem and not given:
            note(f"There are no server metrics at {url}. Turn them on, or pass --metrics URL. {problem}")
    named_roles = {role for url in given for role in checks[url].roles}
    return [page for url, page in pages.items() if url in given or checks[url].roles - named_roles]


def _applies(key: str) -> bool:
    section, _, rest = key.partition(".")
    return key == "serving.contextLength" or (section == "benchmark" and rest not in _JOB_ONLY)


def _sized(spec: BenchmarkSpec, *, own_workload: bool) -> BenchmarkSpec:
    """Gives the default workload enough requests for the load, and keeps a slow server's sweep short."""
    top = spec.heaviest_load
    is_closed_loop = spec.pace == "concurrency"
    requests = max(_REQUESTS, 3 * top) if is_closed_loop else max(_OPEN_LOOP_REQUESTS, 10 * top)
    sizes = {"requests": spec.workload.requests or int(requests)}
    if is_closed_loop and not own_workload:
        sizes["time_cap_seconds"] = _CAP_SECONDS
    return spec.model_copy(update={"workload": spec.workload.model_copy(update=sizes)})


def _source_problems(workload: WorkloadSpec) -> list[Problem]:
    source, key = workload.source, "benchmark.workload.source"
    if not source or source.startswith(("http://", "https://")) or os.path.isfile(source):  # noqa: PTH113
        return []
    message = "cannot be fetched." if is_url(source) else f"{source} is not a file."
    return [Problem(key, message, "Use an http:// or https:// address, or the path of a local file.")]


def _page(url: str, endpoint: Endpoint) -> MetricsUrl:
    """Only a page under the measured URL gets its key and query. Another port or path may be another server's."""
    page = MetricsUrl(url, name=url.partition("://")[2].removesuffix(_PATH), model=endpoint.model)
    is_own = url.startswith(f"{endpoint.url}/") and not re.search(r"\.\.|%", url.removeprefix(endpoint.url))
    return replace(page, api_key=endpoint.api_key, query=endpoint.query) if is_own else page


def _check_page(page: MetricsUrl) -> _PageCheck:
    try:
        # A socket's timeout does not end a reply that keeps trickling in.
        roles = {source.role for source in in_background(page).result(TIMEOUT_SECONDS)}
    except TimeoutError:
        return _PageCheck(set(), f"It does not answer within {TIMEOUT_SECONDS} s.")
    except NoReplyError as error:
        return _PageCheck(set(), f"It does not answer ({error.reason}).")
    except Exception as error:  # Telemetry never fails a run.
        return _PageCheck(set(), explain(error))
    return _PageCheck(roles, None if roles else "It has no metric of vLLM, SGLang, TensorRT-LLM, llama.cpp or Dynamo.")
