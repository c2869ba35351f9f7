"""Runs the pairs and prints their medians, ratios and spread."""

import json
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from bench import commands, diagnosis, endpoint, gpu_time, telemetry, tune
from bench.pair import Pair

_SUITES = {
    "tune": tune.against_all,
    "point": gpu_time.one_point,
    "sweep": gpu_time.sweep,
    "sharegpt": gpu_time.sharegpt_sweep,
    "check": commands.check_start,
    "preview": commands.preview,
    "scale": commands.scale,
    "import": commands.import_log,
    "report": commands.report,
    "measure": endpoint.sweep,
    "capacity": endpoint.capacity,
    "telemetry": telemetry.cost,
    "diagnosis": diagnosis.planted_causes,
    "tune-cpu": tune.on_cpus,
}


def main(
    suites: Annotated[list[str] | None, typer.Argument(help=f"Some of {', '.join(_SUITES)}; all if none.")] = None,
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    if unknown := set(suites or []) - _SUITES.keys():
        raise typer.BadParameter(f"{', '.join(unknown)} is not one of {', '.join(_SUITES)}.")
    pairs: list[Pair] = []
    for name in suites or _SUITES:
        typer.echo(f"Measuring {name}", err=True)
        with tempfile.TemporaryDirectory(prefix="dynorig-bench-") as folder:
            measured = _SUITES[name](Path(folder))
        # All suites take over an hour, so an interruption must not lose the finished ones.
        for pair in measured:
            typer.echo(" | ".join(pair.as_row()), err=True)
        pairs += measured
    if as_json:
        print(json.dumps([pair.as_json() for pair in pairs], indent=2))
    else:
        table = Table("Measure", "Median (range)", "Against", "Median (range)", "Ratio", "Goal", box=box.MARKDOWN)
        for pair in pairs:
            table.add_row(*pair.as_row())
        Console(width=200).print(table)
    raise typer.Exit(0 if all(pair.is_met for pair in pairs) else 1)


typer.run(main)
