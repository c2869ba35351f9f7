"""Predicts and ranks plans on a CPU, by replaying their workload in virtual time with Dynamo's replay and router."""

import functools
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dynorig.clusters import kind_of
from dynorig.config.plan import Plan
from dynorig.tools.cache import run
from dynorig.tools.installers import dynamo_environment
from dynorig.tune import replay_script
from dynorig.tune.replay_inputs import (
    Trace,
    UnpredictableError,
    draft_tokens,
    replay_arguments,
    trace_of,
    unseen_in,
)
from dynorig.tune.trials import Prediction
from dynorig.tune.variants import Space, Variant, describe
from dynorig_perf.errors import InputError, RunError
from dynorig_perf.events import Printer
from dynorig_perf.metrics import CompletedRequests
from dynorig_perf.open_loop import is_overloaded
from dynorig_perf.records import RequestOutcome, RequestRecord
from dynorig_perf.report import words
from dynorig_perf.report.builder import Row, Table, build, changes, means
from dynorig_perf.report.runs import HEADLINE_METRICS
from dynorig_perf.result import PublishedPoint, RequestCounts
from dynorig_perf.search import best_load, next_load
from dynorig_perf.specs import BenchmarkSpec
from dynorig_perf.verdict import meets

TIE_PERCENT = 5
_CHANGES_THE_RESULT = ("serving.", "hardware.", "benchmark.workload.")


@dataclass(frozen=True)
class Entry:
    variant: Variant
    prediction: Prediction
    rank: int | None = None
    """Entries within `TIE_PERCENT` of the best of a rank share it. An overloaded one has none."""

    @property
    def throughput(self) -> float:
        return self.prediction.output_tokens_per_second_per_gpu

    @property
    def published(self) -> PublishedPoint | None:
        """The row for these very settings, if there is one."""
        plan = self.variant.plan
        if kind_of(plan).simulated or any(key.startswith(_CHANGES_THE_RESULT) for key in plan.overrides):
            return None
        return next((row for row in plan.published.points if row.concurrency == self.prediction.concurrency), None)

    @property
    def errors_percent(self) -> dict[str, float]:
        """How far each predicted metric is from the published one, by field name."""
        own, theirs = self.prediction, self.published
        pairs = {name: (getattr(own, name), getattr(theirs, name, None)) for name in HEADLINE_METRICS}
        return {name: 100 * (new / old - 1) for name, (new, old) in pairs.items() if new and old}


@dataclass(frozen=True)
class Shortlist:
    entries: list[Entry]
    """Best first. Those that meet their SLO come before those that miss it, and the overloaded ones last."""
    unseen: list[str]
    left_out: list[dict[str, Any]]
    """The `stack`, `overrides` and `reason` of each variant that has no prediction."""

    def as_json(self) -> dict[str, Any]:
        predictions = [
            {
                "stack": entry.variant.plan.stack,
                "overrides": entry.variant.overrides,
                "baseline": not entry.variant.changed,
                "rank": entry.rank,
                "predicted": True,
                **entry.prediction.model_dump(exclude_none=True),
                "published": entry.published and entry.published.model_dump(exclude_none=True),
                "errorPercent": {Prediction.model_fields[k].alias: v for k, v in entry.errors_percent.items()},
            }
            for entry in self.entries
        ]
        return {"predictions": predictions, "unseen": self.unseen, "leftOut": self.left_out, "notes": self._notes()}

    def as_table(self) -> Table:
        rows = (row for entry in self.entries for row in _rows(entry))
        left_out = [
            f"Left out: {each['stack']}, {describe(each['overrides'])}: {each['reason']}" for each in self.left_out
        ]
        return build("Ranking", rows, "predicted", [*self._notes(), *left_out])

    def _notes(self) -> list[str]:
        notes = [
            f"These are predictions, for ranking only. A difference under {TIE_PERCENT}% is a tie. "
            "`dynorig tune` measures the promising variants."
        ]
        if any(entry.prediction.generated_trace for entry in self.entries):
            notes.append(
                "The published trace is not read offline, so a generated trace of its size and lengths was replayed. "
                "Set benchmark.workload.source to a local copy to replay the real one."
            )
        if self.unseen:
            notes.append(f"The prediction cannot see {', '.join(self.unseen)}. Only a measurement shows their effect.")
        return notes


