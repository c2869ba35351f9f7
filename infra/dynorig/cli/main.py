"""Registers the commands, and turns failures into messages and exit codes.

Each command imports what it needs when it runs, so that `check` and `--help` start fast.
"""

import copy
import functools
import io
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from dynorig.cli import sandbox
from dynorig.cli.check import check, preview, render
from dynorig.cli.files import export, import_, init
from dynorig.cli.measure import measure
from dynorig.cli.results import analyze, list_, report
from dynorig.cli.stack import down, ladder, logs, park, run, smoke, status
from dynorig.cli.tune import predict, tune
from dynorig_perf.errors import InputError, RunError
from dynorig_perf.secrets import redact
from dynorig_perf.text import printable


def _reporting_interrupts(command: Callable[..., None]) -> Callable[..., None]:
    """Typer ends quietly on Ctrl-C, but the user must be told whether GPUs are still on."""

    @functools.wraps(command)
    def wrapped(*args: Any, **options: Any) -> None:
        try:
            command(*args, **options)
        except KeyboardInterrupt as interrupt:
            print(printable(redact(f"Interrupted. {interrupt}".strip()), lines=True), file=sys.stderr)
            raise typer.Exit(130) from None

    return wrapped


app = typer.Typer(
    help="From an LLM serving recipe to a benchmark result one can trust, and back to zero GPUs.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # They print local variables, which may hold a token.
    context_settings={"help_option_names": ["-h", "--help"]},
)
_STACK_COMMANDS = (run, check, render, preview, smoke, status, logs, park, down)
for _command in (init, *_STACK_COMMANDS, measure, ladder, predict, tune, analyze, report, export):
    app.command(_command.__name__)(_reporting_interrupts(_command))
app.command("import")(_reporting_interrupts(import_))
app.command("list")(list_)
app.add_typer(sandbox.app, name="sandbox")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"dynorig {version('dynorig')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    invoked = copy.copy(app)
    # Typer would build the parser of every command.
    if named := [command for command in app.registered_commands if command.name in sys.argv[1:2]]:
        invoked.registered_commands, invoked.registered_groups = named, []
    try:
        invoked()
    except (InputError, RunError, OSError) as failure:
        print(printable(redact(f"error: {failure}"), lines=True), file=sys.stderr)
        sys.exit(2 if isinstance(failure, InputError) else 1)
