"""A recipe that reproduces a result, pinned to the commits, image digests and workload that it recorded."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from dynorig.config.facts import instances
from dynorig.config.merge import Tree, get, remove
from dynorig.config.plan import Recipe
from dynorig.config.pods import pin_images
from dynorig.scaffold.draft import Draft, as_yaml, region_of
from dynorig_components.deployment.components import references
from dynorig_perf import store
from dynorig_perf.errors import InputError
from dynorig_perf.result import Metrics, Result
from dynorig_perf.specs import BenchmarkSpec

_PORTABLE_CLUSTER_KEYS = ("kind", "accessMode", "runtimeClass")
_KEPT_SECTIONS = ("description", "hardware", "serving", "models", "benchmark", "cluster")
_AUTHORS_KEYS = ("hardware.hourlyUsd", "benchmark.image", "benchmark.trustTokenizerCode")
_LIST_PRICES = ("onDemandUsd", "blockUsd", "pricesAsOf")
_GRANTS = re.compile(
    r"secretEnv|envFromSecret|imagePullSecrets|secret|projected|serviceAccount(Name)?|privileged"
    r"|host(Path|PID|IPC|Network)|HF_ENDPOINT|(?i:(https?|all)_proxy|[\w-]*trust[-_]remote[-_]code)"
)
_PUBLISHED_CAPABILITIES = {"IPC_LOCK", "SYS_RESOURCE"}
_TRUST_IN_TEXT = re.compile(r"--trust[-_]remote[-_]code(?:=\w+)?|(?<![\"'\w])trust[-_]remote[-_]code: *[Tt]rue")


def from_result(name: str, path: Path, instance: str | None) -> Draft:
    result = store.load(path)
    provenance = result.provenance
    stored = _stored_recipe(path, provenance.config)
    recipe = stored.model_dump(mode="json", exclude_defaults=True, exclude={"parked", "tune"})
    recipe["description"] = f"Reproduces run {result.run_id} of {result.stack}."
    recipe.pop("published", None)
    dropped = _drop_authors_choices(recipe)
    recipe["benchmark"]["image"] = BenchmarkSpec.model_fields["image"].default
    recipe["serving"] = _without_grants(recipe["serving"], dropped)
    objects = _without_grants(provenance.config.get("manifestObjects", []), dropped)
    draft = Draft(recipe, provenance.config.get("region"))
    if dropped:
        keys = ", ".join(dict.fromkeys(dropped))
        draft.notes.append(f"These decide the cluster, trust or cost, so they were left for you to set: {keys}.")
    _set_hardware(draft, instance)
    _pin(draft, name, result, objects)
    if result.simulated:
        draft.notes.append("Mock workers served this result, so the recipe runs on the sandbox and pins its mocks.")
    elif rows := _published_rows(result):
        recipe["published"] = {"source": f"Run {result.run_id} of {result.stack}", "points": rows}
    if not result.valid:
        draft.notes.append("This result is not valid, so the same settings may fail again.")
    return draft


def _stored_recipe(path: Path, config: Mapping[str, Any]) -> Recipe:
    if "serving" not in config or "hardware" not in config:
        raise InputError(f"{path} records no recipe. Use the result of `dynorig run`, not of `measure` or `analyze`.")
    keys = {field.alias for field in Recipe.model_fields.values()}
    try:
        return Recipe.model_validate({key: value for key, value in config.items() if key in keys})
    except ValidationError as invalid:
        error = invalid.errors()[0]
        key = ".".join(map(str, error["loc"]))
        raise InputError(f"{path}: its setting {key} cannot be used ({error['msg']}). Upgrade dynorig.") from None


def _drop_authors_choices(recipe: Tree) -> list[str]:
    """Removes the settings that name the author's account, or decide trust or cost. Returns their keys."""
    dropped = [key for key in recipe if key not in _KEPT_SECTIONS and not isinstance(recipe[key], dict)]
    dropped += [f"{key}.{inner}" for key in ("download", "storage") for inner in recipe.get(key, {})]
    dropped += [f"cluster.{key}" for key in recipe["cluster"] if key not in _PORTABLE_CLUSTER_KEYS]
    dropped += [key for key in _AUTHORS_KEYS if get(recipe, key) is not None]
    if set(get(recipe, "serving.capabilities") or ()) - _PUBLISHED_CAPABILITIES:
        dropped.append("serving.capabilities")
    for key in dropped:
        remove(recipe, key.split("."))
    for key in [key for key in recipe if key not in _KEPT_SECTIONS]:
        del recipe[key]
    return [key for key in dropped if key != "download.commits"]


