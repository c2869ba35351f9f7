"""`dynorig check`."""

from typing import TYPE_CHECKING, Annotated

import typer

from dynorig.cli.options import Demand, Sandbox, Sets, complete_stack
from dynorig_perf.errors import InputError

if TYPE_CHECKING:
    from dynorig.checks.review import Review


def check(
    stacks: Annotated[
        list[str],
        typer.Argument(metavar="STACK...", help="One stack, or several to compare.", autocompletion=complete_stack),
    ],
    sets: Sets = None,
    sandbox: Sandbox = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings and the resolved plan as JSON.")] = False,
    demand: Demand = None,
) -> None:
    """Check stacks offline, and estimate their time and cost."""
    from dynorig.checks.review import review
    from dynorig_perf.report.demand import require_usable

    require_usable(demand)
    if len(stacks) > 1:
        if any("=" not in text for text in sets or ()):  # Then its value was taken for a stack.
            raise InputError("--set: has no `=`. Write KEY=VALUE, such as serving.workers=4.")
        _compare({stack: review(stack, sets=sets or (), sandbox=sandbox) for stack in stacks}, demand, as_json=as_json)
        return
    found = review(stacks[0], sets=sets or (), sandbox=sandbox)
    if as_json:
        typer.echo(found.as_json(**_demand_json(found, demand)))
        if not found.ok:
            raise typer.Exit(2)
        return
    _warn(found)
    found.findings.refuse()
    typer.echo(found.as_text())
    if demand:
        typer.echo()
        _show_demand({stacks[0]: found}, demand)


def _demand_json(found: "Review", demand: float | None) -> dict[str, object]:
    from dynorig.checks.comparison import published_capacity
    from dynorig_perf.report.demand import size

    if not demand:
        return {}
    fleet = size(published_capacity("", found), demand)
    return {"demand": fleet and {"nodes": fleet.nodes, "gpus": fleet.gpus, "usdPerMonth": fleet.usd_per_month}}


def _show_demand(reviews: dict[str, "Review"], demand: float) -> None:
    from rich.console import Console

    from dynorig.checks.comparison import published_capacity
    from dynorig_perf.report.demand import demand_table
    from dynorig_perf.report.terminal import show_table

    show_table(demand_table([published_capacity(*each) for each in reviews.items()], demand), Console())


def _warn(found: "Review", prefix: str = "") -> None:
    for problem in found.findings.problems:
        if problem.warning:
            typer.echo(f"{typer.style('warning:', fg='yellow')} {prefix}{problem}", err=True)


def _compare(reviews: dict[str, "Review"], demand: float | None, *, as_json: bool) -> None:
    import json

    from rich.console import Console

    from dynorig.checks.comparison import compare, published_cost
    from dynorig_perf.report.terminal import show_table

    if as_json:
        documents = [
            {"stack": name, **json.loads(found.as_json()), "published": published_cost(found.plan).as_json()}
            | _demand_json(found, demand)
            for name, found in reviews.items()
        ]
        typer.echo(json.dumps(documents, indent=2))
        raise typer.Exit(0 if all(found.ok for found in reviews.values()) else 2)
    for name, found in reviews.items():
        _warn(found, f"{name}: ")
    show_table(compare(reviews), Console())
    if demand:
        _show_demand(reviews, demand)
    problems = [(name, problem) for name, found in reviews.items() for problem in found.findings.problems]
    if errors := [f"{name}: {problem}" for name, problem in problems if not problem.warning]:
        raise InputError("\n".join(errors))
