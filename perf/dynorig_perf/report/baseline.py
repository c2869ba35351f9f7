"""Checks results against an earlier one, for CI."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dynorig_perf.errors import InputError
from dynorig_perf.report import words
from dynorig_perf.report.runs import Run, headline_metrics, mean, simulated_mark
from dynorig_perf.report.tables import Row, Table
from dynorig_perf.report.words import LABELS
from dynorig_perf.result import higher_is_better


@dataclass(frozen=True)
class Comparison:
    table: Table
    failures: list[str]
    """Empty when every result passes."""


def compare(runs: Sequence[Run], baseline: Run, tolerance_percent: float) -> Comparison:
    """Compares the means of the headline metrics at each concurrency that a result shares with the baseline."""
    _require_comparable(runs, baseline)
    rows, failures, notes = [], [], []
    for run in runs:
        pairs = list(_pairs(run, baseline))
        if not run.valid or not pairs:
            reason = "has no concurrency in common with the baseline" if run.valid else "is not valid"
            failures.append(f"{run.label} {reason}.")
            rows.append(Row([run.name, *[words.MISSING] * 5, "FAILED"], "invalid"))
            continue
        for position, (place, metric, ours, theirs) in enumerate(pairs):
            values = [words.number(theirs), words.number(ours), words.change(ours, theirs)]
            worse = _regressed(metric, ours, theirs, tolerance_percent)
            cells = ["" if position else run.name, place, LABELS[metric], *values, "WORSE" if worse else "ok"]
            rows.append(Row(cells, "invalid" if worse else "plain"))
            if worse:
                moved = f"went from {values[0]} to {values[1]} ({values[2]})" if ours is not None else "is missing"
                where = "the search's best point" if place == "best" else f"concurrency {place}"
                failures.append(f"{run.label}: {LABELS[metric]} at {where} {moved}.")
        if skipped := [str(concurrency) for concurrency in baseline.measured if concurrency not in run.measured]:
            notes.append(f"{run.name} did not measure concurrency {', '.join(skipped)}, which the baseline has.")
        if run.result.provenance.workload_sha256 != baseline.result.provenance.workload_sha256:
            notes.append(f"{run.name} ran another workload than the baseline.")
    title = f"Against the baseline {baseline.name}, tolerance {tolerance_percent:g}%"
    columns = ["Run", "Conc.", "Metric", "Baseline", "Now", "Change", "Verdict"]
    return Comparison(Table(title, simulated_mark(runs), columns, rows, range(3, 6), notes), failures)


def _require_comparable(runs: Sequence[Run], baseline: Run) -> None:
    if not baseline.valid or not baseline.measured:
        raise InputError(f"The baseline {baseline.name} is not a valid measurement. Give a result that is.")
    kinds = {True: "simulated", False: "real"}
    for run in runs:
        # A run that measured nothing may never have learned what its workers were. It fails as not valid.
        if run.measured and run.result.simulated != baseline.result.simulated:
            ours, theirs = kinds[run.result.simulated], kinds[baseline.result.simulated]
            raise InputError(
                f"{run.name} is {ours} and the baseline {baseline.name} is {theirs}, so they cannot be compared. "
                f"Give a {ours} baseline."
            )


def _pairs(run: Run, baseline: Run) -> Iterator[tuple[str, str, float | None, float]]:
    measured, metrics = run.measured, headline_metrics([run, baseline])
    for concurrency, group in baseline.measured.items():
        for metric in metrics if concurrency in measured else ():
            if (theirs := mean(group, metric)) is not None:
                yield str(concurrency or words.MISSING), metric, mean(measured[concurrency], metric), theirs
    if run.result.search and (theirs := _at_best(baseline, metrics[0])) is not None:
        yield "best", metrics[0], _at_best(run, metrics[0]), theirs


def _at_best(run: Run, metric: str) -> float | None:
    best = run.result.search.best_concurrency if run.result.search else None
    return None if best is None else mean(run.measured.get(best, []), metric)


def _regressed(metric: str, ours: float | None, theirs: float, tolerance_percent: float) -> bool:
    if ours is None:
        return True
    loss = theirs - ours if higher_is_better(metric) else ours - theirs
    return loss * 100 > tolerance_percent * theirs * (1 + 1e-9)
