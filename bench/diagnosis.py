"""The diagnosis beside the causes that were planted. Run this module to record the cases that the tests replay."""

import gzip
import json
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from bench.pair import Pair
from bench.planted import CASES, Case, measure
from dynorig_components.deployment.telemetry import settings_of
from dynorig_perf import export, store
from dynorig_perf.telemetry.samples import TELEMETRY

_RECORDINGS = Path(__file__).parents[1] / "tests/perf/fixtures/planted"
_REQUEST_FIELDS = ("issued_ns", "start_ns", "end_ns", "ttft_ms", "input_tokens", "output_tokens", "cached_tokens")


def planted_causes(folder: Path) -> list[Pair]:
    points = {case.name: store.load(out).points[0] for case, out in measure(CASES, folder)}
    named = {name: point.diagnosis.cause if point.diagnosis else "unknown" for name, point in points.items()}
    missed = [case.name for case in CASES if case.cause and named[case.name] != case.cause]
    wrong = [f"{name} as {named[name]}" for name in missed if named[name] != "unknown"]
    pairs = [
        Pair(f"Planted causes not named (simulated): {_listed(missed)}", [len(missed)], "the limit", [2], 1, "cases"),
        Pair(f"Named wrongly (simulated): {_listed(wrong)}", [len(wrong)], "one", [1], 0, "cases"),
    ]
    for case in CASES:
        if case.follows:
            name, key = case.follows
            before, after = (points[each].output_tokens_per_second or 0 for each in (name, case.name))
            pairs.append(Pair(f"{name} (simulated)", [before], f"with `{key}` raised", [after], 0.9, "tok/s"))
    return pairs


def record(
    names: Annotated[list[str] | None, typer.Argument(help="Starts of cases' names; all if none.")] = None,
) -> None:
    cases = [case for case in CASES if case.name.startswith(tuple(names or [""]))]
    with tempfile.TemporaryDirectory(prefix="dynorig-bench-") as folder:
        for case, out in measure(cases, Path(folder)):
            _save(case, out)


def _save(case: Case, out: Path) -> None:
    result = store.load(out)
    (point,) = result.points
    records = out / str(point.folder) / export.RECORDS
    requests = export.read_requests(records, export.read_summary(records))
    recording = {
        "simulated": result.simulated,
        "planted": case.cause,
        "follows": case.follows,
        "settings": settings_of(case.deployment.plan(out).deployment).model_dump(mode="json"),
        "point": point.model_dump(mode="json", exclude={"server", "diagnosis"}, exclude_none=True),
        "requests": [
            {"outcome": each.outcome.name} | {name: getattr(each, name) for name in _REQUEST_FIELDS}
            for each in requests
        ],
        "telemetry": records.with_name(TELEMETRY).read_text(),
    }
    _RECORDINGS.mkdir(exist_ok=True)
    (_RECORDINGS / f"{case.name}.json.gz").write_bytes(gzip.compress(json.dumps(recording).encode(), mtime=0))
    typer.echo(f"{case.name}: {point.diagnosis}")


def _listed(names: list[str]) -> str:
    return ", ".join(names) or "none"


if __name__ == "__main__":
    typer.run(record)
