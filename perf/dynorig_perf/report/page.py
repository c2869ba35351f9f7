"""The report as one HTML page that loads nothing and runs no script."""

from collections.abc import Sequence
from dataclasses import replace

from jinja2 import Environment, PackageLoader, StrictUndefined

from dynorig_perf.report import canvas, tables, tradeoffs
from dynorig_perf.report.across_runs import timeline, trend
from dynorig_perf.report.answer import answer
from dynorig_perf.report.builder import Table
from dynorig_perf.report.distributions import distributions
from dynorig_perf.report.history import HistoryEntry
from dynorig_perf.report.notes import SIMULATED, notes
from dynorig_perf.report.over_time import over_time
from dynorig_perf.report.runs import Run, simulated_mark
from dynorig_perf.text import printable

_MORE_METRICS = ("ttft_ms_p95", "requests_per_second", "cache_hit_percent")


def render(
    runs: Sequence[Run],
    extra: Sequence[Table] = (),
    conclusion: str = "",
    histories: Sequence[Sequence[HistoryEntry]] = (),
) -> str:
    found = answer(runs, conclusion)
    # More lines than there are colours cannot be told apart, and would take minutes to lay out.
    places = sorted(found.compared[: len(canvas.COLORS)])
    colors = dict(zip(places, canvas.COLORS, strict=False))
    drawn = [canvas.ColoredRun(runs[place], color) for place, color in colors.items()]
    with canvas.style():
        small = [tradeoffs.cost(drawn), tradeoffs.throughput(drawn), tradeoffs.latency(drawn)]
        wide = [distributions(drawn), timeline(drawn)]
        trends = [plot for each in histories[: len(canvas.COLORS)] if (plot := trend(each))]
        courses = over_time([runs[place] for place in found.compared])
    caveats = [f"Published for {run.name}. {' '.join(said)}" for run in runs if (said := tables.published_notes(run))]
    results = tables.headline(runs, _MORE_METRICS)
    details = [
        replace(results, notes=[*results.notes, *caveats]),
        tables.against_first(runs, _MORE_METRICS) if runs else None,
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
    stacks = list(dict.fromkeys(printable(run.result.stack) for run in runs))
    return environment.get_template("page.html.j2").render(
        title=", ".join(stacks[:4]) + (f" and {len(stacks) - 4} more" if len(stacks) > 4 else ""),
        mark=simulated_mark(runs),
        simulated=SIMULATED,
        color=lambda place: colors.get(place, canvas.GREY),
        answer=found,
        trends=trends,
        extra=extra,
        small=[plot for plot in small if plot],
        causes=tables.causes(runs),
        over_time=courses,
        plotted=len(drawn),
        cards=[(place, runs[place], _about(runs[place]), notes(runs[place])) for place in found.order],
        tables=[table for table in details if table],
        wide=[plot for plot in wide if plot],
        all_metrics=tables.all_metrics(runs),
    )


def _about(run: Run) -> str:
    gpus = run.result.provenance.gpus
    parts = [run.model, run.setup.get("serving.engine"), gpus and f"{gpus} GPU{'s' * (gpus != 1)}"]
    return " · ".join(str(part) for part in [*parts, run.setup.get("nodeType"), printable(run.result.run_id)] if part)
