"""`dynorig run` and `dynorig ladder`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dynorig.cli.options import Sandbox, Sets, Stack, complete_stack, down_command

if TYPE_CHECKING:
    from dynorig.cli.progress import Progress
    from dynorig.lifecycle.runner import Summary


def run(
    stack: Stack,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where result.json goes, in place of results/STACK/RUN-ID.")
    ] = None,
    keep: Annotated[bool, typer.Option("--keep", help="Leave the stack up, with its GPUs on.")] = False,
    again: Annotated[bool, typer.Option("--again", help="Measure finished points again.")] = False,
    sets: Sets = None,
    sandbox: Sandbox = False,
) -> None:
    """Check, deploy, measure, save the result and tear down."""
    from dynorig.cli.signals import attend
    from dynorig.lifecycle.run import run

    progress, interrupts = attend(down_command(stack, sandbox))
    summary = run(stack, progress, interrupts, sets=sets or (), sandbox=sandbox, keep=keep, again=again, out=out)
    _show(summary, progress)
    if keep:
        progress(f"To reach the model on localhost: {summary.port_forward}")
        progress(summary.remains, "yellow")


def ladder(
    stacks: Annotated[
        list[str],
        typer.Argument(
            help="Stacks for the same hardware. All run on the first's cluster.", autocompletion=complete_stack
        ),
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Also write a report: .html, .md or .csv.")
    ] = None,
    sets: Sets = None,
    sandbox: Sandbox = False,
) -> None:
    """Run several stacks in turn on one GPU pool and one model cache, and compare them."""
    from dynorig.cli.report import report
    from dynorig.cli.signals import attend
    from dynorig.lifecycle.folders import require_writable
    from dynorig.lifecycle.run import ladder
    from dynorig_perf.report.files import format_of

    if output:
        format_of(output)
        require_writable(output.absolute().parent, "Give --output another folder.")
    progress, interrupts = attend(down_command(stacks[0], sandbox))
    summary = ladder(stacks, progress, interrupts, sets=sets or (), sandbox=sandbox)
    try:
        _show(summary, progress)
    finally:
        if output and summary.folders:
            report(summary.folders, output=output)


def _show(summary: "Summary", progress: "Progress") -> None:
    from rich.console import Console

    from dynorig_perf import store
    from dynorig_perf.report.terminal import show

    if summary.folders:
        show([store.load(folder) for folder in summary.folders], Console())
    for folder in summary.folders:
        progress(f"The result is in {folder / 'result.json'}")
    summary.raise_failures()
