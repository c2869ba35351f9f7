"""Runs by date, with a mark where a metric left its usual range."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from dynorig_perf.repeats import known, mean
from dynorig_perf.report import words
from dynorig_perf.report.builder import Row, Table, build, means
from dynorig_perf.report.runs import Run, by_date, headline_metrics, other_work, simulated_mark
from dynorig_perf.report.tables import load_column
from dynorig_perf.report.words import MISSING
from dynorig_perf.result import METRICS, Load, Point
from dynorig_perf.significance import PooledDeviation, Sample, difference
from dynorig_perf.text import printable

_WINDOW = 14
_FEWEST = 3
"""A usual range rests on the last `_WINDOW` runs, and needs `_FEWEST`."""
_MOST_NAMED = 6


class Departure(NamedTuple):
    """A metric outside its usual range."""

    metric: str
    value: float
    usual: float
    margin: float
    since: Run
    """The last of the runs that the range rests on."""

    @property
    def worse(self) -> bool:
        return (self.value < self.usual) == (METRICS[self.metric].better == "higher")


@dataclass(frozen=True)
class HistoryEntry:
    run: Run
    points: list[Point]
    """The repeats of the load that is shown. Empty if the run has none to show."""
    departures: list[Departure]
    judged: bool
    """Whether enough earlier runs did the same work."""

    @property
    def worse(self) -> bool:
        return any(each.worse for each in self.departures)


def series(runs: Sequence[Run]) -> list[list[Run]]:
    """The runs of each stack, oldest first.

    Runs whose names never repeat, as with a date in them, go together if they are of one recipe and server.
    """
    counts = Counter(run.result.stack for run in runs)
    groups: dict[object, list[Run]] = {}
    for run in by_date(runs):
        server = run.model, *map(run.setup.get, ("recipe", "serving.url", "nodeType", "gpus"))
        groups.setdefault(run.result.stack if counts[run.result.stack] > 1 else server, []).append(run)
    return list(groups.values())


def title_of(runs: Sequence[Run]) -> str:
    return " to ".join(dict.fromkeys(printable(run.result.stack) for run in (runs[0], runs[-1])))


def follow(runs: Sequence[Run], tolerance_percent: float) -> list[HistoryEntry]:
    """Judges each run of a series against the earlier ones, at the load that was most often the best."""
    best = Counter(run.best[0].load for run in runs if run.best)
    load, entries = max(best, key=best.__getitem__, default=Load()), list[HistoryEntry]()
    throughput, *latencies = headline_metrics(runs)
    for run in runs:
        points = run.measured.get(load, run.best) if run.valid else []
        earlier = [each for each in entries if each.points and not other_work(run, each.run)][-_WINDOW:]
        # The run before may be the unmarked start of a decline, which would widen the range that should catch it.
        earlier = earlier[:-1] if len(earlier) > _FEWEST else earlier
        departures, judged = list[Departure](), False
        for metric in known(points, [throughput, *latencies]):
            alike = [each for each in earlier if known(each.points, [metric])]
            same_load = [each for each in alike if each.points[0].load == points[0].load]
            gpu_counts = {each.result.provenance.gpus for each in [run, *(entry.run for entry in alike)]}
            if metric != throughput:
                alike = same_load
            elif points[0].request_rate and len(same_load) == len(alike) and len(gpu_counts) == 1:
                continue  # At one request rate on as many GPUs, the arrivals decide the throughput.
            if len(alike) >= _FEWEST:
                judged = True
                departures += _departure(points, metric, alike, tolerance_percent, 1 + len(latencies))
        entries.append(HistoryEntry(run, points, departures, judged))
    return entries


def history_of(followed: Sequence[Sequence[HistoryEntry]]) -> tuple[str, list[Table]]:
    """A sentence on the latest run of each series, and a table for each."""
    return " ".join(map(_latest, followed)), [_table(each) for each in followed]


def images_of(run: Run) -> str:
    """The serving image's tag, and the start of the digest that ran, because a tag can move."""
    images = {printable(name): printable(digest) for name, digest in run.result.provenance.images.items()}
    names = [run.setup["serving.image"]] if "serving.image" in run.setup else list(images)
    tags = (name.partition("@")[0].rpartition("/")[2].rpartition(":")[2] for name in names)
    digests = (images.get(name, "").rpartition(":")[2][:7] for name in names)
    return "\n".join(f"{tag} {digest}".strip() for tag, digest in zip(tags, digests, strict=True))


def _departure(
    points: Sequence[Point], metric: str, earlier: Sequence[HistoryEntry], tolerance_percent: float, metrics: int
) -> Iterator[Departure]:
    unmarked = [each for each in earlier if all(found.metric != metric for found in each.departures)]
    # Once the old level has left the window, the new one is the usual.
    reference = unmarked if len(unmarked) >= _FEWEST else earlier
    values = [mean(each.points, metric) or 0 for each in reference]
    value, usual = mean(points, metric) or 0, Sample.of(values)
    gap = difference(Sample.of([value]), usual, comparisons=metrics, spread=_run_to_run(values))
    margin = max(gap.margin, usual.mean * tolerance_percent / 100)
    if abs(gap.estimate) > margin * (1 + 1e-9):
        yield Departure(metric, value, usual.mean, margin, reference[-1].run)


