"""Loads the plan of a stack, by its name."""

from collections.abc import Sequence
from pathlib import Path

from dynorig.config.errors import ConfigError
from dynorig.config.plan import Plan
from dynorig.config.resolve import resolve
from dynorig.config.stack_file import find_root, read_usable


def load_plan(stack: str, *, sets: Sequence[str] = (), sandbox: bool = False, cwd: Path | None = None) -> Plan:
    """Reads and resolves the settings. It runs no checks, so a stack that no longer fits can still be taken down."""
    cwd = (cwd or Path.cwd()).absolute()
    root = find_root(cwd)
    file, problems = read_usable(stack, root, cwd)
    try:
        plan = resolve(file.name, file.config, root=root or cwd, sets=sets, sandbox=sandbox)
    except ConfigError as error:
        explained = {problem.key for problem in problems}
        rest = [problem for problem in error.problems if problem.key not in explained]
        raise ConfigError([*problems, *rest], error.nearest) from None
    if problems:
        raise ConfigError(problems, plan)
    return plan
