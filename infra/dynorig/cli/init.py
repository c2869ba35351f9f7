"""`dynorig init`."""

from pathlib import Path
from typing import Annotated

import typer

from dynorig_perf.errors import InputError
from dynorig_perf.text import printable


def init(
    name: Annotated[str, typer.Argument(help="The name of the new recipe and stack.")],
    model: Annotated[
        str | None, typer.Option(metavar="REPO", help="A Hugging Face model, as owner/name or owner/name@revision.")
    ] = None,
    manifest: Annotated[Path | None, typer.Option(metavar="FILE", help="A DynamoGraphDeployment file.")] = None,
    result: Annotated[Path | None, typer.Option(metavar="FILE", help="A result.json to reproduce.")] = None,
    instance: Annotated[
        str | None, typer.Option(metavar="TYPE", help="The EC2 instance type. Defaults to the cheapest that fits.")
    ] = None,
) -> None:
    """Write a recipe and a stack for your own model, your manifest or a published result."""
    from dynorig.checks.review import review
    from dynorig.config.stack_file import find_root
    from dynorig.scaffold import draft
    from dynorig.scaffold.from_manifest import from_manifest
    from dynorig.scaffold.from_model import from_model
    from dynorig.scaffold.from_result import from_result

    if [model, manifest, result].count(None) != 2:
        raise InputError("Give exactly one of --model, --manifest and --result.")
    root = find_root(Path.cwd()) or Path.cwd()
    draft.require_free_name(root, name)
    instance = instance and draft.known_instance(instance)
    if manifest:
        drafted = from_manifest(root, manifest, instance)
    elif result:
        drafted = from_result(name, result, instance)
    else:
        drafted = from_model(name, model or "", instance)
    for path in draft.write(root, name, drafted):
        typer.echo(f"Wrote {path.relative_to(root)}")
    if not find_root(root):
        typer.echo("This folder has another project's files, so only dynorig's commands can run the stack here.")
    for note in drafted.notes:
        typer.echo(printable(note, lines=True))
    found = review(name)
    for problem in found.findings.problems:
        typer.echo(f"{'warning' if problem.warning else 'to fix'}: {problem}", err=True)
    if found.ok:
        typer.echo(f"\n{found.as_text()}\n\nTry it with `dynorig run {name} --sandbox`.")
    else:
        typer.echo(f"Edit recipes/{name}.yaml, and then run `dynorig check {name}`.")
