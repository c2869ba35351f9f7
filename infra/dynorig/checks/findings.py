"""Runs every offline check on a plan. `dynorig check` and the Pulumi program both call it."""

from dataclasses import dataclass, field

from dynorig.checks.estimate import Estimate, estimate
from dynorig.checks.rules import benchmark, fit, manifest, model, names, quality
from dynorig.checks.rules.serving import disaggregation_problems, engine_problems
from dynorig.checks.rules.workload import Totals, examine
from dynorig.clusters import kind_of
from dynorig.config.errors import ConfigError, one_of, presentable, shown
from dynorig.config.plan import Plan
from dynorig_components.engines import ENGINES
from dynorig_components.specs.serving import ServingSpec
from dynorig_perf.errors import Problem


@dataclass(frozen=True)
class Findings:
    problems: list[Problem]
    """Errors and warnings."""
    estimate: Estimate
    workload: "Totals | None" = None
    kv_cache: list[model.KvFit] = field(default_factory=list)
    """For each worker group. Empty if the cache cannot be sized."""

    def refuse(self) -> None:
        """Raises an InputError with every problem that is not a warning, if there is one."""
        if errors := [problem for problem in self.problems if not problem.warning]:
            raise ConfigError(errors)


def check(plan: Plan) -> Findings:
    serving = plan.serving
    problems = [*names.problems(plan), *kind_of(plan).problems(plan)]
    if isinstance(serving, ServingSpec) and serving.engine not in ENGINES:
        unknown = f"{shown(serving.engine)} is not an engine.", one_of(serving.engine, ENGINES)
        return Findings(presentable([Problem("serving.engine", *unknown), *problems]), Estimate())
    problems += quality.problems(plan)
    totals = questions = None
    if plan.benchmark.enabled:
        questions, found = quality.examine(plan.benchmark, plan.deployment.context_length)
        problems += found
        totals, found = examine(plan)
        problems += [*found, *benchmark.problems(plan, totals.requests if totals else None)]
    expected, too_short = estimate(plan, totals, questions)
    kv_cache = []
    if isinstance(serving, ServingSpec) or manifest.fit_can_be_checked(plan):
        kv_cache = model.kv_fits(plan, *((totals.typical_tokens, totals.longest_tokens) if totals else (None, None)))
        fits = [*fit.problems(plan), *model.problems(plan, kv_cache), *disaggregation_problems(plan)]
    else:
        fits = []
    if isinstance(serving, ServingSpec):
        problems = [*fits, *engine_problems(plan, serving), *problems]
    else:
        problems = [*manifest.problems(plan), *fits, *problems]
    if faked := plan.deployment.faked_acceptance:
        key = plan.deployment.groups[0].key
        remedy = "The result is marked, because real traffic would be slower and the answers are not the model's."
        problems.append(Problem(key, f"fakes draft acceptance with {' and '.join(faked)}.", remedy, warning=True))
    return Findings(presentable([*problems, *too_short]), expected, totals, kv_cache)