def _run_to_run(values: Sequence[float]) -> PooledDeviation:
    """The noise in the steps between successive values (von Neumann). A drift would inflate that around their mean."""
    squares = [(after - before) ** 2 for before, after in pairwise(values)]
    return PooledDeviation(math.sqrt(fmean(squares) / 2), 2 * len(squares) ** 2 / (3 * len(squares) - 1))


def _latest(entries: Sequence[HistoryEntry]) -> str:
    last = entries[-1]
    subject = f"The latest run of {printable(last.run.result.stack)}"
    if not last.points:
        return f"{subject} {'keeps up with no load' if last.run.valid else 'is not valid'}."
    if not last.judged:
        return f"{subject} has too few comparable runs before it to be judged."
    if not last.departures:
        return f"{subject} is within its usual range."
    moves = (f"{words.label(each.metric)} {words.change(each.value, each.usual)}" for each in last.departures)
    return f"{subject} is {'worse' if last.worse else 'better'} than usual: {', '.join(moves)}."


def _table(entries: Sequence[HistoryEntry]) -> Table:
    runs = [each.run for each in entries]
    metrics = known([point for each in entries for point in each.points], headline_metrics(runs))
    rows, column = [], load_column(runs)
    for each in entries:
        run, figures = each.run, means(each.points, metrics)
        for found in each.departures:
            figures[words.label(found.metric)] += "\n" + words.change(found.value, found.usual)
        labels = {"Started (UTC)": _date(run), "Commit": _commit(run), "Image": images_of(run)}
        load = {column: words.load(each.points[0].load) if each.points else MISSING}
        alarming = not each.points or each.worse
        rows.append(Row(labels, load | figures, {"Verdict": _verdict(each)}, "invalid" if alarming else "plain"))
    return build(f"History of {title_of(runs)}", rows, simulated_mark(runs), _notes(entries))


def _verdict(entry: HistoryEntry) -> str:
    if not entry.run.valid:
        return "NOT VALID"
    mark = "usual" if entry.judged else "not judged"
    if entry.departures:
        mark = "WORSE" if entry.worse else "better"
    missed = [] if all(point.qualifies for point in entry.points) else [words.load_verdict(*entry.points)]
    return "\n".join([mark, *missed] if entry.points else ["overloaded"])


def _notes(entries: Sequence[HistoryEntry]) -> Iterator[str]:
    shown = [each for each in entries if each.points]
    for before, each in pairwise(shown):
        if reason := other_work(each.run, before.run):
            yield f"{_date(each.run)}: this run did other work than the one before: {reason}."
        going_on = {(found.metric, found.worse) for found in before.departures}
        if new := [found for found in each.departures if (found.metric, found.worse) not in going_on]:
            yield f"{_date(each.run)}: {' '.join(map(_left, new))} {_changes(new[0].since, each.run)}"
    if not all(each.judged for each in shown):
        yield f"A run is judged once {_FEWEST} earlier ones did the same work."


def _left(found: Departure) -> str:
    low, high = (words.number(max(0, found.usual + sign * found.margin), found.value) for sign in (-1, 1))
    value = words.number(found.value, float((high if found.value > found.usual else low).replace(",", "")))
    return f"{words.label(found.metric)} was {value}, outside its usual {low} to {high}."


def _changes(before: Run, now: Run) -> str:
    keys = [key for key in sorted(before.setup | now.setup) if before.setup.get(key) != now.setup.get(key)]
    if "serving.image" in keys:  # Digests are stored under the image's name, so they would say it twice more.
        keys = [key for key in keys if not key.startswith("images.") or (key in before.setup and key in now.setup)]
    if not keys:
        return f"Nothing that a result records has changed since {_date(before)}."
    named = [f"{key} from {before.setup.get(key, 'unset')} to {now.setup.get(key, 'unset')}" for key in keys]
    named = [re.sub(r"\b([0-9a-f]{12})[0-9a-f]{28,}\b", r"\1", each) for each in named]  # Commits and digests.
    more = f"; and {len(keys) - _MOST_NAMED} more" * (len(keys) > _MOST_NAMED)
    return f"Changed since {_date(before)}: {'; '.join(named[:_MOST_NAMED])}{more}."


def _date(run: Run) -> str:
    return f"{run.started_at:%Y-%m-%d %H:%M}" if run.started_at else f"undated {printable(run.result.run_id)}"


def _commit(run: Run) -> str:
    commit, dash, state = printable(run.result.provenance.git_commit or "").partition("-")
    return commit[:7] + dash + state
