"""The notes beside a run's table: problems, warnings, probes, GPU time and cost."""

import re
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from dynorig_perf.repeats import mean
from dynorig_perf.report import quality, words
from dynorig_perf.report.runs import Run, throughput_metric
from dynorig_perf.report.tables import published_notes
from dynorig_perf.result import Point
from dynorig_perf.text import printable
from dynorig_perf.verdict import missed_limits

SIMULATED = "Simulated metrics come from mock workers, and say nothing about GPUs."

_UNPROVEN = ("nvlink", "rdma")
"""The fabrics whose use a run cannot check."""


class Note(NamedTuple):
    topic: str
    text: str
    alarming: bool = False


def notes(run: Run) -> list[Note]:
    provenance = run.result.provenance
    found = [*_problems(run), *(Note("Warning", text, alarming=True) for text in provenance.warnings)]
    found += [*_quality(run), *_slo(run), *_measurement(run), *_loaded(run), *_energy(run), *_gpu_time(run)]
    found += [Note("Note", text) for text in run.result.notes]
    if provenance.transport:
        unproven = " They were set up for it, with no proof that they used it." * (provenance.transport in _UNPROVEN)
        found.append(Note("Transport", f"{provenance.transport}, between the workers' pods.{unproven}"))
    if provenance.overrides:
        found.append(Note("Overrides", ", ".join(f"{k}={words.setting(v)}" for k, v in provenance.overrides.items())))
    if changes := len(provenance.manifest_changes):
        text = f"dynorig changed {changes} field{'s' * (changes > 1)}. See manifestChanges in result.json."
        found.append(Note("Manifest", text))
    if published := published_notes(run):
        found += [Note("Published", text) for text in published]
    elif run.result.published.points:
        found.append(Note("Published", "Not compared with mock workers."))
    return [note._replace(text=printable(note.text)) for note in found]


def diagnoses(run: Run) -> list[Note]:
    return [Note("Diagnosis", f"At {load}: {words.diagnosis(found)}") for load, found in run.diagnoses]


def _cautions(run: Run, point: Point) -> Iterator[Note]:
    place = f"At {_place(run, point)},"
    for reason in dict.fromkeys(point.null_metrics.values()):
        keys = dict.fromkeys(re.sub(r"P\d+$", "", key) for key, why in point.null_metrics.items() if why == reason)
        yield Note("Not measured", f"{place} there is no {' or '.join(keys)}. {reason}", alarming=True)
    untimed = max(point.untimed_answers, point.answers_in_one_piece)
    if untimed * 20 > point.requests.complete and not point.null_metrics:  # A few short answers are always untimed.
        text = (
            f"{place} TPOT and user tok/s leave out {untimed:,} of {point.requests.complete:,} answers,"
            " which arrived in one piece or had tokens that were not streamed."
        )
        yield Note("Note", text)
    if point.tokens_per_chunk:
        text = (
            f"{place} the stream had about {point.tokens_per_chunk:,.0f} tokens to a chunk, which inflates AIPerf's own"
            " user tok/s. TPOT and user tok/s here assume a full first chunk. For exact values, stream every token."
        )
        yield Note("Caution", text, alarming=True)
    if point.overloaded:
        text = f"{place} the requests in flight kept growing, so the latencies depend on how long the point ran."
        yield Note("Overloaded", text, alarming=True)


def _place(run: Run, point: Point) -> str:
    repeated = any(other.repeat > 1 for other in run.result.points)
    return str(point.load) + (f", repeat {point.repeat}" if repeated else "")


def _quality(run: Run) -> Iterator[Note]:
    for probe in run.result.probes:
        if probe.status == "failed":
            yield Note("Probes", f"{probe.name} failed: {probe.detail}", alarming=True)
    for status in ("passed", "not judged"):
        if names := [probe.name for probe in run.result.probes if probe.status == status]:
            yield Note("Probes", f"{status.capitalize()}: {', '.join(names)}.")
    if accuracy := run.result.accuracy:
        yield Note("Accuracy", quality.accuracy_text(run, accuracy), alarming=accuracy.met is False)


def _slo(run: Run) -> Iterator[Note]:
    """Says why the lightest load that misses the SLO does."""
    point = next((point for point in run.points if point.valid and point.slo_met is False), None)
    if point and run.slo and (missed := missed_limits(point, run.slo)):
        reasons = []
        for name, limit in missed.items():
            value = "missing" if getattr(point, name) is None else words.number(getattr(point, name), limit)
            reasons.append(f"{words.label(name)} is {value}, against {limit:,.10g}")
        yield Note("SLO missed", f"At {_place(run, point)}: {'; '.join(reasons)}.")


