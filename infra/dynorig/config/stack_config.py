"""Turns Pulumi's flat `namespace:name` keys, and `--set`, into layers of settings."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from dynorig.config import secrets
from dynorig.config.errors import ConfigError, shown
from dynorig.config.layers import LayerReader, section_keys
from dynorig.config.merge import Tree, nested
from dynorig.config.plan import Recipe
from dynorig.config.yaml_text import LIMIT_DEPTH, parse_yaml
from dynorig_perf.errors import Problem

NAMESPACE = "dynorig:"
REGION = "aws:region"
SECRET_KEYS = ("dynorig:hfToken", "dynorig:pullCredentials")
_KEYS = {key: [str] for key in ("recipe", REGION, "hfToken", "pullCredentials")} | section_keys(Recipe)


def full_key(key: str) -> str:
    """Normalizes a key as Pulumi does: no namespace means the project's, and `a:config:b` means `a:b`."""
    return re.sub(r"^([^:]*):config:", r"\1:", key) if ":" in key else NAMESPACE + key


def config_layer(config: Mapping[str, Any], reader: LayerReader) -> Tree:
    """Returns dynorig's own keys without their namespace, and `aws:region`."""
    own = {}
    for key, value in config.items():
        key = full_key(key)
        # Pulumi passes a top-level null as empty text.
        if key in SECRET_KEYS or value in (None, "") or not (key.startswith(NAMESPACE) or key == REGION):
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


def _assignment(text: str) -> Tree:
    key, equals, value = text.partition("=")
    key = key.strip().removeprefix(NAMESPACE)
    path = key.split(".")
    if not equals:
        problem = Problem("--set", "has no `=`.", "Write KEY=VALUE, such as serving.workers=4.")
    elif not all(re.fullmatch(r"[^\s\[\]]+", name) for name in path) or len(path) > LIMIT_DEPTH:
        remedy = "Separate names with dots, and set a whole list at once: benchmark.concurrency=[64,128]."
        problem = Problem("--set", f"{shown(key)} is not a key.", remedy)
    elif NAMESPACE + path[0] in SECRET_KEYS:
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
