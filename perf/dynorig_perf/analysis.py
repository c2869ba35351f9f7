"""Makes a result from AIPerf exports that dynorig did not run."""

import itertools
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from itertools import combinations
from pathlib import Path

from dynorig_perf import export, store
from dynorig_perf.comparable import Work, why_not_comparable, work_of
from dynorig_perf.costs import priced
from dynorig_perf.errors import InputError
from dynorig_perf.records import ExportSummary
from dynorig_perf.repeats import summarize
from dynorig_perf.result import Load, Point, Provenance, Result
from dynorig_perf.specs import GoodputSpec, SloSpec
from dynorig_perf.verdict import judge, meets

_TOOL = "dynorig analyze"
_UNKNOWN = "An export does not show what served it, whether a worker restarted, or whether the cache was cold."
_UNSEEN = (
    "AIPerf's own records hold no finish reason, error event, model name or sent prompt. An aborted answer, a truncated"
    " prompt or a change of model may have gone unnoticed, and every rejection as too long is excused."
)
_UNKNOWN_LENGTHS = (
    "The export does not hold the answer lengths that were forced, so a short answer may have been counted as complete."
)
_CLIENT_COUNTS = (
    "AIPerf ran without --use-server-token-count, so token counts may be several percent off,"
    " and a stream that ended early without an error may have been counted as complete."
)


@dataclass(frozen=True)
class AnalysisOptions:
    """What the exports are judged by."""

    gpus: int | None = None
    max_failed_percent: float = 1
    slo: SloSpec | None = None
    goodput: GoodputSpec | None = None
    hourly_usd: float | None = None


@dataclass(frozen=True)
class Analyzed:
    records: Path
    point: Point
    summary: ExportSummary
    owner: Result | None
    """The result of the dynorig run that wrote this export."""
    observed: bool
    """Whether its records say how each stream ended."""


def analyze(path: Path, terms: AnalysisOptions) -> Analyzed:
    records = export.find_records(path)
    owner, stored = store.owner_of(records.parent)

    def judged(*problems: str) -> Point:
        limit, goodput = terms.max_failed_percent, terms.goodput
        return judge(records, gpus=terms.gpus or 0, max_failed_percent=limit, problems=problems, goodput=goodput)

    point = judged()
    if owner and _TOOL in owner.provenance.tools:
        owner = owner if owner.simulated else None  # An earlier analysis knows nothing that this one does not.
    elif stored is not None and not stored.valid and point.valid:
        # The run saw what the records cannot show, such as a worker's restart.
        point = judged(f"The run found this point not valid. {' '.join(stored.problems)}".strip())
    if terms.slo and point.valid:
        point = point.model_copy(update={"slo_met": meets(point, terms.slo)})
    summary = export.read_summary(records) or ExportSummary()
    return Analyzed(records, point, summary, owner, next(export.read_requests(records, summary)).observed)


def as_result(exports: Sequence[Analyzed], terms: AnalysisOptions, name: str) -> Result:
    """One point for each export, in their order. Exports at the same load are repeats."""
    seen: Counter[Load] = Counter()
    points = []
    for each in exports:
        seen[each.point.load] += 1
        points.append(each.point.model_copy(update={"repeat": seen[each.point.load]}))
    models = sorted({each.summary.model for each in exports if each.summary.model})
    served = sorted({point.served_model for point in points if point.valid and point.served_model})
    if len(names := max(models, served, key=len)) > 1:
        raise InputError(f"The exports are of different models: {', '.join(names)}. Analyze each model on its own.")
    limits = {"slo": terms.slo, "goodput": terms.goodput}
    releases = ", ".join(sorted({each.summary.release or "unknown" for each in exports}))
    provenance = Provenance(
        config={
            "serving": {"model": next(iter(models), None)},
            "benchmark": {key: spec.model_dump(exclude_none=True) for key, spec in limits.items() if spec},
        },
        tools={_TOOL: version("dynorig"), "aiperf": releases},
        gpus=terms.gpus,
        hourly_cost_usd=terms.hourly_usd,
        warnings=list(dict.fromkeys(text for each in exports if each.owner for text in each.owner.provenance.warnings)),
    )
    notes = {
        _UNKNOWN: any(each.owner is None for each in exports),
        _UNSEEN: not all(each.observed for each in exports),
        _UNKNOWN_LENGTHS: any(each.summary.forced_length and not each.summary.lengths_known for each in exports),
        _CLIENT_COUNTS: any(each.summary.records and not each.summary.server_counts for each in exports),
    }
    started = min(point.started_at for point in points if point.started_at)
    result = Result(
        stack=name,
        run_id=f"{started:%Y%m%d-%H%M%S}",
        simulated=any(each.owner and each.owner.simulated for each in exports),
        valid=all(point.valid for point in points),
        notes=[text for text, applies in notes.items() if applies],
        points=points,
        repeats=summarize(points),
        provenance=provenance,
    )
    _require_the_same_work(exports, result)
    return priced(result)


def save(result: Result, exports: Sequence[Analyzed], folder: Path) -> Path:
    """Writes the result with a copy of each export's records, from which a report draws the distributions.

    An earlier analysis is moved aside. A run stays where it is, as its exports are likely the ones that were read.
    """
    if (folder / store.FILE_NAME).exists() and _TOOL not in store.load(folder).provenance.tools:
        raise InputError(f"--out: {folder} holds the result of a run, which would be displaced. Choose another folder.")
    points, folder = [], folder.resolve()
    try:
        sources = [each.records.resolve() for each in exports]
        aside = store.move_aside(folder)
        for source in sources:
            if aside and not source.exists():  # The same command must find its inputs again.
                shutil.copytree(aside / source.parent.relative_to(folder), source.parent, dirs_exist_ok=True)
        places = (Path("points", f"export-{number}") for number in itertools.count(1))
        for point, source in zip(result.points, sources, strict=True):
            if source.name == export.RECORDS and source.is_relative_to(folder):
                place = source.parent.relative_to(folder)
            else:
                place = next(each for each in places if not (folder / each).exists())
                (folder / place).mkdir(parents=True)
                shutil.copyfile(source, folder / place / export.RECORDS)
            points.append(point.model_copy(update={"folder": place.as_posix()}))
        return store.save(result.model_copy(update={"points": points}), folder)
    except OSError as error:
        raise InputError(f"--out: cannot write to {folder}: {error.strerror}. Choose another folder.") from None


def _require_the_same_work(exports: Sequence[Analyzed], result: Result) -> None:
    """The points of one result are averaged or ranked, so they must be comparable."""

    def work(each: Analyzed) -> Work:
        found = work_of(each.owner or result.model_copy(update={"simulated": False}), [each.point])
        asks_for_lengths = each.summary.forced_length or each.summary.lengths_known
        return found if asks_for_lengths else found.model_copy(update={"output_tokens": None})

    for (one, ours), (other, theirs) in combinations([(each, work(each)) for each in exports if each.point.valid], 2):
        if one.point.load != other.point.load:  # A sweep often sends more requests at a higher load.
            ours = ours.model_copy(update={"requests": None})
        if reason := why_not_comparable(ours, theirs):
            raise InputError(
                f"{one.records.parent} did other work than {other.records.parent}: {reason}. They are neither "
                "repeats nor one sweep, so analyze each on its own."
            )
