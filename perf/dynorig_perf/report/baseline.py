"""Checks results against earlier ones, for CI."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median, median_low
from typing import NamedTuple

from dynorig_perf.comparable import why_not_comparable, work_of
from dynorig_perf.errors import InputError
from dynorig_perf.repeats import mean
from dynorig_perf.report import quality, words
from dynorig_perf.report.builder import Row, Table, build
from dynorig_perf.report.history import series, title_of
from dynorig_perf.report.runs import Run, headline_metrics, other_goodput, other_work, simulated_mark
from dynorig_perf.report.tables import load_column
from dynorig_perf.report.words import MISSING
from dynorig_perf.result import METRICS, Load, Metric, Point
from dynorig_perf.text import printable
from dynorig_perf.verdict import meets, missed_limits

_TAILS = [f"{timing}_ms_p{percent}" for timing in ("ttft", "tpot", "e2e") for percent in (95, 99)]
_TAIL_FACTOR = 2
"""A tail rests on a few requests, so the tolerance would fail it by chance."""
_COMPARED = METRICS | {
    "request_rate": Metric("Offered req/s", "higher"),
    "request_rate_per_gpu": Metric("Offered req/s/GPU", "higher"),
}


@dataclass(frozen=True)
class BaselineComparison:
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


def compare(runs: Sequence[Run], baseline: Run, tolerance_percent: float) -> BaselineComparison:
    """Compares each result with the baseline at each of its loads. Raises InputError if one did other work."""
    _require_comparable(runs, baseline)
    rows, failures, notes, column = [], [], list[str](), load_column([*runs, baseline])
    for run in runs:
        checks = list(_speed_checks(run, baseline, tolerance_percent)) if run.valid else []
        verdict = "WORSE" if checks else "FAILED"
        if checks:
            checks += [*_load_checks(run, baseline), *_quality_checks(run, baseline)]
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
    return BaselineComparison(build(title, rows, simulated_mark(runs), notes), failures)


def compare_with_several(runs: Sequence[Run], earlier: Sequence[Run], tolerance_percent: float) -> BaselineComparison:
    """Compares with the median of the earlier runs, which a slow decline in the last of them does not move."""
    if not earlier:
        rows = [Row({"Run": run.name}, {}, {"Verdict": "not compared" if run.valid else "FAILED"}) for run in runs]
        table = build("Against the baseline", rows, simulated_mark(runs), ["The baseline holds no other run."])
        return BaselineComparison(table, [f"{run.label} is not valid." for run in runs if not run.valid])
    if len(earlier) == 1:
        return compare(runs, earlier[0], tolerance_percent)
    group, *others = series(earlier)
    if others:
        names = ", ".join(map(title_of, [group, *others]))
        raise InputError(f"--baseline holds the runs of several stacks: {names}. Give those of one.")
    usable = [each for each in group if each.valid and each.measured]
    alike = [each for each in usable if not any(other_work(run, each) or other_goodput(run, each) for run in runs)]
    found = compare(runs, _median_run(alike) if alike else (usable or group)[-1], tolerance_percent)
    if left_out := len(group) - max(1, len(alike)):
        note = f"The baseline leaves out {left_out} of its {len(group)} runs, as not valid or as other work."
        return replace(found, table=replace(found.table, notes=[*found.table.notes, note]))
    return found


def _median_run(runs: Sequence[Run]) -> Run:
    """The newest run with the median metrics, search, accuracy and GPU count, and most runs' loads and probes."""
    newest = runs[-1]
    searches = [run.result.search for run in runs if run.result.search]
    searches.sort(key=lambda search: (search.best or Load()).order)
    search = searches[len(searches) // 2] if newest.result.search else None
    counts = Counter(load for run in runs for load in run.measured)
    loads = [load for load, count in counts.items() if 2 * count > len(runs) or (search and load == search.best)]
    points = [
        _median_point([run.measured[load] for run in runs if load in run.measured]) for load in loads or newest.measured
    ]
    scores = [run.result.accuracy for run in runs if run.result.accuracy]
    scores = sorted((each for each in scores if each.has_questions_of(scores[-1])), key=lambda each: each.score)
    passed = [probe for run in runs for probe in run.result.probes if probe.status == "passed"]
    passes = Counter(probe.name for probe in passed)
    gpus = [count for run in runs if (count := run.result.provenance.gpus)]
    typical = {
        "provenance": newest.result.provenance.model_copy(update={"gpus": median_low(gpus) if gpus else None}),
        "points": points,
        "search": search,
        "accuracy": scores[len(scores) // 2] if scores else None,
        "probes": [probe for probe in passed if 2 * passes[probe.name] >= len(runs)],
    }
    name = f"{title_of(runs)} (median of {len(runs)} runs)" if len(runs) > 1 else newest.name
    return replace(newest, name=name, result=newest.result.model_copy(update=typical))


def _median_point(runs: Sequence[Sequence[Point]]) -> Point:
    """`runs` holds each run's repeats of one load."""
    values = {name: [value for each in runs if (value := mean(each, name)) is not None] for name in METRICS}
    medians = {name: median(each) if each else None for name, each in values.items()}
    overloaded = 2 * sum(any(point.overloaded for point in each) for each in runs) > len(runs)
    return runs[-1][0].model_copy(update={**medians, "overloaded": overloaded})


def _speed_checks(run: Run, baseline: Run, tolerance_percent: float) -> Iterator[_Check]:
    for load, metric, ours, theirs in _pairs(run, baseline):
        before, now, change = words.number(theirs), words.number(ours), words.change(ours, theirs, tolerance_percent)
        moved = f"went from {before} to {now} ({change})" if ours is not None else "is missing"
        place, where = ("best", "the search's best point") if load is None else (words.load(load), str(load))
        label, worse = _COMPARED[metric].label, _regressed(metric, ours, theirs, tolerance_percent)
        yield _Check(place, label, before, now, change, f"{run.label}: {label} at {where} {moved}." if worse else None)


def _load_checks(run: Run, baseline: Run) -> Iterator[_Check]:
    """Only what fails: a load that was skipped or is now overloaded, and its tails."""
    for load, before in baseline.measured.items():
        place, now = words.load(load), run.measured.get(load)
        if now is None:
            # Which loads a search tries depends on what it finds.
            if not baseline.result.search or (not run.result.search and load == baseline.result.search.best):
                failure = f"{run.label} did not measure {load}, which the baseline has."
                yield _Check(place, "Load", "measured", "skipped", "", failure)
            continue
        if any(point.overloaded for point in now) and not any(point.overloaded for point in before):
            failure = f"{run.label} is overloaded at {load}, which the baseline sustained."
            yield _Check(place, "Load", "sustained", "overloaded", "", failure)
        yield from _tail_checks(run, baseline, load)


def _tail_checks(run: Run, baseline: Run, load: Load) -> Iterator[_Check]:
    """Fails a tail that doubled, and any limit of either run's SLO if the baseline met that SLO."""
    now, before = run.measured[load], baseline.measured[load]
    met = [slo for slo in (baseline.slo, run.slo) if slo and all(meets(point, slo) for point in before)]
    broken = {metric: limit for slo in met for point in now for metric, limit in missed_limits(point, slo).items()}
    for metric in dict.fromkeys([*broken, *_TAILS]):
        ours, theirs, limit = mean(now, metric), mean(before, metric), broken.get(metric)
        if limit or (theirs and (ours is None or ours >= _TAIL_FACTOR * theirs)):
            old, new, label = words.number(theirs, limit), words.number(ours, limit), words.label(metric)
            moved = "is missing" if ours is None else f"went from {old} to {new}"
            if limit:
                moved += f", and {'a repeat ' * (len(now) > 1)}misses the limit of {limit:,.10g} that the baseline met"
            failure = f"{run.label}: {label} at {load} {moved}."
            yield _Check(words.load(load), label, old, new, words.change(ours, theirs), failure)


def _quality_checks(run: Run, baseline: Run) -> Iterator[_Check]:
    passed = {probe.name for probe in baseline.result.probes if probe.status == "passed"}
    for probe in run.result.probes:
        if probe.status == "failed" and probe.name in passed:
            name = printable(probe.name)
            failure = f"{run.label}: the {name} probe passed in the baseline, and now fails."
            yield _Check("", f"Probe {name}", "passed", "failed", "", failure)
    ours, theirs = run.result.accuracy, baseline.result.accuracy
    if ours and theirs and ours.has_questions_of(theirs) and not baseline.result.simulated:
        drop, noise = (theirs.score - ours.score) * 100, ours.noise_against(theirs) * 100
        before, now = quality.score(theirs), quality.score(ours)
        failure = f"{run.label}: accuracy went from {before} to {now}, beyond the noise of {noise:.1f} points."
        yield _Check("", "Accuracy", before, now, f"{0.0 - drop:+.1f} points", failure if drop > noise else None)


def _notes(run: Run, baseline: Run) -> Iterator[str]:
    ours, theirs = run.result.accuracy, baseline.result.accuracy
    if theirs and not baseline.result.simulated and not (ours and ours.has_questions_of(theirs)):
        reason = "asked other questions" if ours else "did not measure it"
        yield f"Accuracy is not compared, because {run.name} {reason}."
    if run.model and baseline.model and run.model != baseline.model:
        yield f"{run.name} serves another model on the same work: {run.model}, against {baseline.model}."


def _require_comparable(runs: Sequence[Run], baseline: Run) -> None:
    if not baseline.valid or not baseline.measured:
        raise InputError(f"The baseline {baseline.name} is not a valid measurement. Give a result that is.")
    for run in runs:
        if other_goodput(run, baseline):
            raise InputError(
                f"{run.name} has another benchmark.goodput than the baseline {baseline.name}, so their shares of good "
                "requests cannot be compared. Give a baseline with the same limits."
            )
        at_shared_loads = [
            why_not_comparable(work_of(run.result, points), work_of(baseline.result, baseline.measured[load]))
            for load, points in run.measured.items()
            if load in baseline.measured
        ]
        if reason := next(filter(None, at_shared_loads or [other_work(run, baseline)]), None):
            raise InputError(
                f"{run.name} did other work than the baseline {baseline.name}: {printable(reason)}. "
                "Give a baseline that did the same work."
            )


def _pairs(run: Run, baseline: Run) -> Iterator[tuple[Load | None, str, float | None, float]]:
    """Each load, metric and its two values. A load of None stands for each search's best."""
    throughput, *latencies = headline_metrics([run, baseline])
    search, earlier_search = run.result.search, baseline.result.search
    gpus, earlier_gpus = run.result.provenance.gpus or 0, baseline.result.provenance.gpus or 0
    is_resized = bool(gpus and earlier_gpus) and gpus != earlier_gpus
    for load, group in baseline.measured.items():
        if load not in run.measured:
            continue
        # In an open loop the arrivals decide the throughput, so only the GPUs that it takes can get worse.
        if load.request_rate and is_resized and not (search and earlier_search):
            yield load, "request_rate_per_gpu", load.request_rate / gpus, load.request_rate / earlier_gpus
        for metric in [*latencies, "good_percent"] if load.request_rate else [throughput, *latencies, "good_percent"]:
            if (theirs := mean(group, metric)) is not None:
                yield load, metric, mean(run.measured[load], metric), theirs
    if not search or not earlier_search:
        return
    best_rate, earlier_rate = search.best_request_rate, earlier_search.best_request_rate
    if earlier_rate and is_resized:
        yield None, "request_rate_per_gpu", best_rate and best_rate / gpus, earlier_rate / earlier_gpus
    elif earlier_rate:
        yield None, "request_rate", best_rate, earlier_rate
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
