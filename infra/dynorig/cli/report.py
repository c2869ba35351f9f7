"""`dynorig report`: results side by side, and against a baseline."""

import math
from pathlib import Path
from typing import Annotated

import typer

from dynorig.cli.limits import Slo, parse_limits
from dynorig.cli.options import Demand
from dynorig_perf.errors import InputError, RunError

DEFAULT_TOLERANCE_PERCENT = 5


def report(
    results: Annotated[
        list[Path], typer.Argument(metavar="RESULT...", help="A result.json, or a folder with one or more under it.")
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write a .html, .md or .csv file.")
    ] = None,
    baseline: Annotated[
        Path | None, typer.Option(metavar="RESULT", help="Exit 1 if a result is worse than this one, or not valid.")
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="PERCENT",
            show_default=str(DEFAULT_TOLERANCE_PERCENT),
            help="How much worse than the baseline a metric may be.",
        ),
    ] = None,
    slo: Slo = None,
    demand: Demand = None,
) -> None:
    """Compare results and name the best one within the SLO, in the terminal or as HTML, Markdown or CSV."""
    from rich.console import Console

    from dynorig_perf import store
    from dynorig_perf.report import files, terminal
    from dynorig_perf.report.baseline import compare
    from dynorig_perf.report.demand import demand_table, measured_capacity, require_usable
    from dynorig_perf.report.runs import name_runs, simulated_mark
    from dynorig_perf.specs import SloSpec

    require_usable(demand)
    if tolerance is not None and baseline is None:
        raise InputError("--tolerance has nothing to apply to. Add --baseline RESULT.")
    if tolerance is not None and not math.isfinite(tolerance):
        raise InputError(f"--tolerance is {tolerance}. Give a percentage, such as {DEFAULT_TOLERANCE_PERCENT}.")
    paths = list({path.resolve(): path for given in results for path in _results_in(given)}.values())
    loaded = [store.load(path) for path in paths]
    limits = parse_limits(SloSpec, "--slo", slo)
    runs = name_runs(loaded, [path.parent for path in paths], limits)
    comparison = None
    if baseline is not None:
        found = store.find(baseline)
        if len(found) > 1:
            raise InputError(f"--baseline {baseline} holds {len(found)} results. Give one, such as {found[-1]}.")
        percent = DEFAULT_TOLERANCE_PERCENT if tolerance is None else tolerance
        comparison = compare(runs, name_runs([store.load(found[0])])[0], percent)
    extra = [demand_table([measured_capacity(run) for run in runs], demand, simulated_mark(runs))] if demand else []
    extra += [comparison.table] if comparison else []
    if output is None:
        terminal.show(loaded, Console(), limits)
    else:
        files.write(output, runs, extra)
        typer.echo(f"Wrote {output}", err=True)
    for table in extra:
        terminal.show_table(table, Console())
    if comparison and comparison.failures:
        raise RunError("\n  ".join(["The baseline is not met.", *comparison.failures]))


def _results_in(given: Path) -> list[Path]:
    """Leaves out the trials of any search below `given`, because most of them replay only a part of the workload."""
    from dynorig.tune.trials import FILE_NAME
    from dynorig_perf import store

    found = store.find(given)
    searches = [file.parent for file in sorted(given.glob(f"*/**/{FILE_NAME}"))]
    others = [path for path in found if not any(path.is_relative_to(folder) for folder in searches)]
    for folder in searches if others else ():
        typer.echo(f"The trials in {folder} are left out. Name that folder to include them.", err=True)
    return others or found
