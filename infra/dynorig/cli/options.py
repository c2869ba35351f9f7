"""The argument and options that every stack command shares."""

import shlex
from pathlib import Path
from typing import Annotated

import typer


def complete_stack(incomplete: str) -> list[str]:
    from dynorig.config.recipes import bundled_names
    from dynorig.config.stack_file import find_root
    from dynorig.lifecycle.catalog import stack_names

    names = {*stack_names(find_root(Path.cwd()) or Path.cwd()), *bundled_names()}
    return sorted(name for name in names if name.startswith(incomplete))


def down_command(stack: str, sandbox: bool) -> str:
    return f"dynorig down {shlex.quote(stack)}{' --sandbox' if sandbox else ''}"


Stack = Annotated[
    str, typer.Argument(help="A file in stacks/, a bundled recipe or a recipe file.", autocompletion=complete_stack)
]
Sets = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting for this command only. The value is YAML."),
]
Sandbox = Annotated[bool, typer.Option("--sandbox", help="Use the local sandbox, with state of its own.")]
Demand = Annotated[
    float | None,
    typer.Option(metavar="RPS", help="Show the GPUs and dollars a month that serve this many requests a second."),
]
Vary = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=LIST", help="A setting and its values, in place of tune.vary. It can be repeated."),
]
