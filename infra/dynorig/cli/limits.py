"""The `--slo` and `--goodput` options of the commands that have no stack."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from dynorig_perf.errors import InputError

if TYPE_CHECKING:
    from dynorig_perf.model import Spec

Limits = TypeVar("Limits", bound="Spec")
Slo = Annotated[
    list[str] | None,
    typer.Option("--slo", metavar="KEY=LIMIT", help="A key of benchmark.slo, such as ttftMsP50=5000. Repeatable."),
]
Goodput = Annotated[
    list[str] | None,
    typer.Option("--goodput", metavar="KEY=LIMIT", help="A key of benchmark.goodput, such as tpotMs=25. Repeatable."),
]


def parse_limits(spec: type[Limits], option: str, given: Sequence[str] | None) -> Limits | None:
    """Each value is one `KEY=LIMIT`, or several with commas between them."""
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
