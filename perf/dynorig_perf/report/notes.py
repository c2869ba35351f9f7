"""What a run's table cannot say."""

from collections.abc import Iterator
from typing import NamedTuple

from dynorig_perf.report import words
from dynorig_perf.report.runs import Run, mean, rate
from dynorig_perf.report.tables import published_notes
from dynorig_perf.result import Point

SIMULATED = "Mock workers served the requests, so simulated metrics say nothing about GPUs."


class Note(NamedTuple):
    topic: str
    text: str
    alarming: bool = False


def notes(run: Run) -> list[Note]:
    found = [*_problems(run), *_measurement(run), *_gpu_time(run)]
    found += [Note("Note", text) for text in run.result.notes]
    if overrides := run.result.provenance.overrides:
        found.append(Note("Overrides", ", ".join(f"{key}={words.setting(value)}" for key, value in overrides.items())))
    if published := published_notes(run):
        found += [Note("Published", text) for text in published]
    elif run.result.published.points:
        found.append(Note("Published", "Not compared, because this run is simulated."))
    return [note._replace(text=words.plain(note.text)) for note in found]


def bunching(point: Point) -> Iterator[Note]:
    """A few short answers always come in one piece."""
    if point.valid and point.answers_in_one_piece * 20 > point.requests.complete:
        share = f"{point.answers_in_one_piece:,} of {point.requests.complete:,} answers"
        text = (
            f"At concurrency {point.concurrency}, {share} arrived in one piece, so TPOT and user tok/s leave them out."
            " Unless they are very short, AIPerf or the frontend lacked CPU time, and TTFT is too high."
        )
        yield Note("Caution", text, alarming=True)


def _place(run: Run, point: Point) -> str:
    repeated = any(other.repeat > 1 for other in run.result.points)
    return f"concurrency {point.concurrency}" + (f", repeat {point.repeat}" if repeated else "")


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
        tried = f"Tried {', '.join(map(str, search.tried))}."
        if search.best_concurrency is None:
            yield Note("Search", f"No concurrency in the range meets the SLO. {tried}", alarming=True)
        else:
            metric = rate([run])
            value = words.number(mean(run.measured.get(search.best_concurrency, []), metric))
            best = f"Concurrency {search.best_concurrency} is the best that meets the SLO"
            yield Note("Search", f"{best}, at {value} {words.LABELS[metric]}. {tried}")
    for point in run.points:
        yield from bunching(point)
    if run.setup.get("cluster.kind") == "sandbox" and run.measured and not run.result.simulated:
        yield Note("Sandbox", "The engine is real. The image digests and model commits are those of local mocks.")
    if reused := [_place(run, point) for point in run.points if point.reused]:
        yield Note("Reused", f"Measured earlier and not again: {'; '.join(reused)}.")


def _gpu_time(run: Run) -> Iterator[Note]:
    timeline, provenance = run.result.timeline, run.result.provenance
    so_far = "" if timeline.gpus_released else " so far"
    if timeline.gpu_held_seconds:
        parts = words.gpu_time_parts(timeline)
        detail = ", ".join(f"{name} {words.duration(seconds)}" for name, seconds in parts.items())
        held = f"{words.duration(timeline.gpu_held_seconds)}{so_far}" + (f" ({detail})." if detail else ".")
        if provenance.gpus == 0:
            yield Note("Served for", held)
        else:
            yield Note("GPU time", held + ("" if timeline.gpus_released else " The GPUs were still on at that point."))
    if provenance.cost_usd is not None and provenance.hourly_cost_usd is not None:
        cost = f"${provenance.cost_usd:,.2f}{so_far}, at ${provenance.hourly_cost_usd:,.2f} an hour."
        prices = [mean(group, "usd_per_million_output_tokens") for group in run.measured.values()]
        if known := [price for price in prices if price is not None]:
            lowest, qualifier = min(known), " at best" if len(known) > 1 else ""
            cost += f" ${lowest:,.{2 if lowest >= 0.1 else 4}f} per million output tokens{qualifier}."
        yield Note("Cost", cost)
