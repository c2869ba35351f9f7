"""Reports many problems as one error, and formats values for its messages."""

from collections.abc import Iterable
from dataclasses import replace

from dynorig.config.plan import Plan
from dynorig_components.suggestions import closest
from dynorig_perf.errors import InputError, Problem
from dynorig_perf.secrets import redact
from dynorig_perf.text import printable

_LISTED = 50


class ConfigError(InputError):
    """Every problem that was found. None of them shows a credential."""

    def __init__(self, problems: Iterable[Problem], nearest: Plan | None = None) -> None:
        self.problems = presentable(problems)
        self.nearest = nearest
        """The plan without the rejected settings, so that the rest of it can be checked too."""
        lines = [str(problem).strip() for problem in self.problems[:_LISTED]]
        if len(self.problems) > _LISTED:
            lines.append(f"and {len(self.problems) - _LISTED} more")
        super().__init__("\n- ".join([f"{len(self.problems)} problems:", *lines]) if len(lines) > 1 else lines[0])


def config_error(key: str, message: str, remedy: str) -> ConfigError:
    return ConfigError([Problem(key, message, remedy)])


def presentable(problems: Iterable[Problem]) -> list[Problem]:
    """Removes duplicates, credentials and control characters."""

    def clean(text: str) -> str:
        return printable(redact(text))

    cleaned = (replace(p, key=clean(p.key), message=clean(p.message), remedy=clean(p.remedy)) for p in problems)
    return list(dict.fromkeys(cleaned))


def shown(value: object) -> str:
    """Formats a value for a message. Maps and lists are not printed, because they may hold a secret."""
    if isinstance(value, dict | list):
        return "a map" if isinstance(value, dict) else "a list"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    text = redact(str(value))
    text = text if len(text) <= 80 else f"{text[:77]}..."
    return repr(text) if isinstance(value, str) else text


def one_of(word: str, choices: Iterable[str], label: str = "Use one of") -> str:
    choices = list(choices)
    guess = closest(word, choices)
    return f"{f'Did you mean {guess}? ' if guess else ''}{label}: {', '.join(choices)}."
