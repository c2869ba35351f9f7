"""The files that `init` writes."""

import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

from dynorig.config.errors import one_of
from dynorig.config.facts import instances
from dynorig.config.merge import Tree
from dynorig.config.stack_file import DEFAULT_REGION, PROGRAM
from dynorig.config.yaml_text import dump_yaml
from dynorig_perf.errors import InputError

FEWEST_CPUS = 8
"""`init` does not choose an instance type with fewer vCPUs."""
_CONCURRENCY_PER_WORKER = (1, 8, 32)


@dataclass
class Draft:
    recipe: Tree
    region: str | None = None
    extra_files: dict[str, str] = field(default_factory=dict)
    """More files to write in `recipes/`, as text by file name."""
    serving_comments: list[str] = field(default_factory=list)
    """Lines to write, commented out, at the top of the recipe's `serving`."""
    notes: list[str] = field(default_factory=list)
    """What the user should know or do next."""


def require_free_name(root: Path, name: str) -> None:
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,25}[a-z0-9])?", name):
        raise InputError(
            f"{name[:60]!r} cannot name a stack and its Kubernetes objects. "
            "Use up to 27 lowercase letters, digits and dashes, and start with a letter."
        )
    stacks = [path for path in (root / "stacks").glob("Pulumi.*") if path.stem.lower() == f"pulumi.{name}"]
    _require_absent([*stacks, root / "recipes" / f"{name}.yaml"])


def write(root: Path, name: str, draft: Draft) -> list[Path]:
    config = ({"aws:region": draft.region} if draft.region else {}) | {"dynorig:recipe": f"recipes/{name}.yaml"}
    comments = "".join(f"  # {line}\n" for line in draft.serving_comments)
    files = {
        root / "recipes" / f"{name}.yaml": as_yaml(draft.recipe).replace("\nserving:\n", f"\nserving:\n{comments}", 1),
        root / "stacks" / f"Pulumi.{name}.yaml": as_yaml({"config": config}),
        **{root / "recipes" / file: text for file, text in draft.extra_files.items()},
        **_project_files(root),
    }
    _require_absent(list(files))
    for path in files:
        path.parent.mkdir(parents=True, exist_ok=True)
    for path, text in files.items():
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    return list(files)


def as_yaml(*documents: Tree) -> str:
    return dump_yaml(*documents, allow_unicode=True)


def known_instance(instance: str) -> str:
    if instance.lower() not in instances():
        raise InputError(f"--instance: {instance[:60]!r} is not a known type. {one_of(instance, instances())}")
    return instance.lower()


def region_of(instance: str) -> str:
    regions = instances()[instance].get("regions") or [DEFAULT_REGION]
    return DEFAULT_REGION if DEFAULT_REGION in regions else str(regions[0])


def first_benchmark(workers: int, context: int) -> Tree:
    """A short sweep of generated prompts, which needs no file and fits any context."""
    concurrency = [each * workers for each in _CONCURRENCY_PER_WORKER]
    lengths = {"inputTokens": min(1024, context // 2), "outputTokens": min(256, context // 4)}
    return {
        "concurrency": concurrency,
        "processes": min(16, 2 * workers),
        "warmup": {"requests": 5, **lengths},
        "workload": {"kind": "fixed", **lengths, "requests": 4 * concurrency[-1], "timeCapSeconds": 300},
    }


def _require_absent(paths: list[Path]) -> None:
    for path in paths:
        if path.exists() or path.is_symlink():
            raise InputError(f"{path} exists, and init overwrites nothing. Choose another name, or remove the file.")


def _project_files(root: Path) -> dict[Path, str]:
    """What bare Pulumi needs, with the Python that dynorig is installed in. Nothing if the folder has a project."""
    project, main = root / "Pulumi.yaml", root / "infra" / "__main__.py"
    if any(map(os.path.lexists, (project, project.with_suffix(".yml"), main))):
        return {}
    python = Path(sys.prefix)
    options = {"virtualenv": str(python.relative_to(root) if python.is_relative_to(root) else python)}
    runtime = {"name": "python", "options": options} if sys.prefix != sys.base_prefix else "python"
    settings = {"name": "dynorig", "runtime": runtime, "main": "infra/", "stackConfigDir": "stacks"}
    return {project: as_yaml(settings), main: PROGRAM}
