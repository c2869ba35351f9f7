"""`dynorig down` and `dynorig park`."""

from pathlib import Path
from typing import Annotated

import typer

from dynorig.cli.options import Sandbox, Sets, Stack, down_command


def down(
    stack: Stack,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Save the latest result to this folder.")] = None,
    sets: Sets = None,
    sandbox: Sandbox = False,
) -> None:
    """Release the GPUs, save the results and destroy everything else."""
    from dynorig.cli.signals import attend
    from dynorig.lifecycle.down import down

    down(stack, *attend(down_command(stack, sandbox)), sets=sets or (), sandbox=sandbox, out=out)


def park(stack: Stack, sets: Sets = None, sandbox: Sandbox = False) -> None:
    """Release the GPUs, and keep the cluster and the downloaded model for a later run."""
    from dynorig.cli.signals import attend
    from dynorig.lifecycle.down import park

    park(stack, *attend(down_command(stack, sandbox)), sets=sets or (), sandbox=sandbox)
