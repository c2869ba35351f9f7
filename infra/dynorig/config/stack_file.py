"""Finds a stack, reads its file as Pulumi will, and turns its config and `--set` into layers."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from dynorig.config import secrets
from dynorig.config.errors import ConfigError, config_error, one_of, shown
from dynorig.config.layers import LayerReader, section_keys
from dynorig.config.merge import Tree, nested
from dynorig.config.plan import Recipe
from dynorig.config.recipes import BUNDLED, absolute, bundled_names, find_recipe
from dynorig.config.yaml_text import LIMIT_BYTES, LIMIT_DEPTH, Unquoted, parse_yaml, read_yaml
from dynorig_components.suggestions import closest
from dynorig_perf.errors import InputError, Problem
from dynorig_perf.text import read_text

DEFAULT_REGION = "us-east-2"
PROGRAM = "from dynorig.program import main\n\nmain()\n"
"""The `__main__.py` of a project."""
STACK_LINE = "It runs as the stack "
"""Starts the comment in which a `best.yaml` names its stack."""
FILE_KEYS = ("config", "environment", "secretsprovider", "encryptedkey", "encryptionsalt")
NAMESPACE = "dynorig:"
REGION = "aws:region"
_SECRET_KEYS = ("dynorig:hfToken", "dynorig:pullCredentials")
_KEYS = {key: [str] for key in ("recipe", REGION, "hfToken", "pullCredentials")} | section_keys(Recipe)


@dataclass(frozen=True)
class StackFile:
    name: str
    """In the file's own letter case."""
    path: Path | None
    """None for a recipe that is run with no stack file."""
    config: dict[str, Any]
    """By `namespace:name`, as plain JSON values. It holds no secret, encrypted or not."""
    secret_keys: tuple[str, ...] = ()
    """Which of `dynorig:hfToken` and `dynorig:pullCredentials` the file sets."""


def find_root(start: Path) -> Path | None:
    """Returns the nearest folder at or above `start` that holds dynorig's own Pulumi.yaml."""
    start = start.absolute()
    for folder in (start, *start.parents):
        project = folder / "Pulumi.yaml"
        if os.path.isfile(project):  # noqa: PTH113 - Path's raises in a folder that cannot be read.
            try:
                text = read_text(project, limit_bytes=LIMIT_BYTES)
            except InputError:
                continue
            if re.search(r"""^name: *["']?dynorig["']?\s*(#.*)?$""", text, re.MULTILINE):
                return folder
    return None


def read_stack(stack: str, root: Path | None, *, cwd: Path | None = None) -> StackFile:
    """Raises on any value that Pulumi would read differently from how it was typed."""
    found, problems = read_usable(stack, root, cwd or Path.cwd())
    if problems:
        raise ConfigError(problems)
    return found


def read_usable(stack: str, root: Path | None, cwd: Path) -> tuple[StackFile, list[Problem]]:
    """Returns the stack without its rejected settings, and the reasons."""
    files = {path.name[7:-5]: path for path in sorted(root.glob("stacks/Pulumi.?*.yaml"))} if root else {}
    matches = [name for name, path in files.items() if name == stack or path == absolute(stack, cwd)]
    matches = matches or [name for name in files if name.lower() == stack.lower()]
    if len(matches) > 1:
        raise config_error(
            "STACK", f"{shown(stack)} may be {' or '.join(matches)}.", "Type it in its exact letter case."
        )
    if matches:
        return _read(matches[0], files[matches[0]])
    if root and (stray := next((p for p in root.glob("stacks/*") if p.name == f"Pulumi.{stack}.yml"), None)):
        raise config_error(str(stray), "ends in .yml, so Pulumi ignores it.", "Rename it to end in .yaml.")
    recipe = None if stack.startswith("_") and "." not in stack else find_recipe(stack, cwd)
    if recipe is None:
        names = sorted({*files, *bundled_names()})
        what = f"a stack in {root / 'stacks'}, a bundled recipe" if root and files else "a bundled recipe"
        raise config_error("STACK", f"{shown(stack)} is not {what} or a recipe file.", one_of(stack, names))
    if recipe.parent == BUNDLED:
        name = reference = recipe.stem
    else:
        name = recipe_stack_name(recipe)
        reference = str(recipe)
        for each in (name, _file_stack_name(recipe)):
            if each in files and _names_recipe((own := _read(each, files[each]))[0], recipe):
                return own
        if name in map(str.lower, files):
            message = f"{recipe.name} would run as the stack {name}, which has a file of its own."
            raise config_error("STACK", message, "Rename the recipe, or name it in that file under dynorig:recipe.")
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or DEFAULT_REGION
    return StackFile(name, None, {"dynorig:recipe": reference, REGION: region}), []


