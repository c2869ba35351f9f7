"""What `tune --dry-run` shows: the order before any new measurement, and its cost if all that fits is screened."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from dynorig.tune.prepare import PreparedSearch, costs_after
from dynorig.tune.ranking import Candidate
from dynorig.tune.rounds import Packer, PoolState, Round
from dynorig.tune.trials import Trial, next_pool, spent_seconds
from dynorig.tune.variants import describe
from dynorig.tune.verdicts import LEAST_FREEDOM, Standings
from dynorig_perf.report.builder import Row, Table, build
from dynorig_perf.report.words import MISSING, dollars, number
from dynorig_perf.secrets import redact_tree

_LEFT_OUT = {"budget": "Over budget", "deadline": "Past the deadline"}


class _ScheduleLine(NamedTuple):
    title: str
    candidate: Candidate | None
    seconds: float | None
    """None if it is not known. A round's time stands beside its first slice."""
    gpus: int = 0


class Schedule:
    """The rounds that a search is expected to run. Its counts and totals include the `earlier` trials."""

    def __init__(self, prepared: PreparedSearch, earlier: Sequence[Trial]) -> None:
        self._prepared, self._earlier = prepared, earlier
        self._spent = spent_seconds(earlier)
        self.costs = costs_after(prepared, self._spent)
        self._rounds, self._left_out = self._packed()
        self.variants = len(prepared.candidates) - 1
        is_known = not self.costs.limit or self._seconds is not None
        self.measured = self.variants - len(self._left_out) if is_known else None
        self.limit = self.costs.limited_by if self._left_out or not is_known else None

    def as_json(self) -> dict[str, Any]:
        seconds, usd = self._seconds, self._usd(self._seconds)
        return {
            "variants": self.variants,
            "measured": self.measured,
            "gpuMinutes": seconds and round(seconds / 60, 1),
            "usd": usd and round(usd, 2),
            "limit": self.limit,
        }

    @property
    def headline(self) -> str:
        variants = f"{self.variants} variant{'s' * (self.variants != 1)}"
        if self.measured is None:
            return f"How many of {variants} fit the {self.limit} is not known until the baseline has run."
        text = f"This search can measure {self.measured} of {variants}"
        if self._seconds:
            usd = self._usd(self._seconds)
            text += f", in about {self._seconds / 60:,.0f} min{f' for {dollars(usd)}' if usd else ''}"
        if not self.limit:
            return f"{text}."
        return (
            f"{text}. The {self.limit} is the limit: raise {'--budget' if self.limit == 'budget' else 'it'} for more."
        )

    def as_table(self) -> Table:
        prepared, rows = self._prepared, []
        for title, candidate, seconds, gpus in self._steps():
            labels = {"Step": title, "Variant": prepared.name_of(candidate.overrides) if candidate else ""}
            size = {"GPUs": str(gpus or MISSING)} if prepared.slices else {}
            rows.append(Row(labels, {**size, "Predicted gain": self._gain(candidate), **self._cost(seconds)}))
        notes = [f"Rejected, {describe(each.overrides)}: {each.reason}" for each in prepared.space.dropped]
        notes += prepared.notes
        notes.append("Each measurement can reorder the variants that follow, or make their trials needless.")
        if prepared.candidates[0].predicted:
            notes.append("Predicted gains rank the screening workload. `dynorig predict` covers the full one.")
        if self._seconds is None:
            notes.append("The minutes and dollars are not known until the baseline has run.")
        else:
            rows.append(Row({"Step": "Total"}, self._cost(self._seconds)))
            notes.append(
                "A round loads the model unless it runs on kept workers. The total is an estimate at the baseline's"
                " speed: a slower variant, a narrow lead or a runner-up's confirmation adds to it."
            )
        if limit := self.costs.limit:
            usd = self._usd(limit)
            notes.append(
                f"The {self.costs.limited_by} allows {limit / 60:,.1f} min{f' ({dollars(usd)})' if usd else ''} of"
                " trials, after a reserve for turning the GPUs off."
            )
        return build("Schedule", rows, notes=redact_tree(notes))

    def _packed(self) -> tuple[list[Round], list[Candidate]]:
        """The rounds that the search would run if each went as expected, and the variants that then remain."""
        prepared, costs, earlier = self._prepared, self.costs, self._earlier
        standings = Standings(prepared.candidates, earlier, next_pool(earlier), prepared.plan.benchmark.slo)
        waiting = [each.candidate for each in standings.estimates]
        packer = Packer(prepared.candidates[0], prepared.fits, costs, earlier)
        left = (costs.limit or math.inf) - self._spent - costs.pool_start
        state, rounds = PoolState(left, freedom=standings.spread.freedom), []
        while round_ := packer.variants_round(waiting, state) or packer.baseline_round(LEAST_FREEDOM, state):
            rounds.append(round_)
            state, waiting = state.after(round_), [each for each in waiting if each not in round_.candidates]
        return rounds, waiting

    def _steps(self) -> list[_ScheduleLine]:
        costs, earlier, baseline = self.costs, self._earlier, self._prepared.candidates[0]
        steps = [_ScheduleLine("Earlier trials", None, self._spent)] if self._spent else []
        left_out = [_ScheduleLine(_LEFT_OUT[costs.limited_by], each, 0) for each in self._left_out]
        if not earlier and not self._rounds:  # Such a search does not start.
            return left_out
        if costs.pool_start:
            steps.append(_ScheduleLine("Start the pool", None, costs.pool_start))
        for place, round_ in enumerate(self._rounds, start=1):
            title = f"Round {place}{', kept workers' * round_.reuses_workers}"
            first, *others = round_.candidates
            steps.append(_ScheduleLine(title, first, round_.expected_seconds or None, first.gpus))
            steps += [_ScheduleLine(title, each, 0, each.gpus) for each in others]
        leader = _ScheduleLine("Confirm the leader", None, costs.of_confirmation(earlier) or None)
        seconds = costs.of_baseline_confirmation(earlier) or None
        return [*steps, *left_out, leader, _ScheduleLine("Confirm", baseline, seconds, self._prepared.plan.gpus)]

    @property
    def _seconds(self) -> float | None:
        times = [step.seconds for step in self._steps()]
        return None if None in times else sum(filter(None, times))

    def _usd(self, seconds: float | None) -> float | None:
        hourly = self._prepared.hourly_usd
        return seconds / 3600 * hourly if seconds and hourly else None

    def _cost(self, seconds: float | None) -> dict[str, str]:
        return {"Minutes": number(seconds / 60 if seconds else None), "Dollars": dollars(self._usd(seconds))}

    def _gain(self, candidate: Candidate | None) -> str:
        """A short screening's own rate is far below the full workload's, so only the ratio is shown."""
        baseline = self._prepared.candidates[0].predicted
        if not (baseline and candidate and candidate.changed and candidate.predicted):
            return MISSING
        ratio = candidate.predicted.output_tokens_per_second_per_gpu / baseline.output_tokens_per_second_per_gpu
        return f"{ratio - 1:+.0%}"
