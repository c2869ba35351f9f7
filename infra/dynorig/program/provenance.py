"""What a result records of the program that made it."""

import difflib
import json
import subprocess
import textwrap
from collections.abc import Mapping
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from dynorig.checks.findings import check, result_warnings
from dynorig.clusters import kind_of
from dynorig.clusters.protocol import Price
from dynorig.config.plan import Plan
from dynorig.diffs import Field, differences
from dynorig_components.deployment.components import servers_in
from dynorig_perf.job.inputs import Context
from dynorig_perf.result import Phase, Provenance


def run_context(
    plan: Plan,
    root: Path,
    download: dict[str, Any],
    nodes: Mapping[str, Any] | None = None,
    graph: Mapping[str, Any] | None = None,
    price: Price | None = None,
    *,
    pool_share: float | None = None,
) -> Context:
    """Returns what the program adds to a result.

    `nodes` and `price` are those of the GPU nodes that the stack started, if any. `graph` is as it was applied.
    """
    kind = kind_of(plan)
    price = price or kind.price(plan)
    faked = [f"Draft acceptance is faked by {name}." for name in plan.deployment.faked_acceptance]
    provenance = Provenance(
        recipe=plan.recipe,
        config=plan.model_dump(mode="json", exclude={"published", "overrides", "sandbox_overrides"}),
        overrides=plan.overrides,
        sandbox_overrides=plan.sandbox_overrides,
        manifest_changes=manifest_changes(plan, graph),
        warnings=[*faked, *result_warnings(check(plan).problems)],
        models=download["commits"],
        tools={name: version(name) for name in ("dynorig", "pulumi", "pulumi-kubernetes")},
        node_type="sandbox" if kind.simulated else plan.hardware.instance_type or plan.hardware.gpu_product,
        transport=plan.transport,
        git_commit=_git_commit(root),
        hourly_cost_usd=price.usd if price else None,
        pool_share=pool_share,
        price_basis=price.dated_basis if price else None,
    )
    phases = [_phase("model download", download["startedAt"], download["finishedAt"], gpu_held=False)]
    if nodes:
        phases.append(_phase("node start", nodes["launchedAt"], nodes["readyAt"], gpu_held=True))
        provenance = Provenance.model_validate(provenance.model_dump() | dict(nodes))
    return Context(published=plan.published, provenance=provenance, phases=phases)


def manifest_changes(plan: Plan, applied: Mapping[str, Any] | None) -> list[str]:
    """Returns one line for each changed field; none if the plan has no manifest."""
    written = next(iter(servers_in(plan.manifest_objects)), None)
    if not (written and applied):
        return []
    lines = []
    for field in differences(*({key: graph[key] for key in ("metadata", "spec")} for graph in (written, applied))):
        old, new = json.dumps(field.old), textwrap.shorten(json.dumps(field.new), 400, placeholder=" ...")
        change = f"added {new}" if field.old is None else f"removed {old}" if field.new is None else f"{old} -> {new}"
        lines += [f"{field.path}: {each}" for each in _edits(field) or [change]]
    return lines


def _phase(name: str, start: str, end: str, *, gpu_held: bool) -> Phase:
    started, ended = datetime.fromisoformat(start), datetime.fromisoformat(end)
    return Phase(name=name, started_at=started, seconds=(ended - started).total_seconds(), gpu_held=gpu_held)


def _git_commit(root: Path) -> str | None:
    """Returns HEAD, with `-dirty` if tracked files differ in more than the salt that Pulumi adds to a stack."""

    def git(*arguments: str) -> bytes:
        return subprocess.run(["git", "-C", root, *arguments], capture_output=True, check=True).stdout

    try:
        edits = git("diff", "--no-ext-diff", "--ignore-matching-lines=^encryptionsalt: ", "HEAD")
        return git("rev-parse", "HEAD").decode().strip() + ("-dirty" if edits else "")
    except (OSError, subprocess.CalledProcessError):
        return None


def _edits(field: Field) -> list[str]:
    """The words and script lines that were removed from or added to a command, which is too long to show whole."""
    if not (field.path.endswith((".args", ".command")) and field.old and field.new):
        return []
    old, new = ([line.strip() for word in words for line in word.splitlines()] for words in (field.old, field.new))
    edits = []
    for kind, start, end, new_start, new_end in difflib.SequenceMatcher(None, old, new).get_opcodes():
        if kind != "equal":
            edits += [f"removed {json.dumps(line)}" for line in old[start:end]]
            edits += [f"added {json.dumps(line)}" for line in new[new_start:new_end]]
    return [textwrap.shorten(each, 400, placeholder=" ...") for each in edits]
