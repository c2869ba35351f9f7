"""`dynorig list`."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

_HEADINGS = {"gpus": "GPUs", "bestOutputTokensPerSecond": "Best tok/s"}


class Kind(StrEnum):
    RECIPES = "recipes"
    STACKS = "stacks"
    RESULTS = "results"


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


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,.1f}" if isinstance(value, float) else "" if value is None else str(value)
