"""`dynorig preview`."""

from typing import Annotated

import typer

from dynorig.cli.options import Sandbox, Sets, Stack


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
    from dynorig.cli.progress import Progress
    from dynorig.preview.comparison import open_comparison
    from dynorig.preview.markdown import render

    with open_comparison(stack, base, sets=sets or [], sandbox=sandbox, progress=Progress()) as comparison:
        typer.echo(comparison.pulumi_plan() if as_json else render(comparison.outcome()))
