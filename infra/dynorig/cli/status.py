"""`dynorig status` and `dynorig logs`."""

from typing import Annotated

import typer

from dynorig.cli.options import Sandbox, Sets, Stack, complete_stack
from dynorig_perf.errors import InputError
from dynorig_perf.text import printable


def status(
    stack: Annotated[
        str | None,
        typer.Argument(help="A stack. Without one, list every cluster in the region.", autocompletion=complete_stack),
    ] = None,
    region: Annotated[
        str | None, typer.Option(metavar="NAME", help="The AWS region to list. Defaults to the one of your profile.")
    ] = None,
    sets: Sets = None,
    sandbox: Sandbox = False,
) -> None:
    """Show what is running, what it costs and until when."""
    from dynorig.cli.progress import Progress
    from dynorig.clusters import describe_clusters
    from dynorig.lifecycle.stacks import find_stack
    from dynorig.lifecycle.status import status

    if stack is None:
        if sets or sandbox:
            raise InputError("--set and --sandbox need a stack. `dynorig list stacks` names them.")
        print(*map(printable, describe_clusters(region)), sep="\n")
    elif region:
        raise InputError(f"--region is for listing clusters. The stack {stack} has its own aws:region.")
    else:
        lines = status(find_stack(stack, sets=sets or (), sandbox=sandbox), Progress())
        print(printable("\n".join(lines), lines=True))


def logs(
    stack: Stack,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new lines, until Ctrl-C.")] = False,
    tail: Annotated[int, typer.Option(min=1, metavar="N", help="Start with each pod's last N lines.")] = 100,
    pod: Annotated[
        str, typer.Option(metavar="TEXT", help="Only pods whose name contains this, such as `worker`.")
    ] = "",
    sets: Sets = None,
    sandbox: Sandbox = False,
) -> None:
    """Print the logs of a stack's workers, frontend and Jobs."""
    from dynorig.cli.progress import Progress
    from dynorig.lifecycle.stacks import find_stack
    from dynorig.lifecycle.status import logs

    ref = find_stack(stack, sets=sets or (), sandbox=sandbox)
    for name, line in logs(ref, Progress(), follow=follow, tail=tail, pod=pod):
        print(f"[{name}] {printable(line, lines=True)}", flush=True)
