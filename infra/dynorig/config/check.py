"""Everything that can be found wrong with a plan offline. `dynorig check` and the Pulumi program both call it."""

from dataclasses import dataclass

from dynorig.aws import rules
from dynorig.config.plan import Plan
from dynorig.config.refusal import RefusalError
from dynorig_components.engines import engine_for
from dynorig_perf.errors import Problem


@dataclass(frozen=True)
class Estimate:
    gpu_minutes: float | None = None
    usd: float | None = None


@dataclass(frozen=True)
class Findings:
    problems: list[Problem]
    estimate: Estimate

    def refuse(self) -> None:
        if errors := [problem for problem in self.problems if not problem.warning]:
            raise RefusalError(errors)


def check(plan: Plan) -> Findings:
    return Findings([*engine_for(plan.serving).problems(plan.serving), *rules.problems(plan)], Estimate())
