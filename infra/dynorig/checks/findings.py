"""Runs every offline check on a plan. `dynorig check` and the Pulumi program both call it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from dynorig.checks.estimate import Estimate, estimate
from dynorig.checks.rules import (
    benchmark,
    credentials,
    fit,
    manifest,
    model,
    names,
    pod_patch,
    serving,
    transport,
    workload,
)
from dynorig.checks.rules.workload import Totals
from dynorig.clusters import kind_of
from dynorig.config.errors import ConfigError, presentable
from dynorig.config.plan import Plan
from dynorig_perf.errors import Advice, Problem


@dataclass(frozen=True)
class Findings:
    problems: list[Problem]
    """Errors and warnings."""
    estimate: Estimate
    workload: Totals | None = None
    kv_cache: list[model.KvFit] = field(default_factory=list)
    """For each worker group. Empty if the cache cannot be sized."""

    def refuse(self) -> None:
        """Raises an InputError with every problem that is not a warning, if there is one."""
        if errors := [problem for problem in self.problems if not problem.warning]:
            raise ConfigError(errors)


def result_warnings(problems: Iterable[Problem]) -> list[str]:
    """The warnings that a result records. Each counts as changing what the figures mean, unless it is `Advice`."""
    return [f"{each.key}: {each.message}" for each in problems if each.warning and not isinstance(each, Advice)]


def check(plan: Plan) -> Findings:
    # A cluster's warnings are about getting and paying for nodes.
    of_cluster = [Advice(**vars(each)) if each.warning else each for each in kind_of(plan).problems(plan)]
    problems = [*credentials.problems(plan), *names.problems(plan), *of_cluster, *benchmark.quality_problems(plan)]
    problems += pod_patch.problems(plan)
    totals = questions = None
    if plan.benchmark.enabled:
        questions, of_questions = benchmark.examine(plan.benchmark, plan.deployment.context_length)
        totals, of_workload = workload.examine(plan)
        problems += [*of_questions, *of_workload, *workload.warmup_problems(plan), *fit.job_problems(plan, totals)]
        requests, conversations = (totals.requests, totals.conversations) if totals else (None, None)
        problems += benchmark.load_problems(plan.benchmark, requests, conversations)
    kv_cache, of_fit = [], []
    if plan.deployment.complete:
        kv_cache = model.kv_fits(plan, totals)
        of_fit = [*fit.problems(plan), *model.problems(plan, kv_cache)]
    expected, of_time = estimate(plan, totals, questions)
    of_serving = [*serving.problems(plan), *transport.problems(plan)]
    problems = [*manifest.problems(plan), *of_fit, *of_serving, *problems, *of_time]
    return Findings(presentable(problems), expected, totals, kv_cache)
