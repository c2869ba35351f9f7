"""What `dynorig predict` shows: variants ranked by their predictions, beside the published rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dynorig.clusters import kind_of
from dynorig.tools.cache import Progress
from dynorig.tune.predict import predict_or_explain, unseen_in
from dynorig.tune.trials import Prediction
from dynorig.tune.variants import Space, Variant, describe
from dynorig_perf.errors import InputError
from dynorig_perf.report import words
from dynorig_perf.report.builder import Row, Table, build, changes, means
from dynorig_perf.report.runs import HEADLINE_METRICS
from dynorig_perf.result import PublishedPoint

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


def shortlist(spaces: Sequence[Space], progress: Progress) -> Shortlist:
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
