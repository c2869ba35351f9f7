"""Turns Pulumi's flat `namespace:name` keys, and `--set`, into layers of settings."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from dynorig.config import leaks
from dynorig.config.merge import Tree, nested
from dynorig.config.plan import Recipe
from dynorig.config.refusal import RefusalError, shown
from dynorig.config.settle import Settler
from dynorig.config.shapes import TEXT, Shape, shape_of
from dynorig.config.yaml_text import LIMIT_DEPTH, parse_yaml
from dynorig_perf.errors import Problem

NAMESPACE = "dynorig:"
REGION = "aws:region"
SECRET_KEYS = ("dynorig:hfToken", "dynorig:pullCredentials")


def stack_shape() -> Shape:
    secrets = {key.removeprefix(NAMESPACE): TEXT for key in SECRET_KEYS}
    return Shape("section", {"recipe": TEXT, REGION: TEXT} | shape_of(Recipe).keys | secrets)


def full_key(key: str) -> str:
    """As Pulumi reads it: no namespace means the project's, and `a:config:b` is an old way to write `a:b`."""
    return re.sub(r"^([^:]*):config:", r"\1:", key) if ":" in key else NAMESPACE + key


def config_layer(config: Mapping[str, Any], settler: Settler) -> Tree:
    """dynorig's own keys less their namespace, and `aws:region`."""
    shape = stack_shape()
    own = {}
    for key, value in config.items():
        key = full_key(key)
        # Pulumi hands on a top-level null as empty text.
        if key in SECRET_KEYS or value in (None, "") or not (key.startswith(NAMESPACE) or key == REGION):
            continue
        name = key.removeprefix(NAMESPACE)
        own[name] = _parsed(value) if shape.keys.get(name, TEXT).kind == "section" else value
    layer: Tree = _sorted(settler.section(own, shape))
    return layer


def set_layers(sets: Sequence[str], problems: list[Problem]) -> list[Tree]:
    """One layer, so that the order of `--set`s for different keys is of no account; more if one key is set twice."""
    layers: list[Tree] = [{}]
    settler = Settler(problems=problems)
    for text in sets:
        try:
            layer = settler.section(_assignment(text), stack_shape())
        except RefusalError as error:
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
        remedy = "Write names with dots between them, and give a list whole: benchmark.concurrency=[64,128]."
        problem = Problem("--set", f"{shown(key)} is not a key.", remedy)
    elif NAMESPACE + path[0] in SECRET_KEYS:
        remedy = leaks.TOKEN_REMEDY if path[0] == "hfToken" else f"Run `pulumi config set --secret {path[0]}`."
        problem = Problem(path[0], "is a secret, which --set would leave in plain text.", remedy)
    elif not value.strip() or value.lstrip().startswith("#"):
        problem = Problem(key, "has no value.", "Give it one, or write null to remove the setting.")
    elif leak := leaks.in_text(key, value):
        problem = leak
    else:
        return nested(path, parse_yaml(value, f"--set {key}"))
    raise RefusalError([problem])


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
