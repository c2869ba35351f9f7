"""Several stacks' recipes, run in turn on the first stack's cluster and model cache."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dynorig.config.plan import Plan
from dynorig.config.resolve import resolve
from dynorig.config.stack_file import StackFile, find_root, read_stack
from dynorig_perf.errors import InputError

_HOST_KEYS = ("dynorig:cluster", "dynorig:deadline", "aws:region")


def config_on_host(host: Mapping[str, Any], guest: StackFile) -> dict[str, Any]:
    """Returns the guest stack's config, with the host stack's cluster, deadline and region."""
    own = {key: value for key, value in guest.config.items() if key not in _HOST_KEYS}
    return {"dynorig:recipe": guest.name, **own, **{key: host[key] for key in _HOST_KEYS if key in host}}


def ladder_plans(stacks: Sequence[str], *, sets: Sequence[str], sandbox: bool) -> list[Plan]:
    project = find_root(Path.cwd())
    files = [read_stack(stack, project) for stack in stacks]
    host, root = files[0], project or Path.cwd()
    plans = [
        resolve(host.name, config_on_host(host.config, file), root=root, sets=sets, sandbox=sandbox) for file in files
    ]
    for file, plan in zip(files, plans, strict=True):
        for section in ("hardware", "storage", "cluster"):
            if getattr(plan, section) != getattr(plans[0], section):
                raise InputError(
                    f"{section}: differs between {host.name} and {file.name}, which would share one cluster and one"
                    " volume. Make it the same, or use `dynorig run` for each."
                )
        if plan.object_name("claim") != plans[0].object_name("claim"):
            raise InputError(
                f"serving.name: differs between {host.name} and {file.name}, and in cluster.namespace the claim is"
                " named after it. Give both one name, as with --set serving.name=ladder."
            )
        if not plan.benchmark.enabled:
            raise InputError(
                f"benchmark.enabled: is false for {file.name}, so there is nothing to compare. Set it true."
            )
    return plans
