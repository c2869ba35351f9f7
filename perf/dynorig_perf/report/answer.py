"""What a report opens with: which run is best within the SLO, and what its tokens cost beside the others'."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from dynorig_perf.repeats import known, mean
from dynorig_perf.report import quality, words
from dynorig_perf.report.builder import Row, Table, build, means
from dynorig_perf.report.runs import Run, comparable, headline_metrics, rate, simulated_mark
from dynorig_perf.report.tables import load_column
from dynorig_perf.report.words import MISSING
from dynorig_perf.result import METRICS

PRICE = "usd_per_million_output_tokens"
TTFT = "ttft_ms_p50"
_CLOSE_PERCENT = 3


@dataclass(frozen=True)
class Answer:
    sentence: str
    cautions: list[str]
    """What must be read before the sentence is quoted."""
    table: Table
    order: list[int]
    """The runs' places in the report, best first."""


def answer(runs: Sequence[Run], conclusion: str = "") -> Answer:
    """A `conclusion` is the caller's own sentence, which has already weighed the lead against the noise."""
    is_comparable = comparable(runs)
    ranked = [index for index, run in enumerate(runs) if run.qualifies and is_comparable(run)]
    metric = _deciding_metric([runs[index] for index in ranked])
    ranked.sort(key=lambda index: (_best(runs[index], metric) or 0) * (-1 if METRICS[metric].better == "higher" else 1))
    order = list(dict.fromkeys([*ranked, *sorted(range(len(runs)), key=lambda index: not runs[index].valid)]))
    leaders = [runs[index] for index in ranked]
    table = _table(runs, order, len(ranked), metric)
    cautions = list(_cautions(runs, leaders))
    if not conclusion and len(leaders) > 1 and (doubt := _doubt(leaders[0], leaders[1], metric)):
        cautions.insert(0, f"The lead over {leaders[1].name} may be noise: {doubt}. Raise benchmark.repeats to tell.")
    return Answer(conclusion or _sentence(runs, leaders, metric), cautions, table, order)


def _deciding_metric(runs: Sequence[Run]) -> str:
    setups = {
        (run.best[0].request_rate, run.result.provenance.gpus, run.result.provenance.hourly_cost_usd) for run in runs
    }
    # At one request rate on equal hardware, throughput and cost differ only by the luck of the arrivals.
    if len(runs) > 1 and len(setups) == 1 and runs[0].best[0].request_rate and all(_best(run, TTFT) for run in runs):
        return TTFT
    return PRICE if all(_best(run, PRICE) for run in runs) else rate(runs)


def _best(run: Run, metric: str) -> float | None:
    return mean(run.best, metric)


def _sentence(runs: Sequence[Run], leaders: Sequence[Run], metric: str) -> str:
    if not leaders:
        if not any(run.valid and run.measured for run in runs):
            return f"{runs[0].label} is not valid." if len(runs) == 1 else "No run is valid."
        limit = "meets the SLO" if any(run.has_slo for run in runs) else "keeps up with its load"
        return f"No point of {runs[0].label} {limit}." if len(runs) == 1 else f"No run {limit}."
    winner, within = leaders[0], " within the SLO" if leaders[0].has_slo else ""
    throughput = metric if METRICS[metric].better == "higher" else rate([winner])
    speed = f"{words.number(_best(winner, throughput))} {words.unit(throughput)}"
    speed += f" at {winner.best[0].load}" if any(winner.best[0].load) else ""
    price = _best(winner, PRICE)
    cost = f"{words.dollars(price)} per million output tokens" if price else ""
    if len(runs) == 1:
        return f"{winner.label} reaches {speed}{within}{f', for {cost}' if cost else ''}."
    if len(leaders) == 1:
        others_simulated = not winner.result.simulated and any(run.result.simulated for run in runs)
        kind = f"{'' if within else 'valid '}{'real ' if others_simulated else ''}run"
        return f"{winner.label} is the only {kind}{within}: {speed}{f', for {cost}' if cost else ''}."
    second = leaders[1]
    if metric == PRICE:
        against = f"{words.dollars(_best(second, PRICE) or 0)} for {second.name}"
        return f"{winner.label} is the cheapest{within}: {cost} at {winner.best[0].load}, against {against}."
    against = f"{words.number(_best(second, metric))} for {second.name}"
    if metric == TTFT:
        wait = f"a median {words.number(_best(winner, TTFT))} ms to the first token at {winner.best[0].load}"
        return f"{winner.label} answers soonest{within}: {wait}, against {against}."
    return f"{winner.label} has the highest throughput{within}: {speed}, against {against}."


