"""Checks the probes and the accuracy questions."""

import json
from collections.abc import Iterator
from pathlib import Path

from dynorig.config.errors import shown
from dynorig.config.plan import Plan
from dynorig.config.recipes import PATH_REMEDY, is_url
from dynorig.sandbox.overlay import HUB
from dynorig_perf.errors import Advice, InputError, Problem
from dynorig_perf.quality import wilson_interval
from dynorig_perf.specs import AccuracySpec, BenchmarkSpec
from dynorig_perf.workloads import sha256_of
from dynorig_perf.workloads.questions import GSM8K_ROWS, read_questions

_KEY = "benchmark.accuracy"
_FEW_QUESTIONS = 100
_PARSERS = {"tools": "tool-call-parser", "reasoning": "reasoning-parser"}


def problems(plan: Plan) -> Iterator[Problem]:
    """Settings that cannot work with this deployment."""
    if not plan.benchmark.enabled:
        if plan.benchmark.accuracy:
            message = "is not checked, because benchmark.enabled is false."
            yield Problem(_KEY, message, "Remove it, or enable the benchmark.", warning=True)
        return
    deployment = plan.deployment
    if deployment.groups[0].options.engine.chooses_parsers:
        return
    # A parser may be a flag, an engine option or an environment variable.
    settings = json.dumps([deployment.manifest, deployment.config_maps])
    for probe, parser in _PARSERS.items():
        if probe in plan.benchmark.probes and parser not in settings.lower().replace("_", "-"):
            flag = f"--dyn-{parser}" if deployment.dynamo else f"--{parser}"
            message = f"has `{probe}`, which is likely to fail, because the workers have no {flag}."
            yield Advice("benchmark.probes", message, "Add that argument, or remove the probe.")


def examine(benchmark: BenchmarkSpec, context_length: int | None) -> tuple[int | None, list[Problem]]:
    """Returns the number of questions, if it is known offline, and their problems."""
    if not (spec := benchmark.accuracy):
        return None, []
    count, found = _count(spec)
    if context_length and (spec.output_tokens or 0) >= context_length:
        message = f"is {spec.output_tokens:,}, which leaves no room for a question in a context of {context_length:,}."
        found.append(Problem(f"{_KEY}.outputTokens", message, "Lower it."))
    if spec.min and count and count < _FEW_QUESTIONS:
        low, high = wilson_interval(round(spec.min * count), count)
        message = f"is judged on only {count} questions, so a score at that limit could be {low:.0%} to {high:.0%}."
        found.append(Problem(f"{_KEY}.min", message, f"Ask {_FEW_QUESTIONS} or more.", warning=True))
    return count, found


def _count(spec: AccuracySpec) -> tuple[int | None, list[Problem]]:
    key = f"{_KEY}.source"
    if not spec.source or spec.source.startswith(HUB):
        if (spec.requests or 0) <= GSM8K_ROWS:
            return spec.requests or GSM8K_ROWS, []
        message = f"is {spec.requests:,}, but GSM8K has {GSM8K_ROWS:,} questions."
        return None, [Problem(f"{_KEY}.requests", message, f"Use {GSM8K_ROWS} or fewer.")]
    if spec.source.startswith(("http://", "https://")):
        message = "is not read offline. Staging checks it before any GPU starts."
        return spec.requests, [Advice(key, message, "To check it now, give a local copy.")]
    if is_url(spec.source) or not Path(spec.source).is_file():
        return None, [Problem(key, f"{shown(spec.source)} is neither a file nor an http(s) URL.", PATH_REMEDY)]
    try:
        count = len(read_questions(spec, Path(spec.source), spec.source))
    except InputError as error:
        return None, [Problem(key, str(error), "")]
    if spec.sha256 and (actual := sha256_of(Path(spec.source))) != spec.sha256.lower():
        message = f"is {spec.sha256}, but {spec.source} has {actual}."
        return count, [Problem(f"{_KEY}.sha256", message, "Use the right file, or correct the hash.")]
    return count, []
