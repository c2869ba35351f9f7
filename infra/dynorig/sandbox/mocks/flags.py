"""Reads an engine's command line against the list of the flags that it has."""

import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

OPTIONS = Path("/opt/options")
"""The lists that `dynorig check` uses."""


class Flags:
    def __init__(self, arguments: Sequence[str], lists: Sequence[str], short: Mapping[str, str]) -> None:
        lines = [line for name in lists for line in (OPTIONS / f"{name}.txt").read_text().splitlines()]
        known = {word.partition(":")[0] for line in lines if not line.startswith("#") for word in line.split()}
        self.positional: list[str] = []
        self._values: dict[str, list[str]] = {}
        self._switches: dict[str, bool] = {}
        values = self.positional
        for argument in arguments:
            flag = re.fullmatch(r"(--?)([A-Za-z][\w-]*)(\.[\w.-]+)?(?:=(.*))?", argument, re.DOTALL)
            if not flag:
                values.append(argument)
                continue
            dashes, name, dotted_key, value = flag.groups()
            name = name.replace("_", "-") if dashes == "--" else short.get(name, name)
            if dashes == "--" and not {name, name.removeprefix("no-")} & known:
                print(f"error: unrecognized arguments: {argument}", file=sys.stderr)
                sys.exit(2)
            values = self._values[name + (dotted_key or "")] = [] if value is None else [value]
            self._switches[name.removeprefix("no-")] = not name.startswith("no-")

    def text(self, name: str, default: str = "") -> str:
        return next(iter(self._values.get(name, [])), default)

    def number(self, name: str, default: int) -> int:
        """vLLM reads 64k as 64,000 and 64K as 65,536. Zero and less mean "choose for me"."""
        found = re.fullmatch(r"(-?\d+)([kK]?)", self.text(name, str(default)))
        if not found:
            sys.exit(f"error: argument --{name}: invalid int value: {self.text(name)!r}")
        number = int(found[1]) * {"": 1, "k": 1000, "K": 1024}[found[2]]
        return number if number > 0 else default

    def switch(self, name: str, default: bool) -> bool:
        return self._switches.get(name, default)