def recipe_stack_name(recipe: Path) -> str:
    """The name of the stack for a recipe file that is run without a stack file.

    Every search writes a `best.yaml`, so that file names its own stack. A comment does it, because `down` needs the
    name even if the YAML is broken.
    """
    if (name := _file_stack_name(recipe)) == "best":
        with suppress(InputError):
            if stated := re.search(rf"^# {STACK_LINE}(\S+)", read_text(recipe, limit_bytes=LIMIT_BYTES), re.MULTILINE):
                return _as_stack_name(stated[1])
    return name


def config_layer(config: Mapping[str, Any], reader: LayerReader) -> Tree:
    """Returns dynorig's own keys without their namespace, and `aws:region`."""
    own = {}
    for key, value in config.items():
        key = _full_key(key)
        # Pulumi passes a top-level null as empty text.
        if key in _SECRET_KEYS or value in (None, "") or not (key.startswith(NAMESPACE) or key == REGION):
            continue
        name = key.removeprefix(NAMESPACE)
        own[name] = _parsed(value) if section_keys(*_KEYS.get(name, ())) else value
    layer: Tree = _sorted(reader.read(own, _KEYS))
    return layer


def set_layers(sets: Sequence[str], problems: list[Problem]) -> list[Tree]:
    """Returns one layer, so that the order of `--set`s does not matter. A key that is set twice starts another."""
    layers: list[Tree] = [{}]
    reader = LayerReader(problems=problems)
    for text in sets:
        try:
            layer = reader.read(_assignment(text), _KEYS)
        except ConfigError as error:
            problems += error.problems
            continue
        if _overlap(layers[-1], layer):
            layers.append({})
        _join(layers[-1], layer)
    return layers


def _names_recipe(stack: StackFile, recipe: Path) -> bool:
    assert stack.path
    return absolute(str(stack.config.get("dynorig:recipe", "")), stack.path.parents[1]) == recipe


def _file_stack_name(recipe: Path) -> str:
    return _as_stack_name(re.sub(r"(\.ya?ml)?(\.gz)?$", "", recipe.name.lower()))


