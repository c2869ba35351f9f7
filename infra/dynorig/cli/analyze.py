"""`dynorig analyze`: checks any AIPerf export, and computes its metrics."""

from pathlib import Path
from typing import Annotated

import typer

from dynorig.cli.limits import Goodput, Slo, parse_limits
from dynorig_perf.errors import InputError, RunError
from dynorig_perf.text import printable

_MAX_GPUS = _MAX_HOURLY_USD = 1_000_000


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
    import json
    import math

    from rich.console import Console

    from dynorig.lifecycle.folders import locked
    from dynorig_perf import analysis
    from dynorig_perf.report import terminal
    from dynorig_perf.report.runs import name_runs
    from dynorig_perf.small_samples import small_samples
    from dynorig_perf.specs import GoodputSpec, SloSpec

    for option, value in {"--max-failed-percent": max_failed_percent, "--hourly-usd": hourly_usd or 0}.items():
        if math.isnan(value):
            raise InputError(f"{option} is not a number. Give one, such as 1.")
    limits, good = parse_limits(SloSpec, "--slo", slo), parse_limits(GoodputSpec, "--goodput", goodput)
    if limits and limits.good_percent and not good:
        raise InputError("--slo goodPercent needs limits for each request. Add --goodput, such as ttftMs=2000.")
    terms = analysis.Terms(gpus, max_failed_percent, limits, good, hourly_usd)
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
