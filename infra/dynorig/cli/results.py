"""The commands that read results: `report`, `analyze` and `list`."""

import json
import math
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dynorig.cli.options import Demand, Goodput, Slo, parse_limits
from dynorig_perf.errors import InputError, RunError
from dynorig_perf.text import printable

if TYPE_CHECKING:
    from dynorig_perf.report.runs import Run

_DEFAULT_TOLERANCE_PERCENT = 5
_MAX_GPUS = _MAX_HOURLY_USD = 1_000_000
_HEADINGS = {"gpus": "GPUs", "bestOutputTokensPerSecond": "Best tok/s"}


class Kind(StrEnum):
    RECIPES = "recipes"
    STACKS = "stacks"
    RESULTS = "results"


def report(
    results: Annotated[
        list[Path], typer.Argument(metavar="RESULT...", help="A result.json, or a folder with one or more under it.")
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write a .html, .md or .csv file.")
    ] = None,
    baseline: Annotated[
        list[Path] | None,
        typer.Option(metavar="RESULT", help="Exit 1 if a result is worse than the median of these, or not valid."),
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="PERCENT",
            show_default=str(_DEFAULT_TOLERANCE_PERCENT),
            help="How far a metric may be from the baseline, or from its usual value.",
        ),
    ] = None,
    slo: Slo = None,
    demand: Demand = None,
    history: Annotated[
        bool, typer.Option("--history", help="Show the runs by date, and mark where a metric left its usual range.")
    ] = False,
) -> None:
    """Compare results and name the best one within the SLO, in the terminal or as HTML, Markdown or CSV."""
    from rich.console import Console

    from dynorig_perf import store
    from dynorig_perf.report import files, terminal
    from dynorig_perf.report.baseline import compare_with_several
    from dynorig_perf.report.demand import demand_table, measured_capacity, require_usable
    from dynorig_perf.report.history import follow, history_of, series
    from dynorig_perf.report.runs import name_runs, simulated_mark
    from dynorig_perf.specs import SloSpec

    require_usable(demand)
    if tolerance is not None and not baseline and not history:
        raise InputError("--tolerance has nothing to apply to. Add --baseline RESULT or --history.")
    if tolerance is not None and not math.isfinite(tolerance):
        raise InputError(f"--tolerance is {tolerance}. Give a percentage, such as {_DEFAULT_TOLERANCE_PERCENT}.")
    paths = _find(results)
    loaded = [store.load(path) for path in paths.values()]
    limits = parse_limits(SloSpec, "--slo", slo)
    runs = name_runs(loaded, [path.parent for path in paths.values()], limits)
    comparison = None
    percent = _DEFAULT_TOLERANCE_PERCENT if tolerance is None else tolerance
    if baseline:
        others = _find(baseline)
        earlier = name_runs([store.load(path) for path in others.values()])
        judged, reference = _sides(dict(zip(paths, runs, strict=True)), dict(zip(others, earlier, strict=True)))
        comparison = compare_with_several(judged, reference, percent)
    histories = [follow(each, percent) for each in series(runs)] if history else []
    # The details of every night would bury the history.
    shown = [each[-1].run for each in histories] or runs
    extra = [demand_table([measured_capacity(run) for run in shown], demand, simulated_mark(shown))] if demand else []
    conclusion, tables = history_of(histories)
    if history and comparison and comparison.failures:
        conclusion += " The baseline is not met."  # Noisy nights widen the usual range, but not this limit.
    extra += tables
    extra += [comparison.table] if comparison else []
    if output is None and not history:
        terminal.show(loaded, Console(), limits)
    elif output:
        files.write(output, runs if files.format_of(output) == ".csv" else shown, extra, conclusion, histories)
        typer.echo(f"Wrote {output}", err=True)
    if conclusion:
        typer.secho(f"{conclusion}\n", bold=True)
    for table in extra:
        terminal.show_table(table, Console())
    if comparison and comparison.failures:
        raise RunError("\n  ".join(["The baseline is not met.", *comparison.failures]))