def _problems(run: Run) -> Iterator[Note]:
    stated = run.result.problems
    texts = list(stated)
    for point in run.points:
        place = f"At {_place(run, point)}: " if len(run.result.points) > 1 else ""
        texts += [place + text for text in point.problems if not any(text in whole for whole in stated)]
    if not texts and not run.valid:
        texts = ["The run did not finish."]
    return (Note("Not valid", text, alarming=True) for text in texts)


def _measurement(run: Run) -> Iterator[Note]:
    if search := run.result.search:
        tried = f"Tried {', '.join(f'{load:g}' for load in search.tried_rates or search.tried)}."
        if search.best is None:
            kind = "request rate" if search.tried_rates else "concurrency"
            yield Note("Search", f"No {kind} in the range meets the SLO. {tried}", alarming=True)
        else:
            metric = throughput_metric([run])
            value = words.number(mean(run.measured.get(search.best, []), metric))
            best = f"The search ended at {search.best}"  # Under another SLO, or at the highest rate that meets it.
            if run.qualifies and run.best[0].load == search.best:
                best = f"{str(search.best).capitalize()} is the best that meets the SLO"
            yield Note("Search", f"{best}, at {value} {words.unit(metric)}. {tried}")
    for point in run.points:
        yield from _cautions(run, point) if point.valid else ()
    if run.setup.get("cluster.kind") == "sandbox" and run.measured and not run.result.simulated:
        yield Note("Sandbox", "The engine is real. The image digests and model commits are those of local mocks.")
    if reused := [_place(run, point) for point in run.points if point.reused]:
        yield Note("Reused", f"Measured earlier and not again: {'; '.join(reused)}.")


def _loaded(run: Run) -> Iterator[Note]:
    metric, lines = throughput_metric([run]), []
    for load, points in run.measured.items():
        if all(windows := [point.loaded for point in points]):
            rows = [window for window in windows if window]
            value, ttft = mean(rows, metric), words.number(mean(rows, "ttft_ms_p99"))
            lines.append(
                f"At {load}: {words.number(value)} {words.unit(metric)} ({words.change(value, mean(points, metric))}), "
                f"TTFT P99 {ttft} ms, {'steady' if all(row.steady for row in rows) else 'not steady'}."
            )
    if lines:
        yield from (Note("Loaded", line) for line in ["Without the ramp and the drain:", *lines])


def _energy(run: Run) -> Iterator[Note]:
    for load, points in run.measured.items():
        if watts := [point.gpu_watts for point in points if point.gpu_watts is not None]:
            joules = [point.joules_per_output_token for point in points if point.joules_per_output_token is not None]
            each = f", or {words.number(fmean(joules))} J per output token" if joules else ""
            yield Note("Energy", f"At {load}: the GPUs drew {fmean(watts):,.0f} W{each}.")


def _gpu_time(run: Run) -> Iterator[Note]:
    timeline, provenance = run.result.timeline, run.result.provenance
    so_far = "" if timeline.gpus_released else " so far"
    if timeline.gpu_held_seconds:
        parts = words.gpu_time_parts(timeline)
        detail = ", ".join(f"{name} {words.duration(seconds)}" for name, seconds in parts.items())
        held = f"{words.duration(timeline.gpu_held_seconds)}{so_far}" + (f" ({detail})." if detail else ".")
        if provenance.gpus == 0 or (provenance.gpus is None and timeline.gpus_released):
            yield Note("Served for", held)
        else:
            yield Note("GPU time", held + ("" if timeline.gpus_released else " The GPUs were still on at that point."))
    if provenance.cost_usd is not None and provenance.hourly_cost_usd is not None:
        spent = f"${provenance.cost_usd:,.2f}{so_far}, at " if timeline.gpu_held_seconds else ""
        basis = f" ({provenance.price_basis})" if provenance.price_basis else ""
        cost = f"{spent}${provenance.hourly_cost_usd:,.2f} an hour{basis}."
        if price := mean(run.best, "usd_per_million_output_tokens"):
            cost += f" {words.dollars(price)} per million output tokens at {run.best[0].load}."
        yield Note("Cost", cost)
