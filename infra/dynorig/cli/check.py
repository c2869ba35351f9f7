"""`dynorig check`."""

from typing import Annotated

import typer

from dynorig.cli.options import Sandbox, Sets, Stack


def check(
    stack: Stack,
    sets: Sets = None,
    sandbox: Sandbox = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings and the resolved plan as JSON.")] = False,
) -> None:
    """Offline: will it fit, how long will it take, and what will it cost?"""
    from dynorig.checks.review import review

    found = review(stack, sets=sets or (), sandbox=sandbox)
    if as_json:
        typer.echo(found.as_json())
        if not found.ok:
            raise typer.Exit(2)
        return
    for problem in found.findings.problems:
        if problem.warning:
            typer.echo(f"{typer.style('warning:', fg='yellow')} {problem}", err=True)
    found.findings.refuse()
    typer.echo(found.as_text())
