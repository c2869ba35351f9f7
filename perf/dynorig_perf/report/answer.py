"""What a report opens with: which run is best within the SLO, and what its tokens cost beside the others'."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from dynorig_perf.repeats import known, mean, sample
from dynorig_perf.report import quality, words
from dynorig_perf.report.builder import Row, Table, build, means
from dynorig_perf.report.runs import Run, headline_metrics, other_goodput, set_apart, simulated_mark, throughput_metric
from dynorig_perf.report.tables import load_column
from dynorig_perf.report.words import MISSING
from dynorig_perf.result import METRICS
from dynorig_perf.search import small_samples
from dynorig_perf.significance import Interval, difference
from dynorig_perf.specs import SloSpec
from dynorig_perf.text import printable

_PRICE = "usd_per_million_output_tokens"
_TTFT = "ttft_ms_p50"
_PER_GPU = "output_tokens_per_second_per_gpu"


@dataclass(frozen=True)
class Answer:
    sentence: str
    cautions: list[str]
    """What must be read before the sentence is quoted."""
    table: Table
    apart: Table
    """The runs that cannot be compared with those of `table`, and why."""
    compared: list[int]
    """The places in the report of the runs of `table`, best first."""
    order: list[int]
    """`compared`, and then the other places."""


def answer(runs: Sequence[Run], conclusion: str = "") -> Answer:
    """Ranks the runs. A `conclusion` replaces the sentence, if the caller has weighed the lead against the noise."""
    apart = set_apart(runs)
    ranked = [place for place, run in enumerate(runs) if run.qualifies and place not in apart]
    for place in _without_a_measure({place: runs[place] for place in ranked}):
        apart[place] = f"{runs[place].name} has no GPU count, so it cannot be ranked by tok/s/GPU."
        ranked.remove(place)
    metric = _deciding_metric([runs[place] for place in ranked])
    ranked.sort(key=lambda place: (_best(runs[place], metric) or 0) * (-1 if METRICS[metric].better == "higher" else 1))
    by_validity = sorted(range(len(runs)), key=lambda place: not runs[place].valid)
    compared = [place for place in dict.fromkeys([*ranked, *by_validity]) if place not in apart]
    leaders = [runs[place] for place in ranked]
    # The leader must beat every other run. One that chance put first does so less often the more runs there are,
    # so the error rate needs no correction for their number.
    rival = next((run for run in leaders[1:] if not _leads(leaders[0], run, metric)), None)
    others = [runs[place] for place in compared if place not in ranked[:1] and runs[place].valid]
    unfair = next(filter(None, (_unequal_terms(leaders[0], run, metric) for run in others if leaders)), None)
    if conclusion:
        sentence = conclusion
    elif unfair:
        sentence = unfair
    elif rival:
        sentence = _too_close(leaders[0], rival, metric)
    else:
        sentence = _sentence(runs, leaders, metric, [runs[place] for place in apart])
    rows = _rows(runs, compared, len(ranked), metric)
    if len(ranked) > 1 and not rival and not unfair:
        rows[0] = replace(rows[0], kind="winner")
    title = "Each run at its best point" if len(runs) > 1 else "The best point"
    marks = [simulated_mark([runs[place] for place in places]) for places in (compared, apart)]
    return Answer(
        sentence,
        list(_cautions(runs, leaders)),
        build(title, rows, marks[0], _notes(runs, leaders, metric)),
        build("Not ranked", _rows(runs, list(apart), 0, metric), marks[1], apart.values()),
        compared,
        [*compared, *apart],
    )


def _without_a_measure(runs: dict[int, Run]) -> list[int]:
    """The runs with no GPU count, where they would make the others be ranked by their total throughput."""
    lacking = [place for place, run in runs.items() if not _best(run, _PER_GPU)]
    all_priced = all(_best(run, _PRICE) for run in runs.values())
    return lacking if len(runs) - len(lacking) > 1 and not all_priced else []


def _deciding_metric(runs: Sequence[Run]) -> str:
    setups = {
        (run.best[0].request_rate, run.result.provenance.gpus, run.result.provenance.hourly_cost_usd) for run in runs
    }
    # At one request rate on equal hardware, throughput and cost differ only by the luck of the arrivals.
    if len(runs) > 1 and len(setups) == 1 and runs[0].best[0].request_rate and all(_best(run, _TTFT) for run in runs):
        return _TTFT
    return _PRICE if all(_best(run, _PRICE) for run in runs) else throughput_metric(runs)


def _leads(first: Run, other: Run, metric: str) -> bool:
    gap = _gap(first, other, metric)
    return gap.excludes_zero and (gap.estimate > 0) == (METRICS[metric].better == "higher")


def _gap(first: Run, other: Run, metric: str) -> Interval:
    arrivals = min((run.best[0].requests.complete for run in (first, other) if run.best[0].request_rate), default=None)
    return difference(sample(first.best, metric), sample(other.best, metric), arrivals=arrivals)


def _unequal_terms(first: Run, other: Run, metric: str) -> str | None:
    """What to say in place of a winner, if `first` may be ahead only because its limits are looser."""
    if "good_percent" in first.limits | other.limits and other_goodput(first, other):
        return f"No winner: {first.label} and {other.name} have different limits in benchmark.goodput."
    if first.slo == other.slo:
        return None
    alike = replace(other, report_slo=first.slo or SloSpec())
    if not alike.qualifies or not _best(alike, metric) or _leads(first, alike, metric):
        return None
    if other.qualifies and alike.best[0].load == other.best[0].load:  # Its own SLO did not hold it back.
        return None
    return f"No winner: {first.label} leads {other.name} only because their SLOs differ. Give one for all with --slo."


def _too_close(first: Run, other: Run, metric: str) -> str:
    ours, theirs = sample(first.best, metric), sample(other.best, metric)
    gap = _gap(first, other, metric)
    lead, margin = (100 * value / theirs.mean for value in (abs(gap.estimate), gap.margin))
    basis = "that their repeats leave to chance" if ours.size + theirs.size > 2 else "that single runs can differ by"
    return (
        f"No clear winner: {first.label} leads {other.name} by {lead:.1f}% in {words.unit(metric)}, within the "
        f"{margin:.1f}% {basis}. Raise benchmark.repeats to tell."
    )


def _best(run: Run, metric: str) -> float | None:
    return mean(run.best, metric)


def _sentence(runs: Sequence[Run], leaders: Sequence[Run], metric: str, apart: Sequence[Run]) -> str:
    has_real = any(run.work and not run.result.simulated for run in runs)
    unlike = [run for run in apart if run.valid and not (has_real and run.result.simulated)]
    if unlike and sum(run.valid for run in runs) - sum(run.valid for run in apart) < 2:
        return "No winner: the runs did different work, so they are not ranked."
    if not leaders:
        if not any(run.valid and run.measured for run in runs):
            return f"{runs[0].label} is not valid." if len(runs) == 1 else "No run is valid."
        limit = "meets the SLO" if any(run.has_slo for run in runs) else "keeps up with its load"
        kind = "comparable run" if any(run.qualifies for run in apart) else "run"
        return f"No point of {runs[0].label} {limit}." if len(runs) == 1 else f"No {kind} {limit}."
    winner, within = leaders[0], " within the SLO" if leaders[0].has_slo else ""
    throughput = metric if METRICS[metric].better == "higher" else throughput_metric([winner])
    speed = f"{words.number(_best(winner, throughput))} {words.unit(throughput)}"
    speed += f" at {winner.best[0].load}" if any(winner.best[0].load) else ""
    price = _best(winner, _PRICE)
    cost = f"{words.dollars(price)} per million output tokens" if price else ""
    if len(runs) == 1:
        return f"{winner.label} reaches {speed}{within}{f', for {cost}' if cost else ''}."
    if len(leaders) == 1:
        others_simulated = not winner.result.simulated and any(run.result.simulated for run in runs)
        kind = f"{'' if within else 'valid '}{'comparable ' if unlike else 'real ' * others_simulated}run"
        return f"{winner.label} is the only {kind}{within}: {speed}{f', for {cost}' if cost else ''}."
    second = leaders[1]
    within += f" of the {len(leaders)} ranked runs" if unlike else ""
    if metric == _PRICE:
        against = f"{words.dollars(_best(second, _PRICE) or 0)} for {second.name}"
        return f"{winner.label} is the cheapest{within}: {cost} at {winner.best[0].load}, against {against}."
    against = f"{words.number(_best(second, metric))} for {second.name}"
    if metric == _TTFT:
        wait = f"a median {words.number(_best(winner, _TTFT))} ms to the first token at {winner.best[0].load}"
        return f"{winner.label} answers soonest{within}: {wait}, against {against}."
    return f"{winner.label} has the highest throughput{within}: {speed}, against {against}."


def _cautions(runs: Sequence[Run], leaders: Sequence[Run]) -> Iterator[str]:
    for run in leaders[1:2]:
        offered = run.best[0].request_rate
        if offered and offered == run.points[-1].request_rate and offered < (leaders[0].best[0].request_rate or 0):
            yield f"{run.name} was never offered more than {run.best[0].load}, so it may be able to do better."
    for run in leaders[:1]:
        yield from (f"{run.name}: {printable(warning)}" for warning in run.result.provenance.warnings)
        if failed := [printable(probe.name) for probe in run.result.probes if probe.status == "failed"]:
            yield f"{run.name} failed {'these probes' if failed[1:] else 'a probe'}: {', '.join(failed)}."
    for run in leaders[:1] if len(runs) > 1 else ():  # A single run's own table follows at once.
        yield from (f"{run.name}: {text}" for text in small_samples(run.best, run.slo))
    if len({run.slo for run in leaders}) > 1:
        yield "The runs have different SLOs, and each is judged by its own. Give one for all with --slo."
    measured = [run for run in runs if run.measured]
    if len(models := dict.fromkeys(run.model for run in measured if run.model)) > 1:
        yield f"The runs serve different models: {', '.join(models)}."
    if len({run.result.simulated for run in measured}) > 1:
        yield "Simulated runs are listed, but not ranked or plotted with real ones."


def _rows(runs: Sequence[Run], order: Sequence[int], ranked: int, deciding: str) -> list[Row]:
    limited = [name for run in runs for name in run.limits]
    wanted = dict.fromkeys([_PRICE, *([deciding] if ranked else []), _PER_GPU, *headline_metrics(runs), *limited])
    metrics = known([point for run in runs for point in run.best], wanted)
    checks, column, rows = quality.short_columns(runs), load_column(runs), []
    for place, index in enumerate(order):
        run = runs[index]
        figures = {column: words.load(run.best[0].load) if run.best else MISSING} | means(run.best, metrics, run.limits)
        if 0 < place < ranked and deciding in metrics:
            figures[words.label(deciding)] += "\n" + words.change(_best(run, deciding), _best(runs[order[0]], deciding))
        remarks = {heading: cell(run) for heading, cell in checks.items()}
        remarks["Verdict"] = run.verdict(*run.best or run.points) if run.valid and run.points else "NOT VALID"
        rows.append(Row({"Run": run.label}, figures, remarks, "plain" if run.best else "invalid", index))
    return rows


def _notes(runs: Sequence[Run], leaders: Sequence[Run], deciding: str) -> Iterator[str]:
    for limits in {run.slo: run.limits for run in runs if run.limits}.values():
        yield f"SLO: {words.limits(limits)}."
    if leaders and not any(run.has_slo for run in runs):
        yield "No benchmark.slo or --slo is set, so each run is shown at its highest throughput."
    if deciding == _TTFT:
        yield "Ranked by TTFT, because at one request rate the arrivals decide the throughput."
    elif len(leaders) > 1 and deciding != _PRICE:
        yield f"Ranked by {words.unit(deciding)}, because not every run has a price."
