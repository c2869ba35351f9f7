"""Several stacks' recipes, run in turn on the first stack's cluster and model cache."""

from collections.abc import Sequence
from dataclasses import replace

from dynorig.config.load import StackSettings
from dynorig.config.plan import Plan
from dynorig.config.stack_file import StackFile
from dynorig_perf.errors import InputError

_HOST_KEYS = ("dynorig:cluster", "dynorig:deadline", "aws:region")


def _on_host(host: StackFile, guest: StackFile) -> StackFile:
    """Returns the guest stack's config, with the host stack's name, cluster, deadline and region."""
    own = {key: value for key, value in guest.config.items() if key not in _HOST_KEYS}
    shared = {key: value for key, value in host.config.items() if key in _HOST_KEYS}
    return replace(host, config={"dynorig:recipe": guest.name, **own, **shared})


def ladder_plans(stacks: Sequence[StackSettings]) -> list[Plan]:
    host, files = stacks[0].file, [stack.file for stack in stacks]
    plans = [replace(stack, file=_on_host(host, stack.file)).plan() for stack in stacks]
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
