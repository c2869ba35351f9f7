"""`python -m scripts.command_reference` writes the table of commands that ends docs/commands.md."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from typer.main import get_command

from dynorig.cli.main import app

_MARK = "<!-- The rest of this page is written by `python -m scripts.command_reference`. -->"
_SHARED_OPTIONS = ("--set", "--sandbox")
"""The page describes these once."""


def with_current_table(page: str) -> str:
    rows = ["| Command | Purpose | Options |", "|---|---|---|", *_rows(get_command(app))]
    return "\n".join([page.partition(_MARK)[0] + _MARK, "", *rows, ""])


def _rows(group: Any, *parents: str) -> Iterator[str]:
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _rows(command, *parents, name)
            continue
        usage = [*parents, name]
        options = []
        for parameter in command.params:
            if parameter.param_type_name == "argument":
                word = parameter.metavar or parameter.name.upper()
                usage.append(word if parameter.required else f"[{word}]")
            elif parameter.opts[0] not in _SHARED_OPTIONS:
                options.append(f"`{parameter.opts[0]}`")
        yield f"| `{' '.join(usage)}` | {' '.join(command.help.split())} | {', '.join(options)} |"


if __name__ == "__main__":
    path = Path("docs/commands.md")
    path.write_text(with_current_table(path.read_text(encoding="utf-8")), encoding="utf-8")
