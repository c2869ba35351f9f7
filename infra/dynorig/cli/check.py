"""The commands that review a stack offline: `check`, `render` and `preview`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dynorig.cli.options import Demand, Sandbox, Sets, Stack, complete_stack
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

    if demand is not None:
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


def render(stack: Stack, sets: Sets = None, sandbox: Sandbox = False) -> None:
    """Print the Kubernetes manifests that `up` would apply, without secrets."""
    import logging

    from dynorig.checks.findings import check
    from dynorig.config.invocation import SANDBOX_VARIABLE
    from dynorig.config.load import load_plan
    from dynorig.config.stack_file import REGION
    from dynorig.config.yaml_text import dump_yaml
    from dynorig_perf.secrets import redact_tree

    plan = load_plan(stack, sets=sets or [], sandbox=sandbox)
    check(plan).refuse()

    from dynorig.offline.mocks import manifests
    from dynorig.program.provenance import manifest_changes
    from dynorig.program.stack import deploy

    logging.disable()  # The program would warn that GPUs are on.
    os.environ.setdefault(SANDBOX_VARIABLE, "sandbox")
    values = dict.fromkeys(plan.deployment.secret_keys, "")
    config = {REGION: plan.region} if plan.region else {}
    objects = manifests(lambda: deploy(plan, worker_values=values, results=Path("results")), plan.stack, config)
    objects = [each if _is_job_code(each) else redact_tree(each) for each in objects]
    served = (plan.deployment.manifest["kind"], plan.deployment.name)
    applied = next((each for each in objects if (each["kind"], each["metadata"]["name"]) == served), None)
    if changes := manifest_changes(plan, applied):
        print("# dynorig makes these changes to serving.manifest:", *changes, sep="\n#   ")
    print(dump_yaml(*objects, explicit_start=True), end="")


def preview(
    stack: Stack,
    base: Annotated[
        str | None,
        typer.Option(metavar="REF", help="Compare with this branch or commit. --set applies to the working tree only."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print Pulumi's own plan.")] = False,
    sets: Sets = None,
    sandbox: Sandbox = False,
) -> None:
    """Show what an update would do, as Markdown. It needs no credentials."""
    from dynorig.preview.comparison import open_comparison
    from dynorig.preview.markdown import render
    from dynorig.progress import Progress

    with open_comparison(stack, base, sets=sets or [], sandbox=sandbox, progress=Progress()) as comparison:
        typer.echo(comparison.pulumi_plan() if as_json else render(comparison.outcome()))


def _demand_json(found: "Review", demand: float | None) -> dict[str, object]:
    if not demand:
        return {}
    from dynorig.checks.comparison import published_capacity
    from dynorig_perf.report.demand import size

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


def _is_job_code(manifest: dict[str, Any]) -> bool:
    """Such a ConfigMap holds only dynorig's own source, which has no credential but has lines that look like one."""
    return manifest["kind"] == "ConfigMap" and all(
        name.startswith(("dynorig_perf.", "dynorig_components.")) for name in manifest.get("data") or [""]
    )
