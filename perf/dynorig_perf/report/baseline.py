"""Checks results against an earlier one, for CI."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from dynorig_perf.errors import InputError
from dynorig_perf.quality import Accuracy
from dynorig_perf.repeats import mean
from dynorig_perf.report import quality, words
from dynorig_perf.report.builder import Row, Table, build
from dynorig_perf.report.runs import Run, headline_metrics, simulated_mark, why_not_comparable
from dynorig_perf.report.tables import load_column
from dynorig_perf.report.words import MISSING
from dynorig_perf.result import METRICS, Load, Metric

_NOISE_DEVIATIONS = 1.96
_COMPARED = METRICS | {"request_rate": Metric("Offered req/s", "higher")}


@dataclass(frozen=True)
class Comparison:
    table: Table
    failures: list[str]
    """Empty when every result passes."""


class _Check(NamedTuple):
    load: str
    what: str
    before: str
    now: str
    change: str
    failure: str | None


def compare(runs: Sequence[Run], baseline: Run, tolerance_percent: float) -> Comparison:
    """Compares the means of the headline metrics at each load that a result shares with the baseline."""
    _require_comparable(runs, baseline)
    rows, failures, notes, column = [], [], list[str](), load_column([*runs, baseline])
    for run in runs:
        checks = list(_speed_checks(run, baseline, tolerance_percent)) if run.valid else []
        verdict = "WORSE" if checks else "FAILED"
        if checks:
            checks += _quality_checks(run, baseline)
            notes += _notes(run, baseline)
        else:
            kind = "request rate" if any(load.request_rate for load in baseline.measured) else "concurrency"
            reason = f"has no {kind} in common with the baseline" if run.valid else "is not valid"
            checks = [_Check(MISSING, MISSING, MISSING, MISSING, MISSING, f"{run.label} {reason}.")]
        for position, check in enumerate(checks):
            labels = {"Run": "" if position else run.name, column: check.load, "Metric": check.what}
            figures = {"Baseline": check.before, "Now": check.now, "Change": check.change}
            remarks = {"Verdict": verdict if check.failure else "ok"}
            rows.append(Row(labels, figures, remarks, "invalid" if check.failure else "plain"))
        failures += [check.failure for check in checks if check.failure]
    title = f"Against the baseline {baseline.name}, tolerance {tolerance_percent:g}%"
    return Comparison(build(title, rows, simulated_mark(runs), notes), failures)


def _speed_checks(run: Run, baseline: Run, tolerance_percent: float) -> Iterator[_Check]:
    for load, metric, ours, theirs in _pairs(run, baseline):
        before, now, change = words.number(theirs), words.number(ours), words.change(ours, theirs, tolerance_percent)
        moved = f"went from {before} to {now} ({change})" if ours is not None else "is missing"
        place, where = ("best", "the search's best point") if load is None else (words.load(load), str(load))
        label, worse = _COMPARED[metric].label, _regressed(metric, ours, theirs, tolerance_percent)
        yield _Check(place, label, before, now, change, f"{run.label}: {label} at {where} {moved}." if worse else None)


def _quality_checks(run: Run, baseline: Run) -> Iterator[_Check]:
    passed = {probe.name for probe in baseline.result.probes if probe.status == "passed"}
    for probe in run.result.probes:
        if probe.status == "failed" and probe.name in passed:
            name = words.plain(probe.name)
            failure = f"{run.label}: the {name} probe passed in the baseline, and now fails."
            yield _Check("", f"Probe {name}", "passed", "failed", "", failure)
    ours, theirs = run.result.accuracy, baseline.result.accuracy
    if ours and theirs and _same_questions(ours, theirs) and not baseline.result.simulated:
        drop, noise = (theirs.score - ours.score) * 100, _noise(ours, theirs) * 100
        before, now = quality.score(theirs), quality.score(ours)
        failure = f"{run.label}: accuracy went from {before} to {now}, beyond the noise of {noise:.1f} points."
        yield _Check("", "Accuracy", before, now, f"{0.0 - drop:+.1f} points", failure if drop > noise else None)


def _notes(run: Run, baseline: Run) -> Iterator[str]:
    ours, theirs = run.result.accuracy, baseline.result.accuracy
    if theirs and not baseline.result.simulated and not (ours and _same_questions(ours, theirs)):
        reason = "asked other questions" if ours else "did not measure it"
        yield f"Accuracy is not compared, because {run.name} {reason}."
    if skipped := [str(load) for load in baseline.measured if load not in run.measured]:
        yield f"{run.name} did not measure {', '.join(skipped)}, which the baseline has."
    if run.workload != baseline.workload:
        yield f"{run.name} ran another workload than the baseline."


def _same_questions(ours: Accuracy, theirs: Accuracy) -> bool:
    return (ours.task, ours.sha256) == (theirs.task, theirs.sha256)


def _noise(ours: Accuracy, theirs: Accuracy) -> float:
    """The difference that chance explains: a two-proportion z-test at 95%."""
    if not ours.total or not theirs.total:
        return 1
    pooled = (ours.correct + theirs.correct) / (ours.total + theirs.total)
    return _NOISE_DEVIATIONS * math.sqrt(max(0, pooled * (1 - pooled)) * (1 / ours.total + 1 / theirs.total))


def _require_comparable(runs: Sequence[Run], baseline: Run) -> None:
    if not baseline.valid or not baseline.measured:
        raise InputError(f"The baseline {baseline.name} is not a valid measurement. Give a result that is.")
    named = replace(baseline, name=f"the baseline {baseline.name}")
    for run in runs:
        if run.measured and (reason := why_not_comparable(run, named)):  # Otherwise it fails as not valid.
            raise InputError(f"{reason}, so they cannot be compared. Give a baseline that is like {run.name}.")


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
