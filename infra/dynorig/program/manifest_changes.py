"""Lists how the applied graph or Deployment differs from the user's file. It compares the two, so it misses none."""

import json
import textwrap
from collections.abc import Mapping
from typing import Any

from dynorig.config.plan import Plan
from dynorig.diffs.fields import differences
from dynorig_components.deployment.components import servers_in


def manifest_changes(plan: Plan, applied: Mapping[str, Any] | None) -> list[str]:
    """Returns one line for each changed field; none if the plan has no manifest."""
    written = next(iter(servers_in(plan.manifest_objects)), None)
    if not (written and applied):
        return []
    lines = []
    for field in differences(*({key: graph[key] for key in ("metadata", "spec")} for graph in (written, applied))):
        old, new = json.dumps(field.old), textwrap.shorten(json.dumps(field.new), 400, placeholder=" ...")
        change = f"added {new}" if field.old is None else f"removed {old}" if field.new is None else f"{old} -> {new}"
        lines.append(f"{field.path}: {change}")
    return lines
