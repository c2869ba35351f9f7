"""`dynorig analyze`: the verdict on any AIPerf export."""

from pathlib import Path
from typing import Annotated

import typer

from dynorig_perf.errors import InputError, RunError


def analyze(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="AIPerf's artifact folder, or its records file.")],
    gpus: Annotated[int, typer.Option("--gpus", min=1, metavar="N", help="How many GPUs served the requests.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the point as JSON.")] = False,
    max_failed_percent: Annotated[
        float,
        typer.Option(min=0, max=100, metavar="PERCENT", help="The share of requests that may fail or be cut short."),
    ] = 1,
) -> None:
    """Judge an AIPerf export from its per-request records. Exits 1 if it is not valid."""
    import json
    import math

    from rich.console import Console

    from dynorig_perf import export, store, verdict
    from dynorig_perf.report import terminal, words

    if math.isnan(max_failed_percent):
        raise InputError("--max-failed-percent is not a number. Give a percentage, such as 1.")
    records = export.find_records(folder)
    result, stored = store.owner_of(records.parent)
    simulated = result is not None and result.simulated
    point = verdict.judge(records, gpus=gpus, max_failed_percent=max_failed_percent)
    if stored is not None and not stored.valid and point.valid:
        # The run saw what the records cannot show, such as a worker's restart.
        problems = [f"The run found this point not valid. {' '.join(stored.problems)}".strip()]
        point = verdict.judge(records, gpus=gpus, max_failed_percent=max_failed_percent, problems=problems)
    if as_json:
        typer.echo(json.dumps(point.model_dump(mode="json") | {"simulated": result and result.simulated}, indent=2))
    else:
        terminal.show_point(point, str(records.parent), Console(), simulated=simulated)
    if not point.valid:
        raise RunError(words.plain(f"{records.parent} is not valid. {' '.join(point.problems)}"))
