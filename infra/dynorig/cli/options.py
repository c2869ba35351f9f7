"""The argument and the options that several commands share."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from dynorig_perf.errors import InputError

if TYPE_CHECKING:
    from dynorig_perf.model import Spec

Limits = TypeVar("Limits", bound="Spec")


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
Slo = Annotated[
    list[str] | None,
    typer.Option("--slo", metavar="KEY=LIMIT", help="A key of benchmark.slo, such as ttftMsP50=5000. Repeatable."),
]
Goodput = Annotated[
    list[str] | None,
    typer.Option("--goodput", metavar="KEY=LIMIT", help="A key of benchmark.goodput, such as tpotMs=25. Repeatable."),
]


def parse_limits(spec: type[Limits], option: str, given: Sequence[str] | None) -> Limits | None:
    """Parses an option's values into `spec`. Each is one `KEY=LIMIT`, or several with commas between them."""
    from pydantic import ValidationError

    if not given:
        return None
    keys = {str(field.alias).lower(): str(field.alias) for field in spec.model_fields.values()}
    limits: dict[str, str] = {}
    for pair in ",".join(given).split(","):
        word, _, limit = pair.partition("=")
        if (key := keys.get(word.strip().lower())) is None:
            raise InputError(f"{option} {pair[:60]!r} names no limit. Use one of {', '.join(keys.values())}.")
        if limits.setdefault(key, limit) != limit:
            raise InputError(f"{option} sets {key} twice. Give it once.")
    try:
        return spec.model_validate(limits)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        raise InputError(f"{option} {error['loc'][0]}={str(error['input'])[:60]}: {error['msg']}.") from None