def predict(plans: Sequence[Plan], progress: Printer) -> list[Prediction | None]:
    """One for each plan, at its best load within the SLO. None where there is no model; `progress` is told why."""
    try:
        outcomes = predict_or_explain(plans, progress)
    except (InputError, RunError) as failure:  # As on a Mac. A search can do without it, by measuring.
        progress(f"There is no prediction, because Dynamo's replay cannot be installed here. {failure}")
        return [None] * len(plans)
    for reason in dict.fromkeys(each for each in outcomes if isinstance(each, str)):
        progress(f"There is no prediction, because {reason}.")
    return [each if isinstance(each, Prediction) else None for each in outcomes]


def predict_or_explain(plans: Sequence[Plan], progress: Printer) -> list[Prediction | str]:
    """A text is the reason why a plan has no prediction."""
    traces = functools.cache(trace_of)
    drafts: dict[str, int] = {}
    replays: dict[str, Callable[[], Prediction | str]] = {}
    keys = []
    for plan in plans:
        try:
            trace = traces(plan.benchmark.workload)
            # What speculation gains depends on the text. So it is not varied: a stack's first plan sets it for all.
            arguments = replay_arguments(plan, trace, drafts.setdefault(plan.stack, draft_tokens(plan)))
        except UnpredictableError as reason:
            keys.append(str(reason))
            continue
        keys.append(json.dumps([arguments, plan.gpus, plan.benchmark.model_dump(mode="json")]))
        replays[keys[-1]] = functools.partial(_Replay(trace, arguments, plan.benchmark, plan.gpus).best, progress)
    outcomes: dict[str, Prediction | str] = {}
    if replays:
        dynamo_environment(progress)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for key, outcome in zip(replays, pool.map(lambda call: call(), replays.values()), strict=True):
                outcomes[key] = outcome
                progress(f"Predicted {len(outcomes)} of {len(replays)}")
    return [outcomes.get(key, key) for key in keys]


def shortlist(spaces: Sequence[Space], progress: Printer) -> Shortlist:
    """Predicts every variant of each space. Raises InputError if none has a prediction."""
    variants = [variant for space in spaces for variant in _with_baseline(space)]
    outcomes = predict_or_explain([variant.plan for variant in variants], progress)
    left_out = [
        {"stack": space.baseline.plan.stack, "overrides": each.overrides, "reason": each.reason}
        for space in spaces
        for each in space.dropped
    ]
    entries = []
    for variant, outcome in zip(variants, outcomes, strict=True):
        if isinstance(outcome, Prediction):
            entries.append(Entry(variant, outcome))
        else:
            left_out.append({"stack": variant.plan.stack, "overrides": variant.overrides, "reason": f"{outcome}."})
    if not entries:
        raise InputError(
            f"{variants[0].plan.stack} has no prediction, because {outcomes[0]}. `dynorig tune` can still measure it."
        )
    unseen = dict.fromkeys(key for space in spaces for key in unseen_in(space))
    return Shortlist(ranked(entries), list(unseen), left_out)


def ranked(entries: Sequence[Entry]) -> list[Entry]:
    ordered: list[Entry] = []
    sustained = [entry for entry in entries if not entry.prediction.overloaded]
    leader = None
    for entry in sorted(sustained, key=lambda entry: (not entry.prediction.qualifies, -entry.throughput)):
        if (
            leader is None
            or entry.throughput * (1 + TIE_PERCENT / 100) <= leader.throughput
            or entry.prediction.qualifies != leader.prediction.qualifies
        ):
            leader = replace(entry, rank=len(ordered) + 1)
        ordered.append(replace(entry, rank=leader.rank))
    return [*ordered, *(entry for entry in entries if entry.prediction.overloaded)]


