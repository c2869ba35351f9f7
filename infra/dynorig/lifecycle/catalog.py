"""What `list` shows: the recipes, stacks and results that are at hand. It reads only local files."""

from pathlib import Path

from dynorig.config.load import load_plan
from dynorig.config.recipes import bundled_names, read_recipe
from dynorig_perf import store
from dynorig_perf.errors import InputError
from dynorig_perf.repeats import mean
from dynorig_perf.report.runs import Run

Row = dict[str, str | int | float | bool | None]


def recipes(root: Path) -> list[Row]:
    own = sorted(path.relative_to(root).as_posix() for path in root.glob("recipes/[!_]*.yaml"))
    rows: list[Row] = []
    for name in [*bundled_names(), *own]:
        try:
            rows.append({"name": name, "description": str(read_recipe(name, root, []).get("description", ""))})
        except InputError as error:
            rows.append({"name": name, "problem": _first_line(error)})
    return rows


def stacks(root: Path) -> list[Row]:
    rows: list[Row] = []
    for name in stack_names(root):
        try:
            plan = load_plan(name, cwd=root)
            rows.append({"name": name, "recipe": plan.recipe, "cluster": plan.cluster.kind, "gpus": plan.gpus})
        except InputError as error:
            rows.append({"name": name, "problem": _first_line(error)})
    return rows


def stack_names(root: Path) -> list[str]:
    return sorted(path.name[7:-5] for path in root.glob("stacks/Pulumi.?*.yaml"))


def results(root: Path) -> list[Row]:
    rows: list[Row] = []
    for file in sorted((root / "results").rglob(store.FILE_NAME)):
        folder = file.parent.relative_to(root).as_posix()
        try:
            result = store.load(file)
        except InputError as error:
            rows.append({"folder": folder, "problem": _first_line(error)})
            continue
        best = mean(Run(folder, result).best, "output_tokens_per_second")
        state = {"valid": result.valid, "simulated": result.simulated, "points": len(result.points)}
        rows.append({"folder": folder, **state, "bestOutputTokensPerSecond": best})
    return rows


def _first_line(error: InputError) -> str:
    return str(error).strip().partition("\n")[0]
