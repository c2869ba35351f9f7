"""Recipe, instance facts, sandbox overlay, stack and `--set`, merged in that order into one plan."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from dynorig.config.errors import ConfigError, config_error, one_of
from dynorig.config.layers import LayerReader
from dynorig.config.manifest_file import read_objects
from dynorig.config.merge import Tree, at, get, leaves, merge, remove, replaces
from dynorig.config.plan import Plan
from dynorig.config.recipes import BUNDLED, SOURCED_SECTIONS, anchor_paths, bundled_names, find_recipe, read_recipe
from dynorig.config.stack_config import REGION, config_layer, set_layers
from dynorig.config.validation import validate
from dynorig.sandbox.overlay import overlay
from dynorig_components.graphs.components import KIND
from dynorig_components.specs.manifest import ManifestSpec
from dynorig_components.specs.serving import ServingSpec
from dynorig_perf.errors import Problem

_SANDBOX = {"cluster": {"kind": "sandbox"}}


def resolve(
    stack: str, config: Mapping[str, Any], *, root: Path, sets: Sequence[str] = (), sandbox: bool = False
) -> Plan:
    """`config` has a stack file's keys, read from the file or passed by Pulumi. The error lists every problem."""
    problems: list[Problem] = []
    layers = [config_layer(config, LayerReader(problems=problems)), *set_layers(sets, problems)]
    name, region = _take(layers, "recipe"), _take(layers, REGION)
    for layer in layers:
        anchor_paths(layer, root)
    try:
        name = _recipe_name(name, stack, root)
        recipe = _with_defaults(read_recipe(name, root, problems))
    except ConfigError as error:
        raise ConfigError([*problems, *error.problems]) from None

    settings = wanted = functools.reduce(merge, layers, recipe)
    if sandbox or get(settings, "cluster.kind") == "sandbox":
        settings = _on_sandbox(recipe, layers, settings, problems)
    identity = {"stack": stack, "recipe": name, "region": region}
    plan = validate(settings | identity, recipe, problems)
    if plan is None:
        raise ConfigError(problems)
    try:
        plan = _with_manifest(plan, problems)
    except ConfigError as error:
        raise ConfigError([*problems, *error.problems]) from None
    original = _plan_if_complete(recipe | identity)
    overrides = _overrides(recipe, original, settings, plan, root)
    # What differs from the recipe although the user did not change it is the sandbox's doing.
    asked = {".".join(path) for path in (*leaves(recipe), *leaves(wanted)) if at(recipe, path) != at(wanted, path)}
    of_sandbox = {key: overrides.pop(key) for key in list(overrides) if settings is not wanted and key not in asked}
    plan = plan.model_copy(
        update={"overrides": overrides, "sandbox_overrides": of_sandbox, "recipe_gpus": (original or plan).gpus}
    )
    if problems:
        raise ConfigError(problems, plan)
    return plan


def _with_manifest(plan: Plan, problems: list[Problem]) -> Plan:
    if not isinstance(spec := plan.serving, ManifestSpec):
        return plan
    objects = read_objects(Path(spec.manifest), spec.manifest_values, problems)
    name = spec.name or next(each["metadata"]["name"] for each in objects if each["kind"] == KIND)
    return plan.model_copy(update={"serving": spec.model_copy(update={"name": name}), "manifest_objects": objects})


def _take(layers: list[Tree], key: str) -> str | None:
    values = [layer.pop(key) for layer in layers if key in layer]
    return values[-1] if values else None


def _recipe_name(name: str | None, stack: str, root: Path) -> str:
    if not name and stack.lower() not in bundled_names():
        remedy = one_of(stack, bundled_names(), "Set dynorig:recipe to a file or to one of")
        raise config_error("recipe", "is not set.", remedy)
    path = find_recipe(name or stack, root)
    return path.stem if path and path.parent == BUNDLED else name or stack


def _with_defaults(recipe: Tree) -> Tree:
    """Fills in the two defaults that drop other keys when they change."""
    defaults = {
        "cluster": {"kind": "eks" if get(recipe, "hardware.instanceType") else "existing"},
        "serving": {} if get(recipe, "serving.manifest") else {"engine": ServingSpec.model_fields["engine"].default},
    }
    return recipe | {section: values | recipe.get(section, {}) for section, values in defaults.items()}


def _on_sandbox(recipe: Tree, layers: list[Tree], wanted: Tree, problems: list[Problem]) -> Tree:
    stack, *sets = layers
    if get(merge(recipe, stack), "cluster.kind") != "sandbox":
        stack = {key: value for key, value in stack.items() if key != "cluster"}
    for layer in sets:
        if (kind := get(layer, "cluster.kind")) not in (None, "sandbox"):
            problems.append(Problem("cluster.kind", f"is set to {kind} beside --sandbox.", "Leave out one of the two."))
            del layer["cluster"]
    own_workload = any(replaces(recipe, wanted, f"benchmark.workload.{key}") for key in ("kind", "source"))
    if not own_workload:
        # A layer that repeats the recipe's URL has not chosen its own workload.
        for layer, key in itertools.product([stack, *sets], ("source", "sha256")):
            if at(layer, path := ["benchmark", "workload", key]) == at(recipe, path):
                remove(layer, path)
    scaled = overlay(wanted, keep_workload=own_workload)
    return functools.reduce(merge, [_SANDBOX, scaled, stack, *sets, _SANDBOX], recipe)


def _plan_if_complete(recipe: Tree) -> Plan | None:
    """A recipe may leave required settings to its stacks."""
    try:
        return _with_manifest(Plan.model_validate(recipe), [])
    except (ValidationError, ConfigError):
        return None


def _overrides(recipe: Tree, original: Plan | None, settings: Tree, plan: Plan, root: Path) -> dict[str, Any]:
    before = original.model_dump(mode="json") if original else recipe
    after = plan.model_dump(mode="json")
    # Keys that were dropped with the recipe's kind of cluster, or gave way to a manifest, are not overrides.
    dropped = ["cluster"] if replaces(recipe, settings, "cluster.kind") else []
    if get(recipe, "serving.manifest") != get(settings, "serving.manifest"):
        dropped += ["serving", "published"]
    paths = {*leaves(settings), *(path for path in leaves(recipe) if path[0] not in dropped)}
    overrides = {
        ".".join(path): at(after, path)
        for path in sorted(paths)
        if path[0] != "tune" and at(recipe, path) != at(settings, path) and at(before, path) != at(after, path)
    }
    if plan.benchmark.pace != "concurrency" or plan.benchmark.search:
        overrides.pop("benchmark.concurrency", None)  # It fell back to its default, which is not used.
    # Use a relative path, so that two checkouts of one commit publish the same overrides.
    for key in ("serving.manifest", *(f"benchmark.{section}.source" for section in SOURCED_SECTIONS)):
        if (source := overrides.get(key)) and Path(source).is_relative_to(root.absolute()):
            overrides[key] = Path(source).relative_to(root.absolute()).as_posix()
    return overrides
