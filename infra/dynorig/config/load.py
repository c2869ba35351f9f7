"""Reads a stack's settings, by its name, and resolves them into plans."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dynorig.config.errors import ConfigError
from dynorig.config.plan import Plan
from dynorig.config.resolve import Files, resolve
from dynorig.config.stack_file import StackFile, find_root, read_usable
from dynorig_perf.errors import Problem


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
