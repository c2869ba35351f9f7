"""Runs every offline check on a plan. `dynorig check` and the Pulumi program both call it."""

from dataclasses import dataclass

from dynorig.checks.estimate import Estimate, estimate
from dynorig.checks.rules import benchmark, fit, names, quality
from dynorig.checks.rules.workload import Totals, examine
from dynorig.clusters import kind_of
from dynorig.config.errors import ConfigError, one_of, presentable, shown
from dynorig.config.plan import Plan
from dynorig_components.engines import ENGINES, engine_for
from dynorig_perf.errors import Problem


@dataclass(frozen=True)
class Findings:
    problems: list[Problem]
    """Errors and warnings."""
    estimate: Estimate
    workload: "Totals | None" = None

    def refuse(self) -> None:
        """Raises an InputError with every problem that is not a warning, if there is one."""
        if errors := [problem for problem in self.problems if not problem.warning]:
            raise ConfigError(errors)


def check(plan: Plan) -> Findings:
    serving = plan.serving
    problems = [*names.problems(plan), *kind_of(plan).problems(plan)]
    problems += quality.problems(plan)
    totals = questions = None
    if plan.benchmark.enabled:
        questions, found = quality.examine(plan.benchmark, plan.serving.context_length)
        problems += found
        totals, found = examine(plan)
        problems += [*found, *benchmark.problems(plan, totals.requests if totals else None)]
    if serving.engine not in ENGINES:
        unknown = Problem(
            "serving.engine", f"{shown(serving.engine)} is not an engine.", one_of(serving.engine, ENGINES)
        )
        return Findings(presentable([unknown, *problems]), Estimate(), totals)
    expected, too_short = estimate(plan, totals, questions)
    engine = engine_for(serving).problems(serving, plan.hardware.gpu_product)
    return Findings(presentable([*fit.problems(plan), *engine, *problems, *too_short]), expected, totals)
