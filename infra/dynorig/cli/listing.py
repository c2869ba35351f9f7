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
    from rich.table import Table
    from rich.text import Text

    from dynorig.config.stack_file import find_root
    from dynorig.lifecycle import catalog

    root = find_root(Path.cwd()) or Path.cwd()
    readers = {Kind.RECIPES: catalog.recipes, Kind.STACKS: catalog.stacks, Kind.RESULTS: catalog.results}
    found = {each.value: read(root) for each, read in readers.items() if kind in (None, each)}
    if as_json:
        typer.echo(json.dumps(found, indent=2))
        return
    console = Console(highlight=False)
    for title, rows in found.items():
        keys = list(dict.fromkeys(key for row in rows for key in row))
        table = Table(box=None, pad_edge=False)
        for key in keys:
            table.add_column(_HEADINGS.get(key, key.capitalize()), overflow="fold")
        for row in rows:
            table.add_row(*(Text(_cell(row.get(key))) for key in keys))
        console.print(f"[bold]{title.capitalize()}[/]", table if rows else "None.", "", sep="\n")


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,.1f}" if isinstance(value, float) else "" if value is None else str(value)
