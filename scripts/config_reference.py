"""`python -m scripts.config_reference` writes the JSON Schemas, and the reference that ends docs/config.md."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from dynorig_perf.model import Spec

# This must come before any model is defined. It is off elsewhere, because it would slow every command by 0.1 s.
Spec.model_config["use_attribute_docstrings"] = True

from scripts.schema import Schema, recipe_schema, settings, stack_schema  # noqa: E402

_MARK = "<!-- The rest of this page is written by `python -m scripts.config_reference`. -->"
_TYPES = {"string": "text", "object": "map", "array": "list"}
_FOR_KINDS = re.compile(r"For `\w+`( and `\w+`)*\. ")
_NAMED_ONLY = {
    # The section's description explains its keys.
    "serving.frontend",
    "serving.prefill",
    "benchmark.goodput",
    "benchmark.slo",
    "cluster.podPatch.metadata",
    # Commands write these, or the instance type supplies them.
    "published",
    "hardware.onDemandUsd",
    "hardware.blockUsd",
    "hardware.blockNodes",
    "hardware.pricesAsOf",
    "hardware.purchases",
    "hardware.regions",
    "hardware.zoneGroup",
    "hardware.onDemandQuota",
    "hardware.spotQuota",
    "hardware.blockMarginMinutes",
    "hardware.localNvme",
    "hardware.efas",
    "hardware.efaGbps",
    "hardware.efaCards",
    "hardware.experimental",
}
"""The sections and keys that the page lists by name. The schemas describe each."""


def generated(root: Path) -> dict[Path, str]:
    """Returns the content of each generated file."""
    page = root / "docs" / "config.md"
    introduction = page.read_text(encoding="utf-8").partition(_MARK)[0]
    return {
        root / "docs" / "schema" / "stack.json": json.dumps(stack_schema(), indent=2) + "\n",
        root / "docs" / "schema" / "recipe.json": json.dumps(recipe_schema(), indent=2) + "\n",
        page: "\n".join([introduction + _MARK, *_reference(), ""]),
    }


def _reference() -> Iterator[str]:
    keys = settings()
    yield from ["", "### Top level"]
    yield from _tables({key: field for key, field in keys.items() if "properties" not in field})
    yield from _sections(keys, "")


def _sections(keys: dict[str, Schema], prefix: str) -> Iterator[str]:
    for key, field in keys.items():
        if inner := field.get("properties"):
            path = prefix + key
            plain = {name: value for name, value in inner.items() if "properties" not in value}
            named = [name for name in plain if path in _NAMED_ONLY or f"{path}.{name}" in _NAMED_ONLY]
            yield from ["", f"### `{path}`", "", field["description"]]
            yield from _tables({name: value for name, value in plain.items() if name not in named})
            if named:
                label = "Keys" if path in _NAMED_ONLY else "Other keys"
                yield from ["", f"{label}: {', '.join(f'`{name}`{_default(plain[name])}' for name in named)}."]
            yield from _sections(inner, f"{path}.")


def _tables(keys: dict[str, Schema]) -> Iterator[str]:
    """The keys that only some kinds of cluster have get a table for those kinds."""
    tables: dict[str, list[str]] = {}
    for key, field in keys.items():
        meaning = field.get("description", "")
        kinds = match[0] if (match := _FOR_KINDS.match(meaning)) else ""
        cells = [f"`{key}`", _type(field) + _default(field), meaning.removeprefix(kinds)]
        tables.setdefault(kinds, []).append(f"| {' | '.join(cell.replace('|', '&#124;') for cell in cells)} |")
    for kinds, rows in tables.items():
        if kinds:
            yield from ["", kinds.removesuffix(". ") + ":"]
        yield from ["", "| Key | Type (default) | Meaning |", "|---|---|---|", *rows]


def _default(field: Schema) -> str:
    if "x-required" in field:
        return " (required)"
    return f" (`{json.dumps(field['default'])}`)".replace('"', "") if "default" in field else ""


def _type(field: Schema) -> str:
    if "enum" in field:
        return ", ".join(f"`{choice}`" for choice in field["enum"] if choice)
    return " or ".join(_TYPES.get(name, name) for name in field["type"] if name != "null")


if __name__ == "__main__":
    for path, text in generated(Path()).items():
        path.write_text(text, encoding="utf-8")
        print(path)
