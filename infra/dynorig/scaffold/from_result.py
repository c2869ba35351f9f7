"""A recipe that reproduces a result, pinned to the commits, image digests and workload that it recorded."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from dynorig.config.facts import instances
from dynorig.config.merge import Tree
from dynorig.config.plan import Recipe
from dynorig.scaffold.draft import Draft, as_yaml, region_of
from dynorig_perf import store
from dynorig_perf.errors import InputError
from dynorig_perf.result import Metrics, Result

_PORTABLE_CLUSTER_KEYS = ("kind", "accessMode", "runtimeClass")


def from_result(name: str, path: Path, instance: str | None) -> Draft:
    result = store.load(path)
    provenance = result.provenance
    stored = _stored_recipe(path, provenance.config)
    recipe = stored.model_dump(mode="json", exclude_defaults=True, exclude={"parked", "tune"})
    recipe["description"] = f"Reproduces run {result.run_id} of {result.stack}."
    recipe["benchmark"]["image"] = stored.benchmark.image
    draft = Draft(recipe, provenance.config.get("region"))
    _drop_private_settings(draft)
    _set_hardware(draft, instance)
    _pin(draft, name, result)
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


def _drop_private_settings(draft: Draft) -> None:
    """They name the author's account and network. A mirror would also be sent the user's Hugging Face token."""
    cluster = draft.recipe["cluster"]
    dropped = [f"cluster.{key}" for key in cluster if key not in _PORTABLE_CLUSTER_KEYS]
    draft.recipe["cluster"] = {key: value for key, value in cluster.items() if key in _PORTABLE_CLUSTER_KEYS}
    if draft.recipe.get("download", {}).pop("endpoint", None) and cluster["kind"] != "sandbox":
        dropped.append("download.endpoint")
    if dropped:
        draft.notes.append(f"These settings belong to the author's cluster, and were left out: {', '.join(dropped)}.")


def _set_hardware(draft: Draft, instance: str | None) -> None:
    hardware = draft.recipe["hardware"]
    if instance and instance != hardware.get("instanceType"):
        draft.recipe["hardware"] = {"instanceType": instance, "nodes": hardware.get("nodes", 1)}
        draft.recipe["cluster"], draft.region = {"kind": "eks"}, region_of(instance)
        draft.notes.append(f"The result was not measured on {instance}, so expect other metrics.")
    elif facts := instances().get(hardware.get("instanceType")):
        # Prices and regions should be today's.
        current = ("onDemandUsd", "blockUsd", "pricesAsOf", "regions")
        draft.recipe["hardware"] = {k: v for k, v in hardware.items() if k not in current and v != facts.get(k)}


def _pin(draft: Draft, name: str, result: Result) -> None:
    recipe, provenance = draft.recipe, result.provenance
    unpinned: dict[str, None] = {}

    def pinned(node: Any) -> Any:
        if isinstance(node, list):
            return [pinned(item) for item in node]
        if not isinstance(node, dict):
            return node
        node = {key: pinned(value) for key, value in node.items()}
        if isinstance(image := node.get("image"), str) and "@" not in image:
            if digest := provenance.images.get(image):
                node["image"] = f"{image}@{digest}"
            else:
                unpinned[image] = None
        return node

    if "manifest" in recipe["serving"]:
        file = f"{name}.manifest.yaml"
        draft.extra_files[file] = as_yaml(*pinned(provenance.config.get("manifestObjects", [])))
        recipe["serving"]["manifest"] = file
        recipe["serving"].pop("manifestValues", None)  # The stored objects are already filled.
    for section in ("serving", "benchmark"):
        recipe[section] = pinned(recipe[section])
    recipe["download"] = recipe.get("download", {}) | {"commits": provenance.models}
    if provenance.workload_sha256 and "source" in recipe["benchmark"]["workload"]:
        recipe["benchmark"]["workload"]["sha256"] = provenance.workload_sha256
    if unpinned:
        draft.notes.append(f"The result records no digest for {', '.join(unpinned)}, so only the tag is pinned.")


def _published_rows(result: Result) -> list[Tree]:
    """Reports compare a run with these rows. A row is matched by its concurrency, which an open loop lacks."""
    fields = {"concurrency", *Metrics.model_fields}
    points = [point for point in result.points if point.valid and point.concurrency]
    return [point.model_dump(mode="json", include=fields, exclude_none=True) for point in points]
