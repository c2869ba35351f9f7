"""`python -m dynorig.config.reference` writes the JSON Schemas, and the reference that ends docs/config.md."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from dynorig_perf.model import Spec

# This must come before any model is defined. It is off elsewhere, because it would slow every command by 0.1 s.
Spec.model_config["use_attribute_docstrings"] = True

from dynorig.config.schema import Schema, recipe_schema, settings, stack_schema  # noqa: E402
from dynorig.config.stack_file import find_root  # noqa: E402

_MARK = "<!-- The rest of this page is written by `python -m dynorig.config.reference`. -->"
_TYPES = {"string": "text", "object": "map", "array": "list"}
_FOR_KINDS = re.compile(r"For `\w+`( and `\w+`)*\. ")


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
    yield from _table("Top level", "", {key: field for key, field in keys.items() if "properties" not in field})
    yield from _sections(keys, "")


def _sections(keys: dict[str, Schema], prefix: str) -> Iterator[str]:
    for key, field in keys.items():
        if inner := field.get("properties"):
            plain = {name: value for name, value in inner.items() if "properties" not in value}
            yield from _table(f"`{prefix}{key}`", field.get("description", ""), plain)
            yield from _sections(inner, f"{prefix}{key}.")


def _table(title: str, description: str, keys: dict[str, Schema]) -> Iterator[str]:
    """The keys that only some kinds of cluster have get a table for those kinds."""
    yield from ["", f"### {title}", *(["", description] if description else [])]
    tables: dict[str, list[str]] = {}
    for key, field in keys.items():
        meaning = field.get("description", "")
        kinds = match[0] if (match := _FOR_KINDS.match(meaning)) else ""
        default = f"`{json.dumps(field['default'])}`".replace('"', "") if "default" in field else ""
        cells = [
            f"`{key}`",
            _type(field),
            "required" if "x-required" in field else default,
            meaning.removeprefix(kinds),
        ]
        tables.setdefault(kinds, []).append(f"| {' | '.join(cell.replace('|', '&#124;') for cell in cells)} |")
    for kinds, rows in tables.items():
        if kinds:
            yield from ["", kinds.removesuffix(". ") + ":"]
        yield from ["", "| Key | Type | Default | Meaning |", "|---|---|---|---|", *rows]


def _type(field: Schema) -> str:
    if "enum" in field:
        return ", ".join(f"`{choice}`" for choice in field["enum"] if choice)
    return " or ".join(_TYPES.get(name, name) for name in field["type"] if name != "null")


def main() -> None:
    root = find_root(Path.cwd())
    if root is None:
        raise SystemExit("Run this in a checkout of dynorig.")
    for path, text in generated(root).items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
        print(path.relative_to(root))


if __name__ == "__main__":
    main()
