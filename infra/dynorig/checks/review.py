"""What `dynorig check` prints: the problems of reading, resolving and checking, all together."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import get_args

from dynorig.checks.estimate import Estimate
from dynorig.checks.findings import Findings, check
from dynorig.checks.rules.model import KvFit, worker_noun
from dynorig.clusters import kind_of
from dynorig.config.errors import ConfigError, presentable
from dynorig.config.load import load_plan
from dynorig.config.plan import Plan
from dynorig_components.specs.deployment import WorkerGroup, WorkerRole
from dynorig_perf.errors import InputError, Problem
from dynorig_perf.secrets import redact_tree


@dataclass(frozen=True)
class Review:
    plan: Plan | None
    """None if the settings do not resolve."""
    findings: Findings

    @property
    def ok(self) -> bool:
        return all(problem.warning for problem in self.findings.problems)

    def as_json(self, **more: object) -> str:
        """`more` are further keys of the document."""
        estimate, totals = self.findings.estimate, self.findings.workload
        workload = totals and {
            "requests": totals.requests,
            "tooLong": totals.too_long,
            "outputTokens": totals.output_tokens,
        }
        document = {
            "ok": self.ok,
            "problems": [asdict(problem) for problem in self.findings.problems],
            "deployment": self.plan and _deployment(self.plan),
            "transport": self.plan and self.plan.transport,
            "kvCache": _kv_json(self.findings.kv_cache),
            "workload": workload,
            "estimate": _estimate(estimate),
            "plan": self.plan and self.plan.model_dump(mode="json"),
        }
        return json.dumps(redact_tree(document | more), indent=2)

    def as_text(self) -> str:
        return "\n".join(self._lines(self.plan)) if self.plan else ""

    def _lines(self, plan: Plan) -> Iterator[str]:
        deployment, estimate, totals = plan.deployment, self.findings.estimate, self.findings.workload
        workers = " + ".join(map(_workers, deployment.groups))
        missing = " and ".join(problem.key for problem in kind_of(plan).missing_for_a_run(plan))
        yield f"{plan.stack} passes the offline checks{f', but cannot run until you set {missing}' if missing else ''}."
        yield f"Serving    {deployment.model} on {deployment.engine}; workers: {workers}; cluster: {plan.cluster.kind}"
        context = f"{deployment.context_length:,} tokens" if deployment.context_length else "the checkpoint's own"
        downloads = ", ".join(dict.fromkeys(each.repository for each in deployment.checkpoints)) or "nothing"
        yield f"Deploys    {deployment.name}; context: {context}; downloads: {downloads}"
        if plan.transport:
            yield f"Transport  {plan.transport}{', with a compute domain' * plan.needs_compute_domain}"
        if totals:
            rejected = (
                f", of which {totals.too_long:,} exceed the context and will be rejected" if totals.too_long else ""
            )
            yield f"Workload   {plan.benchmark.workload.kind}: {totals.requests:,} requests per point{rejected}"
        yield from _titled("KV cache", _kv_lines(self.findings.kv_cache))
        for title, overrides in (("Overrides", plan.overrides), ("Sandbox", plan.sandbox_overrides)):
            yield from _titled(title, (f"{key}: {json.dumps(value)}" for key, value in overrides.items()))
        lines = estimate.arithmetic
        if estimate.gpu_minutes:
            cost = f", {_dollars(estimate.usd)}" if estimate.usd else ""
            lines = [
                f"GPUs held for {'over' if estimate.is_partial else 'about'} {estimate.gpu_minutes:,.0f} min{cost}",
                *(f"  {line}" for line in lines),
            ]
        yield from _titled("Estimate", lines)
        yield from _titled("Weights", estimate.weights.arithmetic if estimate.weights else ())
        if estimate.total_usd and estimate.total_usd != estimate.usd:
            total = f"{'Over' if estimate.is_partial else 'About'} {_dollars(estimate.total_usd)}"
            yield f"Total      {total} for a first run, with the weights"


def review(stack: str, *, sets: Sequence[str] = (), sandbox: bool = False, cwd: Path | None = None) -> Review:
    try:
        plan = load_plan(stack, sets=sets, sandbox=sandbox, cwd=cwd)
    except ConfigError as error:
        explained = {problem.key for problem in error.problems}
        rest = check(error.nearest).problems if error.nearest else []
        problems = [*error.problems, *(problem for problem in rest if problem.key not in explained)]
        return Review(None, Findings(problems, Estimate()))
    except InputError as error:
        return Review(None, Findings(presentable([Problem("STACK", str(error), "")]), Estimate()))
    return Review(plan, check(plan))


def _dollars(usd: float) -> str:
    return f"${usd:,.{0 if usd >= 10 else 2}f}"


def _estimate(estimate: Estimate) -> dict[str, object]:
    """A figure that would leave out a checkpoint is null, except those of the GPUs."""
    weights, is_partial = estimate.weights, estimate.is_partial
    document: dict[str, object] = {
        "gpuMinutes": estimate.gpu_minutes,
        "usd": estimate.usd,
        "totalUsd": None if is_partial else estimate.total_usd,
        "weights": None,
        "arithmetic": [*estimate.arithmetic, *(weights.arithmetic if weights else ())],
    }
    if weights:
        figures = {
            "bytes": weights.known_bytes,
            "downloadMinutes": weights.download_minutes,
            "readMinutes": weights.read_minutes,
            "usd": weights.usd,
            "usdPerDay": weights.usd_per_day,
        }
        document["weights"] = {
            **(dict.fromkeys(figures) if is_partial else figures),
            "unknownSizes": list(weights.unknown_sizes),
        }
    return document


def _titled(title: str, lines: Iterable[str]) -> Iterator[str]:
    return (f"{'' if index else title:<11}{line}" for index, line in enumerate(lines))


def _workers(group: WorkerGroup) -> str:
    count = f"{group.replicas}" if group.role == "aggregated" else f"{group.replicas} {group.role}"
    nodes = f" on {group.nodes} nodes" if group.nodes > 1 else ""
    return f"{count} x {group.gpus} GPU{nodes}" if group.gpus else f"{count} on CPUs"


def _deployment(plan: Plan) -> dict[str, object] | None:
    """Returns None where a part of the answer would be a guess."""
    deployment = plan.deployment
    if not deployment.complete:
        return None
    roles = get_args(WorkerRole)
    return {
        "model": deployment.model,
        "engine": deployment.engine,
        "checkpoints": list(dict.fromkeys(each.repository for each in deployment.checkpoints)),
        "contextLength": deployment.context_length,
        "gpus": deployment.gpus,
        "workers": {role: sum(each.replicas for each in deployment.groups if each.role == role) for role in roles},
    }


def _kv_json(fits: list[KvFit]) -> dict[str, object]:
    """The sizes at the top are those of the last group, which is the one that decodes."""
    workers = [
        {
            "role": fit.group.role,
            "bytesPerToken": fit.size.bytes_per_token,
            "bytesPerSequence": fit.size.bytes_per_sequence,
            "poolBytes": fit.pool_bytes,
            "typicalTokens": fit.typical_tokens,
            "typicalRequests": fit.requests(fit.typical_tokens),
            "longestTokens": fit.longest_tokens,
            "longestRequests": fit.requests(fit.longest_tokens),
        }
        for fit in sorted(fits, key=lambda fit: fit.group.role != "prefill")
    ]
    sizes = {key: workers[-1][key] if workers else None for key in ("bytesPerToken", "bytesPerSequence")}
    return sizes | {"workers": workers}


def _kv_lines(fits: list[KvFit]) -> Iterator[str]:
    if not fits:
        yield "unknown, because the model's layers or the cache's type are not known offline"
    shown = None
    for fit in fits:
        if fit.size != shown:
            shown, each = fit.size, fit.size.bytes_per_sequence
            yield f"{shown.bytes_per_token:,} bytes per token" + (
                f" + {each / 2**20:,.4g} MiB per request" if each else ""
            )
        if fit.pool_bytes is None or not fit.longest_tokens:
            continue
        longest, typical = fit.longest_tokens, fit.typical_tokens
        if typical and typical != longest:
            counts = (
                f"{fit.requests(typical):,} requests of {typical:,} tokens (typical), "
                f"or {fit.requests(longest):,} of {longest:,} (longest)"
            )
        else:
            counts = f"{fit.requests(longest):,} requests of {longest:,} tokens"
        worker = worker_noun(fit.group)
        worker = f"data-parallel rank of a {worker}" if fit.group.model_copies > 1 else worker
        yield f"A {worker}'s {fit.pool_bytes / 2**30:,.1f} GiB hold at most {counts}"
