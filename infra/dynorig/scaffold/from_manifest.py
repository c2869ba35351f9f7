"""A recipe around the user's DynamoGraphDeployment file."""

import math
import os
import tempfile
from pathlib import Path

from dynorig.config.errors import ConfigError
from dynorig.config.facts import instances
from dynorig.config.load import load_plan
from dynorig.config.manifest_file import placeholders
from dynorig.config.merge import Tree
from dynorig.config.yaml_text import LIMIT_BYTES
from dynorig.scaffold.draft import Draft, as_yaml, first_benchmark, instances_by_price, region_of
from dynorig_components.specs.deployment import ModelDeployment
from dynorig_perf.text import read_text

_DEFAULT_INSTANCE = "p5en.48xlarge"
_ASSUMED_CONTEXT = 4096
_FEWEST_CPUS = 8


def from_manifest(root: Path, manifest: Path, instance: str | None) -> Draft:
    manifest = manifest.absolute()
    unfilled = placeholders(manifest)
    deployment = _read(_recipe(str(manifest), instance or _DEFAULT_INSTANCE, None))
    notes = []
    if not instance:
        instance = _instance_for(read_text(manifest, limit_bytes=LIMIT_BYTES), deployment.gpus if deployment else 8)
    if not instance:
        instance = _DEFAULT_INSTANCE
        notes.append(f"The manifest selects no GPU that dynorig can rent, so the recipe uses {instance}.")
    if unfilled:
        notes.append(f"Fill these placeholders under serving.manifestValues: {', '.join(unfilled)}.")
    recipe = _recipe(os.path.relpath(manifest, root / "recipes"), instance, deployment)
    return Draft(recipe, region_of(instance), notes=notes)


def _recipe(manifest: str, instance: str, deployment: ModelDeployment | None) -> Tree:
    gpus, workers, context = (
        (deployment.gpus, deployment.workers, deployment.context_length) if deployment else (1, 1, 0)
    )
    return {
        "description": f"{Path(manifest).name} on {instance}.",
        "cluster": {"kind": "eks"},
        "hardware": {"instanceType": instance, "nodes": max(1, math.ceil(gpus / instances()[instance]["gpusPerNode"]))},
        "serving": {"manifest": manifest},
        "benchmark": first_benchmark(workers, context or _ASSUMED_CONTEXT),
    }


def _read(recipe: Tree) -> ModelDeployment | None:
    """Returns None if the manifest cannot be read yet. The check that follows `init` then says why."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "draft.yaml").write_text(as_yaml(recipe), encoding="utf-8")
        try:
            return load_plan("draft.yaml", cwd=Path(folder)).deployment
        except ConfigError as error:
            return error.nearest.deployment if error.nearest else None


def _instance_for(manifest: str, gpus: int) -> str | None:
    """Returns the cheapest type with a GPU product that the manifest names, on one node if any type is that large."""
    known = instances()
    named = [
        name
        for name in dict.fromkeys([*instances_by_price(), *known])
        if known[name]["gpuProduct"] in manifest and known[name]["cpus"] >= _FEWEST_CPUS
    ]
    return max(named, key=lambda name: min(gpus, known[name]["gpusPerNode"]), default=None)
