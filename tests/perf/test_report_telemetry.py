"""How reports show a point's diagnosis, energy and course over time."""

import math

import pytest

from dynorig_perf.report import files, over_time, page
from dynorig_perf.report.runs import name_runs
from dynorig_perf.result import Diagnosis, Provenance
from dynorig_perf.telemetry.samples import TELEMETRY, Source, Telemetry, TimedSample, write_telemetry
from dynorig_perf.verdict import judge
from tests.perf.exports import in_a_row, point, result, write_export
from tests.perf.test_reports import HOSTILE, Page, from_csv, from_markdown, shown, squeezed

FULL = Diagnosis(cause="batchLimit", evidence="All 8 workers ran 24 of 24.", advice="Try raising `max_batch_size`.")
CLIENT_SIDE = ["Output tok/s", "TTFT by time of sending, ms: median and longest"]


def test_every_format_has_the_diagnosis_once_for_each_load_and_the_energy():
    energy = {"gpu_watts": 5600.0, "joules_per_output_token": 0.64}
    run = result(point(8, diagnosis=FULL, **energy), point(8, repeat=2, diagnosis=FULL, **energy), point(16))

    for text in (squeezed(shown(run)), from_markdown(run).text, Page(page.render(name_runs([run]))).text):
        assert text.replace("`", "").count("All 8 workers ran 24 of 24. Try raising max_batch_size.") == 1
        assert "At concurrency 8: the GPUs drew 5,600 W, or 0.64 J per output token." in text
        assert "concurrency 16: the GPUs" not in text
    assert shown(run).index("48 of 48") < shown(run).index("Diagnosis")
    rows = [(row["cause"], row["gpuWatts"], row["joulesPerOutputToken"]) for row in from_csv(run)]
    assert rows == [*[("batchLimit", "5600.0", "0.64")] * 2, ("", "", "")]


def test_a_diagnosis_stays_text_and_a_point_that_is_not_valid_shows_no_energy():
    run = result(point(diagnosis=Diagnosis(cause="client", evidence=HOSTILE + "\x1b[2J"), valid=False, gpu_watts=777.0))
    html = page.render(name_runs([run]))

    assert HOSTILE in Page(html).text
    assert "img" not in Page(html).tags
    for text in (shown(run), files.as_markdown(name_runs([run])), str(from_csv(run))):
        assert ("\x1b" in text, "777" in text) == (False, False)


@pytest.fixture
def run(tmp_path):
    judged = judge(write_export(tmp_path / "c1", in_a_row(40)), gpus=1)
    return name_runs([result(judged.model_copy(update={"folder": "c1"}))], [tmp_path])[0]


def sample(run, sources, seconds=range(-2, 45)):
    start = run.requests_of(run.points[0])[0].start_ns / 1e9
    samples = [(source, TimedSample(start + at + 0.5, values)) for source, values in sources.items() for at in seconds]
    write_telemetry(Telemetry.of(samples), run.folder / "c1")


def drawn(run, monkeypatch):
    """By title, each panel's axes."""
    figures = []
    monkeypatch.setattr(over_time.canvas, "svg", lambda figure, _: figures.append(figure))
    (plot,) = over_time.over_time([run])
    return {axes.get_title("left"): axes for axes in figures[0].axes}, plot.caption


def levels(axes):
    return [{round(value, 1) for value in line.get_ydata()} for line in axes.lines]


@pytest.mark.parametrize(("second", "which"), [({"watts": 300}, "the"), ({"utilization": 1}, "only 1 of 2")])
def test_the_power_of_some_gpus_is_not_shown_as_that_of_all(run, monkeypatch, second, which):
    sample(run, {Source("a", "gpu"): {"watts": 300}, Source("b", "gpu"): second})
    (run,) = name_runs([result(*run.points, provenance=Provenance(gpus=2))], [run.folder])

    assert f"Power of {which} GPUs, W" in drawn(run, monkeypatch)[0]


def test_the_clients_and_the_servers_curves_share_one_axis_with_the_loaded_window(run, monkeypatch):
    workers = {
        Source("w-a", "aggregated", "vllm"): {"waiting": 3, "running": 4, "kvUsage": 0.25},
        Source("w-b", "aggregated", "vllm"): {"waiting": 2, "running": 4, "kvUsage": 0.5},
    }
    sample(run, workers | {Source(name, "gpu"): {"watts": 300} for name in "ab"})

    panels, _ = drawn(run, monkeypatch)

    throughput, ttft, *server = panels.values()
    rates, (measured,) = throughput.lines[0].get_ydata(), run.points
    assert sum(rates) / len(rates) == pytest.approx(measured.output_tokens_per_second)
    assert levels(ttft) == [{10}, {10}]
    assert list(map(levels, server)) == [[{5}], [{25}, {50}], [{7}, {6}], [{600}]]
    assert {axes.get_xlim() for axes in panels.values()} == {throughput.get_xlim()}
    widths = [axes.patches[0].get_width() for axes in panels.values()]
    assert widths == pytest.approx([measured.loaded.duration_seconds] * 6)


def test_an_engine_without_metrics_has_its_queue_from_the_records(run, monkeypatch):
    sample(run, {Source("w-a", "aggregated"): {"inFlight": 9}})

    panels, caption = drawn(run, monkeypatch)

    assert list(panels) == [*CLIENT_SIDE, "Requests waiting for a first token", "Requests on each worker"]
    assert list(panels["Requests waiting for a first token"].lines[0].get_ydata()) == pytest.approx([0.01] * 40, 0.01)
    assert "reported no KV use" in caption


def test_no_line_crosses_a_gap_in_the_samples(run, monkeypatch):
    sample(run, {Source("w-a", "aggregated"): {"inFlight": 9}}, [*range(10), *range(15, 40)])

    (line,) = drawn(run, monkeypatch)[0]["Requests on each worker"].lines

    assert [step for step, value in enumerate(line.get_ydata()) if math.isnan(value)] == [10, 11, 12, 13, 14]


@pytest.mark.parametrize(("content", "said"), [(None, "No worker's metrics"), ('{"start', "is damaged")])
def test_without_telemetry_the_page_still_plots_the_clients_side(run, content, said):
    if content:
        (run.folder / "c1" / TELEMETRY).write_text(content)

    text = Page(page.render([run])).text

    assert all(part in text for part in [*CLIENT_SIDE, said])
    assert "Requests on each worker" not in text
