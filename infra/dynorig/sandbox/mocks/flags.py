"""Reads an engine's command line, and rejects flags that the engine does not have."""

import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

OPTIONS = Path("/opt/options")
"""The lists that `dynorig check` uses."""


class Flags:
    def __init__(
        self, arguments: Sequence[str], lists: Sequence[str], short: Mapping[str, str], *, abbreviations: bool = False
    ) -> None:
        """With `abbreviations`, a prefix of exactly one flag means that flag, as it does in argparse."""
        lines = [line for name in lists for line in (OPTIONS / f"{name}.txt").read_text().splitlines()]
        words = [word for line in lines if not line.startswith("#") for word in line.split()]
        known = {word.partition(":")[0]: word.partition(":=")[2] or word.partition(":")[0] for word in words}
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
            longer = [option for option in known if abbreviations and option.startswith(name)]
            if name in known or len(longer) == 1:
                name = known.get(name) or known[longer[0]]
            elif dashes == "--" and name.removeprefix("no-") not in known:
                print(f"error: unrecognized arguments: {argument}", file=sys.stderr)
                sys.exit(2)
            values = self._values[name + (dotted_key or "")] = [] if value is None else [value]
            self._switches[name.removeprefix("no-")] = not name.startswith("no-")

    def text(self, name: str, default: str = "") -> str:
        return next(iter(self._values.get(name, [])), default)

    def number(self, name: str, default: int) -> int:
        """vLLM reads 64k as 64,000 and 64K as 65,536. `auto`, zero and less leave the choice to the engine."""
        found = re.fullmatch(r"(-?\d+)([kKmM]?)", self.text(name, str(default)).replace("auto", "0"))
        if not found:
            sys.exit(f"error: argument --{name}: invalid int value: {self.text(name)!r}")
        number = int(found[1]) * {"": 1, "k": 1000, "K": 1 << 10, "m": 1000_000, "M": 1 << 20}[found[2]]
        return number if number > 0 else default

    def switch(self, name: str, default: bool) -> bool:
        return self._switches.get(name, default)
