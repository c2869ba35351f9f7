"""The benchmark that `measure` runs: a short sweep or a recipe's, with `--set` merged over it."""

import functools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import PositiveInt, SecretStr, ValidationError

from dynorig.checks.rules import load, quality
from dynorig.config.errors import ConfigError
from dynorig.config.load import load_plan
from dynorig.config.merge import Tree, at, get, leaves, merge
from dynorig.config.plan import Plan
from dynorig.config.recipes import anchor_paths, is_url
from dynorig.config.stack_config import set_layers
from dynorig.config.validation import problems_of
from dynorig_perf.endpoint import ApiKey
from dynorig_perf.errors import InputError, Problem
from dynorig_perf.model import Spec
from dynorig_perf.secrets import remember
from dynorig_perf.specs import BenchmarkSpec, WorkloadSpec

_SHORT_SWEEP: Tree = {
    "concurrency": [1, 4, 16],
    "warmup": {"requests": 2, "inputTokens": 256, "outputTokens": 16},
    "workload": {"kind": "fixed", "inputTokens": 256, "outputTokens": 64},
}
_REQUESTS, _OPEN_LOOP_REQUESTS = 48, 200
_CAP_SECONDS = 20
_MOST_PROCESSES = 8
_JOB_ONLY = ("enabled", "name", "image", "rerun", "cpus")


class _Serving(Spec):
    context_length: PositiveInt | None = None


class _Keys(Spec):
    benchmark: BenchmarkSpec
    serving: _Serving = _Serving()


@dataclass(frozen=True)
class Settings:
    benchmark: BenchmarkSpec
    context_length: int | None
    """Replaces what the server says."""
    like: Plan | None
    overrides: dict[str, Any]
    warnings: list[Problem]


def read_settings(like: str | None, sets: Sequence[str], cwd: Path) -> Settings:
    """Raises ConfigError with every problem."""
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
    problems += [*load.workload_problems(spec.workload), *load.problems(spec, spec.workload.requests)]
    problems += _source_problems(spec.workload)
    problems += quality.examine(spec, keys.serving.context_length)[1]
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


def _applies(key: str) -> bool:
    section, _, rest = key.partition(".")
    return key == "serving.contextLength" or (section == "benchmark" and rest not in _JOB_ONLY)


def _sized(spec: BenchmarkSpec, *, own_workload: bool) -> BenchmarkSpec:
    """Gives the default workload enough requests for the load, and keeps a slow server's sweep short."""
    top = spec.search.max if spec.search else max(spec.listed_loads)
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
