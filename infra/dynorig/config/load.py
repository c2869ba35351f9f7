"""Reads the settings of a stack or a ladder, by name, and resolves them into plans."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from dynorig.config.errors import ConfigError
from dynorig.config.plan import Plan
from dynorig.config.resolve import Files, resolve
from dynorig.config.stack_file import StackFile, find_root, read_usable
from dynorig_perf.errors import InputError, Problem

_HOST_KEYS = ("dynorig:cluster", "dynorig:deadline", "aws:region")


@dataclass(frozen=True)
class StackSettings:
    """What one command read. All its plans come from the same stack file, recipe and manifest."""

    file: StackFile
    root: Path
    """The project, or the user's folder outside one."""
    sets: Sequence[str]
    sandbox: bool
    problems: Sequence[Problem]
    """Those of the stack file."""
    files: Files = field(default_factory=Files)

    def plan(self, *more_sets: str) -> Plan:
        file, sets = self.file, [*self.sets, *more_sets]
        try:
            plan = resolve(file.name, file.config, root=self.root, sets=sets, sandbox=self.sandbox, files=self.files)
        except ConfigError as error:
            explained = {problem.key for problem in self.problems}
            rest = [problem for problem in error.problems if problem.key not in explained]
            raise ConfigError([*self.problems, *rest], error.nearest) from None
        if self.problems:
            raise ConfigError(self.problems, plan)
        return plan


def load_settings(
    stack: str, *, sets: Sequence[str] = (), sandbox: bool = False, cwd: Path | None = None
) -> StackSettings:
    cwd = (cwd or Path.cwd()).absolute()
    root = find_root(cwd) or cwd
    file, problems = read_usable(stack, root, cwd)
    return StackSettings(file, root, sets, sandbox, problems)


def load_plan(stack: str, *, sets: Sequence[str] = (), sandbox: bool = False, cwd: Path | None = None) -> Plan:
    """Reads and resolves the settings. It runs no checks, so a stack that no longer fits can still be taken down."""
    return load_settings(stack, sets=sets, sandbox=sandbox, cwd=cwd).plan()


def ladder_plans(stacks: Sequence[StackSettings]) -> list[Plan]:
    """Resolves each stack on the first one's cluster and volume."""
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


def _on_host(host: StackFile, guest: StackFile) -> StackFile:
    """Returns the guest stack's config, with the host stack's name, cluster, deadline and region."""
    own = {key: value for key, value in guest.config.items() if key not in _HOST_KEYS}
    shared = {key: value for key, value in host.config.items() if key in _HOST_KEYS}
    return replace(host, config={"dynorig:recipe": guest.name, **own, **shared})
