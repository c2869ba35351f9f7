"""Command lines: writing them from `engineConfig`, and reading those in `serving.args`."""

import contextlib
import json
import re
from collections.abc import Collection, Iterator, Mapping

from pydantic import JsonValue

from dynorig_components.engines._options import Options, shown
from dynorig_components.engines._settings import Settings, cleaned, merged
from dynorig_components.specs.serving import ServingSpec
from dynorig_components.suggestions import closest_key
from dynorig_perf.errors import Problem


class Flags:
    """The settings of an engine whose `engineConfig` holds command-line flags."""

    def __init__(self, serving: ServingSpec, options: Options, *, abbreviations: bool = False) -> None:
        self.options, self._args = options, serving.args
        self.in_config = flag_settings(serving.engine_config, options, abbreviations=abbreviations)
        self.in_args = flag_settings(settings_in(serving.args), options, abbreviations=abbreviations)
        self.effective = merged(self.in_config, self.in_args)

    def command_line(self, defaults: Settings, derived: Settings) -> list[str]:
        """The user's settings override `defaults`, and `derived` overrides `engineConfig`."""
        unset = {name: value for name, value in defaults.items() if name not in self.effective}
        return _as_flags(unset | self.in_config | derived, self.options) + self._args


def flag_settings(config: Mapping[str, JsonValue], options: Options, *, abbreviations: bool = False) -> Settings:
    """Gives each flag one spelling, however it was copied from a command line. Of two spellings the later wins.

    With `abbreviations`, a prefix of exactly one flag means that flag, as it does in argparse.
    """
    settings: Settings = {}
    for key, value in config.items():
        name, dot, tail = key.lstrip("-").partition(".")
        name = name.replace("_", "-")
        longer = [option for option in options if option.startswith(name)] if abbreviations else []
        if len(longer) == 1:
            name = longer[0]
        if options.get(name, "").startswith("="):
            name = options[name][1:]
        name += dot + tail
        if name not in options and options.get(name.removeprefix("no-")) == "bool" and isinstance(value, bool):
            name, value = name.removeprefix("no-"), not value
        if options.get(name) == "map" and isinstance(value, str):
            with contextlib.suppress(ValueError, RecursionError):
                value = json.loads(value)
        settings[name] = value
    return cleaned(settings)


def _as_flags(settings: Settings, options: Options) -> list[str]:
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


def _split(args: list[str]) -> list[tuple[str, list[str]]]:
    """Returns each flag with its values. Values that precede every flag come first, under an empty name."""
    flags: list[tuple[str, list[str]]] = [("", [])]
    for arg in args:
        if flag := re.fullmatch(r"(--?[A-Za-z][\w.-]*)(?:=(.*))?", arg, re.DOTALL):
            flags.append((flag[1], [] if flag[2] is None else [flag[2]]))
        else:
            flags[-1][1].append(arg)
    return flags


def settings_in(args: list[str]) -> Settings:
    """Reads a command line into the form of `engineConfig`. The keys keep their dashes."""
    return {flag: values[0] if len(values) == 1 else [*values] or True for flag, values in _split(args)[1:]}


def form_problems(args: list[str]) -> Iterator[Problem]:
    """Each item reaches the engine as one argument, because no shell splits it."""
    if joined := [arg for arg in args if re.match(r"--?[A-Za-z][\w.-]*\s", arg)]:
        remedy = "Make the flag and its value two items, or join them with =."
        yield Problem("serving.args", f"has {shown(joined[0])} as one item, which the engine rejects.", remedy)
    elif one_dash := [arg for arg in args if re.match(r"-(?!no-)[a-z]{2,}(-[a-z]+)+(=|$)", arg)]:
        yield Problem("serving.args", f"has {shown(one_dash[0])} with one dash.", "Write a long flag with two.")
    elif stray := _split(args)[0][1]:
        remedy = "List only flags and their values. dynorig writes the command and the model."
        yield Problem("serving.args", f"starts with {shown(stray[0])}, which is not a flag.", remedy)


def args_problems(
    flags: Settings, options: Options, *, reserved: Mapping[str, str], configured: Collection[str]
) -> Iterator[Problem]:
    """`reserved` maps the flags that dynorig writes to a remedy. `configured` are those it reads in `engineConfig`."""
    for key, value in flags.items():
        flag = key.partition(".")[0]
        kind = options.get(key, "any")
        name = flag if flag in options else flag.removeprefix("no-")
        if name in reserved:
            yield Problem("serving.args", f"has --{flag}, which cannot be set here.", reserved[name])
        elif name in configured:
            message = f"has --{flag}, which dynorig takes from serving.engineConfig."
            yield Problem("serving.args", message, "Set it there, and remove it from this list.")
        elif kind in ("bool", "switch") and not isinstance(value, bool):
            yield Problem(
                "serving.args", f"gives {shown(value)} to --{flag}, which takes no value.", "Remove the value."
            )
        elif kind not in ("any", "bool", "switch") and value is True:
            yield Problem("serving.args", f"has --{flag} without a value.", "Add the value as the next item.")
        elif name not in options:
            guess = closest_key(name, options)
            remedy = f"Did you mean --{guess}?" if guess else "Check that the image's version takes it."
            yield Problem("serving.args", f"has --{flag}, which is not a known flag.", remedy, warning=True)
