"""Predicts a plan's metrics on a CPU, by replaying its workload in virtual time with Dynamo's replay and router."""

import functools
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from dynorig.config.merge import at, leaves
from dynorig.config.plan import Plan
from dynorig.tools.cache import Progress, run
from dynorig.tools.installers import dynamo_environment
from dynorig.tune import replay_script
from dynorig.tune.replay_inputs import (
    Trace,
    UnpredictableError,
    draft_tokens,
    is_modelled_router_option,
    replay_arguments,
    trace_of,
)
from dynorig.tune.trials import Prediction
from dynorig.tune.variants import Space, as_sets
from dynorig_components.deployment.workers import router_options
from dynorig_components.engines import is_predicted, settings_in
from dynorig_components.specs.serving import ServingSpec
from dynorig_perf.errors import InputError, RunError
from dynorig_perf.metrics import CompletedRequests
from dynorig_perf.open_loop import is_overloaded
from dynorig_perf.records import RequestOutcome, RequestRecord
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


class Setting(NamedTuple):
    owner: str
    name: str
    """As the engine, the frontend or the graph calls it."""
    value: object
    is_predicted: bool


def differences(before: Plan, after: Plan) -> set[Setting]:
    """The settings that only one of the two has. One with another value is there twice."""
    return set(_settings(before)) ^ set(_settings(after))


def _settings(plan: Plan) -> Iterator[Setting]:
    deployment = plan.deployment
    for group in deployment.groups:
        yield Setting(group.name, "replicas", group.replicas, True)
        yield Setting(group.name, "gpus", group.gpus, True)
        yield Setting(group.name, "nodes", group.nodes, True)
        engine, settings = group.options.engine, dict(group.options.settings)
        sizes = {dashed(name) for name in (*engine.options_of("tensor_parallel"), *engine.options_of("context"))}
        for path in leaves(settings):
            name = ".".join(path)
            yield Setting(group.name, name, str(at(settings, path)), is_predicted(name) or dashed(name) in sizes)
    yield Setting("frontend", "frontend-replicas", deployment.frontend_replicas, False)
    yield Setting("frontend", "router-mode", deployment.router, True)
    for name, value in deployment.router_options.items():
        yield Setting("frontend", f"router-{name}", value, is_modelled_router_option(deployment, name))
    if isinstance(plan.serving, ServingSpec):
        flags, env = settings_in(plan.serving.frontend.args), plan.serving.frontend.env
        others = {name: str(value) for name, value in flags.items() if not router_options({name: value}, {})}
        others |= {name: value for name, value in env.items() if not router_options({}, {name: value})}
        yield from (Setting("frontend", name, value, False) for name, value in others.items())


def dashed(name: str) -> str:
    """Engines take a flag with dashes or underscores."""
    return name.replace("_", "-")
