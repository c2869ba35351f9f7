"""What a result records of the program that made it."""

import subprocess
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from dynorig.aws.prices import hourly_cost
from dynorig.config.plan import Plan
from dynorig_perf.job.orders import Context
from dynorig_perf.result import Phase, Provenance


def run_context(plan: Plan, root: Path, download: dict[str, Any]) -> Context:
    price = None if plan.cluster.kind == "sandbox" else hourly_cost(plan)
    provenance = Provenance(
        recipe=plan.recipe,
        config=plan.model_dump(mode="json", exclude={"published", "overrides"}),
        overrides=plan.overrides,
        models=download["commits"],
        tools={name: version(name) for name in ("dynorig", "pulumi", "pulumi-kubernetes")},
        node_type=plan.hardware.instance_type or plan.hardware.gpu_product,
        git_commit=_git_commit(root),
        hourly_cost_usd=price.usd if price else None,
    )
    started, finished = (datetime.fromisoformat(download[key]) for key in ("startedAt", "finishedAt"))
    phase = Phase(
        name="model download", started_at=started, seconds=(finished - started).total_seconds(), gpu_held=False
    )
    return Context(published=plan.published, provenance=provenance, phases=[phase])


def _git_commit(root: Path) -> str | None:
    """With `-dirty` when tracked files have been edited."""
    command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip() or None
    except OSError:
        return None
