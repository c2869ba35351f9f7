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
    "check": commands.check_start,
    "preview": commands.preview,
    "scale": commands.scale,
    "import": commands.import_log,
    "measure": endpoint.sweep,
    "capacity": endpoint.capacity,
    "telemetry": telemetry.cost,
    "report": commands.report,
    "point": gpu_time.one_point,
    "sweep": gpu_time.sweep,
    "diagnosis": diagnosis.planted_causes,
    "tune": tune.against_all,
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
            pairs += _SUITES[name](Path(folder))
    if as_json:
        print(json.dumps([pair.as_json() for pair in pairs], indent=2))
    else:
        table = Table("Measure", "Median (range)", "Against", "Median (range)", "Ratio", "Goal", box=box.MARKDOWN)
        for pair in pairs:
            table.add_row(*pair.as_row())
        Console(width=200).print(table)
    raise typer.Exit(0 if all(pair.is_met for pair in pairs) else 1)


typer.run(main)
