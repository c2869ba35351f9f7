"""The argument and options that every stack command shares."""

from typing import Annotated

import typer

Stack = Annotated[str, typer.Argument(help="A file in stacks/ or, outside a project, a bundled recipe.")]
Sets = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting for this command only. The value is YAML."),
]
Sandbox = Annotated[bool, typer.Option("--sandbox", help="Use the local sandbox, with state of its own.")]
