"""Finds a recipe, and merges it over those that it extends."""

import os
import re
import shlex
from pathlib import Path

from dynorig.config import secrets
from dynorig.config.errors import ConfigError, config_error, one_of, shown
from dynorig.config.layers import LayerReader, section_keys
from dynorig.config.merge import Tree, changed_keys, get, merge
from dynorig.config.plan import Recipe
from dynorig.config.yaml_text import LIMIT_BYTES, Unquoted, read_yaml
from dynorig_perf.errors import InputError, Problem
from dynorig_perf.text import read_text

SOURCED_SECTIONS = ("workload", "accuracy")
"""The sections of `benchmark` whose `source` is a path or a URL."""
PATH_KEYS = ("serving.manifest", *(f"benchmark.{section}.source" for section in SOURCED_SECTIONS))
PATH_REMEDY = "A relative path starts at the recipe file that names it, or else at the project's root."
BUNDLED = Path(__file__).parents[1] / "recipes"
_LIMIT_EXTENDS = 16
_SET_UP = ("hardware.", "serving.", "benchmark.workload.")
_GRAPH = re.compile(r"""^[ -]*["']?kind["']?: *["']?DynamoGraphDeployment\b""", re.MULTILINE)


def bundled_names() -> list[str]:
    return sorted(path.stem for path in BUNDLED.glob("[!_]*.yaml"))


def is_url(source: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", source) is not None


def absolute(path: str, folder: Path) -> Path:
    return Path(os.path.normpath(folder.absolute() / os.path.expanduser(path)))  # noqa: PTH111 - Path's raises.


def find_recipe(name: str, folder: Path) -> Path | None:
    """Looks for a bundled recipe in any letter case, then for a file."""
    if re.fullmatch(r"[\w-]{1,64}", name) and (bundled := BUNDLED / f"{name.lower()}.yaml").is_file():
        return bundled
    path = absolute(name, folder)
    return path if os.path.isfile(path) else None  # noqa: PTH113 - Path's raises on a name that is too long.


def read_recipe(name: str, root: Path, problems: list[Problem]) -> Tree:
    """Adds errors in single settings to `problems`. Raises only if a whole file cannot be used."""
    chain: dict[Path, Tree] = {}
    key, folder = "recipe", root
    while True:
        path = find_recipe(name, folder)
        if path is None:
            message = f"{shown(name)} is neither a bundled recipe nor a file in {folder}."
            raise config_error(key, message, one_of(name, bundled_names(), "Bundled recipes"))
        if path.resolve() in chain or len(chain) == _LIMIT_EXTENDS:
            names = " -> ".join(link.name for link in [*chain, path])
            fault = "is circular" if path.resolve() in chain else f"exceeds the limit of {_LIMIT_EXTENDS} files"
            raise config_error(key, f"{fault}: {names}.", "Remove one `extends`.")
        layer = chain[path.resolve()] = _layer(path, problems)
        if not (name := layer.pop("extends", "")):
            break
        key, folder = f"extends (in {path.name})", path.parent
    recipe: Tree = {}
    for layer in reversed(chain.values()):
        recipe = _extended(recipe, layer)
    return recipe


def anchor_paths(layer: Tree, folder: Path) -> None:
    """Makes the paths of a manifest, a local workload and local questions absolute."""
    for key in PATH_KEYS:
        if (path := get(layer, key)) and not (key.endswith(".source") and is_url(path)):
            section, _, name = key.rpartition(".")
            get(layer, section)[name] = str(absolute(path, folder))


def _extended(base: Tree, layer: Tree) -> Tree:
    """Inherited published rows keep a list of what has changed since, because that is no override."""
    recipe = merge(base, layer)
    if get(recipe, "published.points") and not get(layer, "published.points"):
        keys = {key for key in changed_keys(base, recipe) if key.startswith(_SET_UP)}
        if keys:
            recipe["published"]["changed"] = sorted({*keys, *(get(recipe, "published.changed") or ())})
    return recipe


def _layer(path: Path, problems: list[Problem]) -> Tree:
    try:
        if _GRAPH.search(read_text(path, limit_bytes=LIMIT_BYTES)):
            command = f"dynorig init NAME --manifest {shlex.quote(str(path))}"
            remedy = f"Run `{command}`, or name it in a recipe under serving.manifest."
            raise config_error(path.name, "is a DynamoGraphDeployment, not a recipe.", remedy)
        tree, text = read_yaml(path, str(path))
    except ConfigError:
        raise
    except InputError as error:
        raise config_error("recipe", str(error), "") from None
    if not tree or "config" in tree:
        what = "is a stack file, not a recipe." if tree else "holds no settings."
        raise config_error(
            str(path), what, "A recipe has the keys `hardware`, `serving` and `benchmark`, or `extends`."
        )
    reader = LayerReader(source=path.name)
    given = {key: value for key, value in tree.items() if value != "" or not isinstance(value, Unquoted)}
    layer = reader.read(given, {"extends": [str]} | section_keys(Recipe))
    problems += reader.problems
    if all(problem.remedy != secrets.TOKEN_REMEDY for problem in reader.problems):
        problems += secrets.in_lines(str(path), text)
    anchor_paths(layer, path.parent)
    return layer
