"""`dynorig down` and `dynorig park`."""

from pathlib import Path
from typing import Annotated

import typer

from dynorig.cli.options import Sandbox, Sets, Stack, down_command
from dynorig_perf.errors import InputError


def down(
    stack: Stack,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Save the latest result to this folder.")] = None,
    without_state: Annotated[
        bool, typer.Option("--without-state", help="Delete an EKS cluster whose state is lost, by its tags.")
    ] = False,
    sets: Sets = None,
    sandbox: Sandbox = False,
) -> None:
    """Release the GPUs, save the results and destroy everything else."""
    from dynorig.cli.signals import attend
    from dynorig.lifecycle.down import down, down_without_state

    if without_state:
        if out:
            raise InputError("--out: only the stack's state says where its result is. Leave out one of the two.")
        down_without_state(stack, attend(down_command(stack, sandbox))[0], sets=sets or (), sandbox=sandbox)
        return
    down(stack, *attend(down_command(stack, sandbox)), sets=sets or (), sandbox=sandbox, out=out)


def park(stack: Stack, sets: Sets = None, sandbox: Sandbox = False) -> None:
    """Release the GPUs, and keep the cluster and the downloaded model for a later run."""
    from dynorig.cli.signals import attend
    from dynorig.lifecycle.down import park

    park(stack, *attend(down_command(stack, sandbox)), sets=sets or (), sandbox=sandbox)