class _Replay:
    def __init__(self, trace: Trace, arguments: dict[str, Any], benchmark: BenchmarkSpec, gpus: int) -> None:
        self._trace, self._arguments, self._benchmark, self._gpus = trace, arguments, benchmark, gpus

    def best(self, progress: Printer) -> Prediction | str:
        """The prediction at the best load or, if every load is overloaded, at the lightest."""
        spec, python = self._benchmark, dynamo_environment(progress) / "bin/python"
        points: dict[float, Prediction] = {}
        scores: dict[float, float | None] = {}
        listed = iter(spec.listed_loads)
        try:
            while (load := next_load(spec, scores) if spec.search else next(listed, None)) is not None:
                point = points[load] = self._point(python, load)
                scores[load] = point.output_tokens_per_second if point.qualifies else None
        except UnpredictableError as reason:
            return str(reason)
        return next(iter(best_load(points.values(), spec.slo)), points[min(points)])

    def _point(self, python: Path, load: float) -> Prediction:
        spec = self._benchmark
        concurrency = int(load) if spec.pace == "concurrency" else None
        rate = load if spec.pace == "requestRate" else None
        with tempfile.TemporaryDirectory(prefix="dynorig-predict-") as name:
            folder = Path(name)
            self._trace.write(folder / "trace.jsonl", rate)
            (folder / "arguments.json").write_text(json.dumps(self._arguments | {"replay_concurrency": concurrency}))
            try:
                run([python, "-I", replay_script.__file__, folder], env={"DYN_LOG": "error"})
            except RunError as failure:
                raise UnpredictableError(f"Dynamo's replay failed: {str(failure).splitlines()[-1]}") from None
            outcome = json.loads((folder / "outcome.json").read_text())
        if not outcome["requests"]:
            raise UnpredictableError("no request completed in the replay")
        requests = [_request(*row) for row in outcome["requests"]]
        answers, seconds = CompletedRequests(requests), outcome["summary"]["duration_ms"] / 1000
        metrics: dict[str, Any] = answers.metrics(seconds, self._gpus)
        if spec.goodput:
            counts = RequestCounts(planned=len(requests), complete=len(requests), too_long=0, failed=0, cut_short=0)
            metrics |= answers.goodput(spec.goodput, seconds, counts)
        point = Prediction(
            concurrency=concurrency,
            request_rate=rate,
            overloaded=concurrency is None and is_overloaded(requests),
            generated_trace=self._trace.generated,
            cache_hit_percent=100 * outcome["summary"]["prefix_cache_reused_ratio"],
            **metrics,
        )
        return point.model_copy(update={"slo_met": meets(point, spec.slo)}) if spec.slo else point


def _request(
    start_ms: float, ttft_ms: float, tpot_ms: float | None, e2e_ms: float, read: int, written: int
) -> RequestRecord:
    """A replayed request as a measured one, so that both get their metrics and their verdict by the same rules."""
    return RequestRecord(
        RequestOutcome.COMPLETE,
        start_ns=start_ms * 1e6,
        end_ns=(start_ms + e2e_ms) * 1e6,
        input_tokens=read,
        output_tokens=written,
        user_tokens_per_second=1000 / tpot_ms if tpot_ms else None,
        ttft_ms=ttft_ms,
        tpot_ms=tpot_ms,
        e2e_ms=e2e_ms,
    )


def _with_baseline(space: Space) -> list[Variant]:
    """The baseline first, with its values of the varied keys if it is one of the variants."""
    return [next((each for each in space.variants if not each.changed), space.baseline), *space.challengers]


def _rows(entry: Entry) -> Iterator[Row]:
    point, variant = entry.prediction, entry.variant
    labels = {"Rank": str(entry.rank or words.MISSING), "Variant": f"{variant.plan.stack}: {variant.label}"}
    limits = dict(variant.plan.benchmark.slo or ())
    figures = {"Load": words.load(point.load) if any(point.load) else "timestamps"}
    yield Row(labels, figures | means([point], HEADLINE_METRICS, limits), {"Verdict": words.load_verdict(point)})
    if entry.published and entry.errors_percent:
        yield Row({"Variant": "published"}, means([entry.published], HEADLINE_METRICS, limits), kind="published")
        errors = changes([point], [entry.published], HEADLINE_METRICS)
        yield Row({"Variant": "error of the prediction"}, errors, kind="difference")
