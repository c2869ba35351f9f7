"""The benchmark Job: decides which points to measure, judges each, and keeps the result."""

import os
import resource
import shutil
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from dynorig_perf.errors import InputError, RunError
from dynorig_perf.job.aiperf_command import planned_requests
from dynorig_perf.job.deployment import Deployment
from dynorig_perf.job.inputs import BenchmarkInput
from dynorig_perf.job.kept import KeptPoints
from dynorig_perf.job.layout import RUNS
from dynorig_perf.job.ledger import Ledger, describe
from dynorig_perf.job.pods import Pods
from dynorig_perf.job.runtime import Terminated, explain, on_volume, run_job, say
from dynorig_perf.job.session import Flight, Session, Slot
from dynorig_perf.result import Point, RequestCounts, SearchOutcome
from dynorig_perf.search import best, likely_next, next_concurrency
from dynorig_perf.specs import SearchSpec
from dynorig_perf.verdict import judge, meets

_OPEN_FILES = 600_000
_PATIENCE_SECONDS = 30
_PATIENCE_WHEN_TERMINATED_SECONDS = 4


class Benchmark:
    def __init__(self, order: BenchmarkInput, deployment: Deployment, folder: Path) -> None:
        self._order = order
        self._folder = folder
        self._ledger = Ledger(order, folder)
        self._kept = KeptPoints(order, folder)
        self._session = Session(order, deployment, folder, self._ledger, self._land)
        self._repeats = range(1, order.benchmark.repeats + 1)

    def run(self) -> dict[str, object]:
        spec = self._order.benchmark
        outcome = None
        try:
            if spec.search:
                outcome = self._search(spec.search)
            else:
                concurrencies = dict.fromkeys(spec.concurrency)
                self._measure([Slot(concurrency, repeat) for repeat in self._repeats for concurrency in concurrencies])
            self._session.finish()
        except (Exception, Terminated) as error:
            raise self._abandon(error) from None
        self._ledger.finish([], outcome)
        return {"runId": self._ledger.result.run_id, "points": len(self._ledger.result.points)}

    def _abandon(self, error: BaseException) -> RunError:
        reason = explain(error)
        patience = _PATIENCE_WHEN_TERMINATED_SECONDS if isinstance(error, Terminated) else _PATIENCE_SECONDS
        try:
            self._session.abandon(reason, patience)
        finally:
            self._ledger.finish([reason], None)
        broken = [point for point in self._ledger.result.points if not point.valid]
        return RunError("\n".join([reason, *(f"The point {describe(point, simulated=False)}." for point in broken)]))

    def _search(self, search: SearchSpec) -> SearchOutcome:
        measured: dict[int, float | None] = {}
        while (concurrency := next_concurrency(search, measured)) is not None:
            guesses = [Slot(guess, 1) for guess in likely_next(search, measured, concurrency)]
            self._measure([Slot(concurrency, repeat) for repeat in self._repeats], guesses)
            if not guesses and next_concurrency(search, {**measured, concurrency: 0}) is None:
                self._session.finish()  # Whatever its verdict, this point is the last.
            self._session.land_all()
            points = [point for point in self._ledger.result.points if point.concurrency == concurrency]
            throughput = fmean(point.output_tokens_per_second or 0 for point in points)
            measured[concurrency] = throughput if all(point.slo_met for point in points) else None
        if (found := best(measured)) is None:
            say(f"No concurrency from {search.min} to {search.max} meets the SLO")
        else:
            say(f"The best concurrency that meets the SLO is {found}")
        return SearchOutcome(best_concurrency=found, tried=list(measured))

    def _measure(self, slots: list[Slot], guesses: Sequence[Slot] = ()) -> None:
        open_slots = [slot for slot in slots if not self._reuse(slot)]
        guesses = [guess for guess in guesses if not self._kept.find(*guess)]
        for position, slot in enumerate(open_slots):
            self._session.measure(slot, [*open_slots[position + 1 :], *guesses])

    def _reuse(self, slot: Slot) -> bool:
        kept = self._kept.find(*slot)
        if kept is None:
            return False
        self._kept.bring(kept)
        point = self._judge(slot, [])  # The limits may have changed, or the files.
        if not point.valid:
            shutil.rmtree(self._folder / slot.folder, ignore_errors=True)
            return False
        self._ledger.note_simulated(kept.simulated)
        how = kept.point.model_dump(include={"cold_start", "seed", "started_at"}, by_alias=False)
        self._add(point.model_copy(update={**how, "reused": True}))
        return True

    def _land(self, flight: Flight, slot: Slot) -> None:
        how = {"cold_start": flight.cold_start, "seed": flight.run.seed, "started_at": flight.started_at}
        point = self._judge(slot, flight.problems).model_copy(update=how)
        self._add(point)
        if not point.valid:
            raise RunError(f"The result is not valid. {' '.join(point.problems)}")

    def _judge(self, slot: Slot, problems: list[str]) -> Point:
        spec, planned = self._order.benchmark, planned_requests(self._order)
        try:
            point = judge(
                self._folder / slot.folder,
                gpus=self._order.endpoint.gpus,
                planned=planned,
                forced_length=spec.workload.kind != "sharegpt",
                max_failed_percent=spec.max_failed_percent,
                problems=problems,
            )
        except InputError as error:
            counts = RequestCounts(planned=planned, complete=0, too_long=0, failed=0, cut_short=0)
            point = Point(concurrency=None, valid=False, problems=[*problems, str(error)], requests=counts)
        slo_met = meets(point, spec.slo) if spec.slo and point.valid else None
        return point.model_copy(update={**slot._asdict(), "folder": slot.folder, "slo_met": slo_met})

    def _add(self, point: Point) -> None:
        if point.valid:
            self._kept.keep(point, simulated=self._ledger.result.simulated)
        self._ledger.add_point(point)


def benchmark(order_json: str) -> dict[str, object]:
    order = BenchmarkInput.model_validate_json(order_json)
    os.umask(0)  # The next Job, or whoever clears the volume, may be another user.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(_OPEN_FILES, hard)), hard))
    assert order.endpoint.pods
    deployment = Deployment(order.endpoint, Pods(order.endpoint.pods.selector))
    return Benchmark(order, deployment, on_volume(RUNS) / os.environ["JOB_UID"]).run()


if __name__ == "__main__":
    run_job(benchmark)
