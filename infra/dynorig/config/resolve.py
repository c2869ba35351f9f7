"""Recipe, instance facts, sandbox overlay, stack and `--set`, merged in that order into one plan."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from dynorig.config.errors import ConfigError, config_error, one_of, shown
from dynorig.config.facts import instances
from dynorig.config.layers import LayerReader
from dynorig.config.manifest_file import read_manifest, read_objects
from dynorig.config.merge import Tree, at, changed_keys, get, leaves, merge, remove, replaces
from dynorig.config.plan import Plan
from dynorig.config.recipes import BUNDLED, PATH_KEYS, anchor_paths, bundled_names, find_recipe, read_recipe
from dynorig.config.sandbox_layer import overlay
from dynorig.config.stack_file import REGION, config_layer, set_layers
from dynorig.config.validation import validate
from dynorig_components.deployment.components import servers_in
from dynorig_components.engines import ENGINES, all_engines
from dynorig_components.specs.serving import ServingSpec
from dynorig_perf.errors import Problem

_SANDBOX = {"cluster": {"kind": "sandbox"}}
GPU_KEYS = ("hardware.instanceType", "hardware.gpu")
"""Prefixes of the overrides that select other GPUs than the recipe's."""


class Files:
    """Reads each recipe and manifest once, so that an edit during a command changes none of its plans."""

    def __init__(self) -> None:
        self.recipe = functools.cache(_read_recipe)
        self.manifest = functools.cache(read_manifest)


def resolve(
    stack: str,
    config: Mapping[str, Any],
    *,
    root: Path,
    sets: Sequence[str] = (),
    sandbox: bool = False,
    files: Files | None = None,
) -> Plan:
    """Returns the plan, or raises every problem. `config` has a stack file's keys, from the file or from Pulumi."""
    files = files or Files()
    problems: list[Problem] = []
    layers = [config_layer(config, LayerReader(problems=problems)), *set_layers(sets, problems)]
    name, region = _take(layers, "recipe"), _take(layers, REGION)
    for layer in layers:
        anchor_paths(layer, root)
    try:
        name, recipe, found = files.recipe(name, stack, root)
    except ConfigError as error:
        raise ConfigError([*problems, *error.problems]) from None
    problems += found

    settings = wanted = functools.reduce(merge, layers, recipe)
    if sandbox or get(settings, "cluster.kind") == "sandbox":
        settings = _on_sandbox(recipe, layers, settings, problems)
    identity = {"stack": stack, "recipe": name, "region": region}
    plan = validate(settings | identity, recipe, problems)
    if plan is None:
        raise ConfigError(problems)
    try:
        plan = _deployable(plan, files, problems)
    except ConfigError as error:
        raise ConfigError([*problems, *error.problems]) from None
    original = _plan_if_complete(recipe | identity, files)
    changed = _overrides(recipe, original, settings, plan, root)
    asked = changed_keys(recipe, wanted) if settings is not wanted else changed.keys()
    # Reading a deployment is slow, and most stacks keep their recipe's.
    differs = original and (original.serving, original.manifest_objects) != (plan.serving, plan.manifest_objects)
    plan = plan.model_copy(
        update={
            "overrides": {key: value for key, value in changed.items() if key in asked},
            # If the user did not ask for a change, the sandbox made it.
            "sandbox_overrides": {key: value for key, value in changed.items() if key not in asked},
            "recipe_gpus": (original if original and differs else plan).gpus,
        }
    )
    if problems:
        raise ConfigError(problems, plan)
    return plan


def _deployable(plan: Plan, files: Files, problems: list[Problem]) -> Plan:
    """Returns the plan with all that its objects are made from: a known engine, or the manifest's content."""
    if isinstance(spec := plan.serving, ServingSpec):
        if spec.engine in ENGINES:
            return plan
        problems.append(
            Problem("serving.engine", f"{shown(spec.engine)} is not an engine.", one_of(spec.engine, ENGINES))
        )
        likely = next((each.name for each in all_engines() if each.is_in(spec.image)), "vllm")
        return plan.model_copy(update={"serving": spec.model_copy(update={"engine": likely})})
    path = Path(spec.manifest)
    objects = read_objects(path, files.manifest(path), spec.manifest_values, problems)
    name = spec.name or servers_in(objects)[0]["metadata"]["name"]
    return plan.model_copy(update={"serving": spec.model_copy(update={"name": name}), "manifest_objects": objects})


def _take(layers: list[Tree], key: str) -> str | None:
    """Removes the key from every layer, and returns its last value."""
    values = [layer.pop(key) for layer in layers if key in layer]
    return values[-1] if values else None


def _read_recipe(name: str | None, stack: str, root: Path) -> tuple[str, Tree, list[Problem]]:
    """Returns the recipe's name, its settings, and the problems of those that were left out."""
    name = _recipe_name(name, stack, root)
    problems: list[Problem] = []
    try:
        return name, _with_defaults(read_recipe(name, root, problems)), problems
    except ConfigError as error:
        raise ConfigError([*problems, *error.problems]) from None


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
    """Merges the layers again with the sandbox's overlay under them. `wanted` is their merge without it."""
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


def _plan_if_complete(recipe: Tree, files: Files) -> Plan | None:
    """A recipe may leave required settings to its stacks."""
    try:
        return _deployable(Plan.model_validate(recipe), files, [])
    except (ValidationError, ConfigError):
        return None


def _overrides(recipe: Tree, original: Plan | None, settings: Tree, plan: Plan, root: Path) -> dict[str, Any]:
    """Returns what differs from the recipe. `original` and `plan` are `recipe` and `settings` after validation."""
    before = original.model_dump(mode="json") if original else recipe
    after = plan.model_dump(mode="json")
    # Keys that were dropped with the recipe's kind of cluster, or gave way to a manifest, are not overrides.
    dropped = ["cluster", "deadline"] if replaces(recipe, settings, "cluster.kind") else []
    if get(recipe, "serving.manifest") != get(settings, "serving.manifest"):
        dropped += ["serving", "published"]
    paths = {*leaves(settings), *(path for path in leaves(recipe) if path[0] not in dropped)}
    found = {
        ".".join(path): at(after, path)
        for path in sorted(paths - _instance_facts(recipe, settings))
        if path[0] != "tune" and at(recipe, path) != at(settings, path) and at(before, path) != at(after, path)
    }
    if plan.benchmark.pace != "concurrency" or plan.benchmark.search:
        found.pop("benchmark.concurrency", None)  # It fell back to its default, which is not used.
    # Use a relative path, so that two checkouts of one commit publish the same overrides.
    for key in PATH_KEYS:
        if (source := found.get(key)) and Path(source).is_relative_to(root.absolute()):
            found[key] = Path(source).relative_to(root.absolute()).as_posix()
    return found


def _instance_facts(recipe: Tree, settings: Tree) -> set[tuple[str, ...]]:
    """Returns the `hardware` keys that only follow from another instance type, which is the one override."""
    old, new = (instances().get(get(tree, "hardware.instanceType"), {}) for tree in (recipe, settings))
    if not new or old is new:
        return set()
    return {("hardware", key) for key in old | new if get(settings, f"hardware.{key}") == new.get(key)}
