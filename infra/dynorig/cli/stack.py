"""The commands that act on a stack: `run`, `ladder`, `down`, `park`, `status`, `logs` and `smoke`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dynorig.cli.options import Sandbox, Sets, Stack, complete_stack, down_command
from dynorig_perf.errors import InputError, RunError
from dynorig_perf.text import printable

if TYPE_CHECKING:
    from dynorig.lifecycle.runner import Summary
    from dynorig.progress import Progress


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
    from dynorig.cli.results import report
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
    from dynorig.clusters import describe_clusters
    from dynorig.lifecycle.stacks import find_stack
    from dynorig.lifecycle.status import status
    from dynorig.progress import Progress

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
    from dynorig.lifecycle.stacks import find_stack
    from dynorig.lifecycle.status import logs
    from dynorig.progress import Progress

    ref = find_stack(stack, sets=sets or (), sandbox=sandbox)
    for name, line in logs(ref, Progress(), follow=follow, tail=tail, pod=pod):
        print(f"[{name}] {printable(line, lines=True)}", flush=True)


def smoke(
    stack: Stack,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Send this instead of a greeting.")] = None,
    probe: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Run this probe, or `all`, and exit 1 if it fails. Can be repeated."),
    ] = None,
    sets: Sets = None,
    sandbox: Sandbox = False,
) -> None:
    """Send a prompt to a running stack, and print the answer. With no option, also run the stack's probes."""
    from dynorig.lifecycle.stacks import find_stack
    from dynorig.lifecycle.status import running_server
    from dynorig.progress import Progress
    from dynorig_perf.probes.features import describe

    names, progress = _probe_names(probe or []), Progress()
    ref = find_stack(stack, sets=sets or (), sandbox=sandbox)
    server = running_server(ref, progress)
    if prompt is not None or not probe:
        answer = server.ask(prompt)
        progress(f"{server.model} answered{' (simulated: mock workers make random text)' if server.simulated else ''}:")
        print(printable(answer, lines=True), flush=True)
    must_pass = True
    if prompt is None and not probe and ref.plan:
        names, must_pass = list(ref.plan.benchmark.probes), ref.plan.benchmark.on_probe_failure == "fail"
    results = server.probe(names)
    for result in results:
        # Without --probe, scripts read the answer alone from stdout.
        (print if probe else progress)(describe(result))
    if must_pass and (failed := [result.name for result in results if result.status == "failed"]):
        raise RunError(f"These probes failed: {', '.join(failed)}.")


def _probe_names(given: list[str]) -> list[str]:
    from dynorig.config.errors import one_of
    from dynorig_perf.probes.features import PROBES

    names = [name.strip().lower() for option in given for name in option.split(",")]
    for name in names:
        if name not in (*PROBES, "all"):
            raise InputError(f"--probe: {name!r} is not a probe. {one_of(name, [*PROBES, 'all'])}")
    return list(PROBES) if "all" in names else names
