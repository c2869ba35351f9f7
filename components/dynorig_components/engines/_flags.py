"""Command lines, for the engines whose `engineConfig` is flags without their dashes."""

import json
from collections.abc import Collection, Mapping

from pydantic import JsonValue

from dynorig_components.engines._settings import Settings, cleaned


def flag_settings(settings: Mapping[str, JsonValue]) -> Settings:
    """`max_num_seqs` and `max-num-seqs` are one flag, and the later spelling wins."""
    return cleaned({key.replace("_", "-"): value for key, value in settings.items()})


def as_flags(settings: Settings, *, negatable: Collection[str]) -> list[str]:
    """`true` is the bare flag; `false` its `--no-` form if it has one, else nothing; a map is one JSON argument."""
    args: list[str] = []
    for name, value in settings.items():
        if value is True:
            args.append(f"--{name}")
        elif value is False:
            args += [f"--no-{name}"] if name in negatable else []
        else:
            values = value if isinstance(value, list) else [value]
            args += [f"--{name}", *(item if isinstance(item, str) else json.dumps(item) for item in values)]
    return args
