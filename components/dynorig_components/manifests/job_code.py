"""Ships a program of `dynorig_perf.job` to a public image, as a ConfigMap."""

import ast
from functools import cache
from pathlib import Path

import dynorig_perf

_ROOT = Path(dynorig_perf.__file__).parent.parent


def job_code(module: str) -> dict[str, str]:
    """By path, the source of `module` and of all that it imports from its own package."""
    code: dict[str, str] = {}
    waiting = [module]
    while waiting:
        name = waiting.pop()
        candidates = (name.replace(".", "/") + ending for ending in (".py", "/__init__.py"))
        path = next((path for path in candidates if (_ROOT / path).is_file()), None)
        if path and path not in code:
            code[path] = (_ROOT / path).read_text(encoding="utf-8")
            waiting += [name.rpartition(".")[0], *_imports(code[path])]
    return dict(sorted(code.items()))


@cache
def _imports(source: str) -> list[str]:
    names: list[str] = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            names += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return [name for name in names if name.partition(".")[0] == dynorig_perf.__name__]
