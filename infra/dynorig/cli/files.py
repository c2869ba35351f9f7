"""The commands that write files for the user to keep: `init`, `import` and `export`."""

import json
import shlex
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from dynorig.cli.options import Sandbox, Sets, Stack
from dynorig_perf.errors import InputError
from dynorig_perf.text import printable

if TYPE_CHECKING:
    from dynorig_perf.traffic.importer import Shape

_PROGRESS_SECONDS = 5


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


def import_(
    log: Annotated[Path, typer.Argument(metavar="LOG", help="JSON Lines of OpenAI-style requests, or CSV.")],
    out: Annotated[Path, typer.Option("--out", "-o", metavar="TRACE", help="The trace to write, as a new file.")],
    tokenizer: Annotated[
        str | None, typer.Option(metavar="T", help="A tokenizer.json, its folder or a Hugging Face repository.")
    ] = None,
    time_unit: Annotated[
        Literal["d", "s", "ms", "us", "ns"] | None, typer.Option(help="The unit of times that are not Unix time.")
    ] = None,
    time_column: Annotated[str | None, typer.Option(metavar="NAME", help="The column or key of arrival times.")] = None,
    input_column: Annotated[str | None, typer.Option(metavar="NAME", help="That of prompt tokens.")] = None,
    output_column: Annotated[str | None, typer.Option(metavar="NAME", help="That of output tokens.")] = None,
) -> None:
    """Turn a request log or a CSV file into a trace of lengths, arrival times and prefix hashes, with no text."""
    from dynorig.progress import Progress
    from dynorig_perf.traffic.importer import import_log
    from dynorig_perf.traffic.logs import Columns

    tokenize = None
    if tokenizer:
        from dynorig_perf.traffic.importer import load_tokenizer

        tokenize = load_tokenizer(tokenizer)
    progress, shown = Progress(), time.monotonic()

    def on_row(count: int) -> None:
        nonlocal shown
        if time.monotonic() - shown > _PROGRESS_SECONDS:
            shown = time.monotonic()
            progress(f"Read {count:,} rows")

    columns = Columns(time_column, input_column, output_column)
    shape = import_log(log, out, columns=columns, time_unit=time_unit, tokenize=tokenize, on_row=on_row)
    for line in _summary(shape, out):
        typer.echo(printable(line))


def export(
    stack: Stack,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="The folder to write.")],
    sets: Sets = None,
    sandbox: Sandbox = False,
) -> None:
    """Write a Kustomize folder that serves the model, with its commit pinned and nothing of the benchmark."""
    from dynorig.config.load import load_settings
    from dynorig.export.folder import export_stack
    from dynorig.progress import Progress
    from dynorig.sandbox.launch import hub_commit

    settings, progress = load_settings(stack, sets=sets or [], sandbox=sandbox), Progress()
    print(export_stack(settings, stack, out, partial(hub_commit, progress=progress), progress), end="")
    print(printable(f"kubectl apply -k {shlex.quote(str(out))} -n NAMESPACE"))


def _summary(shape: "Shape", trace: Path) -> Iterator[str]:
    from dynorig_perf.report.words import number

    workload = f"kind: trace, source: {json.dumps(str(trace.absolute()), ensure_ascii=False)}"
    if shape.seconds:
        span = f"{shape.seconds / 60:,.1f} minutes" if shape.seconds >= 120 else f"{shape.seconds:.1f} seconds"
        yield f"Requests: {shape.requests:,} over {span}, {number(shape.requests / shape.seconds)} req/s"
        workload += ", schedule: timestamps, timeUnit: ms"
    else:
        yield f"Requests: {shape.requests:,}, with no rate: their times are equal or missing (see --time-column)"
    yield f"Input tokens: {_spread(shape.input_lengths)}"
    yield f"Output tokens: {_spread(shape.output_lengths)}"
    if shape.reuse is None:
        yield "Prefix reuse: unknown, because the log holds no prompts. The replay will share nothing"
    else:
        yield f"Prefix reuse: {shape.reuse:.1%} of input tokens"
    yield from (f"Estimated: {count:,} {what}" for what, count in shape.estimated.items())
    yield f"Left out: {'; '.join(f'{count:,} {why}' for why, count in shape.left_out.items()) or 'nothing'}"
    yield "To replay it, put this under `benchmark:` in a recipe:"
    yield f"  workload: {{{workload}}}"


def _spread(lengths: Counter[int]) -> str:
    mean = sum(length * count for length, count in lengths.items()) / lengths.total()
    return f"mean {mean:,.0f}, from {min(lengths):,} to {max(lengths):,}"