def _as_stack_name(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-") or "recipe"


def _read(name: str, path: Path) -> tuple[StackFile, list[Problem]]:
    label = f"stacks/{path.name}"
    tree, text = read_yaml(path, label)
    problems = []
    try:
        yaml.reader.Reader(path.read_bytes())  # It accepts the same encodings as Pulumi's parser.
    except yaml.YAMLError:
        message = "is gzipped, UTF-32, or UTF-16 with no byte-order mark, which Pulumi cannot read."
        problems.append(Problem(label, message, "Save it as plain UTF-8."))
    for key in tree:
        if key not in FILE_KEYS:
            remedy = "Did you mean config?" if closest(key, ["config"], 0.8) else "Indent it under `config:`."
            problems.append(Problem(key, f"is at the top of {label}, where Pulumi ignores it.", remedy))
    written = tree.get("config") or {}
    if not isinstance(written, dict):
        raise config_error(
            "config", f"in {label}, is {shown(written)}, not a map.", "Write lines of `dynorig:key: value`."
        )
    config, secret_keys = _by_full_key(written, problems)
    own = config_layer(config, LayerReader(through_pulumi=True, problems=problems))
    others = {k: _plain(k, v, problems) for k, v in config.items() if not k.startswith(NAMESPACE) and k != REGION}
    if all(problem.remedy != secrets.TOKEN_REMEDY for problem in problems):
        problems += secrets.in_lines(label, text)
    return StackFile(name, path, others | {_full_key(key): value for key, value in own.items()}, secret_keys), problems


def _by_full_key(written: dict[str, Any], problems: list[Problem]) -> tuple[dict[str, Any], tuple[str, ...]]:
    config: dict[str, Any] = {}
    secret_keys = []
    seen = set()
    for typed, value in written.items():
        key = _full_key(str(typed))
        namespace, _, name = key.partition(":")
        secure = isinstance(value, dict) and value.keys() == {"secure"}
        if key in seen:
            problems.append(Problem(key, "is set twice, in two spellings.", "Join the two into one."))
        elif not namespace or not name or ":" in name:
            problems.append(Problem(key, "is not a key that Pulumi can read.", "Write `namespace:name: value`."))
        elif namespace != "dynorig" and closest(namespace, ["dynorig"], 0.75):
            problems.append(Problem(key, "is not in dynorig's namespace.", f"Did you mean dynorig:{name}?"))
        elif key in _SECRET_KEYS and secure and not secrets.in_text(key, str(value["secure"])):
            secret_keys.append(key)
        elif key in _SECRET_KEYS:
            remedy = f"Remove it, and run `pulumi config set --secret {name}`."
            problems.append(Problem(name, "is in plain text.", secrets.TOKEN_REMEDY if name == "hfToken" else remedy))
        elif not secure or namespace == "dynorig" or key == REGION:
            config[key] = value
        seen.add(key)
    return config, tuple(secret_keys)


def _plain(key: str, value: Any, problems: list[Problem], name: str = "") -> Any:
    """Converts a provider's setting to plain values. The provider validates it."""
    if secret := secrets.in_setting(key, name or key, value):
        problems.append(secret)
        return None
    if isinstance(value, dict):
        return {str(inner): _plain(key, item, problems, inner) for inner, item in value.items()}
    if isinstance(value, list):
        return [_plain(key, item, problems) for item in value]
    if isinstance(value, Unquoted):
        return {"true": True, "false": False}.get(value.lower(), str(value))
    return value


def _full_key(key: str) -> str:
    """Normalizes a key as Pulumi does: no namespace means the project's, and `a:config:b` means `a:b`."""
    return re.sub(r"^([^:]*):config:", r"\1:", key) if ":" in key else NAMESPACE + key


def _assignment(text: str) -> Tree:
    key, equals, value = text.partition("=")
    key = key.strip().removeprefix(NAMESPACE)
    path = key.split(".")
    if not equals:
        problem = Problem("--set", "has no `=`.", "Write KEY=VALUE, such as serving.workers=4.")
    elif not all(re.fullmatch(r"[^\s\[\]]+", name) for name in path) or len(path) > LIMIT_DEPTH:
        remedy = "Separate names with dots, and set a whole list at once: benchmark.concurrency=[64,128]."
        problem = Problem("--set", f"{shown(key)} is not a key.", remedy)
    elif NAMESPACE + path[0] in _SECRET_KEYS:
        remedy = secrets.TOKEN_REMEDY if path[0] == "hfToken" else f"Run `pulumi config set --secret {path[0]}`."
        problem = Problem(path[0], "is a secret, which --set would leave in plain text.", remedy)
    elif not value.strip() or value.lstrip().startswith("#"):
        problem = Problem(key, "has no value.", "Give it one, or write null to remove the setting.")
    elif secret := secrets.in_text(key, value):
        problem = secret
    else:
        return nested(path, parse_yaml(value, f"--set {key}"))
    raise ConfigError([problem])


def _overlap(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return any(_overlap(one[name], other[name]) for name in one.keys() & other.keys())
    return True


def _join(target: Tree, layer: Tree) -> None:
    for name, value in layer.items():
        if name in target:
            _join(target[name], value)
        else:
            target[name] = value


def _parsed(value: object) -> object:
    """Pulumi cannot tell a map from the same map written as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) and value.startswith("{") else value
    except (ValueError, RecursionError):
        return value


def _sorted(value: Any) -> Any:
    """Pulumi sorts keys, and their order reaches an engine's flags."""
    if isinstance(value, dict):
        return {name: _sorted(value[name]) for name in sorted(value)}
    return [_sorted(item) for item in value] if isinstance(value, list) else value
