"""The options that an engine is known to take, and what is wrong with a user's.

A file in `options/` lists words of the form `name` or `name:kind`. A kind is a key of `_KINDS`, or choices such as
`on|off`. `a.b` is the key `b` of the map `a`; a map with no listed key is not looked into.
`name:=other` is another spelling of `other`.
"""

import functools
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from importlib.resources import files

from pydantic import JsonValue

from dynorig_components.engines._settings import Settings, is_unknown, number
from dynorig_components.suggestions import TYPO, closest_key
from dynorig_perf.errors import Problem

Options = Mapping[str, str]
"""From an option's name to its kind."""

_KINDS: dict[str, tuple[str, Callable[[JsonValue], bool]]] = {
    "any": ("anything", lambda value: True),
    "bool": ("true or false", lambda value: isinstance(value, bool)),
    "switch": ("true or false", lambda value: isinstance(value, bool)),  # A flag that has no `--no-` form.
    "int": ("a whole number", lambda value: number(value) is not None and str(value).removeprefix("-").isdecimal()),
    "float": ("a number", lambda value: number(value) is not None),
    "map": ("a map", lambda value: isinstance(value, dict)),
    "value": ("text or a number", lambda value: not isinstance(value, bool | dict)),
}


@functools.cache
def known_options(*names: str) -> Options:
    texts = [(files(__package__) / "options" / f"{name}.txt").read_text(encoding="utf-8") for name in names]
    words = [word for text in texts for line in text.splitlines() if not line.startswith("#") for word in line.split()]
    return {name: kind or "any" for name, _, kind in (word.partition(":") for word in words)}


def config_key(name: str) -> str:
    return f"engineConfig.{name}"


def shown(value: JsonValue) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:57]}..."


def option_problems(
    settings: Settings, options: Options, *, complete: bool, strict: Collection[str], parent: str = ""
) -> Iterator[Problem]:
    """Checks each option's name and value.

    Another version of the engine may know other names and choices, so those are only warnings, unless `options` is
    `complete` for the image. Within the options named in `strict`, a typo and an unknown choice are always errors.
    """
    for key, value in settings.items():
        name = parent + key
        is_strict = name.partition(".")[0] in strict
        if "." in key and name.rpartition(".")[0] in options:
            yield Problem(config_key(name), "is one key with a dot in it.", "Write it as a key inside its map.")
        elif name not in options:
            guess = closest_key(name, options)
            hint = f"Did you mean {guess}? " if guess else ""
            if complete:
                remedy = "This image does not take it."
            elif is_strict:
                remedy = "To pass an option that dynorig does not know, put it in serving.args."
            else:
                remedy = "Check that the image's version takes it."
            certain = complete or (is_strict and closest_key(name, options, TYPO) is not None)
            yield Problem(config_key(name), "is not a known option of this engine.", hint + remedy, warning=not certain)
        elif is_unknown(value):
            continue
        elif problem := _kind_problem(name, value, options[name], in_config=is_strict, complete=complete):
            yield problem
        elif isinstance(value, dict) and any(option.startswith(f"{name}.") for option in options):
            yield from option_problems(value, options, complete=complete, strict=strict, parent=f"{name}.")


def _kind_problem(name: str, value: JsonValue, kind: str, *, in_config: bool, complete: bool) -> Problem | None:
    choices = kind.split("|")
    wanted, fits = _KINDS.get(kind, (f"one of {', '.join(choices)}", lambda value: value in choices))
    if fits(value):
        return None
    if not in_config and "_" not in name and kind in ("bool", "switch"):
        return Problem(config_key(name), f"has {shown(value)}, but takes no value.", "Remove the value.")
    if not in_config and value is True:
        return Problem(config_key(name), "is without a value.", f"Add {wanted} as the next argument.")
    quote = " Put on and off in quotes, or YAML reads them as true and false." if isinstance(value, bool) else ""
    certain = kind in _KINDS or in_config or complete
    message = f"is {shown(value)}, which the engine {'rejects' if certain else 'may reject'}."
    return Problem(config_key(name), message, f"Use {wanted}.{quote}", warning=not certain)