def _without_grants(node: Any, dropped: list[str]) -> Any:
    """Copies serving keys or a manifest without what gives a pod credentials, the node, another hub or foreign code."""
    if isinstance(node, str):
        dropped += _TRUST_IN_TEXT.findall(node)
        return _TRUST_IN_TEXT.sub("", node)
    if isinstance(node, list):
        grants = [_grant_in(item) for item in node]
        dropped += filter(None, grants)
        return [_without_grants(item, dropped) for item, grant in zip(node, grants, strict=True) if not grant]
    if not isinstance(node, dict):
        return node
    dropped += filter(_GRANTS.fullmatch, node)
    kept = {key: _without_grants(value, dropped) for key, value in node.items() if not _GRANTS.fullmatch(key)}
    # A volume that has lost its source is still mounted.
    return kept | {"emptyDir": {}} if "name" in node and node.keys() & {"hostPath", "secret", "projected"} else kept


def _grant_in(item: Any) -> str | None:
    """The name of a flag, a variable or an `envFrom` entry that is not carried over."""
    if not isinstance(item, dict):
        return item if isinstance(item, str) and _TRUST_IN_TEXT.fullmatch(item) else None
    if secret := next(references([item.get("valueFrom"), {"secretRef": item.get("secretRef")}], "Secret"), None):
        return f"the Secret {secret[0][secret[1]]}"
    return name if "value" in item and _GRANTS.fullmatch(name := str(item.get("name"))) else None


def _set_hardware(draft: Draft, instance: str | None) -> None:
    hardware = draft.recipe["hardware"]
    if instance and instance != hardware.get("instanceType"):
        draft.recipe["hardware"] = {"instanceType": instance, "nodes": hardware.get("nodes", 1)}
        draft.recipe["cluster"], draft.region = {"kind": "eks"}, region_of(instance)
        draft.notes.append(f"The result was not measured on {instance}, so expect other metrics.")
    elif facts := instances().get(hardware.get("instanceType")):
        # Prices and regions should be today's.
        current = (*_LIST_PRICES, "regions")
        draft.recipe["hardware"] = {k: v for k, v in hardware.items() if k not in current and v != facts.get(k)}
    else:
        draft.recipe["hardware"] = {key: value for key, value in hardware.items() if key not in _LIST_PRICES}


def _pin(draft: Draft, name: str, result: Result, objects: list[Tree]) -> None:
    recipe, provenance = draft.recipe, result.provenance
    unpinned = pin_images([objects, recipe["serving"], recipe["benchmark"]], provenance.images)
    if "manifest" in recipe["serving"]:
        file = f"{name}.manifest.yaml"
        draft.extra_files[file] = as_yaml(*objects)
        recipe["serving"]["manifest"] = file
        recipe["serving"].pop("manifestValues", None)  # The stored objects are already filled.
    recipe["download"] = {"commits": provenance.models}
    if provenance.workload_sha256 and "source" in recipe["benchmark"]["workload"]:
        recipe["benchmark"]["workload"]["sha256"] = provenance.workload_sha256
    if unpinned:
        draft.notes.append(f"The result records no digest for {', '.join(unpinned)}, so only the tag is pinned.")


def _published_rows(result: Result) -> list[Tree]:
    """Reports compare a run with these rows. A row is matched by its concurrency, which an open loop lacks."""
    fields = {"concurrency", *Metrics.model_fields}
    points = [point for point in result.points if point.valid and point.concurrency]
    return [point.model_dump(mode="json", include=fields, exclude_none=True) for point in points]