def analyze(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="AIPerf's artifact folder or records file, for each point.")
    ],
    gpus: Annotated[
        int | None, typer.Option("--gpus", min=1, max=_MAX_GPUS, metavar="N", help="How many GPUs served the requests.")
    ] = None,
    slo: Slo = None,
    goodput: Goodput = None,
    hourly_usd: Annotated[
        float | None, typer.Option(min=0, max=_MAX_HOURLY_USD, metavar="D", help="The hourly price of all those GPUs.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write a result.json for `report`. The run is named after DIR.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the point as JSON, or a list of several.")] = False,
    max_failed_percent: Annotated[
        float,
        typer.Option(min=0, max=100, metavar="PERCENT", help="The share of requests that may fail or be cut short."),
    ] = 1,
) -> None:
    """Compute and verify the metrics of AIPerf exports, from their per-request records. Exits 1 if one is not valid."""
    from rich.console import Console

    from dynorig.lifecycle.folders import locked
    from dynorig_perf import analysis
    from dynorig_perf.report import terminal
    from dynorig_perf.report.runs import name_runs
    from dynorig_perf.search import small_samples
    from dynorig_perf.specs import GoodputSpec, SloSpec

    for option, value in {"--max-failed-percent": max_failed_percent, "--hourly-usd": hourly_usd or 0}.items():
        if math.isnan(value):
            raise InputError(f"{option} is not a number. Give one, such as 1.")
    limits, good = parse_limits(SloSpec, "--slo", slo), parse_limits(GoodputSpec, "--goodput", goodput)
    if limits and limits.good_percent and not good:
        raise InputError("--slo goodPercent needs limits for each request. Add --goodput, such as ttftMs=2000.")
    terms = analysis.AnalysisOptions(gpus, max_failed_percent, limits, good, hourly_usd)
    exports = list(
        {each.records.resolve(): each for each in (analysis.analyze(path, terms) for path in folders)}.values()
    )
    result = analysis.as_result(exports, terms, (out or exports[0].records.parent).resolve().name)
    if out:
        with locked(out):
            typer.echo(f"Wrote {analysis.save(result, exports, out)}", err=True)
    if as_json:
        points = [
            point.model_dump(mode="json")
            | {"simulated": each.owner and each.owner.simulated, "notes": result.notes + small_samples([point], limits)}
            for point, each in zip(result.points, exports, strict=True)
        ]
        typer.echo(json.dumps(points if len(folders) > 1 else points[0], indent=2))
    elif len(exports) == 1:
        terminal.show_point(name_runs([result])[0], str(exports[0].records.parent), Console())
    else:
        terminal.show([result], Console())
    if broken := [each for each in exports if not each.point.valid]:
        lines = (f"{each.records.parent} is not valid. {' '.join(each.point.problems)}" for each in broken)
        raise RunError("\n".join(map(printable, lines)))


def list_(
    kind: Annotated[Kind | None, typer.Argument(help="List only these.", case_sensitive=False)] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List the recipes, stacks and saved results."""
    from rich.console import Console

    from dynorig.config.stack_file import find_root
    from dynorig.lifecycle import catalog
    from dynorig_perf.report.builder import Row, build
    from dynorig_perf.report.terminal import show_table

    root = find_root(Path.cwd()) or Path.cwd()
    readers = {Kind.RECIPES: catalog.recipes, Kind.STACKS: catalog.stacks, Kind.RESULTS: catalog.results}
    found = {each.value: read(root) for each, read in readers.items() if kind in (None, each)}
    if as_json:
        typer.echo(json.dumps(found, indent=2))
        return
    for title, entries in found.items():
        cells = ({_HEADINGS.get(key, key.capitalize()): _cell(value) for key, value in e.items()} for e in entries)
        show_table(build(title.capitalize(), map(Row, cells), notes=[] if entries else ["None."]), Console())


def _sides(results: dict[Path, "Run"], baseline: dict[Path, "Run"]) -> tuple[list["Run"], list["Run"]]:
    """The runs to judge, and those to judge them by. If both name the same runs, the newest is judged."""
    from dynorig_perf.report.runs import by_date

    if len(baseline) == 1 and results.keys() != baseline.keys():
        return [*results.values()], [*baseline.values()]
    judged = {path: run for path, run in results.items() if path not in baseline} or results
    if results.keys() == baseline.keys():
        newest = by_date([*results.values()])[-1]
        judged = {path: run for path, run in results.items() if run is newest}
    return [*judged.values()], [run for path, run in baseline.items() if path not in judged]


def _find(given: list[Path]) -> dict[Path, Path]:
    """Each result's file once, by its real path."""
    return {path.resolve(): path for each in given for path in _results_in(each)}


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


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,.1f}" if isinstance(value, float) else "" if value is None else str(value)
