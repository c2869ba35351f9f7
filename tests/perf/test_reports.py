import csv
import functools
import io
import re
from datetime import UTC, datetime
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from matplotlib.figure import Figure
from rich.console import Console

from dynorig_perf import store
from dynorig_perf.costs import priced
from dynorig_perf.report import canvas, files, page, terminal
from dynorig_perf.report.runs import name_runs
from dynorig_perf.report.tradeoffs import frontier
from dynorig_perf.result import Metrics, Phase, Provenance, SearchOutcome, Timeline
from dynorig_perf.verdict import judge
from tests.perf.exports import RTX_5090, broken_point, counts, in_a_row, point, result, write_export
from tests.perf.test_store import FORMAT_1

HOSTILE = "<img src=x onerror=a()>[/b] $\\x{$ *a* | [b](c) 模"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def shown(*results):
    console = Console(file=io.StringIO(), width=80)
    terminal.show(results, console)
    return console.file.getvalue()


def squeezed(text):
    return " ".join(text.split())


def from_markdown(*results):
    return Page(MarkdownIt().enable("table").render(files.as_markdown(name_runs(results))))


def from_csv(*results):
    return list(csv.DictReader(io.StringIO(files.as_csv(name_runs(results)))))


def hostile(name=HOSTILE):
    phase = Phase(name=name, started_at=datetime(2026, 3, 1, tzinfo=UTC), seconds=5, gpu_held=True)
    provenance = Provenance(config={"serving": {"model": name}}, overrides={"serving.model": name})
    return result(stack=name, run_id=name, problems=[name], provenance=provenance, timeline=Timeline(phases=[phase]))


def test_the_widest_rows_fit_80_columns_unbroken():
    wide = {"requests": counts(35_410, 34_110, too_long=1300), "ttft_ms_p50": 123_456.0, "slo_met": False}
    capped = point(32, requests=counts(1000, 322), capped=True, slo_met=True)

    lines = [squeezed(line) for line in shown(result(point(1024, 12_345.6, capped=True, **wide), capped)).splitlines()]

    assert "32 1,000.0 55.5 120.0 322 of 1,000, capped SLO met" in lines
    assert "1024 12,346 55.5 123,456 34,110 of 35,410, capped SLO missed" in lines
    assert "1,300 too long" in lines


def test_the_table_tells_of_repeats_search_reuse_overrides_time_and_cost():
    run = result(
        point(8, 900, reused=True),
        point(8, 1100, repeat=2),
        search=SearchOutcome(best_concurrency=8, tried=[8, 16]),
        timeline=Timeline(gpu_held_seconds=1800, replay_seconds=60, gpus_released=True),
        provenance=Provenance(overrides={"serving.workers": 4}, hourly_cost_usd=108, price_basis="spot price"),
    )

    text = squeezed(shown(priced(run)))

    assert "8 1,000.0 55.5 120.0 mean of 2 ± 1,270.6" in text
    assert "Concurrency 8 is the best that meets the SLO, at 1,000.0 tok/s/GPU. Tried 8, 16." in text
    assert "not again: concurrency 8, repeat 1." in text
    assert "30 min 0 s (replay 60 s). Cost $54.00, at $108.00 an hour (spot price)." in text
    assert "serving.workers=4" in text


def test_the_table_says_when_no_concurrency_meets_the_slo_and_when_gpus_are_still_on():
    run = result(search=SearchOutcome(best_concurrency=None, tried=[8]), timeline=Timeline(gpu_held_seconds=30))

    assert "No concurrency in the range meets the SLO" in shown(run)
    assert "30 s so far. The GPUs were still on" in shown(run)


def test_no_format_shows_a_metric_of_a_point_that_is_not_valid():
    run = result(point(rate=777.7, valid=False, problems=["A worker restarted."]), published=RTX_5090)
    html = Page(page.render(name_runs([run])))

    for text in (shown(run), from_markdown(run).text, html.text, str(from_csv(run))):
        assert "777.7" not in text
        assert "A worker restarted." in text
    assert "NOT VALID" in shown(run)
    assert "difference" not in shown(run)


def test_a_real_run_stands_beside_the_published_row_with_the_difference_and_note():
    run = result(point(8, 1224.2 * 0.9, ttft_ms_p95=165), published=RTX_5090)

    for text in (shown(run), from_markdown(run).text, Page(page.render(name_runs([run]))).text):
        assert all(part in text for part in ("1,224.2", "-10.0%", "+25.0%", "another load generator"))


def test_a_published_total_is_not_divided_by_an_overridden_number_of_gpus():
    run = result(point(8), published=RTX_5090, provenance=Provenance(gpus=2, overrides={"serving.workers": 2}))

    assert "612.1" not in shown(run)
    assert "not the published set-up" in squeezed(shown(run))


