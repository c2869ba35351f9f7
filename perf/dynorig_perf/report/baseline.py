"""Checks results against an earlier one, for CI."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from dynorig_perf.errors import InputError
from dynorig_perf.quality import Accuracy
from dynorig_perf.repeats import mean
from dynorig_perf.report import quality, words
from dynorig_perf.report.runs import Run, headline_metrics, simulated_mark
from dynorig_perf.report.tables import Row, Table, load_column
from dynorig_perf.report.words import MISSING
from dynorig_perf.result import METRICS, Load, Metric

_NOISE_DEVIATIONS = 1.96
_COMPARED = METRICS | {"request_rate": Metric("Offered req/s", "higher")}


@dataclass(frozen=True)
class Comparison:
    table: Table
    failures: list[str] = field(default_factory=list)
    """Empty when every result passes."""


def compare(runs: Sequence[Run], baseline: Run, tolerance_percent: float) -> Comparison:
    """Compares the means of the headline metrics at each load that a result shares with the baseline."""
    _require_comparable(runs, baseline)
    title = f"Against the baseline {baseline.name}, tolerance {tolerance_percent:g}%"
    columns = ["Run", load_column([*runs, baseline]), "Metric", "Baseline", "Now", "Change", "Verdict"]
    found = Comparison(Table(title, simulated_mark(runs), columns, [], range(3, 6)))
    for run in runs:
        pairs = list(_pairs(run, baseline))
        if not run.valid or not pairs:
            kind = "request rate" if any(load.request_rate for load in baseline.measured) else "concurrency"
            reason = f"has no {kind} in common with the baseline" if run.valid else "is not valid"
            found.failures.append(f"{run.label} {reason}.")
            found.table.rows.append(Row([run.name, *[MISSING] * 5, "FAILED"], "invalid"))
            continue
        for position, (load, metric, ours, theirs) in enumerate(pairs):
            values = [words.number(theirs), words.number(ours), words.change(ours, theirs, tolerance_percent)]
            place = "best" if load is None else words.load(load)
            moved = f"went from {values[0]} to {values[1]} ({values[2]})" if ours is not None else "is missing"
            where = "the search's best point" if load is None else load
            worse = _regressed(metric, ours, theirs, tolerance_percent)
            cells = ["" if position else run.name, place, _COMPARED[metric].label, *values]
            _add(found, cells, f"{run.label}: {_COMPARED[metric].label} at {where} {moved}." if worse else None)
        _compare_quality(found, run, baseline)
        if skipped := [str(load) for load in baseline.measured if load not in run.measured]:
            found.table.notes.append(f"{run.name} did not measure {', '.join(skipped)}, which the baseline has.")
        if run.workload != baseline.workload:
            found.table.notes.append(f"{run.name} ran another workload than the baseline.")
    return found


def _add(found: Comparison, cells: list[str], failure: str | None) -> None:
    found.table.rows.append(Row([*cells, "WORSE" if failure else "ok"], "invalid" if failure else "plain"))
    if failure:
        found.failures.append(failure)


def _compare_quality(found: Comparison, run: Run, baseline: Run) -> None:
    passed = {probe.name for probe in baseline.result.probes if probe.status == "passed"}
    for probe in run.result.probes:
        if probe.status == "failed" and probe.name in passed:
            name = words.plain(probe.name)
            failure = f"{run.label}: the {name} probe passed in the baseline, and now fails."
            _add(found, ["", "", f"Probe {name}", "passed", "failed", ""], failure)
    ours, theirs = run.result.accuracy, baseline.result.accuracy
    if theirs is None or baseline.result.simulated:
        return
    if ours is None or (ours.task, ours.sha256) != (theirs.task, theirs.sha256):
        reason = "did not measure it" if ours is None else "asked other questions"
        found.table.notes.append(f"Accuracy is not compared, because {run.name} {reason}.")
        return
    drop, noise = (theirs.score - ours.score) * 100, _noise(ours, theirs) * 100
    values = [quality.score(theirs), quality.score(ours), f"{0.0 - drop:+.1f} points"]
    failure = f"{run.label}: accuracy went from {values[0]} to {values[1]}, beyond the noise of {noise:.1f} points."
    _add(found, ["", "", "Accuracy", *values], failure if drop > noise else None)


def _noise(ours: Accuracy, theirs: Accuracy) -> float:
    """The difference that chance explains: a two-proportion z-test at 95%."""
    if not ours.total or not theirs.total:
        return 1
    pooled = (ours.correct + theirs.correct) / (ours.total + theirs.total)
    return _NOISE_DEVIATIONS * math.sqrt(max(0, pooled * (1 - pooled)) * (1 / ours.total + 1 / theirs.total))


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


def _pairs(run: Run, baseline: Run) -> Iterator[tuple[Load | None, str, float | None, float]]:
    """Each load, metric and its two values. A load of None stands for each search's best."""
    throughput, *latencies = headline_metrics([run, baseline])
    for load, group in baseline.measured.items():
        # In an open loop the arrivals decide the throughput, so it would only compare two draws of them.
        metrics = [*latencies, "good_percent"] if load.request_rate else [throughput, *latencies, "good_percent"]
        for metric in metrics if load in run.measured else ():
            if (theirs := mean(group, metric)) is not None:
                yield load, metric, mean(run.measured[load], metric), theirs
    if not run.result.search or not baseline.result.search:
        return
    if best_rate := baseline.result.search.best_request_rate:
        yield None, "request_rate", run.result.search.best_request_rate, best_rate
    elif (theirs := _at_best(baseline, throughput)) is not None:
        yield None, throughput, _at_best(run, throughput), theirs


def _at_best(run: Run, metric: str) -> float | None:
    best = run.result.search.best if run.result.search else None
    return None if best is None else mean(run.measured.get(best, []), metric)


def _regressed(metric: str, ours: float | None, theirs: float, tolerance_percent: float) -> bool:
    if ours is None:
        return True
    loss = theirs - ours if _COMPARED[metric].better == "higher" else ours - theirs
    return loss * 100 > tolerance_percent * theirs * (1 + 1e-9)
