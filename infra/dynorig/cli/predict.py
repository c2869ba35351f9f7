"""`dynorig predict`."""

from typing import Annotated

import typer

from dynorig.cli.options import Sandbox, Sets, Vary, complete_stack


def predict(
    stacks: Annotated[
        list[str], typer.Argument(metavar="STACK...", help="The stacks to rank.", autocompletion=complete_stack)
    ],
    vary: Vary = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the predictions as JSON, best first.")] = False,
    sets: Sets = None,
    sandbox: Sandbox = False,
) -> None:
    """Rank a stack's variants on a CPU, by replaying its workload in virtual time."""
    import json

    from rich.console import Console

    from dynorig.cli.progress import Progress
    from dynorig.tune.shortlist import shortlist
    from dynorig.tune.variants import expand
    from dynorig_perf.report.terminal import show_table

    spaces = [expand(stack, sets=sets or (), sandbox=sandbox, vary=vary or ()) for stack in dict.fromkeys(stacks)]
    found = shortlist(spaces, Progress())
    if as_json:
        typer.echo(json.dumps(found.as_json(), indent=2))
    else:
        show_table(found.as_table(), Console())