def test_a_simulated_run_is_listed_but_not_plotted_beside_a_real_one():
    html = page.render(name_runs([result(point(8), stack="real"), result(point(8), stack="mock", simulated=True)]))

    plots = re.findall("<figure.*?</figure>", html, re.DOTALL)
    assert plots
    assert not any("mock" in plot or "simulated" in plot for plot in plots)
    assert "mock (simulated)" in html


def test_a_simulated_run_is_marked_once_on_every_table_and_plot_and_never_scored():
    times = Timeline(replay_seconds=5)
    fields = {"simulated": True, "published": RTX_5090, "timeline": times}
    runs = [result(point(8, rate), point(16, rate), stack=f"s{rate}", **fields) for rate in (1, 2)]
    html, text = page.render(name_runs(runs)), files.as_markdown(name_runs(runs))

    panels = [part for part in re.split("<section|<figure", html) if "<table" in part or "<svg" in part]
    assert len(panels) == 8
    assert [panel.lower().count("simulated") for panel in panels] == [1] * 8
    assert html.partition("<main>")[2].partition("<section")[0].lower().count("simulated") == 1
    assert html.count("SIMULATED</text>") == html.count("<svg") == 4
    assert all("simulated" in line for line in text.splitlines() if line.startswith("##"))
    assert shown(*runs).count("(simulated)\n") == 4
    assert [row["simulated"] for row in from_csv(*runs)] == ["true"] * 4
    for output in (html, text, shown(*runs)):
        assert "1,224.2" not in output
        assert "load generator" not in output


def test_runs_are_named_and_compared_by_what_differs():
    def routed(router, rate, overrides, **fields):
        provenance = Provenance(config={"serving": {"router": router, "workers": 8}}, overrides=overrides)
        return result(point(8, rate), provenance=provenance, **fields)

    kv, plain = routed("kv", 1000, {}), routed("round-robin", 800, {"serving.router": "round-robin"})
    text = files.as_markdown(name_runs([kv, plain]))

    assert "| b200 router=round-robin | 8 | -20.0% | +0.0% | +0.0% |" in text
    assert "| serving.router | kv | round-robin |" in text
    assert "serving.workers" not in text
    assert [run.name for run in name_runs([kv, kv])] == ["b200 #1", "b200 #2"]
    assert "%" not in shown(kv, routed("kv", 800, {}, simulated=True))


def test_a_setting_that_only_one_run_has_is_named_but_gets_no_row():
    configs = {"router": "kv", "workers": 8}, {"router": "random"}
    text = files.as_markdown(name_runs([result(provenance=Provenance(config={"serving": each})) for each in configs]))

    assert "| serving.router | kv | random |" in text
    assert "| serving.workers" not in text
    assert "Not every run has serving.workers." in text


@pytest.mark.parametrize(("runs", "loads", "plotted"), [(1, 1, False), (2, 1, False), (3, 1, True), (1, 2, True)])
def test_a_trade_off_is_plotted_only_for_a_curve_or_three_dots(runs, loads, plotted):
    results = [result(*(point(8 << step) for step in range(loads)))] * runs

    assert ("Throughput against user speed" in page.render(name_runs(results))) == plotted


def test_labels_of_points_that_lie_together_do_not_overlap():
    with canvas.style():
        axes = Figure(layout="constrained").subplots()
        axes.set(xlim=(0, 10), ylim=(0, 10))
        canvas.svg(axes.figure, "", (axes, [canvas.Label("1024", 5 + n / 100, 5, "red") for n in range(8)]))
        boxes = [text.get_window_extent() for text in axes.texts]

    assert len(boxes) >= 2
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * len(boxes)


def test_the_metric_of_the_slo_is_in_the_table_and_on_the_plot():
    slo = Provenance(config={"benchmark": {"slo": {"ttftMsP99": 900}}})
    run = result(point(8, ttft_ms_p99=432.1), point(16, ttft_ms_p99=876.5), provenance=slo)
    plot = page.render(name_runs([run])).partition("First token against")[2].partition("</figure>")[0]

    assert all(figure in shown(run) for figure in ("432.1", "876.5"))
    assert all(text in plot for text in (">TTFT P99 ms<", ">SLO 900<"))


def test_the_page_has_one_banner_however_many_cautions():
    run = result(simulated=True, provenance=Provenance(warnings=["One.", "Two."]))

    (banner,) = re.findall('class="banner.*?</ul>', page.render(name_runs([run])), re.DOTALL)

    assert all(text in banner for text in ("Simulated", "One.", "Two."))


