"""Predicts a plan's metrics on a CPU, by replaying its workload in virtual time with Dynamo's replay and router."""

import functools
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from dynorig.config.plan import Plan
from dynorig.sandbox.toolbox import dynamo_environment
from dynorig.tools.cache import Progress, run
from dynorig.tune.changes import differences
from dynorig.tune.prediction import UnpredictableError, replay
from dynorig.tune.prediction.traces import Trace, trace_of
from dynorig.tune.prediction.workers import draft_tokens, replay_arguments
from dynorig.tune.trials import Prediction
from dynorig.tune.variants import Space, as_sets
from dynorig_components.engines import is_predicted
from dynorig_perf.errors import InputError, RunError
from dynorig_perf.metrics import Answers
from dynorig_perf.open_loop import is_overloaded
from dynorig_perf.records import Outcome, Request
from dynorig_perf.result import RequestCounts
from dynorig_perf.search import best_load, next_load
from dynorig_perf.specs import BenchmarkSpec
from dynorig_perf.verdict import meets

_SEEN = re.compile(
    r"serving\.(model|router|kvEvents|contextLength|prefill|(prefill\.)?(workers|gpusPerWorker))"
    r"|benchmark\.(concurrency|requestRate|(workload|search|slo|goodput)(\..*)?)"
)
_JUDGED_BY_EFFECT = ("serving.frontend", "serving.manifestValues")


def unseen(keys: Iterable[str]) -> list[str]:
    """The settings among `keys` whose effect a prediction does not include."""
    return [key for key in keys if not (_SEEN.fullmatch(key) or is_predicted(key.partition(".engineConfig.")[2]))]


def unseen_in(space: Space) -> list[str]:
    """Like `unseen`, but a key of the frontend or a placeholder is judged by what its values change."""
    return [key for key in unseen(space.keys) if not (key.startswith(_JUDGED_BY_EFFECT) and _is_seen(space, key))]


def _is_seen(space: Space, key: str) -> bool:
    for setting in {as_sets({key: each.overrides[key]})[0] for each in space.variants if key in each.changed}:
        try:
            found = differences(space.baseline.plan, space.settings.plan(setting))
        except InputError:  # It is valid only with the rest of its group.
            return False
        if not found or not all(each.is_predicted for each in found):
            return False
    return True


def predict(plans: Sequence[Plan], progress: Progress) -> list[Prediction | None]:
    """One for each plan, at its best load within the SLO. None where there is no model; `progress` is told why."""
    try:
        outcomes = predict_or_explain(plans, progress)
    except (InputError, RunError) as failure:  # As on a Mac. A search can do without it, by measuring.
        progress(f"There is no prediction, because Dynamo's replay cannot be installed here. {failure}")
        return [None] * len(plans)
    for reason in dict.fromkeys(each for each in outcomes if isinstance(each, str)):
        progress(f"There is no prediction, because {reason}.")
    return [each if isinstance(each, Prediction) else None for each in outcomes]


def predict_or_explain(plans: Sequence[Plan], progress: Progress) -> list[Prediction | str]:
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


class _Replay:
    def __init__(self, trace: Trace, arguments: dict[str, Any], benchmark: BenchmarkSpec, gpus: int) -> None:
        self._trace, self._arguments, self._benchmark, self._gpus = trace, arguments, benchmark, gpus

    def best(self, progress: Progress) -> Prediction | str:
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
                run([python, "-I", replay.__file__, folder], env={"DYN_LOG": "error"})
            except RunError as failure:
                raise UnpredictableError(f"Dynamo's replay failed: {str(failure).splitlines()[-1]}") from None
            outcome = json.loads((folder / "outcome.json").read_text())
        if not outcome["requests"]:
            raise UnpredictableError("no request completed in the replay")
        requests = [_request(*row) for row in outcome["requests"]]
        answers, seconds = Answers(requests), outcome["summary"]["duration_ms"] / 1000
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


def _request(start_ms: float, ttft_ms: float, tpot_ms: float | None, e2e_ms: float, read: int, written: int) -> Request:
    """A replayed request as a measured one, so that both get their metrics and their verdict by the same rules."""
    return Request(
        Outcome.COMPLETE,
        start_ns=start_ms * 1e6,
        end_ns=(start_ms + e2e_ms) * 1e6,
        input_tokens=read,
        output_tokens=written,
        user_tokens_per_second=1000 / tpot_ms if tpot_ms else None,
        ttft_ms=ttft_ms,
        tpot_ms=tpot_ms,
        e2e_ms=e2e_ms,
    )
