"""Command lines: writing them from `engineConfig`, and reading those in `serving.args`."""

import contextlib
import json
import re
from collections.abc import Collection, Iterator, Mapping

from pydantic import JsonValue

from dynorig_components.engines._options import Options
from dynorig_components.engines._settings import Settings, cleaned
from dynorig_components.suggestions import closest_key
from dynorig_perf.errors import Problem


def flag_settings(config: Mapping[str, JsonValue], options: Options) -> Settings:
    """One spelling for each flag, however it was copied from a command line. Of two spellings the later wins."""
    settings: Settings = {}
    for key, value in config.items():
        name = key.lstrip("-").replace("_", "-")
        if name not in options and options.get(name.removeprefix("no-")) == "bool" and isinstance(value, bool):
            name, value = name.removeprefix("no-"), not value
        if options.get(name) == "map" and isinstance(value, str):
            with contextlib.suppress(ValueError, RecursionError):
                value = json.loads(value)
        settings[name] = value
    return cleaned(settings)


def as_flags(settings: Settings, options: Options) -> list[str]:
    """Sorted, because Pulumi does not keep the order of keys and a new order would restart the workers."""
    args: list[str] = []
    for name, value in sorted(settings.items()):
        if value is True:
            args.append(f"--{name}")
        elif value is False:
            args += [] if options.get(name) == "switch" else [f"--no-{name}"]
        else:
            args += [f"--{name}", *map(_argument, value if isinstance(value, list) else [value])]
    return args


def _argument(value: JsonValue) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, separators=(",", ":"))


def flags_in(args: list[str], short: Mapping[str, str]) -> list[str]:
    """The long names of the flags, without dashes or a dotted tail. Short flags not in `short` are left out."""
    flags = [match for arg in args if (match := re.match(r"(--?)([A-Za-z][\w-]*)(?:[=.]|$)", arg))]
    return [
        flag[2].replace("_", "-") if flag[1] == "--" else short[flag[2]]
        for flag in flags
        if flag[1] == "--" or flag[2] in short
    ]


def args_problems(
    flags: list[str], options: Options, *, reserved: Mapping[str, str], configured: Collection[str]
) -> Iterator[Problem]:
    """`reserved` maps the flags that dynorig writes to a remedy. `configured` are those it reads in `engineConfig`."""
    for flag in flags:
        name = flag if flag in options else flag.removeprefix("no-")
        if name in reserved:
            yield Problem("serving.args", f"has --{flag}, which is not for this list.", reserved[name])
        elif name in configured:
            message = f"has --{flag}, which dynorig takes from serving.engineConfig."
            yield Problem("serving.args", message, "Set it there, and remove it from this list.")
        elif name not in options:
            guess = closest_key(name, options)
            remedy = f"Did you mean --{guess}?" if guess else "Check that the image's version takes it."
            yield Problem("serving.args", f"has --{flag}, which is not a known flag.", remedy, warning=True)
