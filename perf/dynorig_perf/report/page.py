"""The report as one HTML page that loads nothing and runs no script."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from jinja2 import Environment, PackageLoader, StrictUndefined

from dynorig_perf.report import canvas, tables, tradeoffs, words
from dynorig_perf.report.distributions import distributions
from dynorig_perf.report.notes import SIMULATED, Note, notes
from dynorig_perf.report.runs import Run, headline_metrics, mean, rate, simulated_mark
from dynorig_perf.report.tables import Table
from dynorig_perf.report.timeline import timeline
from dynorig_perf.report.words import LABELS

_MORE_METRICS = ("ttft_ms_p95", "requests_per_second", "cache_hit_percent")


@dataclass(frozen=True)
class _Card:
    run: Run
    about: str
    metrics: dict[str, str]
    """Of the run's best point; empty when the run is not valid."""
    basis: str
    notes: list[Note]


def render(runs: Sequence[Run], baseline: Table | None = None) -> str:
    with canvas.style():
        pair = [plot for plot in (tradeoffs.throughput(runs), tradeoffs.latency(runs)) if plot]
        wide = [plot for plot in (distributions(runs), timeline(runs)) if plot]
    caveats = [f"Published for {run.name}. {' '.join(said)}" for run in runs if (said := tables.published_notes(run))]
    shown = [
        baseline,
        tables.against_first(runs, _MORE_METRICS),
        replace(tables.headline(runs, _MORE_METRICS), notes=caveats),
        *(tables.other_published(run, _MORE_METRICS) for run in runs),
        tables.differences(runs),
    ]
    environment = Environment(
        loader=PackageLoader("dynorig_perf.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html.j2").render(
        title=", ".join(dict.fromkeys(words.plain(run.result.stack) for run in runs)),
        mark=simulated_mark(runs),
        simulated=SIMULATED,
        color=canvas.color,
        cards=[_card(run) for run in runs],
        pair=pair,
        tables=[table for table in shown if table],
        wide=wide,
        all_metrics=tables.all_metrics(runs),
    )


def _card(run: Run) -> _Card:
    setup, gpus = run.setup, run.result.provenance.gpus
    about = [setup.get("serving.model"), setup.get("serving.engine"), gpus and f"{gpus} GPU{'s' * (gpus != 1)}"]
    about += [setup.get("nodeType"), words.plain(run.result.run_id)]
    groups = list(run.measured.values()) if run.valid else []
    within_slo = [group for group in groups if all(point.slo_met for point in group)]
    metrics, basis = {}, ""
    if groups:
        best = max(within_slo or groups, key=lambda group: mean(group, rate([run])) or 0)
        metrics = {LABELS[metric]: words.number(mean(best, metric)) for metric in headline_metrics([run])}
        basis = f"At concurrency {best[0].concurrency or words.MISSING}"
        if len(groups) > 1:
            basis += ", the highest throughput" + (" within the SLO" if within_slo else "")
        if not within_slo and any(point.slo_met is False for point in best):
            basis += "; SLO missed"
        basis += f"; mean of {len(best)} repeats" if len(best) > 1 else f". Requests: {words.requests(best[0])}"
    return _Card(run, " · ".join(str(part) for part in about if part), metrics, basis.replace("\n", ", "), notes(run))
