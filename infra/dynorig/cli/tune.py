"""`dynorig tune` and `dynorig predict`."""

import json
import shlex
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from dynorig.cli.options import Sandbox, Sets, Stack, Vary, complete_stack, down_command
from dynorig_perf.errors import InputError, RunError


def tune(
    stack: Stack,
    vary: Vary = None,
    budget: Annotated[
        str | None, typer.Option(metavar="AMOUNT", help="The most to spend on GPUs, such as 300usd or 90m.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the order, the minutes and the dollars.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the totals of --dry-run as JSON.")] = False,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where the files go, in place of results/STACK/tune.")
    ] = None,
    sets: Sets = None,
    sandbox: Sandbox = False,
) -> None:
    """Find the best variant of a stack on one GPU pool, within a budget. The same command resumes a search."""
    from rich.console import Console

    from dynorig.cli.signals import attend
    from dynorig.lifecycle.folders import locked
    from dynorig.lifecycle.stacks import StackRef
    from dynorig.tune import outputs, tuner
    from dynorig.tune.prepare import prepare, require_enough
    from dynorig.tune.schedule import Schedule
    from dynorig.tune.trials import FILE_NAME
    from dynorig.tune.variants import describe, expand, including
    from dynorig_perf.report.terminal import show_table

    if as_json and not dry_run:
        raise InputError(f"--json needs --dry-run. A search writes its outcome to {FILE_NAME}.")
    space = expand(stack, sets=sets or (), sandbox=sandbox, vary=vary or ())
    folder = out or space.settings.root / "results" / space.settings.file.name / ("tune-sandbox" if sandbox else "tune")
    space = including(space, tuner.confirmed_variants(folder))
    progress, interrupts = attend(down_command(stack, sandbox))
    if dry_run:
        with tempfile.TemporaryDirectory() as scratch:
            prepared = prepare(space, Path(scratch), progress, budget=budget, offline=True)
        earlier = tuner.earlier_trials(prepared, folder)
        schedule = Schedule(prepared, earlier)
        if as_json:
            typer.echo(json.dumps(schedule.as_json(), indent=2))
        else:
            typer.echo(schedule.headline)
            show_table(schedule.as_table(), Console())
        if not earlier:
            require_enough(prepared, schedule.costs)
        return
    with locked(folder):
        cluster = StackRef.of(space.settings).cluster(None)
        price = cluster.ask_price(progress) if cluster else None
        prepared = prepare(space, folder, progress, budget=budget, price=price)
        for dropped in prepared.space.dropped:
            progress(f"Rejected, {describe(dropped.overrides)}: {dropped.reason}", "yellow")
        tuned = tuner.tune(prepared, folder, progress, interrupts)
    console = Console()
    show_table(outputs.trials_table(prepared, tuned.tuning, narrow=console.width < 100), console)
    if tuned.tuning.finished:
        command = shlex.join(["dynorig", "run", str(folder / "best.yaml"), *["--sandbox"] * sandbox])
        progress(f"The report is {folder / 'report.html'}. To run the best variant: {command}")
    else:
        progress(f"The trials are in {folder / FILE_NAME}. The same command resumes the search.", "yellow")
    tuned.summary.raise_failures()
    if not tuned.tuning.finished:
        raise RunError("\n".join(filter(None, [tuned.tuning.conclusion, tuned.summary.remains])))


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
    from rich.console import Console

    from dynorig.progress import Progress
    from dynorig.tune.predict import shortlist
    from dynorig.tune.variants import expand
    from dynorig_perf.report.terminal import show_table

    spaces = [expand(stack, sets=sets or (), sandbox=sandbox, vary=vary or ()) for stack in dict.fromkeys(stacks)]
    found = shortlist(spaces, Progress())
    if as_json:
        typer.echo(json.dumps(found.as_json(), indent=2))
    else:
        show_table(found.as_table(), Console())