def _cautions(runs: Sequence[Run], leaders: Sequence[Run]) -> Iterator[str]:
    for run in leaders[1:2]:
        offered = run.best[0].request_rate
        if offered and offered == run.points[-1].request_rate and offered < (leaders[0].best[0].request_rate or 0):
            yield f"{run.name} was never offered more than {run.best[0].load}, so it may be able to do better."
    for run in leaders[:1]:
        yield from (f"{run.name}: {words.plain(warning)}" for warning in run.result.provenance.warnings)
        if failed := [words.plain(probe.name) for probe in run.result.probes if probe.status == "failed"]:
            yield f"{run.name} failed {'these probes' if failed[1:] else 'a probe'}: {', '.join(failed)}."
    if len({run.slo for run in leaders}) > 1:
        yield "The runs have different SLOs, and each is judged by its own. Give one for all with --slo."
    measured = [run for run in runs if run.measured]
    if len({run.workload for run in measured}) > 1:
        yield "The runs have different workloads, so their metrics may differ for that reason alone."
    if len(models := dict.fromkeys(run.model for run in measured if run.model)) > 1:
        yield f"The runs serve different models: {', '.join(models)}."
    if len({run.result.simulated for run in measured}) > 1:
        yield "Simulated runs are listed, but not ranked or plotted with real ones."


def _doubt(winner: Run, second: Run, metric: str) -> str | None:
    ours, theirs = ([getattr(point, metric) or 0 for point in run.best] for run in (winner, second))
    if len(ours) > 1 and len(theirs) > 1:
        return "their repeats overlap" if max(min(ours), min(theirs)) <= min(max(ours), max(theirs)) else None
    close = math.isclose(fmean(ours), fmean(theirs), rel_tol=_CLOSE_PERCENT / 100)
    return f"it is under {_CLOSE_PERCENT}%" if close else None


def _table(runs: Sequence[Run], order: Sequence[int], ranked: int, deciding: str) -> Table:
    limited = [name for run in runs for name in run.limits]
    wanted = dict.fromkeys([PRICE, *([deciding] if ranked else []), *headline_metrics(runs), *limited])
    metrics = known([point for run in runs for point in run.best], wanted)
    checks, column, rows = quality.short_columns(runs), load_column(runs), []
    for place, index in enumerate(order):
        run = runs[index]
        figures = {column: words.load(run.best[0].load) if run.best else MISSING} | means(run.best, metrics, run.limits)
        if 0 < place < ranked and deciding in metrics:
            figures[words.label(deciding)] += "\n" + words.change(_best(run, deciding), _best(runs[order[0]], deciding))
        remarks = {heading: cell(run) for heading, cell in checks.items()}
        remarks["Verdict"] = words.verdict(*run.best or run.points) if run.valid and run.points else "NOT VALID"
        row = Row({"Run": run.label}, figures, remarks, "plain" if run.best else "invalid", index)
        rows.append(replace(row, kind="winner") if ranked > 1 and place == 0 else row)
    notes = [f"SLO: {words.limits(limits)}." for limits in {run.slo: run.limits for run in runs if run.limits}.values()]
    if ranked and not any(run.has_slo for run in runs):
        notes.append("No benchmark.slo or --slo is set, so each run is shown at its highest throughput.")
    if deciding == TTFT:
        notes.append("Ranked by TTFT, because at one request rate the arrivals decide the throughput.")
    elif ranked > 1 and deciding != PRICE:
        notes.append(f"Ranked by {words.unit(deciding)}, because not every run has a price.")
    title = "Each run at its best point" if len(runs) > 1 else "The best point"
    return build(title, rows, simulated_mark(runs), notes)