def test_the_frontier_of_the_rtx_5090_rows_drops_the_two_slower_runs_at_16():
    assert [row.requests_per_second for row in frontier(RTX_5090.points)] == [0.80, 2.68, 4.78, 8.05]

    points = [point(**row.model_dump(by_alias=False, exclude_none=True)) for row in RTX_5090.points]
    text = Page(page.render(name_runs([result(*points, published=RTX_5090)]))).text

    kept = "frontier, by concurrency: 1 (0.80 req/s), 4 (2.68 req/s), 8 (4.78 req/s), 16 (8.05 req/s)."
    assert f"The {kept}" in text
    assert f"The published {kept}" in text


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 5))))
def test_the_frontier_is_exactly_the_rows_that_none_beats(pairs):
    rows = [Metrics(requests_per_second=rate, ttft_ms_p95=ttft) for rate, ttft in pairs]
    unbeaten = [a for a in pairs if not any(b != a and b[0] >= a[0] and b[1] <= a[1] for b in pairs)]

    assert [(row.requests_per_second, row.ttft_ms_p95) for row in frontier(rows)] == sorted(unbeaten)


def test_names_stay_text_in_a_page_that_loads_nothing():
    html = page.render(name_runs([hostile(), result()]))
    parsed = Page(html)

    assert parsed.tags.isdisjoint({"img", "script", "link", "a", "iframe"})
    assert all(link.startswith("#") for link in parsed.links)
    assert "http" not in html.replace("http-equiv", "")
    assert HOSTILE in Page(html[html.rindex("<svg") : html.rindex("</svg>")]).text


def test_names_stay_text_in_the_terminal():
    assert "Overrides serving.model=" + HOSTILE in squeezed(shown(hostile(), result()))
    assert "\x1b" not in shown(hostile("a\x1b[2Jb"))


@functools.cache
def harmless_markdown_tags():
    return from_markdown(hostile("plain"), result()).tags


@given(st.text("<>&\\`*_[]()|~$#!@-+=:;a1", min_size=1, max_size=12) | st.just(HOSTILE))
def test_names_stay_text_in_markdown(name):
    parsed = from_markdown(hostile(name), result())

    assert parsed.tags == harmless_markdown_tags()
    assert f"\n{name}\n" in parsed.text


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", '=a,"b"'])
def test_a_name_is_never_a_formula_in_csv(name):
    [row] = from_csv(hostile(name))

    assert {row[column] for column in ("stack", "runId", "model", "problems")} == {f"'{name}"}


def test_csv_has_a_row_for_each_point_and_for_a_run_without_any():
    rows = from_csv(result(point(8, 1234.5), broken_point(16)), result(points=[], valid=False, problems=["No GPU."]))

    columns = ("concurrency", "outputTokensPerSecondPerGpu", "cutShort", "valid", "problems")
    assert [[row[column] for column in columns] for row in rows] == [
        ["8", "1234.5", "0", "true", ""],
        ["16", "", "2", "false", "A worker restarted."],
        ["", "", "", "false", "No GPU."],
    ]


@pytest.mark.parametrize(("folder", "used"), [("c8", True), ("gone", False), ("../outside", False)])
def test_distributions_come_from_the_records_inside_the_results_folder(tmp_path, folder, used):
    write_export(tmp_path / "outside", in_a_row(3))
    judged = judge(write_export(tmp_path / "run" / "c8", in_a_row(200)), gpus=1)

    html = page.render(name_runs([result(judged.model_copy(update={"folder": folder}))], [tmp_path / "run"]))

    assert ("strokes behind them" in html, "only its percentiles" in html) == (used, not used)
    assert html.count("stroke-opacity: 0.3") == (3 * 150 if used else 0)


def test_a_format_1_result_goes_into_every_report():
    old = store.load(FORMAT_1)

    for text in (shown(old), from_markdown(old).text, Page(page.render(name_runs([old]))).text, str(from_csv(old))):
        assert "412.5" in text


def test_a_run_without_gpus_shows_its_total_throughput(tmp_path):
    judged = judge(write_export(tmp_path, in_a_row(3, tokens=123)), gpus=0)
    run = result(judged, provenance=Provenance(gpus=0))

    assert judged.output_tokens_per_second_per_gpu is None
    for text in (shown(run), from_markdown(run).text, Page(page.render(name_runs([run]))).text):
        assert "123.0" in text
        assert "tok/s/GPU" not in text


@pytest.mark.parametrize(("transport", "is_unproven"), [("efa", False), ("nvlink", True), ("rdma", True)])
def test_a_fabric_that_a_run_cannot_check_is_not_said_to_be_used(transport, is_unproven):
    run = result(point(8), provenance=Provenance(transport=transport))

    assert ("no proof that they used it" in from_markdown(run).text) == is_unproven


@pytest.mark.parametrize("points", [[], [point()]])
def test_only_a_run_whose_workers_served_is_called_real(points):
    on_sandbox = Provenance(config={"cluster": {"kind": "sandbox"}})
    run = result(points=points, valid=bool(points), provenance=on_sandbox)

    for text in (shown(run), from_markdown(run).text, Page(page.render(name_runs([run]))).text):
        assert ("The engine is real" in text) == bool(points)
    assert from_csv(run)[0]["simulated"] == ("false" if points else "")
