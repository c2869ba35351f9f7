"""`dynorig check`."""

from typing import TYPE_CHECKING, Annotated

import typer

from dynorig.cli.options import Sandbox, Sets, complete_stack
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
) -> None:
    """Check stacks offline, and estimate their time and cost."""
    from dynorig.checks.review import review

    if len(stacks) > 1:
        if any("=" not in text for text in sets or ()):  # Then its value was taken for a stack.
            raise InputError("--set: has no `=`. Write KEY=VALUE, such as serving.workers=4.")
        _compare({stack: review(stack, sets=sets or (), sandbox=sandbox) for stack in stacks}, as_json=as_json)
        return
    found = review(stacks[0], sets=sets or (), sandbox=sandbox)
    if as_json:
        typer.echo(found.as_json())
        if not found.ok:
            raise typer.Exit(2)
        return
    _warn(found)
    found.findings.refuse()
    typer.echo(found.as_text())


def _warn(found: "Review", prefix: str = "") -> None:
    for problem in found.findings.problems:
        if problem.warning:
            typer.echo(f"{typer.style('warning:', fg='yellow')} {prefix}{problem}", err=True)


def _compare(reviews: dict[str, "Review"], *, as_json: bool) -> None:
    import json

    from rich.console import Console

    from dynorig.checks.comparison import compare, published_cost
    from dynorig_perf.report.terminal import show_table

    if as_json:
        documents = [
            {"stack": name, **json.loads(found.as_json()), "published": published_cost(found.plan).as_json()}
            for name, found in reviews.items()
        ]
        typer.echo(json.dumps(documents, indent=2))
        raise typer.Exit(0 if all(found.ok for found in reviews.values()) else 2)
    for name, found in reviews.items():
        _warn(found, f"{name}: ")
    show_table(compare(reviews), Console())
    problems = [(name, problem) for name, found in reviews.items() for problem in found.findings.problems]
    if errors := [f"{name}: {problem}" for name, problem in problems if not problem.warning]:
        raise InputError("\n".join(errors))
